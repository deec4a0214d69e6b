"""Sending tensors' memory beside the pickle, uncopied, and putting it on the right device when it arrives."""

import ctypes
import os
import pickle
from typing import Any

import numpy as np
import torch

from nbddp import _torch


class TensorReducer:
    """Reduces storages, which torch's own reductions of every kind of tensor end in."""

    def __init__(self) -> None:
        self._storages: dict[int, _Storage] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, torch.TypedStorage):
            return _torch.typed, (self._shared(_torch.untyped(value)), value.dtype)
        if isinstance(value, torch.UntypedStorage):
            # torch rebuilds tensors of its newer dtypes from this, yet expects the typed kind.
            return _torch.typed, (self._shared(value), torch.uint8)
        if isinstance(value, torch.device) and value.type == "cuda":
            return _arrival_device, ()
        return NotImplemented

    def _shared(self, storage: torch.UntypedStorage) -> "_Storage":
        """One object for each storage, so that pickle keeps views and tied weights together."""
        return self._storages.setdefault(_torch.storage_identity(storage), _Storage(storage))


class _Storage:
    """Pickles a tensor's storage as an out-of-band buffer, for ``TensorReducer``."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage

    def __reduce__(self) -> tuple[Any, ...]:
        data = torch.empty(0, dtype=torch.uint8, device=self._storage.device).set_(self._storage)
        host = data.cpu()
        # Not .numpy(), which would forbid the user's storage ever to be resized again.
        memory = (ctypes.c_ubyte * len(host)).from_address(host.data_ptr())
        vars(memory).update(owner=host, is_copied_on_arrival=True)
        return _rebuild_storage, (pickle.PickleBuffer(memory), not data.is_cpu)


def _arrival_device() -> torch.device:
    """What was on a GPU goes to this rank's device, or to the CPU in the notebook."""
    return torch.device(os.environ.get("NBDDP_DEVICE", "cpu"))


def _rebuild_storage(buffer: Any, was_on_gpu: bool) -> torch.UntypedStorage:
    source = np.frombuffer(buffer, dtype=np.uint8)
    data = torch.empty(len(source), dtype=torch.uint8, device="cpu")
    # One copy, into memory that torch owns: a borrowed buffer could not be resized or moved to shared memory.
    ctypes.memmove(data.data_ptr(), source.ctypes.data, len(source))
    return data.to(_arrival_device() if was_on_gpu else "cpu").untyped_storage()
