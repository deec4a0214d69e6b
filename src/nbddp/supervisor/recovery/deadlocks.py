"""The words for a deadlock, with the advice that fits the evidence. Pure functions."""

import re
from collections.abc import Collection

from nbddp.protocol.rank import ANY_SOURCE, Op
from nbddp.supervisor.recovery.diagnosis import Finding, States
from nbddp.supervisor.reports import by_ranks, operation
from nbddp.wording import at, name_ranks, sentence

_EVEN_BATCHES = "nbddp.loader and DistributedSampler give each rank the same number."
_DECENTRALIZED = "(nbddp/decentralized/exchange.py"


def report(finding: Finding, states: States, chosen: Collection[int], done: Collection[int]) -> str:
    """``chosen`` ranks were given the run, and ``done`` ones have reached its end."""
    lines = {}
    for rank, state in states.items():
        if op := finding.ops.get(rank) or state.waiting:
            what = operation(op, len(states))
            left = f"issued {what}, and then left the cell"
            lines[rank] = (left if rank in done else f"waiting in {what}") + at(op.site)
        elif rank not in chosen:
            lines[rank] = "did not run this cell"
        elif rank in done:
            last = state.recent[-1] if state.recent else None
            lines[rank] = "left the cell" + (f", having last issued {last.name}{at(last.site)}" if last else "")
        else:
            lines[rank] = "running" + at(state.site)
    headline, fix = _explain(finding, states, chosen)
    table = "\n".join(f"  {name_ranks(ranks)}: {line}" for line, ranks in by_ranks(lines).items())
    return f"{headline}\n{table}\n{fix}"


def _explain(finding: Finding, states: States, chosen: Collection[int]) -> tuple[str, str]:
    ops = {rank: op for rank, op in finding.ops.items() if op}
    if len(chosen) == len(states) and any(_DECENTRALIZED in op.site for op in ops.values()):
        return (
            "The ranks of a decentralized model have not taken equally many steps, so one waits for a neighbour.",
            f"Every backward pass is a step, so their numbers of batches must be the same. {_EVEN_BATCHES}",
        )
    if finding.cause == "mismatch":
        fix = "All ranks must issue the same collectives in the same order, with the same shapes and dtypes."
        if len({op.site for op in ops.values()}) > 1 and any(_all_have_passed(op, states) for op in ops.values()):
            fix = (
                "One rank has left a loop's usual path. Look for a condition around its line, such as `if rank == 0:`. "
                f"If there is none, it is past the loop, and the numbers of batches differ. {_EVEN_BATCHES}"
            )
        return (
            "The ranks issued different collectives at the same point.",
            f"{fix} If these ran, their results are wrong; %ddp_init --check-collectives stops a mismatch in time.",
        )
    if finding.cause == "cycle":
        return (
            "The ranks wait for each other, so none can go on.",
            "Issue collectives in the same order on every rank. Where two ranks exchange tensors, let one send first "
            "and the other receive first, or use isend and irecv.",
        )
    headline = f"{sentence(name_ranks(finding.ops))} issued an operation that another rank can no longer join."
    if any(member not in chosen for op in ops.values() for member in op.channel.members if member != ANY_SOURCE):
        if all(states[rank].is_newcomer for rank in chosen):
            return headline, (
                "Do not run this cell on all ranks to get past that: it would make the survivors' variables afresh. "
                "What it made above that line is kept. Run any lines below it that you need here, and then: %ddp_copy"
            )
        return headline, (
            "A collective needs every rank of its group: run this cell without --ranks. "
            "To use a DDP model on one rank alone, call model.module."
        )
    if any(re.search(r"\b(spawn|start_processes|notebook_launcher)\(", op.site) for op in ops.values()):
        return headline, "A launcher calls its function once on each rank, so every rank must come to that line."
    if ops and all(op.channel.kind == "message" for op in ops.values()):
        return headline, "Every send needs a recv with the same tag, in the same cell."
    if any(_all_have_passed(op, states) for op in ops.values()):
        cause = "Every rank has been through that line, but not equally often, so their numbers of batches differ."
        return headline, f"{cause} {_EVEN_BATCHES}"
    return headline, (
        "The other ranks did not come to that line. Look for a condition around it, such as `if rank == 0:`, or a loop "
        "that is empty on them. To use a DDP model on one rank alone, call model.module."
    )


def _all_have_passed(op: Op, states: States) -> bool:
    """Whether each member has lately issued an operation from the same line, before this one."""
    line = op.site.partition("\n")[0]
    return all(
        any(other.site.partition("\n")[0] == line and other.number < op.number for other in states[member].recent)
        for member in op.channel.members
        if member in states
    )
