"""What is asked of Slurm, and the scripts that ask it."""

import math
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nbddp.errors import UsageError
from nbddp.launch.remote import preamble
from nbddp.launch.slurm import gpus

# Slurm would give the one task on each node a part of what the node's ranks need, or put the log out of our sight.
_OURS = {
    "ntasks": "--nodes and --nprocs",
    "ntasks-per-node": "--nprocs",
    "tasks-per-node": "--nprocs",
    "ntasks-per-gpu": "--nprocs",
    "gpus-per-task": "--gpus-per-node",
    "chdir": "%cd",
    **dict.fromkeys(("output", "error", "wrap", "array", "wait", "test-only", "help", "usage"), ""),
}
_SHORT = {"n": "ntasks", "o": "output", "e": "error", "a": "array", "D": "chdir", "W": "wait", "M": "clusters"}
_SHORT |= {"p": "partition", "A": "account", "t": "time", "N": "nodes", "c": "cpus-per-task", "J": "job-name"}
_SHORT |= {"w": "nodelist", "x": "exclude", "q": "qos", "C": "constraint", "d": "dependency", "b": "begin"}
_SHORT |= {"G": "gpus", "L": "licenses", "H": "hold", "s": "oversubscribe", "k": "no-kill"}
# The options that are read here must be known under sbatch's abbreviations too.
_READ = {"clusters", "partition", "nodes", "nodelist", "exclude", "exclusive", "export", "requeue", "no-requeue"}
_READ |= {"job-name", "gres", "gpus", "gpus-per-node", "gpus-per-socket", "sockets-per-node", "tres-per-task"}
_READ |= {"cpus-per-task", "cpus-per-gpu", "mem", "mem-per-cpu", "mem-per-gpu"}
_MOST_GPUS_ON_A_NODE = 8
_STEP_SETTINGS = (
    "SLURM_NTASKS SLURM_NPROCS SLURM_TASKS_PER_NODE SLURM_NTASKS_PER_GPU SLURM_CPUS_PER_TASK SLURM_GPUS_PER_TASK "
    "SLURM_GPUS SLURM_GPUS_PER_SOCKET SLURM_TRES_PER_TASK SLURM_GPU_BIND SLURM_TRES_BIND SLURM_DISTRIBUTION "
    "SLURM_NTASKS_PER_TRES SLURM_NTASKS_PER_CORE SLURM_NTASKS_PER_SOCKET SLURM_EXACT SLURM_EXCLUSIVE SLURM_GRES "
    "SRUN_CPUS_PER_TASK SLURM_HINT SLURM_CLUSTERS SRUN_OUTPUT SRUN_ERROR"
)
_FOR_A_CONTAINER = re.compile(r"--(no-)?container\b")
_GPU_VARIABLES = {"gres": "SBATCH_GRES", "gpus": "SBATCH_GPUS", "gpus-per-node": "SBATCH_GPUS_PER_NODE"}


@dataclass(frozen=True)
class Request:
    """What is asked of Slurm, and what runs before the agents."""

    options: tuple[str, ...]
    """For sbatch, each as ``--name`` or ``--name=value``."""
    setup: tuple[str, ...]
    python: str | None
    container: tuple[str, ...] = ()
    """For srun. Given to sbatch, they would put the whole script into the image, which has no srun."""

    def value(self, name: str) -> str | None:
        return value_in(self.options, name)

    @property
    def clusters(self) -> str:
        """Those that sbatch will choose among. Empty for the one that this machine belongs to."""
        return self.value("clusters") or os.environ.get("SLURM_CLUSTERS") or os.environ.get("SBATCH_CLUSTERS", "")

    @property
    def first_cluster(self) -> str:
        return self.clusters.partition(",")[0]

    def gpus_on_a_node(self) -> int:
        """As the options or sbatch's variables have it. Without ``--nodes``, Slurm takes as few nodes as will do."""
        inherited = [f"--{name}={value}" for name, variable in _GPU_VARIABLES.items() if (value := os.getenv(variable))]
        options = (*inherited, *self.options)
        nodes = re.match("[1-9][0-9]*", self.value("nodes") or "")
        in_all = gpus.in_option(value_in(options, "gpus") or "")
        share = math.ceil(in_all / int(nodes[0])) if nodes else min(in_all, _MOST_GPUS_ON_A_NODE)
        return gpus_per_node(options) or share

    def names_cpus(self) -> bool:
        own = r"--(cpus-per-|exclusive(=topo)?$|tres-per-task=(.*,)?cpu[=:])"
        return any(re.match(own, option) for option in self.options)

    def with_defaults(self, *defaults: str) -> tuple[str, ...]:
        if not os.environ.get("SBATCH_EXPORT", "").upper().startswith("ALL"):
            defaults = (*defaults, "--export=ALL")  # some sites' default is NONE
        named = {name_of(option).removeprefix("no-") for option in self.options}
        return (*(option for option in defaults if name_of(option).removeprefix("no-") not in named), *self.options)


def name_of(option: str) -> str:
    return option.removeprefix("--").partition("=")[0]


def value_in(options: Sequence[str], name: str) -> str | None:
    """As in sbatch, the last one counts."""
    return next((option.partition("=")[2] for option in reversed(options) if name_of(option) == name), None)


def is_for_container(option: str) -> bool:
    """Pyxis's options, and Slurm's own for OCI images."""
    return bool(_FOR_A_CONTAINER.match(option))


