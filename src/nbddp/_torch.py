"""Every use of torch's private interface, and all that differs between its releases, behind names of our own.

``_torch_needs`` lists the private names by the feature that needs them, and checks them when ranks start.
"""

import bisect
import contextlib
import ctypes
import functools
import operator
import os
import re
import shutil
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _python_dispatch

from nbddp import features
from nbddp.features import Feature

F = TypeVar("F", bound=Callable[..., Any])

without: dict[Feature, tuple[str, ...]] = {}
"""What this rank was started without, and the names that have moved."""


def require(feature: Feature) -> None:
    features.require(feature, without)


def float32_products(device: torch.device) -> str:
    """``tf32`` or ``bf16``, if the user lets them round as that does."""
    if hasattr(torch.backends.mkldnn, "matmul"):
        return str((torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn).matmul.fp32_precision)
    coarser = {"high": "tf32", "medium": "tf32"} if device.type == "cuda" else {"medium": "bf16"}  # torch 2.8
    return coarser.get(torch.get_float32_matmul_precision(), "ieee")


def without_function_modes() -> contextlib.AbstractContextManager[object]:
    disabling: Any = getattr(torch._C, "DisableTorchFunction", contextlib.nullcontext)
    return cast(contextlib.AbstractContextManager[object], disabling())


@contextlib.contextmanager
def without_users_hooks_and_modes() -> Iterator[None]:
    """Those that hold for every module, and those that intercept every function or operator."""
    tables = [own for name, own in vars(torch.nn.modules.module).items() if re.fullmatch(r"_global_\w+_hooks", name)]
    hooks = [dict(table) for table in tables]
    try:
        for table in tables:
            table.clear()
        with without_function_modes(), _python_dispatch._disable_current_modes():
            yield
    finally:
        for table, own in zip(tables, hooks, strict=True):
            table.update(own)


def start_cuda() -> None:
    """Under MIG, NVML counts more GPUs than CUDA sees. An older torch goes by NVML, and fails on the extra ones."""
    if torch.__version__ < "2.13":
        vars(torch.cuda)["_cached_device_count"] = cast(Any, torch._C)._cuda_getDeviceCount()
    torch.cuda.init()


def move_templates(folder: str) -> None:
    """torch 2.8 makes a temporary folder as it is imported, which only an orderly exit would remove."""
    maker: Any = sys.modules.get("torch.distributed.nn.jit.instantiator")
    old = getattr(maker, "INSTANTIATED_TEMPLATE_DIR_PATH", folder)
    if old in sys.path and not old.startswith(folder):
        maker.INSTANTIATED_TEMPLATE_DIR_PATH = sys.path[sys.path.index(old)] = shutil.move(old, folder)


# --- torch.compile

_settled: set[CodeType] = set()


def preload() -> None:
    """Import what every optimizer and DDP model would import on first use."""
    import torch.distributed.fsdp

    torch.compiler.disable(preload)  # which imports Dynamo


def never_compiled(function: F) -> F:
    """Keep Dynamo from compiling this function's own frame. What it calls is compiled as ever."""
    if Feature.HIDING_FROM_DYNAMO in without:
        return function
    from torch._dynamo.eval_frame import skip_code

    if (code := cast(FunctionType, function).__code__) not in _settled:
        skip_code(code)
    return function


