"""Arithmetic on series of steps and values. This needs NumPy only."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Steps = NDArray[np.int64]
Values = NDArray[np.float64]
Trace = tuple[Steps, Values]


class Spread(NamedTuple):
    """Over the ranks, at each step. A NaN on any rank is a NaN in the mean."""

    steps: Steps
    mean: Values
    least: Values
    greatest: Values


def joined(traces: Sequence[Trace]) -> Trace:
    if len(traces) == 1:
        return traces[0]
    return np.concatenate([steps for steps, _ in traces]), np.concatenate([values for _, values in traces])


def is_ascending(steps: Steps) -> bool:
    return bool((steps[1:] >= steps[:-1]).all())


def counted_on(steps: Steps) -> tuple[Steps, int]:
    """Steps that go back to their beginning, as at each epoch, laid end to end. Also how often they did."""
    if is_ascending(steps):
        return steps, 0
    rises = np.diff(steps)
    stride = np.median(rises[rises > 0]) if (rises > 0).any() else 1  # an epoch's first may be any of those skipped
    restarts = (rises < 0) & (steps[1:] <= steps[0] + stride)
    return steps + np.append(0, np.cumsum(np.where(restarts, 1 - rises, 0))), int(restarts.sum())


def without_redone(steps: Steps, values: Values) -> Trace:
    """Where the steps go back, what is about to be done again is dropped."""
    stands = np.append(steps[:-1] < np.minimum.accumulate(steps[:0:-1])[::-1], True)
    return steps[stands], values[stands]


def standing(steps: Steps) -> NDArray[np.bool_]:
    """Which points no later one goes back behind."""
    return steps <= np.minimum.accumulate(steps[::-1])[::-1]


def table(traces: Sequence[Trace]) -> tuple[Steps, Values]:
    """All steps, ascending, and a column for each trace, with NaN where it has no point."""
    longest = max((steps for steps, _ in traces), key=len)
    places: Sequence[slice | Steps] = [slice(len(steps)) for steps, _ in traces]
    if not (_are_alike(traces) and is_ascending(longest)):
        longest, places = _merged([steps for steps, _ in traces])
    columns = np.full((len(longest), len(traces)), np.nan)
    for column, (place, (_, values)) in enumerate(zip(places, traces, strict=True)):
        columns[place, column] = values
    return longest, columns


def spread(traces: Sequence[Trace]) -> Spread:
    """If the ranks log the same steps, it ends where the slowest has come to."""
    steps = min((steps for steps, _ in traces), key=len)
    places: Sequence[slice | Steps] = [slice(None)] * len(traces)
    if _are_alike(traces):
        traces = [(steps, values[: len(steps)]) for _, values in traces]
    else:
        steps, places = _merged([steps for steps, _ in traces])
    total, counts = np.zeros(len(steps)), np.zeros(len(steps), np.int32)
    least, greatest = np.full((2, len(steps)), np.nan)
    with np.errstate(all="ignore"):
        for place, (_, values) in zip(places, traces, strict=True):
            total[place] += values
            counts[place] += 1
            least[place], greatest[place] = np.fmin(least[place], values), np.fmax(greatest[place], values)
        return Spread(steps, total / counts, least, greatest)


def mean(traces: Sequence[Trace]) -> Trace:
    """That of ``spread``, sooner."""
    if len(traces) == 1 or not _are_alike(traces):
        return spread(traces)[:2] if traces[1:] else traces[0]
    steps = min((steps for steps, _ in traces), key=len)
    total = np.zeros(len(steps))
    with np.errstate(all="ignore"):
        for _, values in traces:
            total += values[: len(steps)]
    return steps, total / len(traces)


def _are_alike(traces: Sequence[Trace]) -> bool:
    """Whether they have the same steps, as far as each has come."""
    longest = max((steps for steps, _ in traces), key=len)
    return all(np.array_equal(steps, longest[: len(steps)]) for steps, _ in traces)


def _merged(series: Sequence[Steps]) -> tuple[Steps, list[Steps]]:
    """All steps, and where each series' are. A step gets as many places as the series that has it most often needs."""
    everyone = np.sort(np.concatenate(series), kind="stable")
    distinct = everyone[np.append(True, everyone[1:] != everyone[:-1])]
    if all((steps[1:] > steps[:-1]).all() for steps in series):
        return distinct, [np.searchsorted(distinct, steps) for steps in series]
    widths = np.zeros(len(distinct), np.int64)
    found = [_find(steps, distinct) for steps in series]
    for at, occurrences in found:
        np.maximum.at(widths, at, occurrences + 1)
    starts = np.cumsum(widths) - widths
    return np.repeat(distinct, widths), [starts[at] + occurrences for at, occurrences in found]


