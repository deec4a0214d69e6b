"""Deciding each rank's device, backend, threads and environment. Pure, so that it is tested without GPUs."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nbddp import features
from nbddp.errors import GpusMissing, LaunchError, UsageError
from nbddp.features import Feature, Moved
from nbddp.launch import hostlist
from nbddp.launch.machine import thread_env, threads_per_rank
from nbddp.launch.options import CPU_RANKS, Options
from nbddp.protocol.host import HostFacts, Machine
from nbddp.wording import count, ranges

_NCCL_GUARDS = (
    "ASYNC_ERROR_HANDLING",
    "ENABLE_MONITORING",
    "DUMP_ON_TIMEOUT",
    "WAIT_TIMEOUT_DUMP_MILSEC",
    "RETHROW_CUDA_ERRORS",
)


@dataclass(frozen=True)
class Placement:
    """What one host's ranks get."""

    devices: tuple[str, ...]
    backend: str
    threads: int
    visible_gpus: str | None = None
    gpu_variable: str = "CUDA_VISIBLE_DEVICES"
    """The variable that ``visible_gpus`` is the value of."""
    notice: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class SurveyedHost:
    """A host, as far as it bears on placement."""

    name: str
    facts: HostFacts
    machine: Machine


def lay_out(options: Options, sites: Sequence[SurveyedHost]) -> tuple[Placement, ...]:
    """A placement for each host, all with one backend."""
    plans = [_place_on(site, options, options.ranks_asked(node)) for node, site in enumerate(sites)]
    on_cpu = [site.name for site, plan in zip(sites, plans, strict=True) if plan.devices[0] == "cpu"]
    if 0 < len(on_cpu) < len(sites):
        raise GpusMissing(
            f"torch sees GPUs on some hosts, but none on {hostlist.compress(on_cpu)}. "
            "Leave those out, or use --device cpu",
            on_cpu,
        )
    if on_cpu and options.gpus_asked() and options.device == "auto":
        notice = "Slurm has set GPUs aside, but torch sees none there, so the ranks are on the CPU. Is it a CPU build?"
        plans[0] = dataclasses.replace(plans[0], notice=notice)
    backend = plans[0].backend if len({plan.backend for plan in plans}) == 1 else "gloo"
    return tuple(dataclasses.replace(plan, backend=backend) for plan in plans)


def moved_on(sites: Sequence[SurveyedHost]) -> Moved:
    """All ranks do without what any host's torch cannot serve."""
    return {feature: names for site in sites for feature, names in site.facts.moved.items()}


def can_recover(moved: Moved, plan: Placement) -> bool:
    return Feature.RECOVERY not in moved and not (Feature.NCCL_RECOVERY in moved and "nccl" in plan.backend)


def notice_of(moved: Moved, options: Options, plan: Placement) -> str:
    """Of the features that these ranks would have had."""
    on_nccl = options.recovery and "nccl" in plan.backend
    applies = {
        Feature.RECOVERY: options.recovery,
        Feature.REDUCE_OPS: options.check_collectives,
        Feature.CPU_SYNC_BATCHNORM: plan.devices[0] == "cpu",
        **dict.fromkeys((Feature.NCCL_RECOVERY, Feature.NCCL_SHORTCUTS, Feature.QUIET_ABORT), on_nccl),
    }
    missed = {feature: names for feature, names in moved.items() if applies.get(feature, True)}
    return features.notice(missed) if missed else ""


def _place_on(site: SurveyedHost, options: Options, nprocs: int | None) -> Placement:
    own = site.machine
    try:
        refuse_too_many(nprocs, own)
        return place(dataclasses.replace(options, nprocs=nprocs), site.facts, own.cores, own.env)
    except GpusMissing as error:
        if options.is_remote:
            error.args, error.hosts = (f"On {site.name}: {error}",), [site.name]
        raise
    except (LaunchError, UsageError) as error:
        if not options.is_remote:
            raise
        raise LaunchError(f"On {site.name}: {error}", [site.name]) from None


def refuse_too_many(nprocs: int | None, own: Machine) -> None:
    if (nprocs or 0) > own.most_ranks:
        raise UsageError(
            f"--nprocs {nprocs}: this machine holds at most {own.most_ranks} ranks ({own.limited_by}). Try fewer."
        )


def place(options: Options, host: HostFacts, cores: int, env: Mapping[str, str]) -> Placement:
    gpus = _choose_gpus(options, host, env)
    nprocs = options.nprocs or len(gpus) or CPU_RANKS
    shared = 0 < len(gpus) < nprocs
    backend = options.backend or ("nccl" if gpus and not shared and "nccl" in host.backends else "gloo")
    if "nccl" in backend and not (gpus and "nccl" in host.backends):
        cause = "this torch was built without NCCL" if gpus else "NCCL needs GPUs, and these ranks are on the CPU"
        raise LaunchError(f"--backend {backend}: {cause}. Try --backend gloo")
    notice = None
    if shared:
        way = "NCCL, which is slow when ranks take turns on a GPU" if "nccl" in backend else "gloo"
        notice = (
            f"{nprocs} ranks share {count(len(gpus), 'GPU')}, over {way}. "
            "Put tensors on `device`: cuda:{local_rank} does not exist for every rank."
        )
    return Placement(
        devices=tuple(f"cuda:{rank % len(gpus)}" if gpus else "cpu" for rank in range(nprocs)),
        backend=backend,
        threads=threads_per_rank(options.threads, nprocs, cores, env),
        visible_gpus=",".join(gpus) if options.gpus else None,
        gpu_variable=_gpu_variable(host, env),
        notice=notice,
    )


