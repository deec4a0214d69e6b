"""The probes in this process, with stand-ins for what only a GPU has."""

import itertools
import sys
from unittest import mock

import pynvml
import pytest
import torch

from nbddp.health import counters, reference, requests
from nbddp.health.probes import arithmetic, dispatch, hardware, memory, throughput
from nbddp.health.probes.tensors import to_device
from nbddp.rank.reporting import vitals
from nbddp.train.world import own_device

CPU = torch.device("cpu")


def compute(seed):
    return requests.Compute.of(seed)


def test_rounding_stays_far_below_what_is_allowed():
    for seed in range(5):
        for name, error in arithmetic.check(compute(seed), CPU).items():
            assert error < arithmetic.tolerance(getattr(torch, name), CPU) / 5


@pytest.mark.parametrize(("device", "like"), [("cpu", torch.bfloat16), ("cuda", torch.float16)])
def test_products_that_the_user_lets_round_coarsely_may(device, like):
    device = torch.device(device)
    assert arithmetic.tolerance(torch.float32, device) < arithmetic.tolerance(like, device)
    torch.set_float32_matmul_precision("medium")
    try:
        assert arithmetic.tolerance(torch.float32, device) == arithmetic.tolerance(like, device)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_the_reference_for_ddp_is_the_mean_of_the_members_gradients():
    network, steps = reference.training(seed=0, members=11)
    model = arithmetic.ProbeModel(network, torch.float64, CPU)
    inputs, targets = (
        to_device(a, torch.float64, CPU).chunk(reference.SHARDS) for a in (network.inputs, network.targets)
    )
    shards = [member % reference.SHARDS for member in range(11)]
    torch.stack([arithmetic.loss(model(inputs[shard]), targets[shard]) for shard in shards]).mean().backward()
    assert model.gradient_error(steps[0]) < 1e-13


@pytest.mark.parametrize("factor", [1 + 1e-9, float("nan")])
def test_a_fault_outside_the_matrix_product_shows_too(monkeypatch, factor):
    monkeypatch.setattr(torch, "tanh", lambda x: x.tanh() * factor)
    fault = arithmetic.check(compute(0), CPU)
    assert fault.verdict == "wrong_result" and "float64 forward pass" in fault.evidence


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("place", ["left", "right", "result"])
@pytest.mark.parametrize("stuck_at", [0, 1])
def test_each_stuck_bit_of_the_mantissa_is_found(monkeypatch, dtype, place, stuck_at):
    def stuck(tensor, where):
        if tensor.dtype != dtype or where != place:
            return tensor
        words = tensor.contiguous().view({2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize])
        return (words | (1 << bit) if stuck_at else words & ~(1 << bit)).view(dtype).where(tensor != 0, tensor)

    monkeypatch.setattr(torch, "matmul", lambda a, b: stuck(stuck(a, "left") @ stuck(b, "right"), "result"))
    monkeypatch.setattr(arithmetic, "_usable_precisions", lambda _: [dtype])
    request = compute(0)
    for bit in range(arithmetic._BITS[dtype] - 1):  # noqa: B007
        assert "must be exact" in arithmetic.check(request, CPU).evidence


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_coarser_products_accuse_nobody(precision):
    torch.set_float32_matmul_precision(precision)
    try:
        assert isinstance(arithmetic.check(compute(1), CPU), dict) and throughput.flop_per_s(0, CPU) > 0
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("wrong_calls", "change", "words"),
    [
        ([4], -1e-3, "under load, "),
        ([0], 1e-3, "under load, "),
        (range(99), 0.1, "off by"),
        (range(99), torch.nan, "inf"),
    ],
)
def test_a_product_that_is_wrong_while_it_is_timed_is_found(monkeypatch, wrong_calls, change, words):
    def matmul(left, right):
        result = left @ right
        if next(calls) in wrong_calls:
            result[(1, 1) if abs(change) != 0.1 else ...] += change
        return result

    calls = itertools.count()
    monkeypatch.setattr(torch, "matmul", matmul)
    assert words in throughput.flop_per_s(0, CPU).evidence


def test_forbidding_saved_tensor_hooks_accuses_nobody():
    with torch.autograd.graph.disable_saved_tensors_hooks("mine"):
        assert "float32" in dispatch.answer(compute(0), 0, "cpu")