def nothing_compiled_below(function: F) -> F:
    """Keep Dynamo from compiling this function and all that it calls. Unlike ``hidden_from_dynamo``, it is free."""
    if Feature.HIDING_FROM_DYNAMO in without:
        return function
    from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

    code = cast(FunctionType, function).__code__
    set_code_exec_strategy(code, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    _settled.add(code)
    return function


def hidden_from_dynamo(function: F) -> F:
    return cast(F, torch.compiler.disable(function))


def hidden_in_eager(function: F) -> F:
    """``hidden_from_dynamo`` at a fifth of the cost, for a function that Dynamo's tracing never reaches.

    It takes no keyword arguments.
    """
    if Feature.HIDING_FROM_DYNAMO in without:
        return hidden_from_dynamo(function)
    return cast(F, nothing_compiled_below(lambda *args: function(*args)))


def is_module_call(code: CodeType) -> bool:
    """Whether ``code`` is the entrance to a module, or to a function that ``torch.compile`` made."""
    return code.co_name in ("_wrapped_call_impl", "compile_wrapper")


def outside_graph(function: F) -> F:
    """``hidden_from_dynamo``, without importing Dynamo until the first call."""
    return cast(F, getattr(torch, "_disable_dynamo", torch.compiler.disable)(function))


# --- The dispatcher


def intercept_collectives(make_kernel: Callable[[str, list[str], Callable[..., Any]], Callable[..., Any]]) -> object:
    """Put ``make_kernel(name, argument_names, proceed)`` in the way of each ``c10d::`` op that takes a group.

    Every collective passes here, from Python or C++. The kernels last as long as the returned object.
    """
    library = torch.library.Library("c10d", "IMPL")
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def proceed(op: Any, keys: Any, args: Sequence[Any]) -> Any:
        return op.redispatch(keys & below, *args)

    names = {n.removeprefix("c10d::") for n in torch._C._dispatch_get_all_op_names() if n.startswith("c10d::")}
    for name in names:
        op = getattr(torch.ops.c10d, name).default
        arguments = [argument.name for argument in op._schema.arguments]
        if "process_group" in arguments:
            kernel = make_kernel(name, arguments, functools.partial(proceed, op))
            library.impl(name, hidden_in_eager(kernel), "BackendSelect", with_keyset=True)
    return library


def keys_of_cpu() -> Any:
    """With which ``proceed`` goes to an operator's CPU kernel."""
    return torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def keep_operators_at_exit() -> None:
    """Taking torch's own operators out of the dispatcher again is most of what ending a process costs."""
    if Feature.QUICK_EXIT in without:
        return
    for finalizer, details in list(weakref.finalize._registry.items()):  # type: ignore[attr-defined]
        if details.func is torch.library._del_library:
            finalizer.atexit = False


def is_dispatch_observed() -> bool:
    """Whether a dispatch mode or a profiler expects to see every operator."""
    return bool(torch._C._len_torch_dispatch_stack()) or torch.autograd.profiler._is_profiler_enabled


CPP_LOG_LEVEL = "FLAGS_caffe2_log_level"


def swap_cpp_log_level(level: int) -> int:
    """Set the least severity that torch's C++ code prints, and return the old one."""
    flag = ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), CPP_LOG_LEVEL)
    old, flag.value = flag.value, level
    return old


def reduce_op_number(options: Any) -> int | None:
    if Feature.REDUCE_OPS in without:  # a peer may issue the same collective through the dispatcher
        return None
    return hash(options.reduceOp)  # the same as int(options.reduceOp.op), with fewer calls into C++


def boxed_reduce_op_number(boxed: Any) -> int | None:
    """In the dispatcher. torch 2.8 does not show it there."""
    return None if Feature.REDUCE_OPS in without else int(boxed.op())


@functools.cache
def number_of_sum() -> int | None:
    return reduce_op_number(dist.AllreduceOptions())


@functools.cache
def reduce_op_name(number: int) -> str:
    return str(dist.ReduceOp.RedOpType(number).name)


def work_of(result: Any) -> Any:
    """The ``Work`` in what a collective's operator returned."""
    return dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)


current_backward = cast(Callable[[], int], getattr(torch._C, "_current_graph_task_id", None))
"""The id of the backward pass that this thread is running, or -1."""


def nodes_after_current() -> list[Any]:
    """Where backward goes on from the node that this thread is in. As a pass ends, there are some if it was nested."""
    node = torch._C._current_autograd_node()
    return [following for following, _ in node.next_functions if following is not None] if node else []


