"""Writing patterns to the device's memory, and reading them back."""

import contextlib

import torch

from nbddp.health.findings import Fault
from nbddp.wording import size

_WORD_BYTES = 8
_GPU_BLOCK_BYTES = 128 << 20
_CPU_BLOCK_BYTES, _CPU_BLOCKS = 4 << 20, 8
_ALTERNATING_BITS = 0x5555_5555_5555_5555
_PATTERNS = {"all zeros": 0, "all ones": -1, "0x55": _ALTERNATING_BITS, "0xaa": ~_ALTERNATING_BITS, "addresses": None}


def check(share_of_free: float, device: torch.device) -> int | Fault:
    if device.type == "cpu":
        return _test(_CPU_BLOCKS, _CPU_BLOCK_BYTES, device)
    torch.cuda.empty_cache()
    try:
        wanted_bytes = int(torch.cuda.mem_get_info(device)[0] * share_of_free)
        block_bytes = max(1 << 20, min(_GPU_BLOCK_BYTES, wanted_bytes // 16))
        return _test(max(1, wanted_bytes // block_bytes - 2), block_bytes, device)
    finally:
        torch.cuda.empty_cache()


def _test(count: int, block_bytes: int, device: torch.device) -> int | Fault:
    words = block_bytes // _WORD_BYTES
    # What the comparison needs is taken first, so that it cannot run out of memory.
    expected = torch.empty(words, dtype=torch.int64, device=device)
    differs = torch.empty(words, dtype=torch.bool, device=device)
    blocks = [torch.empty_like(expected)]
    with contextlib.suppress(torch.OutOfMemoryError):  # another process was quicker
        while len(blocks) < count:
            blocks.append(torch.empty_like(expected))
    tested_bytes = len(blocks) * words * _WORD_BYTES
    for name, pattern in _PATTERNS.items():
        # All is written before any is read, which empties the caches and shows addresses that alias.
        for place, block in enumerate(blocks):
            _write(block, pattern, place)
        for place, block in enumerate(blocks):
            _write(expected, pattern, place)
            if torch.ne(block, expected, out=differs).any():
                wrong = f"{int(differs.count_nonzero()):,} of {words:,} words in block {place}"
                return Fault("wrong_result", f"memory lost the pattern {name}: {wrong} of {size(tested_bytes)}")
    return tested_bytes


def _write(block: torch.Tensor, pattern: int | None, place: int) -> None:
    if pattern is None:
        torch.arange(place * len(block), (place + 1) * len(block), out=block, device=block.device)
    else:
        block.fill_(pattern)
