"""What holds each rank's memory, in words."""

from collections import defaultdict
from collections.abc import Iterator

from nbddp.protocol.rank import Holder, RankMemory
from nbddp.wording import count, name_ranks, sentence, size, table


class Memory(tuple[RankMemory, ...]):
    """A record for each rank. It prints, and shows in a notebook, as a list."""

    def __repr__(self) -> str:
        alike = defaultdict(list)
        for rank, own in enumerate(self):
            alike["\n".join(f"  {line}" for line in _details(own))].append(rank)
        parts = [
            "\n".join([*(f"Rank {rank} ({self[rank].device}): {_totals(self[rank])}" for rank in ranks), details])
            for details, ranks in alike.items()
        ]
        if leaking := [rank for rank, own in enumerate(self) if any(each.graphs > 1 for each in own.with_graphs)]:
            who = sentence(name_ranks(leaking))
            parts.append(f"{who}: to keep a value without its graph, store loss.item() or loss.detach().")
        return "\n\n".join(parts)

    def _repr_pretty_(self, printer: object, _cycle: bool) -> None:
        printer.text(repr(self))  # type: ignore[attr-defined]


def _totals(memory: RankMemory) -> str:
    if memory.allocated_bytes is None or memory.reserved_bytes is None:
        return f"the process holds {size(memory.resident_bytes)}. On the CPU, torch keeps no cache."
    cache = size(memory.reserved_bytes - memory.allocated_bytes)
    return (
        f"{size(memory.allocated_bytes)} in tensors, and {cache} more in torch's cache, which it uses again. "
        f"The process holds {size(memory.resident_bytes)} on the host."
    )


def _details(memory: RankMemory) -> Iterator[str]:
    yield ", ".join(f"{role} {size(nbytes)}" for role, nbytes in memory.by_role.items())
    if rows := [[own.name, _sizes(own)] for own in memory.largest if own.device_bytes or own.host_bytes]:
        yield "The largest variables, with shared storage counted once:"
        yield from (f"  {line}" for line in table(rows))
    if rows := [[own.name, _graphs(own)] for own in memory.with_graphs]:
        yield "Tensors that keep a graph alive:"
        yield from (f"  {line}" for line in table(rows))


def _sizes(holder: Holder) -> str:
    on_host = f"{size(holder.host_bytes)} on the host" if holder.host_bytes else ""
    sizes = ", and ".join(filter(None, [size(holder.device_bytes) if holder.device_bytes else "", on_host]))
    return f"over {sizes}: it has too many objects to count them all" if holder.is_partial else sizes


def _graphs(holder: Holder) -> str:
    saved = f", with {size(holder.graph_bytes)} saved for backward" if holder.graph_bytes else ""
    return count(holder.graphs, "tensor") + saved
