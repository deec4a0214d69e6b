import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.colors import to_rgb

from nbddp.charts.data import Curves, Gathering, thin
from nbddp.charts.figure import LivePicture, static_figure
from nbddp.charts.panels import RANK_COLOURS, BarPanel, HeatPanel, TablePanel, layout_of


def curves(ranks, length=50):
    return Curves("loss", {rank: (np.arange(length), np.full(length, float(rank))) for rank in ranks})


def test_a_million_points_keep_their_spikes():
    values = np.zeros(1_000_003)
    values[[17, 500_001, 1_000_001]] = 9, -5, 7
    values[18] = np.nan
    (line,) = static_figure([Curves("loss", {0: (np.arange(len(values)), values)})]).axes[0].lines
    assert len(line.get_xdata()) < 1000
    assert {(17, 9), (500_001, -5), (1_000_001, 7)} <= set(map(tuple, line.get_xydata()))


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=200), st.integers(1, 20))
def test_thinning_keeps_the_ends_and_the_extremes(values, buckets):
    steps, kept = thin(np.arange(len(values)), np.array(values), buckets)
    assert (steps[0], steps[-1], kept.min(), kept.max()) == (0, len(values) - 1, min(values), max(values))


@given(st.lists(st.lists(st.integers(0, 6), min_size=1, max_size=8), min_size=1, max_size=3))
def test_the_table_holds_every_point_whatever_the_steps(logged):
    by_rank = {rank: (np.array(steps), np.arange(len(steps), dtype=float)) for rank, steps in enumerate(logged)}
    steps, table = Curves("loss", by_rank).table(world_size=4)
    assert (np.diff(steps) >= 0).all() and np.isnan(table[:, 3]).all()
    for rank, own in enumerate(logged):
        found = [(step, value) for step, value in zip(steps, table[:, rank], strict=True) if not np.isnan(value)]
        assert found == sorted((step, place) for place, step in enumerate(own))


def test_a_rank_has_its_own_colour_whoever_else_logs_and_the_mean_is_drawn():
    *lines, mean = static_figure([curves([1, 5])]).axes[0].lines
    assert [line.get_color() for line in lines] == [RANK_COLOURS[1], RANK_COLOURS[5]]
    assert set(mean.get_ydata()) == {3}


def test_past_eight_ranks_there_is_a_mean_and_a_band():
    (axes,) = static_figure([curves(range(9))]).axes
    (mean,), (band,) = axes.lines, axes.patches
    assert (set(mean.get_ydata()), set(band.get_xy()[:, 1])) == ({4}, {0, 8})


def test_gathered_values_get_bars_a_heat_map_or_a_table():
    for value, kind in [(1.0, BarPanel), ((1.0, 2.0), HeatPanel), ("text", TablePanel)]:
        for ranks in (2, 40):
            data = Gathering("g", dict.fromkeys(range(ranks), value), 1)
            assert layout_of(data)[0] is kind
            assert LivePicture().draw(data)[..., 3].any()


def test_a_frame_drawn_on_the_kept_background_equals_a_full_redraw():
    def bars(first):
        return Gathering("g", {0: first, 1: 2.0}, 1)

    live = LivePicture()
    before, after = live.draw(bars(1.0)), live.draw(bars(0.5))
    assert np.array_equal(after, LivePicture().draw(bars(0.5)))
    blue = np.round(np.array(to_rgb(RANK_COLOURS[0])) * 255)
    assert 0.45 < (after[..., :3] == blue).all(-1).sum() / (before[..., :3] == blue).all(-1).sum() < 0.55
