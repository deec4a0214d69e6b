"""Letting work that is queued on a GPU learn whether the collective before it was aborted, with no wait on the host.

A rank sets a flag in pinned memory before it aborts. The stream copies that flag when it gets there, so work that is
queued after the copy can leave an aborted result unused. Under torchrun nothing aborts, and there is no flag.
"""

import torch

_flag: torch.Tensor | None = None


def watch() -> None:
    global _flag
    _flag = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=True)


def announce(is_aborted: bool) -> None:
    if _flag is not None:
        _flag.fill_(is_aborted)


def when_reached(device: torch.device) -> torch.Tensor | None:
    """Whether there has been an abort by the time that the current stream gets here. ``None`` if none can come."""
    return _flag.to(device, non_blocking=True) if _flag is not None and device.type == "cuda" else None
