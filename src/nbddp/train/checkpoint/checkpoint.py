"""``save`` and ``load``. The format is in docs/checkpoints.md."""

import contextlib
import io
import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from nbddp.audits import ModelKind
from nbddp.errors import CheckpointError, DamagedCheckpointError, UsageError
from nbddp.train import coordination, randomness
from nbddp.train.adapters import Adapter, adapters_in
from nbddp.train.checkpoint import hosts, shards, storage, values
from nbddp.train.checkpoint.storage import HEADER
from nbddp.train.entries import Entry, ModelEntry, entry_for
from nbddp.train.world import own_device, own_rank, world_size
from nbddp.wording import count

PathLike = str | os.PathLike[str]


def save(path: PathLike, state: Mapping[str, Any]) -> None:
    """Write a dict of models, optimizers, schedulers, scalers, loaders and plain values. All ranks must call it.

    Each rank's random state goes along. The file appears whole or not at all, and is there when any rank returns.
    """
    file, entries = _path("save", path), _entries("save", state)
    # In a handler of Stop, the ranks are repaired at this first collective, and so before their state is read.
    hosts.refuse_other_paths(path)
    for adapter in itertools.chain(*_decentralized(entries).values()):
        adapter.model.engine.refuse_other_steps()  # such a checkpoint could not be resumed
    sharded: dict[str, torch.Tensor] = {}
    live = {name: entries[name].state() if name in entries else value for name, value in state.items()}
    encoded = coordination.on_each(lambda: {name: values.encode(value, name, sharded) for name, value in live.items()})
    own = _own_part(encoded, entries)
    coordination.on_first(lambda: _make_room(file))
    folder = shards.write(file, sharded) if sharded else None
    parts = coordination.to_first(_as_bytes(own))
    coordination.on_first(lambda: storage.write(file, values.on_cpu(encoded, {}) | _header(entries, parts), folder))


def load(path: PathLike, state: Mapping[str, Any], *, missing_ok: bool = False) -> dict[str, Any]:
    """Restore the objects in ``state`` in place, and the random state. Returns the checkpoint's plain values.

    All ranks must call it. ``state`` may name fewer objects than were saved. With ``missing_ok``, it returns an
    empty dict if there is no file.
    """
    entries, file = _entries("load", state), _path("load", path)
    if not hosts.is_on_first(str(file), os.path.exists(file)):
        coordination.on_first(lambda: _refuse_unreadable(file))
        if missing_ok:
            return {}
    checkpoint = Checkpoint(file)
    checkpoint.resume(entries)
    return checkpoint.plain_values()


def _path(call: str, path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"{call} takes the path first, not a {type(path).__name__}. Try {call}('last.pt', state).")
    return storage.followed(Path(path).expanduser())


def _refuse_unreadable(file: Path) -> None:
    """``exists`` also says no where it may not look, and to start afresh there would throw a run away."""
    try:
        file.stat()
    except FileNotFoundError:
        pass
    except OSError as error:
        raise CheckpointError(f"{file} cannot be looked for: {error.strerror}. Nothing was loaded.") from None


def _entries(call: str, state: Mapping[str, Any]) -> dict[str, Entry]:
    if not isinstance(state, Mapping):
        raise UsageError(f"{call} takes a dict, not a {type(state).__name__}. Try {call}(path, {{'model': model}}).")
    for name in state:
        if not isinstance(name, str) or name == HEADER:
            raise UsageError(f"{call}: {name!r} cannot name an entry. Use any text but {HEADER!r}.")
    return {name: entry for name, value in state.items() if (entry := entry_for(name, value))}


def _make_room(file: Path) -> None:
    if file.is_dir():
        raise CheckpointError(f"{file} is a folder, and a checkpoint is a file. Try {file / 'last.pt'}")
    file.parent.mkdir(parents=True, exist_ok=True)


def _header(entries: Mapping[str, Entry], parts: list[bytes]) -> dict[str, Any]:
    header = {
        "format": storage.FORMAT,
        "torch": str(torch.__version__),
        "device": own_device().type,
        "objects": list(entries),
        "kinds": {name: kind for name, entry in entries.items() if (kind := entry.kind())},
        "ranks": [torch.load(io.BytesIO(part), map_location="cpu", weights_only=True) for part in parts],
    }
    return {HEADER: header}


