"""Which of torch's private names each feature needs, and the check that this torch still has them.

A need is written in one of these ways, and ``a | b`` is met by either:

    module:Class.name        it can be looked up
    module:function(a, b)    it takes these first, and any others have defaults
    module:Class~name        the code of that class or function uses this attribute, as for one set on instances
"""

import ctypes
import inspect
import os
import pkgutil
import warnings
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch

from nbddp import _torch
from nbddp.features import Feature, Moved

Need = str | Callable[[], bool]

_DIST, _C10D = "torch.distributed:", "torch.distributed.distributed_c10d:"
_DDP, _MODULE = "torch.nn.parallel:DistributedDataParallel", "torch.nn:Module"
_FSDP = "torch.distributed.fsdp._fully_shard."
_FSDP_STATE, _FSDP_GROUP = _FSDP + "_fsdp_state:FSDPState", _FSDP + "_fsdp_param_group:FSDPParamGroup"
_FSDP_SHARD = _FSDP + "_fsdp_param:FSDPParam"


def _under(prefix: str, names: str) -> list[Need]:
    return [prefix + name for name in names.split()]


def _wrapper_around_optimizer_step() -> bool:
    return _torch.is_optimizer_step(torch.optim.Optimizer.profile_hook_step(print).__code__)  # type: ignore[arg-type,unused-ignore]


def _hash_of_a_reduce_op() -> bool:
    kind: Any = torch.distributed.ReduceOp.MAX
    return hash(torch.distributed.ReduceOp(kind)) == int(kind)


def _reduce_op_in_the_dispatcher() -> bool:
    return any(s.name == "op" and "c10d.ReduceOp" in str(s) for s in torch._C._jit_get_custom_class_schemas())  # type: ignore[attr-defined,unused-ignore]


def _level_of_the_cpp_log() -> bool:
    return hasattr(ctypes.CDLL(torch._C.__file__), _torch.CPP_LOG_LEVEL)


def _first_nccl_backend() -> bool:
    """the NCCL backend, which TORCH_DIST_USE_NCCL2 has replaced"""
    has_second = hasattr(torch._C._distributed_c10d, "ProcessGroupNCCL2")
    return not has_second or os.environ.get("TORCH_DIST_USE_NCCL2", "0") == "0"


_AUTOGRAD = _under("torch:", "_C._current_graph_task_id autograd.Variable._execution_engine.queue_callback")
_TREES = _under("torch.utils._pytree:", "tree_flatten tree_map tree_leaves_with_path keystr")
_SCALER = [*_under("torch.amp:GradScaler~", "_per_optimizer_states grad_scale found_inf")]
_SCALER += ["torch.amp.grad_scaler:OptState.STEPPED"]
_GROUPS = [
    _C10D + "_new_process_group_helper(group_size, group_rank, global_ranks_in_group, backend, store, group_name)",
    *_under(_C10D + "_new_process_group_helper~", "backend_options timeout"),
    *_under(_C10D, "_get_default_store _update_default_pg BackendConfig"),
    *_under(_C10D + "_world.", "pg_map pg_names pg_group_ranks pg_backend_config pg_to_tag tags_to_pg"),
    *_under("torch._C._distributed_c10d:", "_register_process_group _unregister_process_group"),
    *_under(_DIST + "ProcessGroup.", "_set_group_name abort"),
]
_DISPATCHER = [
    *_under("torch:_C.", "_dispatch_keyset_full_after _dispatch_get_all_op_names DispatchKey.BackendSelect"),
    *_under("torch:ops.c10d.allreduce_.default.", "_schema redispatch"),
    *_under(_DIST, "ProcessGroup.boxed ProcessGroup.unbox ProcessGroup._get_backend Work.boxed Work.unbox"),
]
_DDP_PARAMETERS = _under(_DDP + "~", "parameters_to_ignore _delay_all_reduce_params")
_DDP_DETACHING: list[Need] = [_DDP + "~reducer", _DDP + "._remove_autograd_hooks"]
_DDP_BUCKETS = [
    *_DDP_DETACHING,
    _DDP + "._ddp_init_helper(self, parameters, expect_sparse_gradient, param_to_name_mapping, static_graph)",
    *_under(_DDP + ".", "_build_params_for_reducer _build_debug_param_to_name_mapping _set_static_graph"),
    *_under(_DDP + ".", "_register_builtin_comm_hook _get_ddp_logging_data"),
    *_under(_DDP + "~", "_has_rebuilt_buckets _comm_hooks _delay_all_reduce_all_params require_forward_param_sync"),
    *_under(_DDP + "~", "static_graph bucket_bytes_cap"),
    *_under(_DIST, "_register_comm_hook _compute_bucket_assignment_by_size BuiltinCommHookType"),
    *_under(_DIST + "Reducer.", "_rebuild_buckets _get_zeros_like_grad_buckets _remove_autograd_hooks"),
]
_RECOVERY = [
    *(*_AUTOGRAD, *_TREES, *_SCALER, *_GROUPS, *_DISPATCHER, *_DDP_PARAMETERS, *_DDP_BUCKETS),
    *_under(_C10D + "_world.", "group_count pg_coalesce_state"),
    *_under(_DDP + ".", "_pre_forward _post_forward _update_process_group _check_reducer_finalized"),
    *_under(_DDP + ".", "_distributed_broadcast_coalesced"),
    *_under(_DDP + "~", "_join_config require_backward_grad_sync broadcast_buffers"),
    *_under("torch.distributed.utils:", "_sync_params_and_buffers _verify_param_shape_across_processes"),
    "torch.distributed.algorithms.join:_JoinConfig.construct_disabled_join_config",
    *_under("torch:", "autograd._engine_run_backward Tensor._version _foreach_copy_ _foreach_norm"),
    *_under("torch.optim.lr_scheduler:", "SequentialLR~_schedulers ChainedScheduler~_schedulers"),
    f"{_DIST}ProcessGroup.set_timeout | {_DIST}ProcessGroup._device_types",
    _wrapper_around_optimizer_step,
]
_HOOKS = _under(_MODULE + "~", "_forward_hooks _forward_pre_hooks")

