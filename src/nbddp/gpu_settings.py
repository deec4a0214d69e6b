"""Environment variables that CUDA, NCCL and torch's allocator read only as a rank starts."""

import re
import shlex
from collections.abc import Mapping

_READ_AT_START = re.compile(
    r"(TORCH_)?NCCL_\w+|TORCH_FR_BUFFER_SIZE|PYTORCH_(CUDA_|HIP_)?ALLOC_CONF|(CUDA|HIP|ROCR)_VISIBLE_DEVICES"
    r"|CUDA_(LAUNCH_BLOCKING|DEVICE_ORDER|DEVICE_MAX_CONNECTIONS|MODULE_LOADING)"
)


def is_read_at_start(name: str) -> bool:
    return _READ_AT_START.fullmatch(name) is not None


def among(env: Mapping[str, str]) -> dict[str, str]:
    return {name: env[name] for name in env if is_read_at_start(name)}


def too_late(name: str, value: str, is_remote: bool, in_notebook: bool = False) -> str:
    """The line for a setting that was made on a running rank, or ``in_notebook`` since the ranks started."""
    if is_remote and name.endswith("_VISIBLE_DEVICES"):  # the others go along to every host
        export = shlex.quote(f"export {name}={shlex.quote(value)}")
        fix = (
            f"%env and %ddp_restart do not send this one to other hosts: start the cluster again with --setup {export}"
        )
    elif in_notebook:
        fix = "It was set with %env or os.environ after they started: %ddp_restart applies it."
    else:
        fix = f"Run `%env {name}={value}` outside %%ddp (in auto mode, under %%local), and then %ddp_restart"
    return f"{name} comes too late for ranks that are running. {fix}"
