"""The warnings about data, files, NaNs and names. Pure functions of the ranks' evidence."""

from collections.abc import Mapping, Sequence
from typing import assert_never

from nbddp.protocol import evidence as e
from nbddp.results.warnings import RunWarning
from nbddp.supervisor.advice.phrases import camps, differ, warning
from nbddp.wording import name_ranks

_FEWEST_BATCHES = 2
_WARM_UP_BATCHES = 2


def of_batches(by_rank: Mapping[int, Sequence[e.TrainingBatch]]) -> RunWarning | None:
    """The first backward passes of one training, on the members of one group."""
    compared = min(map(len, by_rank.values()))
    starts = (0, _WARM_UP_BATCHES) if compared >= e.BATCHES_COMPARED else (0,)
    for start in starts if compared >= _FEWEST_BATCHES else ():
        looks = {rank: look for rank, batches in by_rank.items() if (look := _look_of(batches[start:compared]))}
        if sharing := next((camp for camp in camps(looks) if len(camp) > 1), None):
            which = f"{compared - start} batches in a row" if start else f"first {compared} batches"
            return warning(
                "same-data",
                sharing,
                f"{name_ranks(sharing)} got the same {which}, so they repeat each other's work.",
                "Give each rank its share with nbddp.loader(dataset, batch_size), or seed your draws with seed + rank.",
            )
    return None


def _look_of(batches: Sequence[e.TrainingBatch]) -> tuple[object, ...] | None:
    digests, losses = tuple(batch.digest for batch in batches), tuple(repr(batch.loss) for batch in batches)
    if None in digests or not (batches[-1].has_updated or differ(batch.weights for batch in batches)):
        return None
    # An input that never changes may be a grid or a graph, of which each rank fits its own part.
    return digests if differ(digests) else digests + losses


def of_file(by_rank: Mapping[int, e.Written]) -> RunWarning:
    first = by_rank[min(by_rank)]
    where = f" ({first.site.partition(': ')[0]})" if first.site else ""
    return warning(
        "same-file",
        by_rank,
        f"{name_ranks(by_rank)} each overwrite {first.path}{where}, so it may hold any one's contents, or a mix.",
        "Write it under `if rank == 0:`, or put the rank in its name. For a checkpoint, use nbddp.save.",
    )


def of_not_finite(found: Sequence[tuple[int, e.NotFinite]]) -> RunWarning:
    def order(own: e.NotFinite) -> tuple[int, bool, int]:
        # A loss that is logged before its backward pass is that pass's loss.
        return own.passes + ("loss" in (own.name or "").lower()), own.name is not None, own.step

    first = min((own for _, own in found), key=order)
    ranks = {rank for rank, own in found if order(own) == order(first) and own.name == first.name}
    what = "the loss" if first.name is None else f"the logged value {first.name!r}"
    kind = "NaN" if first.value != first.value else "infinite"
    return warning(
        "not-finite",
        ranks,
        f"{what} was first {kind} at step {first.step:,}, on {name_ranks(ranks)}.",
        "To stop before it reaches the weights and see its cause, start again from good ones with %%ddp --stop-on-nan",
    )


def code_of(finding: e.OwnFinding) -> e.Code:
    return of_own({0: finding}).code


def of_own(by_rank: Mapping[int, e.OwnFinding]) -> RunWarning:
    """The findings are of one kind, and the lowest rank's speaks for all."""
    rank, finding = min(by_rank.items())
    match finding:
        case e.RepeatedOrder():
            code: e.Code = "same-order"
            seen = f"a DistributedSampler is still at epoch {finding.epoch}, so it repeats the last epoch's order."
            advice = "Call sampler.set_epoch(epoch) before each epoch, or use nbddp.loader, which needs no such call."
        case e.StaleOptimizer():
            code, model = "stale-optimizer", finding.model or "the model"
            seen = f"{finding.label} holds none of the parameters that get gradients, so {model} does not learn."
            advice = "Make the optimizer again, from the model as it is now. Do so whenever you make the model again."
        case e.StaleModules():
            code, names = "stale-module", ", ".join(finding.names)
            reloads = "; ".join(f"importlib.reload({name})" for name in finding.names)
            seen = f"this cell uses {names}, which has been edited since the ranks imported it. They run the old code."
            advice = f"Reload it, and then repeat what takes names or objects from it: %ddp import importlib, {names}; "
            advice += reloads
        case e.StaleValues():
            code, names = "stale-value", " and ".join(f"`{name}`" for name in finding.names)
            seen = f"this cell uses {names}, which the notebook has changed since the push. The ranks have the old."
            advice = f"To send the new: %ddp_push {' '.join(finding.names)}"
        case e.Shadowed():
            code, name = "shadowed-name", finding.name
            seen = f"`{name}` is now {finding.value} on rank {rank}, so code that goes by it will go wrong."
            advice = f"Give your own variable another name, and put this one back: %ddp {name} = dist.get_{name}()"
        case _:
            assert_never(finding)
    return warning(code, by_rank, seen, advice)