def _find(steps: Steps, distinct: Steps) -> tuple[Steps, Steps]:
    """Where each step is in ``distinct``, and how often it has come before."""
    order = np.argsort(steps, kind="stable")
    ascending, count = steps[order], np.arange(len(steps))
    at, occurrences = np.empty((2, len(steps)), np.int64)
    at[order] = np.searchsorted(distinct, ascending)
    occurrences[order] = count - np.maximum.accumulate(count * np.append(True, ascending[1:] != ascending[:-1]))
    return at, occurrences


def smooth(values: Values, width: int) -> Values:
    """The mean of the last ``width`` values. What is not finite stays in view, and spoils no others."""
    finite, width = np.isfinite(values), min(width, len(values))
    with np.errstate(all="ignore"):
        if finite.all():
            means = _moving_sums(values / width, width)
            means[:width] *= width / np.arange(1, width + 1)
            return means
        sums, counts = _moving_sums(np.where(finite, values, 0), width), _moving_sums(finite.astype(float), width)
        return np.where(finite, sums / counts, values)


def _moving_sums(values: Values, width: int) -> Values:
    """Each is one block's tail and the next one's head. In a running total, a spike would swamp all that follows."""
    blocks = np.append(values, np.zeros(-len(values) % width)).reshape(-1, width)
    sums = np.cumsum(blocks, axis=1)
    sums[1:, :-1] += np.cumsum(blocks[:-1, :0:-1], axis=1)[:, ::-1]
    return sums.ravel()[: len(values)]


def thin(steps: Steps, values: Values, buckets: int) -> Trace:
    """Two points for each bucket, its lowest and its highest, so that no spike is lost. Nor is its first NaN."""
    width = len(values) // buckets
    if width < 3:
        return steps, values
    whole = len(values) // width * width
    starts, is_finite = np.arange(0, len(values), width), np.isfinite(values)
    extremes = []
    for choose, filler in ((np.argmin, np.inf), (np.argmax, -np.inf)):
        finite = values if is_finite.all() else np.where(is_finite, values, filler)
        rest = [choose(finite[whole:])] if whole < len(values) else []
        extremes.append(starts + np.append(choose(finite[:whole].reshape(-1, width), axis=1), rest).astype(np.int64))
    bad = np.flatnonzero(~is_finite)
    extremes.append(bad[np.diff(bad // width, prepend=-1) > 0])
    keep = np.unique(np.concatenate([[0, len(values) - 1], *extremes]))
    return steps[keep], values[keep]


def diverged(runs: Sequence[Values], is_loss: bool) -> list[int]:
    """Which runs have grown so far beyond the others that those would be flat beside them.

    A loss falls, so a few times its size is far. A score may rise a long way above a poor run's, and be the best.
    """
    finite = {number: own for number, values in enumerate(runs) if len(own := values[np.isfinite(values)])}
    peaks = {number: peak(values) for number, values in finite.items()}
    grown = [n for n, own in finite.items() if abs(peaks[n]) / 2 > abs(own[0]) or abs(own[-1]) >= abs(own[0])]
    grown.sort(key=lambda number: abs(peaks[number]))
    calm = [number for number in finite if number not in grown]
    while grown:
        scale, next_peak = max((abs(peaks[number]) for number in calm), default=0), peaks[grown[0]]
        is_rising_loss = is_loss and next_peak > 0
        if scale and (next_peak / 4 > scale if is_rising_loss else abs(next_peak) / 100 > max(scale, 1)):
            break
        calm.append(grown.pop(0))
    return sorted(grown)


def peak(values: Values) -> float:
    """The finite value that is furthest from 0."""
    finite = values[np.isfinite(values)]
    return float(finite[np.abs(finite).argmax()]) if len(finite) else 0.0
