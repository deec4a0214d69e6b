import dataclasses
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb

from nbddp.charts import series
from nbddp.charts.data import Comparison, Curves, Gathering
from nbddp.charts.figure import LARGE, SMALL, LivePicture, static_figure
from nbddp.charts.labels import shortened_apart
from nbddp.charts.lines import values_at
from nbddp.charts.look import Look
from nbddp.charts.panel import RANK_COLOURS
from nbddp.errors import UsageError
from nbddp.rank.reporting.summaries import summarize

FALLING = 2 * np.exp(-np.arange(500) / 100) + 0.1


def curves(*by_rank, first=0):
    return Curves("loss", {r: (first + np.arange(len(v)), np.asarray(v, float)) for r, v in enumerate(by_rank)})


def gathering(*values):
    return Gathering("g", {rank: summarize(value).read() for rank, value in enumerate(values)}, 1)


def drawn(data, **choices):
    (axes,) = static_figure([data], Look.of(**choices)).axes
    return axes


def words(axes):
    return " ".join(text.get_text() for text in axes.texts)


def legend(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def test_a_million_points_keep_their_spikes():
    values = np.zeros(1_000_003)
    values[[17, 500_001, 1_000_001]] = 9, -5, 7
    values[18] = np.nan
    (line,) = drawn(curves(values)).lines
    assert len(line.get_xdata()) < 1000
    assert {(17, 9), (500_001, -5), (1_000_001, 7)} <= set(map(tuple, line.get_xydata()))


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=200), st.integers(1, 20))
def test_thinning_keeps_the_ends_and_the_extremes(values, buckets):
    steps, kept = series.thin(np.arange(len(values)), np.array(values), buckets)
    assert (steps[0], steps[-1], kept.min(), kept.max()) == (0, len(values) - 1, min(values), max(values))


@given(st.lists(st.floats(0, 9) | st.sampled_from([1e30, np.nan, np.inf]), min_size=1, max_size=30), st.integers(1, 12))
def test_smoothing_is_the_mean_of_the_last_finite_values_even_after_a_spike(values, width):
    windows = (np.array(values[max(0, at + 1 - width) : at + 1]) for at in range(len(values)))
    expected = [own[np.isfinite(own)].mean() if np.isfinite(own[-1]) else own[-1] for own in windows]
    np.testing.assert_allclose(series.smooth(np.array(values), width), expected, atol=1e-12)


@given(st.lists(st.lists(st.integers(0, 6), min_size=1, max_size=8), min_size=1, max_size=3))
def test_the_table_holds_every_point_whatever_the_steps(logged):
    steps, table = series.table([(np.array(steps), np.arange(len(steps), dtype=float)) for steps in logged])
    assert (np.diff(steps) >= 0).all()
    for rank, own in enumerate(logged):
        found = [(step, value) for step, value in zip(steps, table[:, rank], strict=True) if not np.isnan(value)]
        assert found == sorted((step, place) for place, step in enumerate(own))


def test_a_rank_has_its_own_colour_whoever_else_is_shown_and_the_mean_is_behind():
    axes = drawn(curves(*([rank] * 50 for rank in range(6))), ranks="1,5")
    *lines, mean = axes.lines
    assert [line.get_color() for line in lines] == [RANK_COLOURS[1], RANK_COLOURS[5]]
    assert set(mean.get_ydata()) == {3} and mean.get_zorder() < lines[0].get_zorder()
    assert "only ranks 1,5" in words(axes)


def test_past_eight_ranks_there_is_a_mean_and_a_band():
    axes = drawn(curves(*([rank] * 50 for rank in range(9))))
    (mean,), (band,) = axes.lines, axes.patches
    assert (set(mean.get_ydata()), set(band.get_xy()[:, 1])) == ({4}, {0, 8})


def test_a_smoothed_chart_says_so_shows_the_raw_line_and_has_the_raw_value_in_its_caption():
    axes = drawn(curves([0.5] * 30 + [0.95]), smooth=0.9)
    smoothed, raw = axes.lines
    assert (smoothed.get_ydata()[-1], raw.get_ydata()[-1]) == (pytest.approx(0.545), 0.95) and raw.get_alpha() < 0.3
    assert "0.95  ·  step 30" in words(axes) and "smoothed over 10 values" in words(axes)


@pytest.mark.parametrize(
    "steps", [(450, 499), [450, None], (-50, None), range(450, 500), slice(-50, None), "450:", "450-499", "-50:", "-50"]
)
def test_the_value_axis_follows_a_range_of_steps_however_it_is_spelt(steps):
    axes = drawn(curves(FALLING), steps=steps)
    assert axes.lines[0].get_xdata().tolist() == list(range(450, 500))
    assert 0.11 < axes.get_ylim()[0] < FALLING[-1] < FALLING[450] < axes.get_ylim()[1] < 0.125


