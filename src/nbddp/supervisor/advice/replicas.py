"""``replicas-differ`` and ``not-wrapped``. Pure functions of the ranks' evidence."""

from collections.abc import Mapping

from nbddp.protocol.evidence import EARLY_STEPS, PATIENT_STEPS, Replica, Unwrapped
from nbddp.results.warnings import RunWarning
from nbddp.supervisor.advice.phrases import against, camps, differ, warning
from nbddp.wording import count, name_ranks

Replicas = Mapping[int, Replica]
"""Of one model at one moment, by rank."""

_WRAP = "model = nbddp.parallelize(model)"
_BROADCAST = "for p in model.parameters(): dist.broadcast(p.data, {})"


def reason(replicas: Replicas) -> tuple[str, str] | None:
    """Why the next update will differ, if the optimizers' own state shows that, and what to change."""
    if differ((rates := {rank: replica.rates for rank, replica in replicas.items()}).values()):
        one, other = (camp[0] for camp in camps(rates)[:2])
        own, theirs = next(((a, b) for a, b in zip(rates[one], rates[other], strict=False) if a != b), (0, 0))
        return (
            f"the learning rate is {own:g} on rank {one} and {theirs:g} on rank {other}",
            "Set the rate and step the scheduler on every rank, and give ReduceLROnPlateau nbddp.mean of its metric.",
        )
    if any(replica.unreduced or replica.is_bypassed for replica in replicas.values()):
        return None
    if any(replica.steps_unsynced for replica in replicas.values()):
        return (
            "the last backward pass before the update is inside no_sync, so its gradients are not averaged",
            "Use no_sync for every batch of a step but the last.",
        )
    changes = {rank: replica.gradient_changes for rank, replica in replicas.items()}
    if differ(replica.gradients for replica in replicas.values()) or differ(changes.values()):
        busier = [rank for rank in changes if changes[rank] > min(changes.values())]
        where = f"on {name_ranks(busier)} only" if busier else "differently on each rank"
        return (
            f"the gradients are changed after backward, as by clipping, {where}",
            "Clip on every rank, outside any `if rank == 0:`, and with the same limit.",
        )
    if differ(replica.optimizer_state for replica in replicas.values()):
        if any(replica.has_joined for replica in replicas.values()):
            return (
                "a rank that waits in join() skips optimizer steps, so its momentum falls behind",
                "Give the ranks equally many batches, as nbddp.loader and DistributedSampler do, and leave out join().",
            )
        if not differ(tuple(replica.digests.items()) for replica in replicas.values()):  # else it may be the effect
            return "the optimizers' states differ", "Make the optimizer, and load its state, alike on every rank."
    return None


def of_replicas(replicas: Replicas, known: tuple[str, str] | None, was_equal: bool) -> RunWarning | None:
    """``known`` is the first ``reason`` that this model has shown in the run."""
    source, first = min(replicas.items())
    common = [name for name in first.digests if all(name in replica.digests for replica in replicas.values())]
    differing = [name for name in common if differ(replica.digests[name] for replica in replicas.values())]
    if not differing:
        return None
    name, each = differing[0], replicas.values()
    if any(name in replica.unreduced for replica in each):
        why = "it was unfrozen or added after wrapping, so DDP does not average its gradients"
        advice = f"Unfreeze it before the model is wrapped. Or wrap again, and then make a new optimizer: {_WRAP}"
    elif any(replica.is_bypassed for replica in each):
        if any(replica.is_averaged for replica in each) or not (first.is_last or (first.step or 0) >= EARLY_STEPS):
            return None  # local SGD may be written so
        why = "the forward pass goes around the wrapper, so no gradients are averaged"
        advice = "In training, call the wrapper itself: model(x), not model.module(x) or the module that you wrapped."
    elif any(replica.has_own_hook for replica in each):
        return None
    elif first.step == 0 and not was_equal and not any(replica.has_joined for replica in each):
        why = "it did so before this cell's first update"
        advice = f"Load and change weights on all ranks. To go on from rank {source}'s: {_BROADCAST.format(source)}"
    elif known:
        why, advice = known
    else:
        why = "something has changed it on some ranks only"
        advice = f"Load and change weights on all ranks. To go on from rank {source}'s: {_BROADCAST.format(source)}"
    digests = {rank: replica.digests[name] for rank, replica in replicas.items()}
    when = "at the end of the cell" if first.step is None else f"after {count(first.step, 'step')}"
    more = f" and {count(len(differing) - 1, 'other parameter')} differ" if differing[1:] else " differs"
    seen = f"in {first.label}, `{name}`{more} {when}, {against(digests)}: {why}."
    return warning("replicas-differ", replicas, seen, advice)


def of_unwrapped(by_rank: Mapping[int, Unwrapped]) -> RunWarning | None:
    """Every rank of the cluster has stepped these."""
    each, first = list(by_rank.values()), by_rank[min(by_rank)]
    if differ(tuple(own.sizes) for own in each) or differ(own.rates for own in each):
        return None  # the stages of a pipeline, or a search that tries a rate on each rank
    places = range(len(first.sizes))
    moved = [place for place in places if any(own.first[place] != own.stepped[place] for own in each)]
    is_alive = all(own.now is not None for own in each)
    apart = [p for p in moved if differ((own.now if is_alive and own.now else own.stepped)[p] for own in each)]
    if not moved or any(own.is_rewritten for own in each):
        return None
    is_carried, is_scalar = any(own.is_carried for own in each), max(first.sizes) == 1
    began_apart = [place for place in apart if differ(own.first[place] for own in each)]
    if is_carried and began_apart and first.gradients and not differ(own.gradients for own in each):
        seen = (
            f"{first.names[began_apart[0]]} gets the same gradients on all ranks, but began with other values on each."
        )
        return warning("replicas-differ", by_rank, seen, f"Begin from rank 0's: {_BROADCAST.format(0)}")
    if not all(own.is_last or own.steps >= PATIENT_STEPS for own in each):
        return None
    if not apart and (is_carried or first.is_beside_wrapper):
        return None
    if not is_scalar and (is_carried or any(own.exchanges_each_step for own in each)):
        return None  # one number in a collective is likelier a loss than a parameter, and it cannot be a shard
    name, others = first.names[(apart or moved)[0]], len(moved) - 1
    what = f"{name} and {count(others, 'other parameter')}" if others else name
    seen = (
        f"every rank has updated {what} for {count(first.steps, 'step')}, and nothing synchronizes the ranks' copies."
    )
    if first.is_beside_wrapper:
        advice = "Make it a part of the model before you wrap that, and use it in its forward method."
    else:
        advice = f"To train one model together, wrap it, and then make a new optimizer: {_WRAP}"
    return warning("not-wrapped", by_rank, seen, advice)
