"""Checked collectives, DDP steps with checked gradients, and a link's speed."""

import functools
import re
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbddp.health import reference
from nbddp.health.findings import Fault, LinkSpeed
from nbddp.health.probes import arithmetic, hardware
from nbddp.health.probes.meeting import group_of
from nbddp.health.probes.tensors import brief, seconds, to_device, to_host
from nbddp.health.requests import Communicate, Talk
from nbddp.rank.reporting.failures import is_out_of_memory

_CHECKED_VALUES = 1 << 17
_TIMED_BYTES = {"cpu": 2 << 20, "cuda": 64 << 20}
_LEAST_SAMPLES = 3
_PATIENCE_S = 2.0
"""On a slow link fewer samples do, or timing it would outlast the meeting's deadline."""
_NETWORK_WORDS = re.compile(r"gloo|nccl|connect|timed out|timeout", re.IGNORECASE)
_DEVICE_WORDS = re.compile(r"CUDA error|unhandled cuda|ECC|illegal memory")


def check(request: Communicate, rank: int, device: torch.device) -> Talk:
    """Raises only what is this device's own fault."""
    try:
        with group_of(request.meeting, rank) as group:
            # A wrong value must not end the test early, or the other members would seem to hang.
            wrong: list[str] = []
            if request.training:
                wrong = [*_check_collectives(group, device), *_check_ddp(*request.training, group, device)]
            began, starved_s = time.monotonic(), hardware.starved_s()
            speed = (
                _time_link(request.timing_window_s, group, device, wrong.append) if request.timing_window_s else None
            )
            starved_share = (hardware.starved_s() - starved_s) / (time.monotonic() - began) if speed else 0
    except RuntimeError as error:
        is_between = isinstance(error, dist.DistError) or _NETWORK_WORDS.search(str(error))
        if not is_between or _DEVICE_WORDS.search(str(error)) or is_out_of_memory(error):
            raise
        return Talk(Fault("no_answer", brief(error)))
    return Talk(Fault("wrong_result", wrong[0]) if wrong else None, speed, starved_share)


def _check_collectives(group: dist.ProcessGroup, device: torch.device) -> Iterator[str]:
    place, members = group.rank(), group.size()
    # Whole numbers, which use all of float32's bits. For a sum they are smaller, so that it is exact.
    base = np.arange(_CHECKED_VALUES, dtype=np.float64) * 7919 % (2**24 - 251)
    summed = base % max(1, 2**24 // members - 251)

    def own(values: reference.Array = base) -> torch.Tensor:
        return to_device(values + place % 251, torch.float32, device)

    def compare(name: str, result: torch.Tensor, expected: reference.Array) -> Iterator[str]:
        if wrong := np.count_nonzero(to_host(result) != expected):
            yield f"{name} gave {wrong:,} wrong values of {expected.size:,}"

    offsets = np.arange(members) % 251
    for root in (0, members - 1):
        dist.broadcast(tensor := own(), group=group, group_src=root)
        yield from compare("broadcast", tensor, base + offsets[root])
    dist.all_reduce(tensor := own(summed), group=group)
    yield from compare("all_reduce", tensor, summed * members + offsets.sum())
    length = max(1, _CHECKED_VALUES // members)
    parts = list(torch.zeros(members, length, dtype=torch.float32, device=device))
    dist.all_gather(parts, own(base[:length]), group=group)
    yield from compare("all_gather", torch.stack(parts), base[:length] + offsets[:, None])


def _check_ddp(
    network: reference.ReferenceNetwork,
    steps: tuple[reference.Pass, ...],
    group: dist.ProcessGroup,
    device: torch.device,
) -> Iterator[str]:
    module = arithmetic.ProbeModel(network, torch.float32, device)
    model = DistributedDataParallel(module, [device] if device.type == "cuda" else None, process_group=group)
    inputs, targets = (
        to_device(np.split(array, reference.SHARDS)[group.rank() % reference.SHARDS], torch.float32, device)
        for array in (network.inputs, network.targets)
    )
    # Other members may have chosen coarser products than this one.
    allowed = torch.tensor([arithmetic.tolerance(torch.float32, device)], dtype=torch.float32, device=device)
    dist.all_reduce(allowed, dist.ReduceOp.MAX, group=group)
    for number, expected in enumerate(steps, 1):
        model.zero_grad()
        arithmetic.loss(model(inputs), targets).backward()
        if (error := module.gradient_error(expected)) > allowed.item():
            yield f"DDP's gradients were off by {error:.1e} in step {number}, where {allowed.item():.2g} is allowed"
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.sub_(parameter.grad, alpha=reference.LEARNING_RATE)


def _time_link(
    window_s: float, group: dist.ProcessGroup, device: torch.device, on_wrong: Callable[[str], None]
) -> LinkSpeed:
    """Of a pair. Every result is checked, outside the time that is taken."""
    large_bytes = _TIMED_BYTES[device.type]

    def least_s(name: str, size_bytes: int, window_s: float) -> float:
        values = 127 * np.arange(1, min(size_bytes // 4, 1 << 16) + 1)
        pattern = to_device(values.astype(np.float64), torch.float32, device)
        pattern = pattern.repeat(size_bytes // pattern.nbytes)
        own, expected = pattern + group.rank(), pattern if name == "broadcast" else 2 * pattern + 1
        tensor, going_on = own.clone(), pattern.new_ones(1)
        times, deadline = list[float](), time.monotonic() + window_s
        while going_on.item():
            times.append(seconds(functools.partial(actions[name], tensor), device))
            if not torch.equal(tensor, expected):
                on_wrong(f"under load, {name} gave {int((tensor != expected).sum()):,} wrong values of {len(own):,}")
            tensor.copy_(own)
            too_few = len(times) < _LEAST_SAMPLES and sum(times) < _PATIENCE_S
            going_on.fill_(too_few or time.monotonic() < deadline)
            dist.all_reduce(going_on, dist.ReduceOp.MIN, group=group)  # both stop together, and start together
        return min(times)

    def there_and_back(tensor: torch.Tensor) -> None:
        """A broadcast's root is done before the data arrives, so one way cannot be timed."""
        for root in (0, 1):
            dist.broadcast(tensor, group=group, group_src=root)

    actions = {"broadcast": there_and_back, "all_reduce": lambda tensor: dist.all_reduce(tensor, group=group)}
    return LinkSpeed(
        broadcast_bytes_per_s=large_bytes / (least_s("broadcast", large_bytes, window_s / 4) / 2),
        all_reduce_bytes_per_s=large_bytes / least_s("all_reduce", large_bytes, window_s / 2),
        broadcast_latency_s=least_s("broadcast", 4, window_s / 8) / 2,
        all_reduce_latency_s=least_s("all_reduce", 4, window_s / 8),
    )
