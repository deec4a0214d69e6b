"""CUDA graphs. A replay skips Python and the dispatcher, so what a graph holds is noted as it is captured.

NCCL does not finish an abort while a graph holds one of the communicator's collectives, so such graphs are dropped.
"""

import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from nbddp.errors import UsageError
from nbddp.protocol.rank import Op


@dataclass
class Captured:
    """What one graph does when it is replayed."""

    ops: list[Op] = field(default_factory=list)
    optimizers: list[weakref.ref[torch.optim.Optimizer]] = field(default_factory=list)
    is_dropped: bool = False


class Graphs:
    """Records what each CUDA graph captures, so a replay can be accounted for and the graph freed after a cut."""

    def __init__(self) -> None:
        self._captured: weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, Captured] = weakref.WeakKeyDictionary()
        self._capturing: Captured | None = None

    def capturing(self) -> Captured | None:
        """The graph that takes what this thread launches, if one does."""
        return self._capturing if self._capturing and torch.cuda.is_current_stream_capturing() else None

    def begin(self, begin: Callable[..., None], graph: torch.cuda.CUDAGraph, /, *args: Any, **kwargs: Any) -> None:
        begin(graph, *args, **kwargs)
        self._capturing = self._captured[graph] = Captured()

    def end(self, end: Callable[..., None], graph: torch.cuda.CUDAGraph) -> None:
        self._capturing = None
        end(graph)

    def to_replay(self, graph: torch.cuda.CUDAGraph) -> Captured:
        captured = self._captured.get(graph) or Captured()
        if captured.is_dropped:
            raise UsageError(
                "This CUDA graph held collectives of a process group that has been formed again since, so it was "
                "dropped. Capture it again. If torch.compile made it, call torch.compiler.reset() on every rank."
            )
        return captured

    def drop(self, groups: Collection[str]) -> int:
        """Free the graphs that hold collectives of these groups. Returns how many there were."""
        doomed = [
            (graph, captured)
            for graph, captured in self._captured.items()
            if any(op.channel.group in groups for op in captured.ops)
        ]
        for graph, captured in doomed:
            graph.reset()
            captured.is_dropped, captured.ops = True, []
        return len(doomed)
