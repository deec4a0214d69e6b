"""What a script from ``nbddp export`` imports. Users keep those scripts, so these names and arguments stay."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from nbddp.cli.printed_metrics import PrintingSink
from nbddp.protocol.rank import Payload
from nbddp.rank.patches import batchnorm
from nbddp.rank.patches.launchers import Launchers
from nbddp.rank.patches.scripts import AdoptedGroup
from nbddp.rank.shell.unwrapping import NeedsAllRanks, Unwrapper
from nbddp.rank.shell.variables import weights_of
from nbddp.train import coordination, randomness, sink
from nbddp.train.entries import ModelEntry
from nbddp.train.world import ensure_group, own_device, own_rank, world_size
from nbddp.transfer.pickling import pack, unpack
from nbddp.transfer.scattering import shares

_Packed = tuple[bytes, list[bytearray]]
_adopted: AdoptedGroup | None = None


def join(device: str = "auto", threads: int | None = None) -> tuple[int, int, int, torch.device]:
    """Join the other ranks, or stand alone. Returns rank, local rank, world size and device."""
    if device == "cpu" and not dist.is_initialized():
        os.environ["NBDDP_DEVICE"] = "cpu"
    if threads is not None:
        torch.set_num_threads(threads)
    ensure_group()
    if type(sink.current) is sink.LoggerSink:  # else this is one of nbddp's own ranks
        _equip_like_a_rank()
    return own_rank(), int(os.environ.get("LOCAL_RANK", 0)), world_size(), own_device()


def leave() -> None:
    """The end of the script."""
    if _adopted:
        _adopted.destroy_for_good()


def write_file(path: str, text: str, append: bool = False) -> None:
    """``%%writefile``: once, and then on each other host that does not share the file."""
    file = Path(path).expanduser()
    file.parent.mkdir(parents=True, exist_ok=True)  # the notebook's !mkdir has been left out
    if own_rank() == 0:
        with open(file, "a" if append else "w", encoding="utf-8") as opened:
            opened.write(text)
    whole = coordination.from_each(file.read_bytes() if own_rank() == 0 else b"")[0]
    if int(os.environ.get("LOCAL_RANK", 0)) == 0 and not (file.exists() and file.read_bytes() == whole):
        file.write_bytes(whole)
    dist.barrier()
    importlib.invalidate_caches()


def _equip_like_a_rank() -> None:
    global _adopted
    sink.current, _adopted = PrintingSink(own_rank()), AdoptedGroup()
    Launchers(_adopted, resizing="run torchrun with --nproc-per-node")
    if "" not in sys.path:  # the notebook's helpers are where it works, and the script may be elsewhere
        sys.path.append("")
    if own_device().type == "cpu":
        os.environ["ACCELERATE_USE_CPU"] = "true"  # or each rank's Accelerator() believes that it is alone
        batchnorm.allow_on_cpu()


class Notebook:
    """The notebook's own variables and random state, kept apart from the rank's as they were in Jupyter."""

    def __init__(self, script: dict[str, Any]) -> None:
        self._script = script
        self._variables = {name: value for name, value in script.items() if name.startswith("__")}
        self._random = randomness.capture(gpu=False)
        self._brought_along: dict[str, Any] = {}
        self._folder: str | None = None
        self._env: dict[str, str] = {}

    @contextlib.contextmanager
    def cell(self, apart: bool = False) -> Iterator[None]:
        """Inside, the script's globals are the notebook's. With ``apart``, so are the folder and the environment."""
        ranks_own = self._swap(self._variables)
        try:
            with randomness.preserved(gpu=False), self._surroundings() if apart else contextlib.nullcontext():
                randomness.restore(self._random)
                yield
                self._random = randomness.capture(gpu=False)
        finally:
            self._variables = self._swap(ranks_own)

    def push(
        self, *names: str, ranks: Sequence[int] | None = None, scatter: bool = False, weights: bool = False
    ) -> None:
        """``%ddp_push``: copy rank 0's notebook variables to the ranks."""
        chosen = sorted(range(world_size()) if ranks is None else ranks)
        payloads: list[Any] = []
        if own_rank() == 0:
            with self.cell():
                by_rank = _to_push(self._own(names), chosen, scatter)
            payloads = [by_rank.get(rank) for rank in range(world_size())]
        received: list[Any] = [None]
        dist.scatter_object_list(received, payloads or None, src=0)
        if received[0] is not None and weights:
            for name, value in _unpacked(received[0])[0].items():
                ModelEntry(self._script[name]).restore(weights_of(name, value))
        elif received[0] is not None:
            self._receive(*_unpacked(received[0]))

    def pull(self, *names: str, rank: int | None = 0, into: Sequence[str] | None = None) -> None:
        """``%ddp_pull``: copy one rank's variables to the notebook, or with ``rank=None`` all ranks', as lists.

        They may be expressions, if ``into`` has a name for each.
        """
        sends, payload, has_shards = rank in (None, own_rank()), None, False
        try:
            payload = _packed(self._own(names), reducer=Unwrapper(together=False)) if sends else None
        except NeedsAllRanks:
            has_shards = True
        if any(coordination.from_each(has_shards)):
            payload = _packed(self._own(names), reducer=Unwrapper(together=True, keep=sends))
        payloads = coordination.to_first(payload if sends else None)
        by_rank = [_unpacked(payload)[0] for payload in payloads if payload is not None]
        for name, target in zip(names, into or names, strict=True) if own_rank() == 0 else ():
            self._variables[target] = [values[name] for values in by_rank] if rank is None else by_rank[0][name]

    @contextlib.contextmanager
    def _surroundings(self) -> Iterator[None]:
        env = dict(os.environ)
        with contextlib.chdir(self._folder or os.curdir):
            os.environ.update(self._env)
            entered_in = os.getcwd()
            try:
                yield
            finally:
                self._folder = self._folder if os.getcwd() == entered_in else os.getcwd()
                self._env = dict(os.environ.items() - env.items())
                for name in os.environ.keys() - env.keys():
                    del os.environ[name]
                os.environ.update(env)

    def _own(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: self._script[name] if name.isidentifier() else eval(name, self._script) for name in names}

    def _receive(self, values: dict[str, Any], used: dict[str, Any]) -> None:
        """What a pushed function uses comes along, unless the rank has made its own of that name."""
        for name, value in used.items():
            if name not in self._script or self._script[name] is self._brought_along.get(name, self):
                self._script[name] = self._brought_along[name] = value
        self._script.update(values)

    def _swap(self, incoming: dict[str, Any]) -> dict[str, Any]:
        outgoing = dict(self._script)
        self._script.update(incoming)
        for name in outgoing.keys() - incoming.keys():
            del self._script[name]
        return outgoing


def _to_push(values: dict[str, Any], ranks: list[int], scatter: bool) -> dict[int, _Packed]:
    if not scatter:
        return dict.fromkeys(ranks, _packed(values, rehome=True))
    split = {name: shares(name, value, len(ranks)) for name, value in values.items()}
    return {rank: _packed({n: s[at] for n, s in split.items()}, rehome=True) for at, rank in enumerate(ranks)}


def _packed(values: dict[str, Any], **options: Any) -> _Packed:
    """As plain bytes, since torch's collectives pickle with a protocol that has no buffers."""
    payload = pack(values, **options)
    return bytes(payload.data), [bytearray(buffer) for buffer in payload.buffers]


def _unpacked(packed: _Packed) -> tuple[dict[str, Any], dict[str, Any]]:
    return unpack(Payload(packed[0], tuple(packed[1])))
