import os

import pytest

from nbddp import gpu_settings
from nbddp.launch import surroundings


@pytest.mark.parametrize("is_slurm", [False, True])
@pytest.mark.parametrize("name", ["NCCL_DEBUG", "PYTORCH_ALLOC_CONF", "CUDA_DEVICE_ORDER", "HIP_VISIBLE_DEVICES"])
def test_a_late_setting_is_sent_to_setup_only_if_a_restart_would_leave_it_behind(monkeypatch, name, is_slurm):
    at_first = dict(os.environ)
    monkeypatch.setenv(name, "late")
    goes_along = name in surroundings.for_another_host(surroundings.current(), at_first, is_slurm).changes
    assert ("--setup" in gpu_settings.too_late(name, "late", is_remote=True, in_notebook=True)) != goes_along