def test_a_range_is_smoothed_with_what_came_before_it():
    whole, part = (drawn(curves(FALLING), smooth=0.9, steps=steps).lines[0].get_ydata() for steps in (None, "100:120"))
    np.testing.assert_allclose(part, whole[100:121])


@pytest.mark.parametrize("choice", [{"steps": 5}, {"steps": "9:3"}, {"steps": "a"}, {"smooth": 20}, {"smooth": "x"}])
def test_a_bad_choice_gets_an_example(choice):
    with pytest.raises(UsageError, match=r"[Tt]ry"):
        Look.of(**choice)


def test_the_mean_is_not_finite_where_a_rank_is_not():
    mean = drawn(curves([1, 1, 1, 1], [9, 9, np.nan, np.inf])).lines[-1]
    np.testing.assert_array_equal(mean.get_ydata(), [5, 5, np.nan, np.nan])


def test_a_log_scale_and_a_missing_rank_are_never_silent():
    axes = drawn(curves([-1, -2]), log=True, ranks=7)
    assert axes.get_yscale() == "linear"
    assert "no log scale" in words(axes) and "nothing from rank 7, so all are shown" in words(axes)
    axes = drawn(curves([-1, 2, 300]), log=True)
    assert axes.get_yscale() == "log" and "leaves out values of 0 or less" in words(axes)


def test_steps_that_are_done_again_are_faint_and_not_joined_up():
    line, faint = drawn(Curves("loss", {0: (np.array([0, 1, 2, 3, 9, 4, 6]), np.ones(7))})).lines
    assert line.get_xdata().tolist() == [0, 1, 2, 3, 4, 6] and np.flatnonzero(np.isnan(faint.get_ydata())) == [5]


def test_a_nan_shows_in_a_long_curve_and_a_range_names_its_own():
    values = np.ones(5000)
    values[[100, 2000]] = np.nan
    axes = drawn(curves(values), steps="1500:2500")
    steps, shown = axes.lines[0].get_data()
    assert steps[np.isnan(shown)].tolist() == [2000] and "NaN on rank 0 at step 2,000" in words(axes)


def test_the_caption_is_of_one_step_when_a_rank_is_behind():
    assert curves(np.arange(20), 100 + np.arange(10)).summary() == "loss: 59  ·  step 9"
    assert curves(np.arange(2000), [7]).summary() == "loss: 1999  ·  step 1,999"


def test_a_comparison_of_some_ranks_has_no_others():
    axes = drawn(Comparison("loss", {"first only": curves([100]), "both": curves([1], [2])}), ranks=1)
    assert [line.get_ydata().tolist() for line in axes.lines] == [[2]] and "first only has none" in words(axes)


@pytest.mark.parametrize("peak", [30, 1e12, np.inf])
def test_diverged_runs_do_not_flatten_the_others(peak):
    wild = np.append(np.geomspace(2, min(peak, 1e300), 100), peak)
    axes = drawn(Comparison("loss", {"big": curves(wild), "good": curves(FALLING), "bigger": curves(2 * wild)}))
    assert axes.get_ylim()[1] < 2.5 and "big leaves the chart" in words(axes) and "bigger leaves" in words(axes)


def test_one_that_diverged_before_the_range_does_not_either():
    plateau = np.append(np.geomspace(2, 1e6, 100), np.linspace(1e6, 9e5, 400))
    assert drawn(Comparison("loss", {"wild": curves(plateau), "good": curves(FALLING)}), steps=-50).get_ylim()[1] < 1


def test_neither_the_best_score_nor_a_first_run_counts_as_diverged():
    for name, poor, best in [
        ("accuracy", (15, 10), (10, 95)),
        ("top1", (0.001, 0.001), (0.001, 0.75)),
        ("loss", (1, 0.5), (1, -10)),
    ]:
        runs = {"poor": curves(np.linspace(*poor)), "best": curves(np.linspace(*best))}
        assert "leaves" not in words(drawn(Comparison(name, runs)))
    later = dataclasses.replace(curves(FALLING / 1000, first=500), earlier=(curves(FALLING),))
    assert drawn(later).get_ylim()[1] > 2


def test_a_run_that_diverged_does_not_flatten_the_models_later_runs():
    earlier = curves(FALLING), curves(np.geomspace(0.1, 1e9, 100), first=500)
    axes = drawn(dataclasses.replace(curves(FALLING, first=600), earlier=earlier))
    assert axes.get_ylim()[1] < 2.5 and "the run from step 500 leaves the chart" in words(axes)


@given(st.sets(st.lists(st.sampled_from(["a" * 30, "b", "c" * 9]), min_size=1, max_size=6).map("".join), max_size=6))
def test_names_that_differ_get_labels_that_do(names):
    labels = shortened_apart(list(names), 30)
    assert len(set(labels)) == len(names) and all(len(label) <= 33 for label in labels)


