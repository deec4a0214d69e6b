"""What the user's own collectives carry. That tells hand-written parallelism from ranks that train alone."""

import functools
import re
from typing import NamedTuple

from nbddp import _torch
from nbddp.protocol.rank import Op

_NOT_THE_USERS = (
    "(torch/nn/",
    "(torch/distributed/fsdp/_fully_shard/",
    "(torch/distributed/utils.py",
    "(nbddp/decentralized/",
    "(nbddp/train/batchnorm.py",
    "(nbddp/train/job/",
)
_FEWEST_ACTIVATIONS = 4
"""Fewer numbers are likelier a loss and its counts."""
_MOST_SIZES = 1000


class _Load(NamedTuple):
    """What one operation carries."""

    numbers: int
    pickled_bytes: int
    reroutes: bool
    """Each rank gets something else, as between the stages of a pipeline or the parts of a sequence."""


class Traffic:
    """The ``Ledger`` tells it of each operation in a run. It leaves out those of wrappers."""

    def __init__(self) -> None:
        self.has_wrapper = False
        self.operations = self.exchanges = self.reroutings = 0
        """Counts of all; of those that could carry activations; of those among them that reroute."""
        self._sizes: set[int] = set()
        self._most_pickled_bytes = 0

    def note(self, op: Op) -> None:
        if self.has_wrapper and _torch.current_backward() != -1:
            return
        if (load := _load_of(op.name, op.signature, op.site)) is None:
            return
        self.operations += 1
        self.exchanges += load.reroutes or load.numbers >= _FEWEST_ACTIVATIONS
        self.reroutings += load.reroutes
        self._most_pickled_bytes = max(self._most_pickled_bytes, load.pickled_bytes)
        if len(self._sizes) < _MOST_SIZES:
            self._sizes.add(load.numbers)

    def may_carry(self, sizes: list[int]) -> bool:
        """Whether parameters of these sizes, or their gradients, have gone through: one by one, flat or pickled."""
        is_pickled = self._most_pickled_bytes >= 4 * sum(sizes) > 4
        return bool((sizes and {max(sizes), sum(sizes)} & self._sizes) or self.reroutings) or is_pickled


@functools.lru_cache(maxsize=1024)
def _load_of(name: str, signature: str, site: str) -> _Load | None:
    if name in ("barrier", "monitored_barrier", "new_group") or any(part in site for part in _NOT_THE_USERS):
        return None
    kind, size = (re.findall(r"(\w+)\[([0-9, ]*)\]", signature) or [("", "0")])[0]
    elements = functools.reduce(int.__mul__, map(int, re.findall("[0-9]+", size)), 1)
    combines = name != "broadcast"  # which makes ranks equal once, and leaves them to drift apart
    return _Load(
        elements if combines and "float" in kind else 0,
        elements if combines and kind == "uint8" else 0,
        name in ("send", "recv") or name.startswith("all_to_all"),
    )
