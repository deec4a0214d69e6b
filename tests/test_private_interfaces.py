"""Each private name that nbddp relies on. When a new release moves one, its test fails by name."""

import pkgutil

import pytest
import torch
from torch.utils.data import DataLoader

from nbddp import _torch

C10D = "torch.distributed.distributed_c10d:"
DDP = "torch.nn.parallel:DistributedDataParallel."
FSDP = "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState."


def under(prefix, names):
    return [prefix + name for name in names.split()]


TORCH = [
    *under("torch:", "_disable_dynamo Tensor._version UntypedStorage._cdata autograd.Variable._execution_engine"),
    *under("torch:_C.", "_dispatch_keyset_full_after _dispatch_get_all_op_names _current_graph_task_id"),
    *under("torch:", "_C._distributed_c10d._unregister_process_group autograd.graph._engine_run_backward"),
    *under("torch.library:", "_del_library"),
    *under("torch._dynamo.eval_frame:", "skip_code"),
    *under("torch._C._dynamo.eval_frame:", "set_code_exec_strategy _FrameExecStrategy _FrameAction.SKIP"),
    *under("torch:", "_C._len_torch_dispatch_stack autograd.profiler._is_profiler_enabled"),
    *under("torch.distributed:", "_coalescing_manager ProcessGroup._get_backend"),
    *under(
        "torch.distributed:ProcessGroupNCCL.", "_set_default_timeout _group_end" * torch.distributed.is_nccl_available()
    ),
    *under("torch.utils._pytree:", "tree_flatten tree_unflatten tree_map tree_leaves_with_path keystr"),
    *under("torch.nn.modules.batchnorm:", "_NormBase"),
    *under("torch.distributed.algorithms.join:", "_JoinConfig.construct_disabled_join_config"),
    *under("torch.distributed:", "_register_comm_hook _register_builtin_comm_hook Work.unbox"),
    *under("torch.distributed:ProcessGroup.", "unbox boxed _set_group_name _start_coalescing _end_coalescing"),
    *under("torch.distributed.utils:", "_sync_params_and_buffers _verify_param_shape_across_processes"),
    *under(C10D, "_new_process_group_helper _get_default_timeout _get_default_store _update_default_pg"),
    *under(C10D, "_register_process_group BackendConfig GroupName"),
    *under(C10D + "_world.", "pg_map pg_names pg_group_ranks pg_backend_config pg_to_tag tags_to_pg group_count"),
    *under(C10D + "_world.", "pg_coalesce_state"),
    *under(DDP, "_pre_forward _register_builtin_comm_hook _update_process_group _remove_autograd_hooks"),
    *under(DDP, "_build_params_for_reducer _build_debug_param_to_name_mapping _ddp_init_helper _set_static_graph"),
    *under(DDP, "_check_reducer_finalized _distributed_broadcast_coalesced"),
    *under(DDP, "_get_ddp_logging_data _post_forward"),
    *under("torch.distributed:", "_compute_bucket_assignment_by_size BuiltinCommHookType"),
    *under("torch.distributed:Reducer.", "_rebuild_buckets _get_zeros_like_grad_buckets"),
    *under(FSDP, "init _root_pre_forward" + " _reset_iter_state" * (torch.__version__ >= "2.13")),
    *under("torch:_foreach_", "add add_ addcdiv_ addcmul_ copy_ lerp lerp_ mul mul_ sqrt_ zero_"),
    *under("torch.optim:", "Optimizer.profile_hook_step"),
]
IPYPARALLEL = [
    *under("ipyparallel.controller.app:IPController.", "next_port construct_url init_hub"),
    *under("ipyparallel.engine.app:", "Kernel IPEngine.init_signal IPEngine.init_crash_handler"),
    *under("ipyparallel.engine.app:IPEngine.", "redirect_output register ident"),
    *under("ipyparallel.engine.app:Kernel.", "_publish_status start shell_stream shell_class"),
    *under("ipyparallel:Client.", "activate _connect _dispatch_iopub _setup_streams _start_io_thread"),
]


@pytest.mark.parametrize("name", TORCH + IPYPARALLEL)
def test_it_is_still_there(name):
    pkgutil.resolve_name(name)


def test_a_reductions_hash_is_its_number():
    for kind in torch.distributed.ReduceOp.RedOpType.__members__.values():
        if kind.name != "PREMUL_SUM":  # it cannot be made without a factor
            assert hash(torch.distributed.ReduceOp(kind)) == int(kind)


def test_the_level_of_the_cpp_log_can_be_set():
    assert _torch.swap_cpp_log_level(_torch.swap_cpp_log_level(3)) == 3


def test_a_loader_keeps_its_persistent_workers_in_iterator():
    """It is set on the instance, so it cannot be found by name."""
    assert "_iterator" in vars(DataLoader([]))
    assert "_iterator" in DataLoader.__iter__.__code__.co_names
