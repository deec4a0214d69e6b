"""Deciding from the ranks' audits how to mend each model, and what to tell the user. Pure functions."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from nbddp.protocol import ModelAudit, ModelRepair
from nbddp.wording import count, name_ranks, sentence

Audits = Mapping[int, ModelAudit]
"""Of one model, by rank."""


def used_models(by_rank: Mapping[int, Collection[ModelAudit]]) -> dict[str, Audits]:
    models: dict[str, dict[int, ModelAudit]] = defaultdict(dict)
    for rank, audits in sorted(by_rank.items()):
        for audit in audits:
            models[audit.key][rank] = audit
    return {key: audits for key, audits in sorted(models.items()) if any(audit.used for audit in audits.values())}


def plan(audits: Audits, regrouped: bool, raised: Collection[int] = ()) -> tuple[ModelRepair, list[str]]:
    """``regrouped`` says whether a process group had to be formed again."""
    each = list(audits.values())
    tainted = [rank for rank, audit in audits.items() if audit.tainted]
    if each[0].kind == "decentralized":
        return _plan_decentralized(audits, tainted)
    trained = any(audit.trained for audit in each)
    # A model that is at the same point everywhere is left alone: the next cell may go on with its backward pass.
    in_step = len({(audit.forwards, audit.steps, audit.mid_step) for audit in each}) == 1
    reset = trained and (regrouped or not in_step or any(audit.mid_backward for audit in each))
    clear = any(audit.gradients_changed and audit.trained for audit in each)
    source, targets, notices = _realign(audits, tainted, raised) if trained else (None, (), [])
    if clear and any(audit.mid_step and audit.gradients_changed and not audit.steps for audit in each) and not notices:
        notices.append(f"The gradients of {each[0].label} were cleared, since its step was cut short.")
    repair = ModelRepair(
        key=each[0].key,
        reset=reset,
        clear_gradients=clear,
        # Until its buckets have settled, a reset could leave the ranks with different ones, and that aborts gloo.
        rebuild_reducer=reset and {audit.buckets for audit in each} not in ({(True, True)}, {(True, False)}),
        sync_buffers=len({audit.syncs_buffers for audit in each}) > 1,
        source=source,
        targets=targets,
    )
    return repair, notices


def _plan_decentralized(audits: Audits, tainted: Collection[int]) -> tuple[ModelRepair, list[str]]:
    """Replicas differ on purpose, so each stays as it is. Only the step must agree: it decides who meets whom."""
    first, step = next(iter(audits.values())), max(audit.schedule for audit in audits.values())
    notices = []
    if behind := [rank for rank, audit in audits.items() if audit.schedule < step or audit.mid_backward]:
        notices.append(
            f"The step of {first.label} was cut short on {name_ranks(behind)}. Each rank keeps its own replica, "
            f"and all go on from step {step:,}."
        )
    if doubtful := [rank for rank, audit in audits.items() if audit.torn or rank in tainted]:
        notices.append(_cannot_mend(audits, doubtful))
    clear = any(audit.gradients_changed or audit.mid_backward for audit in audits.values())
    return ModelRepair(first.key, reset=True, clear_gradients=clear, step=step), notices


def _realign(
    audits: Audits, tainted: Collection[int], raised: Collection[int]
) -> tuple[int | None, tuple[int, ...], list[str]]:
    # The rank that is furthest behind has completed all its collectives, and its step is the one to repeat.
    def merit(rank: int) -> tuple[int, ...]:
        audit = audits[rank]
        return rank in tainted, audit.torn, audit.steps, -audit.schedule, audit.forwards, rank not in raised, rank

    source = min(audits, key=merit)
    best, label = audits[source], audits[source].label
    kinds = {audit.kind for audit in audits.values()}
    doubtful = [rank for rank, audit in audits.items() if audit.torn or rank in tainted]
    uneven = len({audit.steps for audit in audits.values()}) > 1
    if kinds != {"replicated"}:
        if doubtful or (uneven and "sharded" in kinds):
            return None, (), [_cannot_mend(audits, doubtful)]
        return None, (), []
    targets = tuple(r for r, audit in audits.items() if r != source and (r in doubtful or _differs(audit, best)))
    if source in doubtful:
        return source, targets, [_cannot_mend(audits, doubtful)]
    if not targets:
        return None, (), []
    notices = [
        f"The replicas of {label} had come apart, so {name_ranks(targets)} took the parameters and optimizer state "
        f"of rank {source}" + (f", after {count(best.steps, 'step')} of this run." if best.steps else ".")
    ]
    if best.sharded_optimizer:
        notices[0] = notices[0].replace(" and optimizer state", "")
        notices.append("Its optimizer is sharded, so its state cannot be mended, and may be a step off on some ranks.")
    if best.other_parameters:
        notices.append("Its optimizer also holds parameters that DDP does not replicate. Those may be a step apart.")
    if tainted:
        notices.append(f"Its buffers on {name_ranks(tainted)} are suspect: the GPU went on from an aborted collective.")
    return source, targets, notices


def _differs(one: ModelAudit, other: ModelAudit) -> bool:
    return one.steps != other.steps or any(other.digests.get(part, own) != own for part, own in one.digests.items())


def _cannot_mend(audits: Audits, doubtful: Collection[int]) -> str:
    label = next(iter(audits.values())).label
    if torn := [rank for rank in doubtful if audits[rank].torn]:
        why = f"its optimizer raised in the middle of an update on {name_ranks(torn)}"
    elif doubtful:
        why = f"an update on {name_ranks(doubtful)} may have used the gradients of an aborted collective"
    else:
        least = min(audit.steps for audit in audits.values())
        why = f"the shards on {name_ranks(r for r, a in audits.items() if a.steps > least)} are a step ahead"
    return sentence(f"the weights of {label} are suspect and cannot be mended: {why}. Load a checkpoint to be sure.")
