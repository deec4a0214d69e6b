"""The global random generators: Python's, NumPy's and torch's."""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def capture(gpu: bool = True, only_torch: bool = False) -> dict[str, Any]:
    state: dict[str, Any] = (
        {} if only_torch else {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    )
    state["torch"] = torch.get_rng_state()
    if gpu and torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def restore(state: dict[str, Any]) -> None:
    if "python" in state:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])


@contextlib.contextmanager
def preserved(gpu: bool = True) -> Iterator[None]:
    """What is drawn inside does not change what is drawn afterwards."""
    state = capture(gpu)
    try:
        yield
    finally:
        restore(state)


def seed(key: str, gpu: bool = False) -> None:
    # A number for each: all three are Mersenne Twisters, and one seed would give them the same bits.
    digest = hashlib.blake2b(key.encode(), digest_size=20).digest()
    random.seed(int.from_bytes(digest[:8]))
    np.random.seed(int.from_bytes(digest[8:12]))
    torch.default_generator.manual_seed(int.from_bytes(digest[12:]))
    if gpu and torch.cuda.is_initialized():
        torch.cuda.manual_seed(int.from_bytes(digest[12:]))