@pytest.mark.parametrize("pattern", ["{0}lr={1}", "lr={1}{0}", "{0}lr={1}{0}"])
def test_long_names_show_where_they_differ(pattern):
    runs = {pattern.format("-resnet50-cosine-mixup-" * 4, rate): curves(FALLING) for rate in (0.1, 0.2)}
    first, second = legend(drawn(Comparison("loss", runs)))
    assert "lr=0.1" in first and "lr=0.2" in second


@pytest.mark.parametrize(
    "data",
    [
        curves(-FALLING * 1e-7 - 1.234e-5, first=19_501),
        curves(*[FALLING + 1e6] * 8, first=10**9 - 499),
        Comparison("loss", {"W" * 9 + "n" * 70 + str(number): curves(FALLING) for number in range(9)}),
        gathering(torch.ones(200_000), torch.ones(3)),
    ],
)
def test_no_text_is_cut_at_an_edge(data):
    pixels = (
        LivePicture(LARGE if isinstance(data, Comparison) else SMALL)
        .draw(data, Look(0.5, ranks=frozenset(range(9))), final=True)
        .pixels
    )
    edges = [pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]
    assert pixels[..., 3].any() and not any(edge[:, 3].any() for edge in edges)


def test_the_values_at_a_step_are_the_logged_ones():
    data = Curves("loss", {0: (np.array([0, 10]), np.array([0.1, 1 / 3])), 1: (np.array([0, 10]), np.array([7.0, 1]))})
    assert values_at(data, Look(0.9), 8) == (10, {"rank 0": 1 / 3, "rank 1": 1, "mean": 2 / 3})
    assert values_at(Comparison("loss", {"a": data, "b": curves([5])}), Look(), 0) == (0, {"a": 3.55, "b": 5})


@pytest.mark.parametrize("ranks", [2, 40])
def test_gathered_values_get_bars_a_heat_map_or_a_table(ranks):
    bars, heat, table = (drawn(gathering(*[value] * ranks)) for value in (1.0, torch.ones(2), "text"))
    assert bars.patches and heat.images and "'text'" in words(table)
    for axes in (bars, heat, table):
        FigureCanvasAgg(axes.figure).draw()


@pytest.mark.parametrize("shape", [(257,), (100_003,), (300, 400)])
def test_a_heat_map_keeps_each_spike_and_nan_in_its_place(shape):
    spiky, spoilt = torch.zeros(2, *shape)
    length = spiky.numel()
    spiky.view(-1)[[101, length - 1]], spoilt.view(-1)[length // 2 + 1] = torch.tensor([-5.0, 7]), torch.nan
    axes = drawn(gathering(spiky, spoilt, torch.ones(3)))
    values, alarms = (np.ma.filled(image.get_array(), np.nan) for image in axes.images)
    column = lambda at: int((at + 0.5) / (axes.images[0].get_extent()[1] + 0.5) * values.shape[1])  # noqa: E731
    assert axes.get_xlim() == (-0.5, length - 0.5)
    assert (values[0, column(101)], values[0, column(length - 1)]) == (-5, 7)
    assert np.argwhere(alarms[..., 3]).tolist() == [[1, column(length // 2 + 1)]] and "NaN on rank 1" in words(axes)


@pytest.mark.parametrize("values", [(1437, 1438), (1234567, 1234568), (0.123451, 0.123452), (1e20, 1.0001e20)])
def test_bars_that_differ_have_labels_that_do(values):
    assert tuple(float(text.get_text()) for text in drawn(gathering(*values)).texts[-2:]) == values


def test_small_tensors_show_their_numbers_wherever_they_are():
    text = words(drawn(gathering(torch.tensor([[1, 2], [3, 4.5]]), {"n": torch.tensor(123456), "w": torch.ones(5, 5)})))
    assert "[[1, 2], [3, 4.5]]" in text and "{'n': 123456, 'w': float32[5, 5]}" in text
    assert gathering("nan", torch.tensor([[1, 2], [torch.nan, 4]])).warning() == "NaN on rank 1"


def test_a_frame_drawn_on_the_kept_background_equals_a_full_redraw():
    live = LivePicture()
    before, after = (live.draw(gathering(first, 2.0), Look()).pixels for first in (1.0, 0.5))
    assert np.array_equal(after, LivePicture().draw(gathering(0.5, 2.0), Look()).pixels)
    blue = np.round(np.array(to_rgb(RANK_COLOURS[0])) * 255)
    assert 0.45 < (after[..., :3] == blue).all(-1).sum() / (before[..., :3] == blue).all(-1).sum() < 0.55


@pytest.mark.filterwarnings("error")
def test_any_values_can_be_drawn_with_any_choices():
    odd = [[np.nan] * 3, [1e308, -1e308, np.inf], [0]]
    for values, look in itertools.product(odd, [Look(0.5, True), Look(steps=(7, 9))]):
        for data in (curves(*[values] * 9), Comparison("loss", {"a": curves(values, values), "b": curves([1, 0.5])})):
            assert LivePicture().draw(data, look).pixels.any()