def when_backward_has_computed(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


BACKWARD_FUNCTION = "_engine_run_backward"
WAITING_FUNCTIONS = frozenset(
    {
        "_distributed_broadcast_coalesced",
        "_pre_forward",
        "_sync_params_and_buffers",
        "_verify_param_shape_across_processes",
        "monitored_barrier",
    }
)
"""Python functions that call into C++ which issues collectives and waits for them."""

# --- Process groups

GROUP_CREATION, DEFAULT_TIMEOUT = "_new_process_group_helper", "_get_default_timeout"
BATCH_START, BATCH_END, BATCH_MANAGER = "_start_coalescing", "_end_coalescing", "_coalescing_manager"
ALL_GATHER_INTO_TENSOR = "all_gather_single" if hasattr(dist.ProcessGroup, "all_gather_single") else "_allgather_base"
_create_group: Any = getattr(c10d, GROUP_CREATION, None)  # as it is before our patch
_GLOO_GREETING = re.compile(r"\[Gloo\] Rank [0-9]+ is connected to ([0-9]+) peer ranks\. Expected number .* : \1\n")


def without_gloos_greeting(text: str) -> tuple[str, str]:
    """Up to torch 2.10, gloo prints a line in pieces when a group has formed. Also returns one that is unfinished."""
    whole, start, rest = _GLOO_GREETING.sub("", text).rpartition("[Gloo] Rank ")
    return (whole, start + rest) if start and "\n" not in rest else (whole + start + rest, "")


def with_plain_arguments(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt ``wrapper(create, name, members, backend, timeout, options)`` to stand around ``GROUP_CREATION``."""

    def adapted(
        original: Any, size: int, rank: int, members: Any, backend: str, store: Any, name: str, **kw: Any
    ) -> Any:
        create = functools.partial(original, size, rank, members, backend, store, name, **kw)
        return wrapper(create, name, tuple(members) or range(size), backend, kw["timeout"], kw.get("backend_options"))

    return adapted


def create_unlisted_group(
    name: str, members: Sequence[int], rank: int, backend: str, store: dist.Store, timeout: timedelta, options: Any
) -> dist.ProcessGroup:
    """A group made as torch makes them, but unknown to its registry."""
    listed = list(members) if dist.is_initialized() else []
    arguments = (len(members), members.index(rank), listed, dist.Backend(backend), store, name)
    group, _ = _create_group(*arguments, backend_options=options, timeout=timeout)
    unlist_group(group)
    return cast(dist.ProcessGroup, group)


def bare_gloo_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.ProcessGroup:
    """One that torch's registry never hears of, so any thread may make it."""
    group, kind = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    group._register_backend(torch.device("cpu"), kind, dist.ProcessGroupGloo(store, rank, size, timeout))
    return group


def unlist_group(group: dist.ProcessGroup) -> None:
    world = c10d._world
    tables: tuple[Any, ...] = (world.pg_map, world.pg_names, world.pg_group_ranks, world.pg_backend_config)
    for table in (*tables, world.pg_to_tag):
        table.pop(group, None)
    for tag, groups in list(world.tags_to_pg.items()):
        groups[:] = [other for other in groups if other is not group]
        if not groups:
            del world.tags_to_pg[tag]
    torch._C._distributed_c10d._unregister_process_group(group.group_name)


def list_group(group: dist.ProcessGroup, name: str, members: Sequence[int], backend: str, store: dist.Store) -> None:
    """Enter an unlisted group into torch's registry. The first one becomes the default group."""
    group._set_group_name(cast(Any, name))
    world, tag = c10d._world, f"ptd:{name}"
    world.pg_map[group], world.pg_names[group] = (dist.Backend(backend), store), group.group_name
    world.pg_backend_config[group] = str(c10d.BackendConfig(dist.Backend(backend)))
    world.pg_group_ranks[group] = {member: place for place, member in enumerate(members)}
    world.pg_to_tag[group] = tag
    for key in ("", tag):
        world.tags_to_pg.setdefault(key, []).append(group)
    torch._C._distributed_c10d._register_process_group(group.group_name, group)
    if not dist.is_initialized():
        c10d._update_default_pg(group)


def listed_groups() -> dict[str, dist.ProcessGroup]:
    return {name: group for group, name in c10d._world.pg_names.items()}


def default_store() -> dist.Store:
    return c10d._get_default_store()


def groups_made() -> int:
    """The counter from which torch names groups. Ranks that disagree on it wait for each other for ever."""
    return 0 if Feature.RECOVERY in without else c10d._world.group_count


def set_groups_made(number: int) -> None:
    if Feature.RECOVERY not in without:
        c10d._world.group_count = number


CAN_CHANGE_GLOOS_TIMEOUT = hasattr(dist.ProcessGroup, "set_timeout")
"""Not in torch 2.8."""


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    if CAN_CHANGE_GLOOS_TIMEOUT:
        group.set_timeout(timeout)
    else:
        for device in group._device_types:
            group._get_backend(device)._set_default_timeout(timeout)


def nccl_backend(group: dist.ProcessGroup) -> Any:
    return group._get_backend(torch.device("cuda"))


def cpu_backend(group: dist.ProcessGroup) -> Any:
    return group._get_backend(torch.device("cpu"))


def set_nccl_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    nccl_backend(group)._set_default_timeout(timeout)


def close_failed_batch(group: dist.ProcessGroup) -> None:
    """After an error in a batch, torch still counts it as open, and this thread can make no further communicator.

    NCCL has closed its own group, if that is where the error came from. So bring it to one open group, and end both.
    """
    nccl = ctypes.CDLL(None)
    if not hasattr(nccl, "ncclGroupEnd"):
        nccl = ctypes.CDLL("librccl.so.1" if torch.version.hip else "libnccl.so.2", os.RTLD_NOLOAD)
    nccl.ncclGroupEnd()
    nccl.ncclGroupStart()
    nccl_backend(group)._group_end()


def abandon_coalescing(batches: Sequence[tuple[dist.ProcessGroup, Any]]) -> None:
    for group, device in batches:
        with contextlib.suppress(BaseException):  # its communicator may have been aborted
            group._end_coalescing(device)
    if Feature.RECOVERY not in without:
        c10d._world.pg_coalesce_state.clear()


# --- DistributedDataParallel

if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

    BatchNorm = _BatchNorm
    Norm = _NormBase
else:  # these bases have no public name
    BatchNorm, Norm = torch.nn.BatchNorm1d.__base__, torch.nn.BatchNorm1d.__base__.__base__
DDP_BATCHNORM_CHECK = "_passing_sync_batchnorm_handle"
DDP_FORWARD_HOOK = "_pre_forward"
DDP_AFTER_FORWARD_HOOK = "_post_forward"
DDP_REDUCER_HOOK = "_ddp_init_helper"
COMM_HOOK_REGISTRATION = "_register_comm_hook"
_REDUCED, _EVER_REBUILT, _BUILTIN_HOOK = "_nbddp_reduced", "_nbddp_ever_rebuilt", "_nbddp_builtin_hook"


def note_reduced_parameters(model: DistributedDataParallel, parameters: list[torch.Tensor], *_: Any) -> None:
    """DDP keeps no list of them. It goes by which ones require gradients, and that may change."""
    vars(model)[_REDUCED] = list(parameters)


def reduced_parameters(model: DistributedDataParallel) -> set[torch.Tensor]:
    return set(vars(model).get(_REDUCED) or (parameter for parameter in model.parameters() if parameter.requires_grad))


def bucket_history(model: DistributedDataParallel) -> tuple[bool, bool]:
    """Whether it has ever rebuilt its buckets, and whether it has since the last reset."""
    rebuilt = bool(getattr(model, "_has_rebuilt_buckets", False))
    return rebuilt or vars(model).get(_EVER_REBUILT, False), rebuilt


def has_joined(model: DistributedDataParallel) -> bool:
    return bool(model._join_config.enable)


def leave_join(model: DistributedDataParallel) -> None:
    model._join_config = model._join_config.construct_disabled_join_config()


def is_mid_backward(model: DistributedDataParallel) -> bool:
    try:
        if hasattr(model, "reducer"):
            model._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def comm_hooks(model: DistributedDataParallel) -> list[tuple[Any, Any]]:
    return list(getattr(model, "_comm_hooks", ()))


def _builtin_hook(model: DistributedDataParallel) -> Any:
    if not hasattr(model, "reducer"):
        name = vars(model).get(_BUILTIN_HOOK, "")
    else:
        name = str(model._get_ddp_logging_data().get("comm_hook"))
    kind, _, member = name.partition(".")
    return getattr(dist.BuiltinCommHookType, member) if kind == "BuiltinCommHookType" else None


def count_hooks(value: Any) -> int:
    """Those that the user has registered on a module, a parameter or an optimizer."""
    tables = ["_backward_hooks", "_post_accumulate_grad_hooks", "_optimizer_step_pre_hooks"]
    tables += ["_optimizer_step_post_hooks", "_forward_hooks", "_forward_pre_hooks", "_backward_pre_hooks"]
    number = sum(len(getattr(value, table, None) or ()) for table in tables)
    if isinstance(value, DistributedDataParallel):
        number += len(comm_hooks(value)) + (_builtin_hook(value) is not None)
    return number


def reset_reducer(model: DistributedDataParallel) -> None:
    """Forget a half-finished backward pass, and keep the buckets."""
    if hasattr(model, "reducer"):
        vars(model)[_EVER_REBUILT] = bucket_history(model)[0]
        model._update_process_group(model.process_group)


def detach_reducer(model: DistributedDataParallel) -> None:
    """Stop a wrapper from reducing its module's gradients."""
    require(Feature.WRAPPING_AGAIN)
    if hasattr(model, "reducer"):
        model._remove_autograd_hooks()


@contextlib.contextmanager
def _as_when_wrapped(model: DistributedDataParallel) -> Iterator[None]:
    """Just the parameters that DDP was built to reduce require gradients."""
    now = {parameter: parameter.requires_grad for parameter in model.parameters()}
    reduced = reduced_parameters(model)
    try:
        for parameter in now:
            parameter.requires_grad_(parameter in reduced)
        yield
    finally:
        for parameter, requires_grad in now.items():
            parameter.requires_grad_(requires_grad)


def rebuild_reducer(model: DistributedDataParallel) -> None:
    """Start again from the buckets of a freshly wrapped model, with no collective. If that fails, nothing changes."""
    if model._delay_all_reduce_all_params:
        return
    builtin_hook, old = _builtin_hook(model), dict(vars(model))
    try:
        with _as_when_wrapped(model):
            parameters, sparse = model._build_params_for_reducer()
            names = model._build_debug_param_to_name_mapping(parameters)
            model._ddp_init_helper(parameters, sparse, names, model.static_graph)
        if model.static_graph:
            model.static_graph = False
            model._set_static_graph()
        for hook, state in model._comm_hooks:
            dist._register_comm_hook(model.reducer, state, hook)
        if builtin_hook is not None:
            model._register_builtin_comm_hook(builtin_hook)
    except BaseException:
        if vars(model).get("reducer") is not old.get("reducer"):
            model._remove_autograd_hooks()
        vars(model).update(old)
        raise
    vars(model).update({"_has_rebuilt_buckets": False, _EVER_REBUILT: False})
    if "reducer" in old:
        old["reducer"]._remove_autograd_hooks()


def bucket_layout(model: DistributedDataParallel) -> list[list[int]]:
    """The parameters in each bucket of the next backward pass, by number. It may issue a collective."""
    if not hasattr(model, "reducer"):
        return []
    if model.reducer._rebuild_buckets():  # the next forward pass would have
        model._has_rebuilt_buckets = True
    with _as_when_wrapped(model):
        numbers = {id(parameter): number for number, parameter in enumerate(model._build_params_for_reducer()[0])}
    buckets = model.reducer._get_zeros_like_grad_buckets()
    return [[numbers.get(id(parameter), -1) for parameter in bucket.parameters()] for bucket in buckets]


def set_bucket_layout(model: DistributedDataParallel, layout: list[list[int]]) -> None:
    """Start again from these buckets. No collective is issued."""
    assign = dist._compute_bucket_assignment_by_size
    # DDP takes no layout as an argument, and reverses the one that it computes.
    dist._compute_bucket_assignment_by_size = lambda *_: (layout[::-1], [model.bucket_bytes_cap] * len(layout))
    try:
        rebuild_reducer(model)
    finally:
        dist._compute_bucket_assignment_by_size = assign


def ddp_state(model: DistributedDataParallel) -> dict[str, Any]:
    """All of a DDP model that can be pickled. Its own ``__getstate__`` refuses any group but the default."""
    state = {key: value for key, value in vars(model).items() if key not in ("reducer", "logger")}
    return state | {_BUILTIN_HOOK: str(_builtin_hook(model))}


def replicated_parameters(model: DistributedDataParallel) -> dict[str, torch.nn.Parameter]:
    ignored = model.parameters_to_ignore
    delayed = {id(parameter) for parameter in model._delay_all_reduce_params}
    return {name: p for name, p in model.module.named_parameters() if name not in ignored or id(p) in delayed}


def compiled_original(value: object) -> torch.nn.Module | None:
    """The module inside a ``torch.compile`` wrapper."""
    children = vars(value).get("_modules") if isinstance(value, torch.nn.Module) else None
    return children.get("_orig_mod") if isinstance(children, dict) else None  # TorchScript has a class of its own


def layer_versions(state_dict: object) -> dict[str, Any]:
    """What a module's ``state_dict`` notes about each layer, by its path."""
    return dict(getattr(state_dict, "_metadata", {}))


def set_layer_versions(state_dict: Any, versions: dict[str, Any]) -> None:
    state_dict._metadata = versions


# --- FSDP2

FSDP_INIT_HOOK, FSDP_FORWARD_HOOK = "init", "_root_pre_forward"


def fsdp_state_class() -> type:
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    return FSDPState


def fsdp_state(module: Any) -> Any:
    is_known = Feature.SHARDED_MODELS not in without and hasattr(type(module), "_get_fsdp_state")
    return module._get_fsdp_state() if is_known else None


def fsdp_module(state: Any) -> torch.nn.Module:
    return cast(torch.nn.Module, state._modules[0])


def is_fsdp_root(state: Any) -> bool:
    return bool(state._is_root)


def fsdp_parameters(state: Any) -> Iterator[torch.nn.Parameter]:
    """The shards, also at a moment when the module holds gathered parameters in their place."""
    return (shard.sharded_param for shard in _fsdp_shards(state))


def _fsdp_shards(state: Any) -> Iterator[Any]:
    return (shard for group in _fsdp_groups(state) for shard in group.fsdp_params)


def _fsdp_groups(state: Any) -> Iterator[Any]:
    return (group for member in state._state_ctx.all_states for group in _own_fsdp_groups(member))


def _own_fsdp_groups(state: Any) -> Iterator[Any]:
    has_several = hasattr(state, "_fsdp_param_groups")  # from torch 2.12
    yield from state._fsdp_param_groups if has_several else filter(None, [state._fsdp_param_group])


def without_sharding(module: Any) -> tuple[type, dict[str, Any]]:
    """The class and state that a module would have with no FSDP or tensor parallelism. It still holds its shards."""
    require(Feature.SHARDED_MODELS)
    state = {
        key: value
        for key, value in vars(module).items()
        if not str(key).startswith(("__composable_api", "_is_fsdp", "_fsdp"))
    }
    for table in (
        "_forward_pre_hooks",
        "_forward_hooks",
        "_state_dict_pre_hooks",
        "_load_state_dict_pre_hooks",
        "_load_state_dict_post_hooks",
    ):
        state[table] = type(state[table])((key, hook) for key, hook in state[table].items() if not _is_shardings(hook))
    return type(module).__bases__[1] if hasattr(module, "_get_fsdp_state") else type(module), state


def _is_shardings(hook: Any) -> bool:
    hook = getattr(hook, "hook", hook)  # some are wrapped
    home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return home.startswith(("torch.distributed.fsdp", "torch.distributed.tensor"))


def is_under_sharding(value: object) -> bool:
    if not isinstance(value, torch.nn.Module):
        return False
    if Feature.SHARDED_MODELS in without:
        return any(hasattr(parameter, "placements") for parameter in value.parameters(recurse=False))
    hooks = [*value._forward_pre_hooks.values(), *value._forward_hooks.values()]
    return "_is_fsdp_managed_module" in vars(value) or any(map(_is_shardings, hooks))


def reset_fsdp(state: Any) -> None:
    if state._device.type == "cuda":
        torch.cuda.synchronize(state._device)  # FSDP's own streams may still be writing to what is dropped here
    for group in _fsdp_groups(state):
        group._all_gather_result = None  # the reset would wait for this prefetch, and raise if its group was cut
    if hasattr(state, "_reset_iter_state"):
        state._reset_iter_state()
    else:
        _make_fsdp_idle(state)


def drop_gathered_parameters(module: Any) -> None:
    """Undo ``unshard``, whether or not it has finished."""
    state = fsdp_state(module)
    for group in _own_fsdp_groups(state):
        group._all_gather_result = None
    module.reshard()


def clear_unsharded_gradients(state: Any) -> None:
    for shard in _fsdp_shards(state):
        if "unsharded_accumulated_grad" in vars(shard):  # from torch 2.15 it is only a view of the next
            shard.unsharded_accumulated_grad = None
        if hasattr(shard, "_unsharded_param"):
            shard._unsharded_param.grad = None


def _make_fsdp_idle(root: Any) -> None:
    """For a torch that has no reset of its own: as if the model had not run since it was last between steps."""
    idle, shared, streams = type(root._training_state).IDLE, root._state_ctx, root._comm_ctx
    shared.iter_forward_root, shared.post_backward_final_callback_queued = None, False
    streams.lazy_init(root._device)
    for member in shared.all_states:
        member._training_state = idle
        member._modules_to_run_forward.clear()
    for group in _fsdp_groups(root):
        group._training_state, group._partial_reduce_output, group._reshard_after_forward_event = idle, None, None
        group.finalize_backward()
        group._to_sharded()


# --- Optimizers and gradient scalers


def is_optimizer_step(code: Any) -> bool:
    """Whether ``code`` is the wrapper that torch puts around every optimizer's ``step``."""
    return bool(code.co_qualname == "Optimizer.profile_hook_step.<locals>.wrapper")


def inner_scheduler_states(state: dict[str, Any]) -> list[Any]:
    return list(state.get("_schedulers", ()))


def scheduler_settings(scheduler: Any) -> dict[str, Any]:
    """Its public attributes, and the private ones that hold its arguments."""
    arguments = ("_milestones", "_schedule_phases")
    own = vars(scheduler).items()
    return {name.lstrip("_"): value for name, value in own if name in arguments or not name.startswith("_")}


def note_last_rates(scheduler: Any, rates: list[Any]) -> None:
    scheduler._last_lr = rates


def inner_schedulers(scheduler: Any) -> list[Any]:
    """Those that a ``SequentialLR`` or a ``ChainedScheduler`` steps."""
    return list(getattr(scheduler, "_schedulers", ()))


def stage_of(scheduler: torch.optim.lr_scheduler.SequentialLR) -> int:
    """Which of its schedulers takes its next step."""
    return bisect.bisect_right(scheduler._milestones, scheduler.last_epoch + 1)


def finish_scaler_step(scaler: torch.amp.GradScaler, optimizers: Sequence[torch.optim.Optimizer]) -> None:
    """Leave a scaler ready for a new step. One left between ``step`` and ``update`` would refuse it."""
    states = getattr(scaler, "_per_optimizer_states", {})
    if any(id(o) in states and states[id(o)]["stage"].name == "STEPPED" for o in optimizers):
        scaler.update()
    for optimizer in optimizers:
        states.pop(id(optimizer), None)
        for lent in ("grad_scale", "found_inf"):  # a fused optimizer has these for the length of one step
            vars(optimizer).pop(lent, None)


# --- Loaders


def loader_iterator_class() -> type:
    return torch.utils.data.dataloader._BaseDataLoaderIter


def retire_workers(loader: torch.utils.data.DataLoader[Any]) -> None:
    """Let go of its persistent workers. The next epoch starts new ones."""
    loader._iterator = None


# --- Tensors

_VERSION = operator.attrgetter("_version")


def version(tensor: torch.Tensor) -> int:
    """Grows with each in-place change."""
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: Sequence[torch.Tensor]) -> int:
    """The sum of their ``version``s, with no Python call for each."""
    try:
        return sum(map(_VERSION, tensors))
    except RuntimeError:  # one was made in inference mode
        return sum(map(version, tensors))


def is_view(tensor: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and tensor._is_view()


def plain_parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The dense tensors that hold its values: a DTensor's shard, or a sparse tensor's indices and values."""
    own: Any = tensor
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return
    if hasattr(type(tensor), "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in own.__tensor_flatten__()[0])
        yield from (part for each in inner if isinstance(each, torch.Tensor) for part in plain_parts(each))
    elif tensor.layout is torch.sparse_coo:
        yield from (own._indices(), own._values())
    elif tensor.layout is torch.sparse_csr:
        yield from (own.crow_indices(), own.col_indices(), own.detach().values())
    elif tensor.layout is torch.strided and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        yield tensor


def saved_for_backward(node: Any) -> list[torch.Tensor]:
    """What a node of a graph holds. Its public attributes would run hooks, such as a checkpoint's second pass."""
    found = []
    for name in _saved_names(node.__class__):
        with contextlib.suppress(RuntimeError):  # backward has freed them
            saved = getattr(node, name)
            found += [getattr(each, "data", None) for each in (saved if isinstance(saved, tuple) else [saved])]
    return [each for each in found if isinstance(each, torch.Tensor)]


@functools.cache
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def is_capturing() -> bool:
    """Whether what this thread launches goes into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def leaves_by_path(tree: Any) -> dict[str, Any]:
    return {_trees().keystr(path): leaf for path, leaf in _trees().tree_leaves_with_path(tree)}


def leaves(tree: Any) -> list[Any]:
    return list(_trees().tree_flatten(tree)[0])


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    return _trees().tree_map(function, tree)


def _trees() -> Any:
    return torch.utils._pytree


def storage_identity(storage: torch.UntypedStorage) -> int:
    require(Feature.TENSOR_TRANSFERS)
    return int(storage._cdata)


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    require(Feature.TENSOR_TRANSFERS)
    return storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    require(Feature.TENSOR_TRANSFERS)
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


class _Foreach:
    """``foreach.add_(tensors, others)`` and its kin: one kernel for a whole list."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, f"_foreach_{name}")


foreach = _Foreach()