NEEDS: dict[Feature, list[Need]] = {
    Feature.RECOVERY: _RECOVERY,
    Feature.NCCL_RECOVERY: [
        *_under(_DIST + "ProcessGroup.", "_start_coalescing _end_coalescing"),
        *_under(_DIST + "ProcessGroupNCCL.", "_set_default_timeout _group_end"),
        _C10D + "_coalescing_manager",
        _first_nccl_backend,
    ],
    Feature.NCCL_SHORTCUTS: [
        *_under("torch:", "_C._len_torch_dispatch_stack autograd.profiler._is_profiler_enabled"),
        *_under(_DIST, f"AllreduceOptions.asyncOp ProcessGroupNCCL.{_torch.ALL_GATHER_INTO_TENSOR}"),
        f"{_DIST}ProcessGroup.all_gather_single | {_DIST}ProcessGroup._allgather_base",
        _hash_of_a_reduce_op,
    ],
    Feature.QUIET_ABORT: [_level_of_the_cpp_log],
    Feature.SHARDED_MODELS: [
        *_HOOKS,
        *_under(_MODULE + "~", "_state_dict_pre_hooks _load_state_dict_pre_hooks _load_state_dict_post_hooks"),
        *_under("torch.distributed.fsdp:", "FSDPModule._get_fsdp_state fully_shard~_is_fsdp_managed_module"),
        *_under(_FSDP_STATE + ".", "init _root_pre_forward"),
        *_under(_FSDP_STATE + "~", "_modules _is_root _state_ctx _device _training_state _comm_ctx all_states"),
        *_under(_FSDP_GROUP + "~", "fsdp_params _all_gather_result"),
        *_under(_FSDP_SHARD + "~", "sharded_param _unsharded_param"),
        f"{_FSDP_SHARD}~unsharded_accumulated_grad | {_FSDP_SHARD}.unsharded_accumulated_grad",
        f"{_FSDP_STATE}~_fsdp_param_groups | {_FSDP_STATE}~_fsdp_param_group",
        *(
            f"{_FSDP_STATE}._reset_iter_state | {older}"
            for older in (
                *_under(_FSDP_STATE + "~", "_modules_to_run_forward iter_forward_root"),
                *_under(_FSDP_STATE + "~", "post_backward_final_callback_queued"),
                *_under(_FSDP_GROUP + "~", "_partial_reduce_output _reshard_after_forward_event"),
                *_under(_FSDP_GROUP + ".", "finalize_backward _to_sharded"),
                _FSDP + "_fsdp_param_group:FSDPCommContext.lazy_init",
            )
        ),
    ],
    Feature.COMPILED_MODELS: ["torch._dynamo.eval_frame:OptimizedModule~_orig_mod", _MODULE + "~_modules"],
    Feature.HIDING_FROM_DYNAMO: [
        "torch._dynamo.eval_frame:skip_code",
        *_under("torch._C._dynamo.eval_frame:", "set_code_exec_strategy _FrameExecStrategy _FrameAction.SKIP"),
    ],
    Feature.NO_DEADLINE: [_C10D + "_get_default_timeout(backend)"],
    Feature.REDUCE_OPS: [_reduce_op_in_the_dispatcher],
    Feature.LOADER_STOP: ["torch.utils.data:DataLoader.__iter__~_iterator"],
    Feature.EXACT_RESUME: [
        *_under("torch.optim.lr_scheduler:", "LRScheduler~_last_lr OneCycleLR~_schedule_phases"),
        *_DDP_BUCKETS,
        _MODULE + ".state_dict~_metadata",
    ],
    Feature.WRAPPING_AGAIN: _DDP_DETACHING,
    Feature.CPU_SYNC_BATCHNORM: [_DDP + "._passing_sync_batchnorm_handle"],
    Feature.CHECK_REPLICAS: _DDP_PARAMETERS,
    Feature.TENSOR_TRANSFERS: [
        *_under("torch:", "UntypedStorage._cdata TypedStorage~_untyped_storage TypedStorage.__init__~_internal")
    ],
    Feature.DECENTRALIZED: [
        *(*_AUTOGRAD, *_TREES, *_SCALER, _C10D + "_world.pg_names", "torch:_C._current_autograd_node"),
        *_under("torch:_foreach_", "add add_ addcdiv_ addcmul_ copy_ lerp lerp_ mul mul_ sqrt_ zero_"),
    ],
    Feature.HEALTH_CHECK: [
        *(*_GROUPS, "torch:_C.DisableTorchFunction", "torch.utils._python_dispatch:_disable_current_modes"),
        "torch.nn.modules.module:_global_forward_hooks",
    ],
    Feature.COPY: [
        *(*_RECOVERY, *_HOOKS),
        *_under(_MODULE + "~", "_backward_hooks _backward_pre_hooks"),
        *_under("torch:Tensor.", "_backward_hooks _post_accumulate_grad_hooks"),
        *_under("torch.optim:Optimizer~", "_optimizer_step_pre_hooks _optimizer_step_post_hooks"),
    ],
    Feature.WATCH: [_wrapper_around_optimizer_step],
    Feature.LIVE: [
        *_under(_DIST + "ProcessGroup.", "_set_default_backend _register_backend"),
        *_under("torch:", "_C.DispatchKeySet nn.Module._wrapped_call_impl optim.lr_scheduler.SequentialLR~_milestones"),
    ],
    Feature.MEMORY: [
        *_under("torch:Tensor.", "_is_view _indices _values"),
        "torch:_C._functions.MulBackward0._raw_saved_self",  # any name that begins with _raw_saved_
    ],
    Feature.TIMING_LOADERS: ["torch.utils.data.dataloader:_BaseDataLoaderIter.__next__"],
    Feature.QUICK_EXIT: ["torch.library:_del_library"],
}