def _as_bytes(part: dict[str, Any]) -> bytes:
    torch.save(part, buffer := io.BytesIO())
    return buffer.getvalue()


def _own_part(encoded: dict[str, Any], entries: Mapping[str, Entry]) -> dict[str, Any]:
    """What this rank has that rank 0 has not: random state always, and BatchNorm's statistics as a rule."""
    pieces: dict[tuple[str, str | None], Any] = {}
    for name, value in encoded.items():
        if isinstance(entries.get(name), ModelEntry):
            pieces |= {(name, key): item for key, item in value.items()}
        elif name not in entries or not entries[name].is_shared:
            pieces[name, None] = value
    digests = {where: values.digest(value) for where, value in pieces.items()} if world_size() > 1 else {}
    first = coordination.on_first(lambda: digests)
    part = {
        "random": values.encode(randomness.capture(), "the random state", {}),
        "differs": [(*where, pieces[where]) for where in digests if digests[where] != first.get(where)],
        "ddp": {name: [ddp.state() for ddp in models] for name, models in _wrappers(entries, "replicated").items()},
    }
    if training := {name: [m.state() for m in ms] for name, ms in _decentralized(entries).items()}:
        part["decentralized"] = coordination.on_each(lambda: values.encode(training, "training_state_dict()", {}))
    return part


def _wrappers(entries: Mapping[str, Entry], kind: ModelKind) -> dict[str, list[Adapter]]:
    return {name: adapters_in(entry.target, kind) for name, entry in entries.items() if isinstance(entry, ModelEntry)}


def _decentralized(entries: Mapping[str, Entry]) -> dict[str, list[Adapter]]:
    return {name: found for name, found in _wrappers(entries, "decentralized").items() if found}


