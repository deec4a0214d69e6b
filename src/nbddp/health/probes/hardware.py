"""What a device is, and what its driver or the kernel has counted."""

import contextlib
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from nbddp.health.requests import Description

_SIGNS_OF_A_DRIVER = ("/proc/driver/nvidia", "/dev/nvidiactl", "/dev/kfd", "/usr/bin/nvidia-smi")


def describe(device: torch.device) -> Description:
    visible_gpus = torch.cuda.device_count()
    has_cpu_build = not torch.backends.cuda.is_built() and any(map(os.path.exists, _SIGNS_OF_A_DRIVER))
    if device.type == "cuda":
        return Description(torch.cuda.get_device_name(device), _uuid(device), visible_gpus, has_cpu_build)
    model = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            model = match[1]
    return Description(model, None, visible_gpus, has_cpu_build)


def starved_s() -> float:
    """How long this process's threads have been ready to run but had no core. Only Linux tells."""
    total_ns = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):  # the thread has ended
            total_ns += int(path.read_text().split()[1])
    return total_ns / 1e9


def counters(device: torch.device) -> dict[str, int]:
    return read_counters(_uuid(device)) if device.type == "cuda" else {}


def _uuid(device: torch.device) -> str:
    """NVML numbers GPUs in its own order and ignores CUDA_VISIBLE_DEVICES, so only this names the same GPU to both."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"


def read_counters(uuid: str) -> dict[str, int]:
    """Those that this GPU has. There are none without nvidia-ml-py."""
    try:
        import pynvml as nvml
    except ImportError:
        return {}
    found = {}
    with contextlib.suppress(nvml.NVMLError), contextlib.ExitStack() as stack:
        nvml.nvmlInit()
        stack.callback(nvml.nvmlShutdown)
        for name, read in _readers(nvml, _find_gpu(nvml, uuid)).items():
            with contextlib.suppress(nvml.NVMLError):  # consumer GPUs have no ECC, and Ampere remaps rows instead
                found[name] = int(read())
    return found


def _find_gpu(nvml: Any, uuid: str) -> Any:
    """CUDA's UUID may be that of a MIG instance. NVML spells those otherwise, and counts for the whole GPU only."""
    with contextlib.suppress(nvml.NVMLError):
        return nvml.nvmlDeviceGetHandleByUUID(uuid)
    instance = nvml.nvmlDeviceGetHandleByUUID(uuid.replace("GPU-", "MIG-"))
    return nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance)


def _readers(nvml: Any, gpu: Any) -> dict[str, Callable[[], int]]:
    def ecc_errors(kind: int) -> Any:
        return nvml.nvmlDeviceGetTotalEccErrors(gpu, kind, nvml.NVML_VOLATILE_ECC)

    def throttled_by(reasons: int) -> bool:
        with contextlib.suppress(nvml.NVMLError):  # drivers before 535 have the older name, and CUDA 14 drops it
            return bool(nvml.nvmlDeviceGetCurrentClocksEventReasons(gpu) & reasons)
        return bool(nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu) & reasons)

    causes = range(nvml.NVML_PAGE_RETIREMENT_CAUSE_COUNT)
    heat = nvml.nvmlClocksEventReasonSwThermalSlowdown | nvml.nvmlClocksEventReasonHwThermalSlowdown
    hardware = nvml.nvmlClocksEventReasonHwSlowdown | nvml.nvmlClocksEventReasonHwPowerBrakeSlowdown
    return {
        "ecc_corrected": lambda: ecc_errors(nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
        "ecc_uncorrected": lambda: ecc_errors(nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
        "retired_pages": lambda: sum(len(nvml.nvmlDeviceGetRetiredPages(gpu, cause)) for cause in causes),
        "retirement_pending": lambda: nvml.nvmlDeviceGetRetiredPagesPendingStatus(gpu),
        "remapped_rows": lambda: sum(nvml.nvmlDeviceGetRemappedRows(gpu)[:2]),
        "remapping_pending": lambda: nvml.nvmlDeviceGetRemappedRows(gpu)[2],
        "remapping_failed": lambda: nvml.nvmlDeviceGetRemappedRows(gpu)[3],
        "throttled_by_heat": lambda: throttled_by(heat),
        "throttled_by_hardware": lambda: throttled_by(hardware),
        "throttled_by_power_cap": lambda: throttled_by(nvml.nvmlClocksEventReasonSwPowerCap),
    }
