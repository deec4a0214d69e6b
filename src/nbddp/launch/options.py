"""What the user may choose about a cluster, checked as far as that is possible before anything starts."""

import dataclasses
import math
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from nbddp.errors import UsageError
from nbddp.launch import hostlist
from nbddp.launch.slurm import request
from nbddp.wording import parse_ranges

CPU_RANKS = 2
_LOOPBACK_NAMES = ("127.0.0.1", "localhost")
_SBATCH_TEXTS = ("gpus_per_node", "partition", "account", "time", "mem", "job_name", "comment", "nodelist", "exclude")
_FOR_SBATCH = ("nodes", "cpus_per_task", *_SBATCH_TEXTS)
SLURM_ONLY = (*_FOR_SBATCH, "sbatch")
REMOTE_ONLY = ("setup", "interface", "python")


@dataclass(frozen=True)
class Options:
    nprocs: int | None = None
    device: str = "auto"
    gpus: tuple[int, ...] | None = None
    backend: str | None = None
    init_method: str | None = None
    threads: int | None = None
    timeout: float = 120.0
    check_collectives: bool = False
    recovery: bool = True
    run_ahead: bool = False
    hosts: hostlist.Slots | None = None
    hostfile: str | None = None
    """Read at once, into ``hosts``."""
    slurm: bool = False
    nodes: int | None = None
    gpus_per_node: str | None = None
    partition: str | None = None
    account: str | None = None
    time: str | None = None
    cpus_per_task: int | None = None
    mem: str | None = None
    job_name: str | None = None
    comment: str | None = None
    nodelist: str | None = None
    exclude: str | None = None
    sbatch: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()
    interface: str | None = None
    python: str | None = None

    def __post_init__(self) -> None:
        for name in ("nprocs", "threads", "nodes", "cpus_per_task"):
            value = getattr(self, name)
            if value is not None and (not hasattr(value, "__index__") or value < 1):
                raise UsageError(f"{_flag(name)} {value}: expected a whole number from 1 up. Try {_flag(name)} 2")
        self._set("timeout", Options.timeout if self.timeout is None else self.timeout)
        if not (isinstance(self.timeout, int | float) and 0 < self.timeout < math.inf):
            raise UsageError(f"--timeout {self.timeout}: expected a positive number of seconds. Try --timeout 300")
        device = str(self.device).lower()
        self._set("device", "cuda" if device == "gpu" else device)
        if self.device not in ("auto", "cpu", "cuda"):
            raise UsageError(f"--device {self.device}: expected auto, cpu or cuda. To choose GPUs, try --gpus 0,2")
        if self.gpus is not None:
            self._set("gpus", parse_ranges(self.gpus, "--gpus"))
            if self.device == "cpu":
                raise UsageError("--gpus and --device cpu contradict each other. Leave one out.")
        if self.backend is not None:
            self._set("backend", str(self.backend).lower())
            if not re.fullmatch("gloo|nccl|cpu:gloo,cuda:nccl", self.backend):
                raise UsageError(f"--backend {self.backend}: expected gloo, nccl or cpu:gloo,cuda:nccl.")
        if self.check_collectives and not self.recovery:
            raise UsageError("--check-collectives needs the interception that --no-recovery turns off. Leave one out.")
        self._check_hosts()
        self._check_slurm()
        self.store_url()

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _check_hosts(self) -> None:
        if sum((self.hosts is not None, self.hostfile is not None, bool(self.slurm))) > 1:
            raise UsageError("Give one of --hosts, --hostfile and --slurm. To choose Slurm's nodes, use --nodelist.")
        if self.hostfile is not None or self.hosts is not None:
            self._set(
                "hosts", hostlist.parse(self.hosts) if self.hosts is not None else hostlist.read(str(self.hostfile))
            )
            self._set("hostfile", None)
        self._set("setup", tuple(map(str, [self.setup] if isinstance(self.setup, str) else self.setup or ())))
        self._set("python", self.python and os.fspath(self.python))
        for name in REMOTE_ONLY:
            if getattr(self, name) and not self.is_remote:
                raise UsageError(
                    f"{_flag(name)} is for ranks on other machines. Add --slurm or --hosts, or leave it out."
                )

    def _check_slurm(self) -> None:
        self._set("sbatch", request.normalized(_words(self.sbatch)))
        for name in _SBATCH_TEXTS:
            value = getattr(self, name)
            self._set(name, ",".join(map(str, value)) if isinstance(value, list | tuple) else _text(value))
        if not self.slurm:
            if given := [*map(_flag, self.for_sbatch()), *self.sbatch]:
                raise UsageError(f"{given[0]} is an option for Slurm. Add --slurm, or leave it out.")
            return
        if self.gpus is not None:
            raise UsageError(
                "--gpus chooses among one machine's GPUs, and Slurm does that itself. Use --gpus-per-node."
            )
        for flag, text in [*self.for_sbatch().items(), *(option.partition("=")[::2] for option in self.sbatch)]:
            request.check_text(_flag(flag.removeprefix("--")), str(text))
        if self.time is not None:
            self._set("time", request.duration(self.time))
        if self.gpus_per_node is not None and not re.fullmatch(r"([\w.-]+:)?[0-9]+", self.gpus_per_node):
            raise UsageError(f"--gpus-per-node {self.gpus_per_node}: expected a number, or a type and one, as a100:4")

    @property
    def is_remote(self) -> bool:
        return bool(self.slurm or self.hosts)

    def for_sbatch(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FOR_SBATCH if getattr(self, name) is not None}

    def sbatch_flags(self) -> tuple[str, ...]:
        return (*(f"{_flag(name)}={value}" for name, value in self.for_sbatch().items()), *self.sbatch)

    def gpus_asked(self) -> int:
        """Of Slurm, for each node."""
        return request.gpus_per_node(self.sbatch_flags())

    def ranks_asked(self, node: int) -> int | None:
        return (self.hosts[node][1] if self.hosts else None) or self.nprocs or self.gpus_asked() or None

    def store_url(self) -> str | None:
        """Where the ranks meet. ``None`` means a file in the cluster's own folder, which only its owner can reach.

        With several hosts, a TCP store is the first host's, whatever host the URL names.
        """
        method = self.init_method
        if method is None:
            return None
        if method.startswith("file://"):
            path = os.path.expanduser(method.removeprefix("file://").partition("?")[0])
            if path and not os.path.isdir(path):
                return "file://" + os.path.abspath(path)
        if method.startswith("env://"):
            method = f"tcp://{os.environ.get('MASTER_ADDR', '127.0.0.1')}:{os.environ.get('MASTER_PORT', 0)}"
        if match := re.fullmatch(r"tcp://([^:/?]+)(?::([0-9]{1,5}))?/?(\?.*)?", method):
            if urlsplit(f"//{match[1]}").hostname not in _LOOPBACK_NAMES and not self.is_remote:
                raise UsageError(
                    f"--init-method {self.init_method}: ranks on one machine meet on loopback, not at {match[1]}. "
                    "Try --init-method tcp://127.0.0.1:29500"
                )
            if int(match[2] or 0) < 2**16:
                return f"tcp://127.0.0.1:{match[2] or 0}"
        raise UsageError(
            f"--init-method {self.init_method}: expected env://, tcp://127.0.0.1:PORT or file:///PATH. "
            "Leave it out, and nbddp chooses."
        )

    def changed(self, **changes: Any) -> "Options":
        if changes.get("mem"):  # Slurm takes only one way of asking for memory
            others = tuple(flag for flag in self.sbatch if not re.match("--mem(-per-[cg]pu)?=", flag))
            changes = {"sbatch": others} | changes
        dropped = displaced(vars(self), changes)
        return dataclasses.replace(self, **{name: getattr(Options, name) for name in dropped} | changes)

    def flags_from(self, other: "Options") -> str:
        """The options to type to get from ``other`` to these."""
        return shlex.join(self.words_from(other))

    def words_from(self, other: "Options") -> list[str]:
        words = []
        for name, value in dataclasses.asdict(self).items():
            if value == getattr(other, name):
                continue
            if isinstance(value, bool):
                words += [_flag(name if value else f"no_{name}")]
            elif name in ("sbatch", "setup"):
                words += [f"{_flag(name)}={text}" for text in value or ["none"]]
            else:
                if name in ("gpus", "hosts") and value is not None:
                    value = ",".join(map(str, value) if name == "gpus" else map(hostlist.word_for, value))
                text = "auto" if value is None else str(value)
                words += [f"{_flag(name)}={text}"] if text.startswith("-") else [_flag(name), text]
        return words