class Checkpoint:
    """A checkpoint that has been checked and read. Every method is for all ranks together."""

    def __init__(self, path: Path) -> None:
        path = self._path = storage.followed(path)
        coordination.on_first(lambda: storage.verify_file(path))
        copy = hosts.fetch(path)
        self._contents = coordination.on_each(lambda: storage.read(path, copy))
        self._header = self._contents.pop(HEADER)
        if "shards" in self._header:
            coordination.on_first(lambda: storage.verify_shards(path, self._header["shards"]))
            coordination.on_each(lambda: None if copy is None else self._verify_own_hosts_shards())
        self._same_ranks = len(self._header["ranks"]) == world_size()
        for name, key, value in self._header["ranks"][own_rank()]["differs"] if self._same_ranks else ():
            holder = self._contents if key is None else self._contents[name]
            holder[name if key is None else key] = value

    def _verify_own_hosts_shards(self) -> None:
        try:
            storage.verify_shards(self._path, self._header["shards"])
        except DamagedCheckpointError:  # on rank 0 it is whole, so an earlier one is no way out
            raise CheckpointError(
                f"Each rank reads its own shards of {self._path}, and rank {own_rank()} does not see those that rank 0 "
                f"sees. Nothing was loaded. Copy {self._header['shards']['folder']} to every host, or use a file "
                "system that all share."
            ) from None

    @property
    def objects(self) -> list[str]:
        """The names that are restored in place."""
        return list(self._header["objects"])

    def plain_values(self) -> dict[str, Any]:
        return self._decode([name for name in self._contents if name not in self.objects], {})

    def restore(self, entries: Mapping[str, Entry]) -> None:
        if missing := [name for name in entries if name not in self._contents]:
            raise CheckpointError(
                f"{self._path} has no {', '.join(missing)}. It has {', '.join(self._contents)}. Nothing was loaded."
            )
        saved = self._decode(list(entries), {k: v for name, e in entries.items() for k, v in e.layouts(name).items()})
        coordination.on_each(lambda: self._check_fit(entries, saved))
        undos = {name: undo for name, entry in entries.items() if (undo := entry.undoing())}
        try:
            coordination.on_each(lambda: self._restore_each({name: entries[name] for name in undos}, saved))
        except CheckpointError:
            for undo in undos.values():
                with contextlib.suppress(Exception):  # the one that failed may fail again
                    undo()
            raise
        for name in (name for name in entries if name not in undos):
            entries[name].restore(saved[name])

    def _restore_each(self, entries: Mapping[str, Entry], saved: dict[str, Any]) -> None:
        for name, entry in entries.items():
            try:
                entry.restore(saved[name])
            except Exception as error:  # it is the object's own code
                self._refuse(name, f"loading it raised {type(error).__name__}: {error}")

    def resume(self, entries: Mapping[str, Entry]) -> None:
        """``restore``, and with it all else that an unbroken run would have."""
        own = self._header["ranks"][own_rank() if self._same_ranks else 0].get("decentralized", {})
        training = {
            name: list(zip(models, self._decoded(own[name]), strict=False))
            for name, models in _decentralized(entries).items()
            if name in own
        }
        if training:
            coordination.on_each(lambda: self._check_training_fits(training))
        self.restore(entries)
        for pairs in training.values():
            for model, saved in pairs:
                model.restore(saved)
        for name in sorted(_decentralized(entries).keys() - training.keys()):
            coordination.warn(
                f"{self._path} has only the weights of {name}, so its optimizers and schedule are as they were."
            )
        self._restore_run(entries)

    def _restore_run(self, entries: Mapping[str, Entry]) -> None:
        """Restore what else decides the numbers to come, and say so if that is not possible."""
        ranks = self._header["ranks"]
        if own_rank() < len(ranks):
            randomness.restore(self._decoded(ranks[own_rank()]["random"]))
        else:
            randomness.seed(f"{values.digest(ranks[0]['random']).hex()} {own_rank()}", gpu=True)
        for name, models in _wrappers(entries, "replicated").items() if self._same_ranks else ():
            for model, saved in zip(models, ranks[own_rank()]["ddp"].get(name, ()), strict=False):
                model.restore(saved)
        for difference in self._differences():
            coordination.warn(f"{self._path} was saved {difference}")

    def _differences(self) -> list[str]:
        header, found = self._header, []
        if not self._same_ranks:
            found.append(
                f"by {count(len(header['ranks']), 'rank')}, and is loaded by {world_size()}. Every rank takes rank 0's "
                "state, and no sample is skipped, but batches and dropout will differ from an unbroken run's."
            )
        if header["device"] != own_device().type:
            found.append(
                f"on {header['device']}, and is loaded on {own_device().type}. The state is exact, but dropout and "
                "rounding will differ from an unbroken run's."
            )
        return found

    def _check_fit(self, entries: Mapping[str, Entry], saved: dict[str, Any]) -> None:
        for name, entry in entries.items():
            then, now = self._header.get("kinds", {}).get(name), entry.kind()
            if then and now and then != now:
                self._refuse(name, f"it was another kind ({then}, and now {now})")
            self._refuse(name, entry.misfit(saved[name]))

    def _check_training_fits(self, training: Mapping[str, list[tuple[Adapter, Any]]]) -> None:
        for name, pairs in training.items():
            for model, saved in pairs:
                self._refuse(name, model.misfit(saved))

    def _refuse(self, name: str, problem: str | None) -> None:
        if problem:
            raise CheckpointError(
                f"{self._path} does not fit {name}: {problem}. Nothing was loaded. Build it as it was when saved."
            )

    def _decoded(self, value: Any) -> Any:
        return values.decode(value, lambda note: shards.blank(note, None))

    def _decode(self, names: list[str], layouts: dict[str, torch.Tensor]) -> dict[str, Any]:
        wanted: dict[str, torch.Tensor] = {}

        def blank(note: dict[str, Any]) -> torch.Tensor:
            key = note["key"]  # an optimizer's slot is sharded like the parameter that it is under
            return wanted.setdefault(key, shards.blank(note, layouts.get(key, layouts.get(key.rpartition(".")[0]))))

        decoded = {name: values.decode(self._contents[name], blank) for name in names}
        if wanted:
            shards.read(self._path.with_name(self._header["shards"]["folder"]), wanted)
        return decoded
