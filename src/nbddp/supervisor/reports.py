"""The words for what went wrong. Pure functions."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from textwrap import indent
from typing import TypeVar

from nbddp.errors import NbddpError, UsageError
from nbddp.protocol.host import STORE, Exited, Located
from nbddp.protocol.rank import ANY_SOURCE, Failure, Op
from nbddp.supervisor.recovery.diagnosis import States
from nbddp.wording import at, cell_names, name_ranks, ranges, sentence

T = TypeVar("T")
E = TypeVar("E", bound=NbddpError)
_CUDA_WORDS = "CUDA (kernel )?error|device-side assert|CUDA_LAUNCH_BLOCKING"
_CAUSES = {
    "SIGKILL": "most likely by the system, for lack of memory. Try smaller batches or fewer loader workers",
    "SIGSEGV": "a crash in compiled code, such as an extension built for another version of torch",
    "SIGBUS": "most likely because /dev/shm is full. Give it more room, or use fewer loader workers",
    "SIGABRT": "compiled code gave up. gloo does so when ranks pass tensors of different sizes, "
    "which %ddp_init --check-collectives catches in time",
    "SIGILL": "compiled code that was built for another processor",
    "SIGTERM": "another process, or a scheduler, asked it to end",
}
_USUAL_RUIN = "The usual cause is a label or an index out of range, and the CPU names the exact line"


def by_ranks(values: Mapping[int, T]) -> dict[T, list[int]]:
    grouped = defaultdict(list)
    for rank, value in sorted(values.items()):
        grouped[value].append(rank)
    return grouped


def tracebacks(failures: Mapping[int, Failure]) -> str:
    """One traceback for each distinct error, under the ranks that hit it."""
    distinct = by_ranks({rank: failure.traceback for rank, failure in failures.items()})
    holders = by_ranks({rank: failure.holders for rank, failure in failures.items() if failure.holders})
    parts = [f"On {name_ranks(ranks)}:\n{text}" for text, ranks in distinct.items()]
    if lines := [f"What held most on {name_ranks(ranks)}: {text}." for text, ranks in holders.items()]:
        parts.append("\n".join([*lines, "%ddp_memory lists more."]))
    return "\n\n".join(parts)


def refusal(failures: Mapping[int, Failure]) -> UsageError:
    grouped = by_ranks({rank: failure.message for rank, failure in failures.items()})
    return UsageError("\n".join(f"On {name_ranks(ranks)}: {text}" for text, ranks in grouped.items()))


def rank_error(failures: Mapping[int, Failure]) -> str:
    kinds = by_ranks({rank: failure.name for rank, failure in failures.items()})
    return "; ".join(f"{name_ranks(r)} raised {name}" for name, r in kinds.items()) + "\n\n" + tracebacks(failures)


def in_handler(then: Exception | None) -> str:
    return f"\n\nWhile that was being handled: {then}" if then else ""


def also_handling(failures: Mapping[int, Failure]) -> str:
    if not failures:
        return ""
    return f"\n\nMeanwhile, code on {name_ranks(failures)} was handling an error.\n\n{tracebacks(failures)}"


def death(rank: int, exit: Exited) -> str:
    if exit.cause:
        return exit.cause
    cause = "os._exit, or exit() in compiled code" if exit.status >= 0 else _CAUSES.get(exit.signal_name)
    if exit.signal_name == "SIGABRT" and re.search(_CUDA_WORDS, exit.last_output):
        cause = f"its CUDA context is ruined, and torch gave up while freeing memory. {_USUAL_RUIN}"
    output = f"\nIts last output:\n{indent(exit.last_output, '  ')}" if exit.last_output else ""
    return f"Rank {rank} {exit.ending}" + (f": {cause}." if cause else ".") + f" {exit.advice}".rstrip() + output


def ruin(rank: int, failure: Failure) -> str:
    return (
        f"Rank {rank}'s CUDA context is ruined: after this error every CUDA call in its process fails, so it was "
        f"ended. {_USUAL_RUIN}.\n{failure.traceback}"
    )


def after_death(dead: Collection[int], world_size: int, recovery: bool) -> str:
    if not recovery:
        return "Without recovery it is not replaced. %ddp_pull --rank R reads a survivor; %ddp_restart starts afresh."
    fresh = f"{'Fresh ranks take' if len(dead) > 1 else 'A fresh rank takes'} the place of {name_ranks(dead)}"
    if len(dead) == world_size:
        return f"{fresh}, and they are empty: no rank survived. Run your set-up cells again."
    return (
        f"{fresh}, empty: with none of your variables. The other ranks keep theirs.\n"
        f"To train on, run your set-up cells with %%ddp --ranks {ranges(dead)} and not on all ranks. They may build "
        "and wrap the model. Then give it the survivors' weights and optimizer state: %ddp_copy"
    )


def missing_on_empty_ranks(name: str, ranks: Collection[int]) -> str:
    return (
        f"{sentence(name_ranks(ranks))} took the place of a dead rank. If {name} is the same on every rank: "
        f"%ddp_copy {name}\nIf each has its own, run the cell that makes it with %%ddp --ranks {ranges(ranks)}"
    )


def after_lost_host(dead: Collection[int]) -> str:
    return (
        f"With it went {name_ranks(dead)}. The other ranks keep their variables, but can use no collective: "
        "%ddp_pull --rank R reads one, and %ddp_restart starts afresh."
    )


def not_replaced(dead: Collection[int]) -> str:
    return (
        f"No fresh rank could take the place of {name_ranks(dead)}. The other ranks keep their variables: "
        "%ddp_pull --rank R reads one, and %ddp_restart starts afresh."
    )


def ours(error: E) -> E:
    """Mark a fault in nbddp's own machinery, for which the user is given the supervisor's log."""
    error._is_ours = True
    return error


def loss(exit: Exited) -> NbddpError:
    error = NbddpError(_lost(exit))
    return ours(error) if exit.status and not exit.cause else error


def _lost(exit: Exited) -> str:
    if exit.cause:
        return f"{exit.cause}\nThe ranks are gone, and their variables with them. %ddp_restart starts afresh."
    if exit.status == 0:
        return "The cluster was shut down during this run."
    output = f"\n{indent(exit.last_output, '  ')}" if exit.last_output else ""
    if exit.name == STORE:
        return (
            f"The cluster's store {exit.ending}, so no process group can be formed. The ranks keep their variables: "
            f"%ddp_pull what you need, then %ddp_restart{output}"
        )
    return (
        f"The cluster's {exit.name} {exit.ending}, so the ranks are out of reach. %ddp_restart starts afresh.{output}"
    )


def operation(op: Op, world_size: int) -> str:
    members = op.channel.members
    if op.channel.kind == "message":
        source = "any rank" if members[0] == ANY_SOURCE else f"rank {members[0]}"
        return f"send to rank {members[1]}" if op.name == "send" else f"recv from {source}"
    return (op.signature or op.name) + ("" if len(members) == world_size else f" of {name_ranks(members)}")


def waiting(states: States, waits: Mapping[int, tuple[Op, set[int]]], silent: Collection[int], for_s: float) -> str:
    texts = {
        r: f"for {name_ranks(late)}, in {operation(op, len(states))}{at(op.site)}" for r, (op, late) in waits.items()
    }
    lines = [f"  {name_ranks(ranks)}: waiting {text}" for text, ranks in by_ranks(texts).items()]
    late = set[int]().union(*(late for _, late in waits.values())) - waits.keys()
    doing = {
        r: "not answering: in C code or a debugger" if r in silent else "running" + at(states[r].site) for r in late
    }
    lines += [f"  {name_ranks(ranks)}: {text}" for text, ranks in by_ranks(doing).items()]
    return "\n".join(
        [f"Ranks have been waiting for {for_s:.0f} s. This is no deadlock, and nothing is interrupted.", *lines]
    )


def timed_out(states: States, overdue: Mapping[int, tuple[Op, set[int]]]) -> str:
    texts = {
        rank: f"waited {states[rank].timeouts_s[op.channel.group]:g} s for {name_ranks(late)}, "
        f"in {operation(op, len(states))}{at(op.site)}"
        for rank, (op, late) in overdue.items()
    }
    lines = [f"  {name_ranks(ranks)}: {text}" for text, ranks in by_ranks(texts).items()]
    fix = "Give the group a longer timeout=, or none: then a slow rank is waited for."
    return "\n".join(["Timed out in a collective.", *lines, fix])


def deaf(ranks: Collection[int]) -> str:
    return (
        f"{sentence(name_ranks(ranks))} cannot be released: compiled code there holds Python's lock, "
        f"most likely while it waits for the GPU.\n{offer_to_replace(ranks, recovery=True)}"
    )


NCCL_HANG = (
    "NCCL hangs here on machines whose GPUs cannot reach each other directly. Try `%env NCCL_P2P_DISABLE=1` and start "
    "again. With `%env NCCL_DEBUG=INFO` it says how far it got. On other hosts, export them with --setup."
)


def stuck(rank: int, states: States, located: Located | None, answers: bool) -> str:
    if located and located.suspended:
        return f"Rank {rank} is suspended, by SIGSTOP or a debugger."
    state = states[rank]
    if answers and state.interrupted:
        return f"Rank {rank} was interrupted, but its code runs on{at(state.site)}"
    stack = [cell_names(line) for line in re.findall("File .*", located.stack if located else "")]
    site = state.site if answers else next((line for line in stack if line.startswith("Cell")), "")
    inner = f"\n      in {stack[0]}" if stack and not stack[0].startswith("Cell") else ""
    return f"Rank {rank} is stuck in C code, which Stop cannot enter{at(site)}{inner}"


def offer_to_replace(ranks: Iterable[int], recovery: bool) -> str:
    if not recovery:
        return "Wait for it, or start afresh with %ddp_restart"
    return f"Wait for it, or replace just that rank, losing its variables only: %ddp_restart --ranks {ranges(ranks)}"


def stopped(failures: Mapping[int, Failure]) -> str:
    sites = by_ranks({rank: f.site for rank, f in failures.items() if f.kind != "error" and f.site})
    return "\n".join(
        ["Stopped. Every rank keeps its variables.", *(f"  {name_ranks(r)}: {s}" for s, r in sites.items())]
    )
