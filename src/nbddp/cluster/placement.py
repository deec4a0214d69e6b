"""Deciding each rank's device, backend, threads and environment. Pure, so that it is tested without GPUs."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nbddp.cluster.options import Options
from nbddp.errors import LaunchError
from nbddp.launch.messages import HostFacts
from nbddp.wording import count, ranges

CPU_RANKS = 2
_NCCL_GUARDS = (
    "ASYNC_ERROR_HANDLING",
    "ENABLE_MONITORING",
    "DUMP_ON_TIMEOUT",
    "WAIT_TIMEOUT_DUMP_MILSEC",
    "RETHROW_CUDA_ERRORS",
)
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Placement:
    devices: tuple[str, ...]
    backend: str
    threads: int
    visible_gpus: str | None = None
    notice: str | None = field(default=None, compare=False)


def place(options: Options, host: HostFacts, cores: int, env: Mapping[str, str]) -> Placement:
    gpus = _choose_gpus(options, host, env)
    nprocs = options.nprocs or len(gpus) or CPU_RANKS
    shared = 0 < len(gpus) < nprocs
    backend = options.backend or ("nccl" if gpus and not shared and "nccl" in host.backends else "gloo")
    if "nccl" in backend and (not gpus or shared or "nccl" not in host.backends):
        found = (
            "this torch was built without it" if gpus and not shared else f"there are {len(gpus)} for {nprocs} ranks"
        )
        raise LaunchError(f"--backend {backend}: NCCL needs a GPU for each rank, and {found}. Try --backend gloo")
    notice = None
    if shared:
        notice = (
            f"{nprocs} ranks share {count(len(gpus), 'GPU')}, over gloo. "
            "Put tensors on `device`: cuda:{local_rank} does not exist for every rank."
        )
    return Placement(
        devices=tuple(f"cuda:{rank % len(gpus)}" if gpus else "cpu" for rank in range(nprocs)),
        backend=backend,
        threads=threads_per_rank(options, nprocs, cores, env),
        visible_gpus=",".join(gpus) if options.gpus else None,
        notice=notice,
    )


def _choose_gpus(options: Options, host: HostFacts, env: Mapping[str, str]) -> list[str]:
    """The chosen GPUs, named as CUDA_VISIBLE_DEVICES names them."""
    if options.device == "cpu":
        return []
    visible = env.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in visible.split(",")] if visible is not None else list(map(str, range(host.gpus)))
    names = names[: host.gpus]
    limit = "" if visible is None else f" (counting within CUDA_VISIBLE_DEVICES={visible})"
    asked = f"--gpus {ranges(options.gpus)}" if options.gpus else "--device cuda"
    if not names and (options.gpus or options.device == "cuda"):
        raise LaunchError(f"{asked}: torch sees no GPU here{limit}. Leave it out to get CPU ranks.")
    if options.gpus and max(options.gpus) >= len(names):
        raise LaunchError(
            f"{asked}: this machine has GPUs {ranges(range(len(names)))}{limit}. "
            f"Try --gpus {ranges(range(min(len(names), len(options.gpus))))}, or leave it out to use them all."
        )
    return [names[index] for index in options.gpus] if options.gpus else names


def threads_per_rank(options: Options, nprocs: int, cores: int, env: Mapping[str, str]) -> int:
    wish = env.get("OMP_NUM_THREADS", "")
    return options.threads or max(1, min(cores // nprocs, int(wish) if wish.isdecimal() else cores))


def thread_env(threads: int) -> dict[str, str]:
    return dict.fromkeys(_THREAD_VARIABLES, str(threads))


def rank_env(placement: Placement, rank: int, port: int, run_id: str, recovery: bool) -> dict[str, str]:
    """torchrun's variables, and the few more that a rank needs."""
    size, device = str(len(placement.devices)), placement.devices[rank]
    env = thread_env(placement.threads)
    env |= dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))
    env |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), size)
    env |= {"GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1", "ROLE_NAME": "default"}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "NBDDP_DEVICE": device}
    env |= {"TORCHELASTIC_RUN_ID": run_id, "TORCHELASTIC_RESTART_COUNT": "0", "TORCHELASTIC_MAX_RESTARTS": "0"}
    if placement.visible_gpus is not None:
        env["CUDA_VISIBLE_DEVICES"] = placement.visible_gpus
    if device == "cpu":
        env["ACCELERATE_USE_CPU"] = "true"  # or each rank's Accelerator() believes that it is alone
    if recovery:
        env["TORCH_GLOO_LAZY_INIT"] = "0"  # a group's sockets are found as it forms
        if "nccl" in placement.backend:
            # NCCL allows an abort only of a non-blocking communicator, and torch's watchdog and heartbeat monitor
            # would end the process after one.
            env["TORCH_NCCL_USE_COMM_NONBLOCKING"] = "1"
            env |= {f"TORCH_NCCL_{name}": "0" for name in _NCCL_GUARDS}
    return env