def _gpu_variable(host: HostFacts, env: Mapping[str, str]) -> str:
    """On ROCm, HIP's variable outranks CUDA's. Both count within ROCR_VISIBLE_DEVICES, which is left as it is."""
    follows_cuda = "CUDA_VISIBLE_DEVICES" in env and "HIP_VISIBLE_DEVICES" not in env
    return "HIP_VISIBLE_DEVICES" if host.is_rocm and not follows_cuda else "CUDA_VISIBLE_DEVICES"


def _choose_gpus(options: Options, host: HostFacts, env: Mapping[str, str]) -> list[str]:
    """The chosen GPUs, named as the variable that limits them does."""
    if options.device == "cpu":
        return []
    variable = _gpu_variable(host, env)
    visible = env.get(variable)
    names = [name.strip() for name in visible.split(",")] if visible is not None else list(map(str, range(host.gpus)))
    names = names[: host.gpus]
    limit = "" if visible is None else f" (counting within {variable}={visible})"
    asked = f"--gpus {ranges(options.gpus)}" if options.gpus else "--device cuda"
    if not names and (options.gpus or options.device == "cuda"):
        raise GpusMissing(f"{asked}: torch sees no GPU here{limit}. Leave it out to get CPU ranks.")
    if options.gpus and max(options.gpus) >= len(names):
        error = GpusMissing(
            f"{asked}: this machine has GPUs {ranges(range(len(names)))}{limit}. "
            f"Try --gpus {ranges(range(min(len(names), len(options.gpus))))}, or leave it out to use them all."
        )
        error.places = [place for place, index in enumerate(options.gpus) if index >= len(names)]
        raise error
    return [names[index] for index in options.gpus] if options.gpus else names


def rank_env(
    plans: Sequence[Placement], node: int, local_rank: int, master: tuple[str, int], run_id: str, recovery: bool
) -> dict[str, str]:
    """torchrun's variables, and the few more that a rank needs."""
    placement, sizes = plans[node], [len(plan.devices) for plan in plans]
    device = placement.devices[local_rank]
    env = thread_env(placement.threads)
    env |= dict.fromkeys(("RANK", "ROLE_RANK"), str(sum(sizes[:node]) + local_rank))
    env |= dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(sum(sizes)))
    env |= {"LOCAL_RANK": str(local_rank), "LOCAL_WORLD_SIZE": str(sizes[node])}
    env |= {"GROUP_RANK": str(node), "GROUP_WORLD_SIZE": str(len(plans)), "ROLE_NAME": "default"}
    env |= {"MASTER_ADDR": master[0], "MASTER_PORT": str(master[1]), "NBDDP_DEVICE": device}
    env |= {"TORCHELASTIC_RUN_ID": run_id, "TORCHELASTIC_RESTART_COUNT": "0", "TORCHELASTIC_MAX_RESTARTS": "0"}
    if placement.visible_gpus is not None:
        env[placement.gpu_variable] = placement.visible_gpus
    if device == "cpu":
        env["ACCELERATE_USE_CPU"] = "true"  # or each rank's Accelerator() believes that it is alone
    if "nccl" in placement.backend and len(set(placement.devices)) < len(placement.devices):
        # NCCL refuses two ranks of one host on one GPU. As hosts of their own, they talk through sockets.
        env["NCCL_HOSTID"] = f"{run_id}-{env['RANK']}"
    if recovery:
        env["TORCH_GLOO_LAZY_INIT"] = "0"  # a group's sockets are found as it forms
        if "nccl" in placement.backend:
            # After an abort, torch would poll a non-blocking communicator for 30 minutes, and its watchdog and
            # heartbeat monitor would end the process.
            env["TORCH_NCCL_USE_COMM_NONBLOCKING"] = "0"
            env |= {f"TORCH_NCCL_{name}": "0" for name in _NCCL_GUARDS}
    return env


def interface_env(interface: str, own: Machine, was_chosen: bool) -> dict[str, str]:
    """For ranks on several hosts. What a site or the user has set stands, unless ``--interface`` is given.

    gloo's is the first that the hosts try, so it is ``interface`` if they can reach each other there.
    """
    for_gloo = own.env.get("GLOO_SOCKET_IFNAME", "")
    if was_chosen or interface not in for_gloo.split(","):
        for_gloo = interface
    for_nccl = own.env.get("NCCL_SOCKET_IFNAME", "")
    if was_chosen or for_nccl.lstrip("=") in ("", "lo"):
        for_nccl = f"={interface}"  # without the sign it is a prefix, and eth1 would match eth10
    return {"GLOO_SOCKET_IFNAME": for_gloo, "NCCL_SOCKET_IFNAME": for_nccl}