def gpus_per_node(options: Sequence[str]) -> int:
    """0 unless the options say how many each node gets."""
    if own := value_in(options, "gpus-per-node") or (value_in(options, "nodes") == "1" and value_in(options, "gpus")):
        return gpus.in_option(own)
    if (each := value_in(options, "gpus-per-socket")) and (
        n := value_in(options, "sockets-per-node") or ""
    ).isdecimal():
        return gpus.in_option(each) * int(n)
    return gpus.in_resources(value_in(options, "gres") or value_in(options, "tres-per-task") or "")


def normalized(words: Iterable[str]) -> tuple[str, ...]:
    """sbatch's options in any spelling, each as ``--name`` or ``--name=value``."""
    options: list[str] = []
    for word in words:
        if (short := re.fullmatch(r"-([A-Za-z])=?(.*)", word, re.DOTALL)) and short[1] in _SHORT:
            word = f"--{_SHORT[short[1]]}" + (f"={short[2].strip()}" if short[2] else "")
        if match := re.fullmatch(r"--([a-z][\w-]*)(?:(?:=|\s+)(.*))?", word, re.DOTALL):
            options.append(f"--{_in_full(match[1].replace('_', '-'))}" + ("" if match[2] is None else f"={match[2]}"))
        elif options and "=" not in options[-1] and not word.startswith("-"):
            options[-1] += f"={word}"
        else:
            raise UsageError(f"{word!r} is not an option of sbatch's. Write it in its long form, as --qos=high")
    for option in options:
        given = name_of(option)  # sbatch takes abbreviations
        if given != "gpus" and (name := next((ours for ours in _OURS if ours.startswith(given)), None)):
            instead = f"Use {_OURS[name]}." if _OURS[name] else "Leave it out."
            raise UsageError(f"--{name} cannot be passed to sbatch: nbddp starts one task on each node. {instead}")
    return tuple(options)


def _in_full(name: str) -> str:
    meant = [known for known in (*_READ, *_OURS) if known.startswith(name)]
    return meant[0] if len(meant) == 1 else name


def check_text(flag: str, value: str) -> None:
    if not value.isprintable():
        raise UsageError(f"{flag} {value!r}: a batch script cannot hold a line break or a control character there.")


def duration(given: str | int) -> str:
    """Slurm's own forms pass as they are, and ``90m``, ``2h`` and ``1d12h`` become minutes."""
    text = str(given).strip().lower()
    if re.fullmatch(r"([0-9]+-)?[0-9]+(:[0-9]+){0,2}|infinite|unlimited", text):
        return text
    if text and (match := re.fullmatch(r"(?:([0-9]+)d)?(?:([0-9]+)h)?(?:([0-9]+)m(?:in)?)?", text)):
        return str(
            sum(int(number or 0) * minutes for number, minutes in zip(match.groups(), (1440, 60, 1), strict=True))
        )
    raise UsageError(f"--time {given}: expected minutes, HOURS:MINUTES:SECONDS or DAYS-HOURS. Try --time 2:00:00")


def output_option(folder: str, pattern: str) -> str:
    """Slurm reads ``%j`` and its like in the whole of a log's path, unless there is a backslash in it."""
    check_text("The folder", folder)
    literal = folder.replace("\\", "\\\\") if "\\" in folder else folder.replace("%", "%%")
    return f"--output={literal}/{pattern}"


def batch_script(options: Sequence[str], request: Request, body: Sequence[str], first: Sequence[str] = ()) -> str:
    """``first`` comes before the set-up lines."""
    set_up = preamble.lines(request.setup, request.python)
    return "\n".join(["#!/bin/bash", *map(_directive, options), *first, *set_up, *body, ""])


def _directive(option: str) -> str:
    flag, equals, value = option.partition("=")
    if equals and not re.fullmatch(r"[\w@%+=:,./\[\]-]+", value, re.ASCII):
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'  # sbatch reads this line itself, and no shell does
    return f"#SBATCH {flag}{equals}{value}"


def srun(more: Sequence[str]) -> str:
    """One task on each node, with all the node's share of the allocation, whatever its tasks were meant to be."""
    flags = ["--ntasks-per-node=1", "--overlap", "--whole", "--cpu-bind=none", "--gpu-bind=none", "--mpi=none"]
    flags += ["--export=ALL", "--input=none", "--kill-on-bad-exit=0", "--wait=0", "--no-kill", *more]
    return shlex.join(["srun", *flags])


def step_settings() -> list[str]:
    """What srun would inherit must not shape its step. A rank that runs out of memory must not end the others."""
    return [f"unset {_STEP_SETTINGS}", "export SLURM_OOM_KILL_STEP=0"]


def with_mount(container: Sequence[str], folder: str) -> list[str]:
    """Pyxis shows a container only what it is told to, and the agents' invitation is in ``folder``."""
    mounts = [option.partition("=")[2] for option in container if name_of(option) == "container-mounts"]
    targets = [mount.split(":")[:2][-1].rstrip("/") for mount in ",".join(mounts).split(",") if mount]
    is_pyxis = value_in(container, "container-image") or value_in(container, "container-name")
    if not is_pyxis or folder in targets or re.search("[,:]", folder):
        return list(container)
    others = [option for option in container if name_of(option) != "container-mounts"]
    return [*others, "--container-mounts=" + ",".join([*mounts, f"{folder}:{folder}"])]


def env_for_sbatch() -> dict[str, str]:
    """Without what belongs to a job that this process may be running in, or stands for an option that we refuse."""
    kept = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
    dropped = ("SLURM_", "SBATCH_ARRAY_INX", "SBATCH_ERROR")
    env = {name: value for name, value in os.environ.items() if not name.startswith(dropped) or name in kept}
    env.pop("SBATCH_WAIT", None)
    return env