def test_one_bit_that_memory_loses_is_found(monkeypatch):
    def write(block, pattern, place, plain=memory._write):
        plain(block, pattern, place)
        if block is first.setdefault("block", block):
            block[1234] &= ~(1 << 40)

    first = {}
    monkeypatch.setattr(memory, "_write", write)
    assert "lost the pattern all ones: 1 of 524,288 words in block 0" in memory.check(0.5, CPU).evidence


@pytest.fixture
def nvml(monkeypatch):
    """The real module, less the calls that need a driver."""
    answers = {
        "nvmlInit": None,
        "nvmlShutdown": None,
        "nvmlDeviceGetHandleByUUID": "handle",
        "nvmlDeviceGetTotalEccErrors": 0,
        "nvmlDeviceGetRetiredPages": [0x1000],
        "nvmlDeviceGetRetiredPagesPendingStatus": 0,
        "nvmlDeviceGetRemappedRows": (3, 0, 0, 0),
        "nvmlDeviceGetCurrentClocksEventReasons": pynvml.nvmlClocksEventReasonHwThermalSlowdown,
        "nvmlDeviceGetCurrentClocksThrottleReasons": pynvml.nvmlClocksEventReasonSwPowerCap,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, mock.create_autospec(getattr(pynvml, name), return_value=answer))
    return pynvml


def test_mended_memory_and_throttling_are_reported_but_are_no_fault(nvml):
    found = hardware.read_counters("GPU-a")
    assert (found["retired_pages"], found["remapped_rows"]) == (2, 3)
    assert counters.damage(found) is None and counters.throttling(found) == "; throttled by heat"


def test_an_older_driver_is_asked_about_throttling_by_the_older_name(nvml):
    nvml.nvmlDeviceGetCurrentClocksEventReasons.side_effect = nvml.NVMLError(nvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    found = hardware.read_counters("GPU-a")
    assert (found["throttled_by_heat"], found["throttled_by_power_cap"]) == (0, 1)


def test_an_uncorrected_error_is_a_fault_whatever_else_the_gpu_lacks(nvml):
    nvml.nvmlDeviceGetTotalEccErrors.side_effect = lambda _, kind, __: (
        4 * (kind == nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
    )
    nvml.nvmlDeviceGetRetiredPages.side_effect = nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
    fault = counters.damage(hardware.read_counters("GPU-a"))
    assert fault.verdict == "device_error" and fault.evidence.startswith("ecc_uncorrected=4")


def test_without_nvml_there_are_no_counters(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert hardware.read_counters("GPU-a") == {}


def test_once_nccl_can_block_the_allocator_the_reporter_leaves_it_alone(monkeypatch):
    readings = iter(range(1, 9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: next(readings))
    monkeypatch.setattr(vitals, "_EVERY_S", -1)
    meter = vitals.VitalsMeter("cuda:0")
    assert meter.read_if_due(None).gpu_bytes == 1
    meter.before_nccl()
    assert [meter.read_if_due(None).gpu_bytes for _ in range(2)] == [2, 2]
    meter.begin()
    assert meter.read_if_due(None).gpu_bytes == 3


@pytest.mark.parametrize(
    ("message", "verdict"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "untested"),
        ("Failed to CUDA calloc 512 bytes", "untested"),
        ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED", "device_error"),
    ],
)
def test_a_full_gpu_is_not_a_broken_one(monkeypatch, message, verdict):
    monkeypatch.setattr(hardware, "describe", mock.Mock(side_effect=RuntimeError(message)))
    assert dispatch.answer(requests.Describe(), 0, "cpu").verdict == verdict


@pytest.mark.parametrize(("current", "expected"), [(0, 3), (2, 2)])
def test_under_torchrun_the_gpu_is_the_local_ranks_unless_another_was_chosen(monkeypatch, current, expected):
    monkeypatch.setenv("LOCAL_RANK", "3")
    for name, value in {
        "is_available": True,
        "is_initialized": True,
        "device_count": 4,
        "current_device": current,
    }.items():
        monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=value))
    assert own_device() == torch.device("cuda", expected)
