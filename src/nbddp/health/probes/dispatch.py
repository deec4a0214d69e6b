"""Running a probe, whatever hooks and modes the user's cells have left on."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import assert_never

import torch

from nbddp import _torch
from nbddp.health import requests as r
from nbddp.health.findings import Fault
from nbddp.health.probes import arithmetic, communication, hardware, memory, stores, throughput
from nbddp.health.probes.tensors import brief
from nbddp.rank.reporting.failures import is_out_of_memory


def answer(request: r.Request, rank: int, device_name: str) -> object:
    try:
        with _plain_torch(device_name.partition(":")[0]):
            return _probe(request, rank, torch.device(device_name))
    except Exception as error:
        # A device that the user's model has filled is not broken.
        return Fault("untested" if is_out_of_memory(error) else "device_error", brief(error))


@contextlib.contextmanager
def _plain_torch(device_type: str) -> Iterator[None]:
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    with (
        warnings.catch_warnings(action="ignore"),
        _torch.without_users_hooks_and_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device_type, enabled=False),
        torch.autograd.set_detect_anomaly(False),
        contextlib.ExitStack() as stack,
    ):
        with contextlib.suppress(RuntimeError):  # the user has forbidden such hooks, and so has none
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved))
        try:
            if is_deterministic:  # then cuBLAS raises, unless a variable is set
                torch.use_deterministic_algorithms(False)
            yield
        finally:
            if is_deterministic:
                torch.use_deterministic_algorithms(True, warn_only=only_warns)


def _probe(request: r.Request, rank: int, device: torch.device) -> object:
    match request:
        case r.Describe():
            return hardware.describe(device)
        case r.Compute():
            return arithmetic.check(request, device)
        case r.FillMemory():
            return memory.check(request.share_of_free, device)
        case r.TimeForward():
            speed = throughput.flop_per_s(request.window_s, device)
            return speed if isinstance(speed, Fault) else r.Throughput(speed, hardware.counters(device))
        case r.OpenProbeStore():
            return stores.open_own()
        case r.CloseProbeStore():
            stores.close_own()
            return None
        case r.Knock():
            return stores.knock(request.addresses)
        case r.Communicate():
            return communication.check(request, rank, device)
        case _:
            assert_never(request)
