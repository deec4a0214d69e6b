"""The words for why steps are slow. Pure functions."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from nbddp.protocol import timing as t
from nbddp.results.timing import Phase
from nbddp.wording import duration, name_ranks, sentence

_DOING = {
    t.DATA: "loading data",
    t.FORWARD: "in the forward pass",
    t.BACKWARD: "in the backward pass",
    t.OPTIMIZER: "in the optimizer's step",
    t.OTHER: "outside loading, the model and the optimizer",
    t.GARBAGE: "in Python's garbage collector",
    t.SAVING: "saving",
    t.BLOCKED: "on communication that no computing hides",
}
_OF_A_SLOW_DEVICE = "See that all ranks get batches of the same size. If they do, %ddp_check tests the devices."
_FIXES = {
    t.DATA: "Try num_workers=4, or more if you have them already, with persistent_workers=True.",
    t.FORWARD: _OF_A_SLOW_DEVICE,
    t.BACKWARD: _OF_A_SLOW_DEVICE,
    t.OPTIMIZER: "Try fused=True in the optimizer, or a larger batch.",
    t.OTHER: "Do that less often, or on another thread.",
    t.GARBAGE: "Call gc.freeze() once the data and the model are made, and leave gc.collect() out of the loop.",
    t.SAVING: "Save less often.",
    t.BLOCKED: "Try a larger batch, or accumulate gradients under model.no_sync(). %ddp_check measures the links.",
}


@dataclass(frozen=True)
class Suspect:
    """A possible cause, and what a step would gain without it."""

    use: int
    ranks: list[int]
    spent_s: float
    gain_s: float
    others_s: float | None = None
    """What the other ranks spend on the same, if it is not true of all."""
    holds_up: bool = False
    is_occasional: bool = False
    is_uneven: bool = False
    reductions: int = 1


def of_suspect(suspect: Suspect, step_s: float, ranks: int, sites: Counter[str]) -> str:
    """``sites`` counts the lines at which those ranks were found doing it."""
    of_step = f"{duration(suspect.spent_s)} of each {duration(step_s)} step"
    without = f"Without that: about {duration(step_s - suspect.gain_s)}."
    if suspect.is_uneven:
        return (
            f"The ranks' batches take unequal times, so {of_step} go to waiting for whichever is slowest. {without} "
            "Give the ranks batches of like length: group the samples by length, or pack them."
        )
    who = "Every rank" if len(suspect.ranks) == ranks > 1 else sentence(name_ranks(suspect.ranks))
    is_one = who == "Every rank" or len(suspect.ranks) == 1
    fact = f"{who} {'spends' if is_one else 'spend'} {of_step} {_DOING[suspect.use]}{_at(sites)}"
    if suspect.others_s is not None and suspect.others_s > suspect.spent_s / 20:
        fact += f", against {duration(suspect.others_s)} elsewhere"
    if suspect.holds_up:
        fact += f", and the others wait for {'it' if is_one else 'them'}"
    if suspect.reductions > 1:
        fact += f": gradients are reduced {suspect.reductions} times for one update"
    return f"{fact}. {without} {_fix(suspect)}"


def of_health(shares: Mapping[Phase, Mapping[int, float]]) -> str:
    work = fmean(shares["forward"].values()) + fmean(shares["backward"].values())
    return f"Nothing stands out. Forward and backward passes, which are the work itself, take {work:.0%} of a step."


def _fix(suspect: Suspect) -> str:
    if suspect.reductions > 1:
        return "Put each forward and backward pass but the last inside `with model.no_sync():`."
    if suspect.use == t.FORWARD and suspect.is_occasional:
        return "Only a few steps have it. If it is an evaluation, share it out with nbddp.loader(..., train=False)."
    if suspect.use == t.OPTIMIZER and suspect.others_s is not None:
        return "See what only some ranks do between backward and the end of optimizer.step()."
    return _FIXES[suspect.use]


def _at(sites: Counter[str]) -> str:
    """A line is named only if it has a good part of the samples."""
    site, number = next(iter(sites.most_common(1)), ("", 0))
    return f" ({site.removeprefix('Cell ')})" if site and number >= sites.total() / 3 else ""
