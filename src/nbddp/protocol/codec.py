"""The one codec: a record is a pickle and, beside it and uncopied, its large buffers.

Between processes of one machine, a large ``Payload`` is left in a file, a *parcel*, and only its name is sent. Through
sockets, the supervisor and the controller would each hold a copy, and the controller one for each receiver.
"""

import contextlib
import copyreg
import glob
import io
import itertools
import mmap
import os
import pickle
import secrets
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nbddp.protocol.rank import Payload

Frames = Sequence[Any]
"""Each has the buffer protocol."""
PARCEL_BYTES = 4_000_000


@dataclass(frozen=True)
class Parcels:
    """Where a sender leaves its parcels."""

    folder: str
    are_passed_on: bool = False
    """The receiver is the supervisor or an agent. It keeps the file's name, and passes a payload on as a link."""


def encode(record: object, parcels: Parcels | None = None, label: str = "") -> Frames:
    return encode_for_each(record, parcels, [label])[0]


def encode_for_each(record: object, parcels: Parcels | None, labels: Sequence[str]) -> list[Frames]:
    """The frames for each receiver. Its parcels bear its label, by which ``sweep`` finds them."""
    packer = _Packer(parcels)
    encoded: list[Frames] = []
    try:
        for label in labels:
            encoded.append(encoded[0] if encoded and not packer.paths else packer.frames(record, label))
    except BaseException:  # Stop, in the middle of writing gigabytes
        for path in packer.paths:
            _remove(path)
        raise
    return encoded


def decode(frames: Frames) -> Any:
    """Raises ``FileNotFoundError`` if a parcel has been removed on its way."""
    data, *buffers = (memoryview(frame) for frame in frames)
    return pickle.loads(data, buffers=buffers)


def sweep(folder: str, label: str) -> None:
    """Remove the parcels to or from a process that has gone."""
    for path in glob.glob(f"{glob.escape(folder)}/parcel-{label}-*"):
        _remove(path)


class _Packer:
    """Pickles one record, perhaps several times, and writes each of its payloads at most once."""

    def __init__(self, parcels: Parcels | None) -> None:
        self._parcels, self._label = parcels, ""
        self._files: dict[int, str] = {}
        self.paths: list[str] = []

    def frames(self, record: object, label: str) -> Frames:
        self._label, file, buffers = label, io.BytesIO(), list[pickle.PickleBuffer]()
        pickler = pickle.Pickler(file, 5, buffer_callback=buffers.append)
        pickler.dispatch_table = {**copyreg.dispatch_table, Payload: self._reduce}
        pickler.dump(record)
        return [file.getvalue(), *(buffer.raw() for buffer in buffers)]

    def _reduce(self, payload: Payload) -> tuple[Any, ...]:
        data, *buffers = parts = [pickle.PickleBuffer(part) for part in (payload.data, *payload.buffers)]
        if self._parcels and payload.nbytes >= PARCEL_BYTES:
            path = f"{self._parcels.folder}/parcel-{self._label}-{secrets.token_hex(8)}"
            self.paths.append(path)
            try:
                self._deposit(payload, parts, path)
                return _collect, (path, [len(part.raw()) for part in parts], self._parcels.are_passed_on)
            except OSError:  # the disk is full or has no links, or the folder has been cleaned away
                _remove(self.paths.pop())
        return Payload, (data, tuple(buffers))

    def _deposit(self, payload: Payload, parts: list[pickle.PickleBuffer], path: str) -> None:
        if source := payload.parcel or self._files.get(id(payload)):
            os.link(source, path)
            return
        with open(path, "wb") as file:
            file.writelines(part.raw() for part in parts)
        self._files[id(payload)] = path


def _collect(path: str, sizes: list[int], is_passed_on: bool) -> Payload:
    """Its buffers are read-only views of the file, which lasts as long as they do."""
    with open(path, "rb") as file:
        whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    data, *buffers = (whole[start:end] for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0)))
    payload = Payload(data, tuple(buffers), path if is_passed_on else "")
    if is_passed_on:
        weakref.finalize(payload, _remove, path)
    else:
        _remove(path)
    return payload


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
