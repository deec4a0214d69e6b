"""What the probes share."""

import time
from collections.abc import Callable

import numpy as np
import torch

from nbddp.health.reference import Array

_LONGEST_EVIDENCE = 400


def to_device(array: Array, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.array(array)).to(dtype).to(device)


def to_host(tensor: torch.Tensor | None) -> Array:
    return np.empty(0) if tensor is None else tensor.detach().cpu().double().numpy()


def seconds(action: Callable[[], object], device: torch.device) -> float:
    _finish(device)
    began = time.perf_counter()
    action()
    _finish(device)
    return time.perf_counter() - began


def _finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def brief(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = f"{type(error).__name__}: {' '.join(lines[:2])}"[:_LONGEST_EVIDENCE]
    return text.encode(errors="backslashreplace").decode()
