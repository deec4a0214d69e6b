"""Each private name that nbddp relies on. When a new release moves one, its test fails by name."""

import ast
import pkgutil
import re
from pathlib import Path

import pytest
import torch

from nbddp import _torch, _torch_needs
from nbddp.features import Feature
from support import SEES_REDUCE_OPS

OF_NCCL = {Feature.NCCL_RECOVERY, Feature.NCCL_SHORTCUTS, Feature.QUIET_ABORT}


def under(prefix, names):
    return [prefix + name for name in names.split()]


IPYPARALLEL = [
    *under("ipyparallel.controller.app:IPController.", "next_port construct_url init_hub"),
    *under("ipyparallel.engine.app:", "Kernel IPKernelApp.init_code IPEngine.init_signal IPEngine.init_crash_handler"),
    *under("ipyparallel.engine.app:IPEngine.", "redirect_output register ident"),
    *under("ipyparallel.engine.app:Kernel.", "_publish_status start shell_stream shell_class"),
    *under("ipyparallel:Client.", "activate _connect _dispatch_iopub _setup_streams _start_io_thread"),
]


@pytest.mark.parametrize("name", IPYPARALLEL)
def test_ipyparallel_still_has_it(name):
    pkgutil.resolve_name(name)


@pytest.mark.parametrize("feature", Feature, ids=lambda feature: feature.name)
def test_torch_has_all_that_a_feature_needs(feature):
    if feature in OF_NCCL and not torch.distributed.is_nccl_available():
        pytest.skip("needs a CUDA build of torch")
    if feature is Feature.NCCL_RECOVERY and torch.__version__ >= "2.16":
        pytest.skip("torch 2.16 has only its second NCCL backend")
    if feature is Feature.REDUCE_OPS and not SEES_REDUCE_OPS:
        pytest.skip("torch 2.8 does not show a reduction's kind")
    assert [_torch_needs.name_of(need) for need in _torch_needs.NEEDS[feature] if not _torch_needs.is_met(need)] == []


def test_every_private_name_in_use_is_checked():
    tree = ast.parse(Path(_torch.__file__).read_text())
    used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    used |= {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    private = {name for name in used if re.fullmatch(r"_[a-zA-Z]\w*", name) and not name.startswith("_nbddp")}
    checked = set(re.findall(r"\w+", Path(_torch_needs.__file__).read_text()))
    with_a_public_stand_in, prefixes, pythons = {"_disable_dynamo"}, {"_is_fsdp", "_fsdp"}, {"_registry"}
    on_past_releases_only = {"_cached_device_count", "_cuda_getDeviceCount"}
    assert private - checked == with_a_public_stand_in | prefixes | pythons | on_past_releases_only


@pytest.mark.parametrize(
    "need",
    [
        "torch.nn:Module._no_such_method",
        "torch.nn:Module~_no_such_attribute",
        "torch.nn:Module.state_dict~_forward_hooks",
        "torch.no_such_module:name",
        "torch.nn:Module.register_buffer(self, tensor, name)",
        "torch.nn:Module.register_buffer(self, name)",
        "torch:no_such_name | torch:nor_this",
    ],
)
def test_a_need_that_is_not_met_is_noticed(need):
    assert not _torch_needs.is_met(need)


def test_the_level_of_the_cpp_log_can_be_set():
    assert _torch.swap_cpp_log_level(_torch.swap_cpp_log_level(3)) == 3