def displaced(current: Mapping[str, Any], changes: Mapping[str, Any]) -> tuple[str, ...]:
    """The options that go because the changes contradict them."""
    contradicted = {
        "gpus": str(changes.get("device")).lower() == "cpu",
        "backend": str(changes.get("device")).lower() == "cpu" and "nccl" in str(current.get("backend")).lower(),
        "device": changes.get("gpus") is not None and str(current.get("device")).lower() == "cpu",
        "check_collectives": changes.get("recovery") is False,
        "recovery": bool(changes.get("check_collectives")),
    }
    return (*(name for name, goes in contradicted.items() if goes), *_of_old_launcher(current, changes))


def _of_old_launcher(current: Mapping[str, Any], changes: Mapping[str, Any]) -> tuple[str, ...]:
    if changes.get("hosts") is not None or changes.get("hostfile") is not None:
        return ("hosts", "hostfile", "slurm", *SLURM_ONLY)
    if changes.get("slurm"):
        return ("hosts", "hostfile", "gpus")
    stays_remote = any({**current, **changes}.get(name) for name in ("slurm", "hosts", "hostfile"))
    return () if stays_remote else (*SLURM_ONLY, *REMOTE_ONLY)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _text(value: object) -> str | None:
    return None if value is None or value == "" else str(value)


def _words(given: str | Iterable[str] | None) -> list[str]:
    """One text may hold several options, as in a shell. In a list, each item is an option as it stands."""
    try:
        return shlex.split(given) if isinstance(given, str) else list(map(str, given or ()))
    except ValueError as error:
        raise UsageError(f"--sbatch {given}: {str(error).lower()}.") from None