def moved() -> Moved:
    """Ask before anything has been patched."""
    with warnings.catch_warnings(action="ignore"):
        gone = {need for need in {need for needs in NEEDS.values() for need in needs} if not is_met(need)}
    found = {feature: [name_of(need) for need in needs if need in gone] for feature, needs in NEEDS.items()}
    return {feature: tuple(dict.fromkeys(names)) for feature, names in found.items() if names}


def name_of(need: Need) -> str:
    if callable(need):
        return need.__doc__ or "the" + need.__name__.replace("_", " ")
    return need.partition(" | ")[0].partition("(")[0].replace(":", ".").replace("~", ".")


def is_met(need: Need) -> bool:
    if isinstance(need, str) and " | " in need:
        return any(map(is_met, need.split(" | ")))
    try:
        if callable(need):
            return need()
        if "~" in need:
            owner, _, attribute = need.partition("~")
            return any(_uses(code, attribute) for code in _code_of(pkgutil.resolve_name(owner)))
        name, is_call, arguments = need.removesuffix(")").partition("(")
        found = pkgutil.resolve_name(name)
        if is_call:
            given = arguments.split(", ")
            return list(inspect.signature(found).bind(*given).arguments) == given
    except Exception:  # whatever the way in which it has changed
        return False
    return True


def _code_of(owner: Any) -> Iterator[CodeType]:
    members = [member for cls in owner.__mro__ for member in vars(cls).values()] if inspect.isclass(owner) else [owner]
    for function in filter(inspect.isfunction, members):
        yield inspect.unwrap(function).__code__


def _uses(code: CodeType, name: str) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return name in (*code.co_names, *code.co_varnames, *code.co_consts) or any(_uses(each, name) for each in inner)
