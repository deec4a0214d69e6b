"""Running a probe, whatever modes the user's cells have left on."""

from typing import assert_never

import torch

from nbddp.health import requests as r
from nbddp.health.findings import Fault
from nbddp.health.probes import arithmetic, communication, hardware, memory, stores, throughput
from nbddp.health.probes.tensors import brief
from nbddp.rank.reporting.failures import is_out_of_memory


def answer(request: r.Request, rank: int, device_name: str) -> object:
    device = torch.device(device_name)
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            return _probe(request, rank, device)
    except Exception as error:
        # A device that the user's model has filled is not broken.
        return Fault("untested" if is_out_of_memory(error) else "device_error", brief(error))


def _probe(request: r.Request, rank: int, device: torch.device) -> object:
    match request:
        case r.Describe():
            return hardware.describe(device)
        case r.Compute():
            return arithmetic.check(request, device)
        case r.FillMemory():
            return memory.check(request.share_of_free, device)
        case r.TimeForward():
            return r.Throughput(throughput.flop_per_s(request.window_s, device), hardware.counters(device))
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
