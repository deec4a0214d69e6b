"""What the user may choose about a cluster, checked as far as that is possible before anything starts."""

import dataclasses
import difflib
import functools
import math
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import urlsplit

from nbddp.errors import UsageError
from nbddp.launch import hostlist
from nbddp.launch.slurm import request
from nbddp.protocol.evidence import CODES
from nbddp.wording import parse_ranges, parse_seconds, plain

CPU_RANKS = 2
_LOOPBACK_NAMES = ("127.0.0.1", "localhost")
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}"
_IDLE_S, _IDLE_ON_SLURM_S = 24 * 3600.0, 1800.0

Kind = Literal["count", "seconds", "text", "word", "switch", "words", "lines"]
Scope = Literal["any", "remote", "slurm"]


@dataclass(frozen=True)
class Spelling:
    """How an option is typed on a magic's or a command's line, and what its help says."""

    kind: Kind
    shown: str
    """Its value's name in the help."""
    help: str
    aliases: tuple[str, ...]
    scope: Scope


def _option(kind: Kind, shown: str, help: str, *aliases: str, default: Any = None, scope: Scope = "any") -> Any:
    return field(default=default, metadata={Spelling: Spelling(kind, shown, help, aliases, scope)})


def _for_sbatch(kind: Kind, *aliases: str) -> Any:
    return _option(kind, "N" if kind == "count" else "TEXT", "", *aliases, scope="slurm")


@dataclass(frozen=True)
class Options:
    """The one list of the options. ``Cluster``'s arguments, the parsers and the help are all made from it."""

    nprocs: int | None = _option(
        "count", "N", "ranks on each host; by default one for each GPU, or 2 on the CPU", "-n", "--nproc-per-node"
    )
    device: str = _option("word", "D", "auto, cpu or cuda", default="auto")
    gpus: tuple[int, ...] | None = _option("text", "0,2", "which GPUs, counting within CUDA_VISIBLE_DEVICES")
    backend: str | None = _option("text", "B", "nccl or gloo; by default nccl if each rank has a GPU of its own")
    init_method: str | None = _option("text", "URL", "where ranks meet: env://, tcp://127.0.0.1:PORT or file:///PATH")
    threads: int | None = _option("count", "T", "CPU threads for each rank; by default its share of the cores")
    timeout: float = _option(
        "seconds", "S", "how long start-up may take (120). Collectives have no deadline", default=120.0
    )
    check_collectives: bool = _option(
        "switch", "", "compare every collective across the ranks before it runs", default=False
    )
    recovery: bool = _option("switch", "", "leave torch's collectives and NCCL's settings wholly alone", default=True)
    run_ahead: bool = _option(
        "switch", "", "on NCCL, do not wait for the gradients before an optimizer's step", default=False
    )
    ignore: tuple[str, ...] = _option("lines", "CODE,...", "silence these warnings, or all", default=())
    keep: str | None = _option("text", "NAME", "let the cluster outlive the notebook; the same line attaches again")
    idle: float | None = _option("text", "2h", "save and end a kept cluster that is unused so long (24h; on Slurm 30m)")
    hosts: hostlist.Slots | None = _option("text", "a:4,b:2", "log in to these with ssh", "--host")  # noqa: RUF009
    hostfile: str | None = _option("text", "FILE", "read the hosts from a file", "--host-file")
    slurm: bool = _option(
        "switch", "", "ask Slurm for nodes, or use the allocation that the notebook is in", default=False
    )
    nodes: int | None = _for_sbatch("count", "-N", "--nnodes")
    gpus_per_node: str | None = _for_sbatch("text")
    partition: str | None = _for_sbatch("text", "-p")
    account: str | None = _for_sbatch("text", "-A")
    time: str | None = _for_sbatch("text", "-t")
    cpus_per_task: int | None = _for_sbatch("count", "-c", "--cpus")
    mem: str | None = _for_sbatch("text", "--memory")
    job_name: str | None = _for_sbatch("text", "-J")
    comment: str | None = _for_sbatch("text")
    nodelist: str | None = _for_sbatch("text", "-w")
    exclude: str | None = _for_sbatch("text", "-x")
    sbatch: tuple[str, ...] = _option(
        "words",
        "OPTIONS",
        "any other options of sbatch's, which may also stand by themselves",
        default=(),
        scope="slurm",
    )
    setup: tuple[str, ...] = _option(
        "lines", "LINE", "a shell line to run first on each host; may be repeated", default=(), scope="remote"
    )
    interface: str | None = _option(
        "text", "NAME", "the network between the hosts; by default one that works", scope="remote"
    )
    python: str | None = _option(
        "text", "PATH", "the hosts' interpreter; by default what --setup activates, or the notebook's", scope="remote"
    )

    def __post_init__(self) -> None:
        for name in _names(kind="count"):
            value = getattr(self, name)
            if value is not None and (not hasattr(value, "__index__") or value < 1):
                raise UsageError(f"{flag_of(name)} {value}: expected a whole number from 1 up. Try {flag_of(name)} 2")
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
        self._set("ignore", _warning_codes(self.ignore))
        self._check_hosts()
        self._check_slurm()
        self._check_keeping()
        self.store_url()
        for name, value in vars(self).items():  # the supervisor must be able to unpickle them, and without NumPy
            if spellings()[name].kind == "switch":
                self._set(name, bool(value))
            elif isinstance(value, str) or hasattr(value, "__index__"):
                self._set(name, plain(value) if isinstance(value, str) else value.__index__())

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
                    f"{flag_of(name)} is for ranks on other machines. Add --slurm or --hosts, or leave it out."
                )

    def _check_slurm(self) -> None:
        self._set("sbatch", request.normalized(_words(self.sbatch)))
        for name in _names(scope="slurm", kind="text"):
            value = getattr(self, name)
            self._set(name, ",".join(map(str, value)) if isinstance(value, list | tuple) else _text(value))
        if not self.slurm:
            if given := [*map(flag_of, self.for_sbatch()), *self.sbatch]:
                raise UsageError(f"{given[0]} is an option for Slurm. Add --slurm, or leave it out.")
            return
        if self.gpus is not None:
            raise UsageError(
                "--gpus chooses among one machine's GPUs, and Slurm does that itself. Use --gpus-per-node."
            )
        for flag, text in [*self.for_sbatch().items(), *(option.partition("=")[::2] for option in self.sbatch)]:
            request.check_text(flag_of(flag.removeprefix("--")), str(text))
        if self.time is not None:
            self._set("time", request.duration(self.time))
        if self.gpus_per_node is not None and not re.fullmatch(r"([\w.-]+:)?[0-9]+", self.gpus_per_node):
            raise UsageError(f"--gpus-per-node {self.gpus_per_node}: expected a number, or a type and one, as a100:4")

    def _check_keeping(self) -> None:
        if self.keep is not None:
            self._set("keep", checked_name(self.keep))
        if self.idle is None:
            return
        if self.keep is None:
            raise UsageError("--idle is for a cluster that outlives its notebook. Add --keep NAME, or leave it out.")
        self._set("idle", parse_seconds(self.idle, "--idle"))
        if not self.idle:
            raise UsageError("--idle 0 would end the cluster as soon as its notebook goes. Try --idle 2h")

    @property
    def idle_s(self) -> float:
        return self.idle or (_IDLE_ON_SLURM_S if self.slurm else _IDLE_S)

    @property
    def ignored(self) -> tuple[str, ...]:
        return CODES if "all" in self.ignore else self.ignore

    @property
    def is_remote(self) -> bool:
        return bool(self.slurm or self.hosts)

    def for_sbatch(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in SLURM_ONLY if name != "sbatch" and getattr(self, name) is not None
        }

    def sbatch_flags(self) -> tuple[str, ...]:
        return (*(f"{flag_of(name)}={value}" for name, value in self.for_sbatch().items()), *self.sbatch)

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
                words += [flag_of(name if value else f"no_{name}")]
            elif name in ("sbatch", "setup", "ignore"):
                words += [f"{flag_of(name)}={text}" for text in value or ["none"]]
            else:
                if name in ("gpus", "hosts") and value is not None:
                    value = ",".join(map(str, value) if name == "gpus" else map(hostlist.word_for, value))
                text = "auto" if value is None else str(value)
                words += [f"{flag_of(name)}={text}"] if text.startswith("-") else [flag_of(name), text]
        return words


@functools.cache
def spellings() -> dict[str, Spelling]:
    return {option.name: option.metadata[Spelling] for option in dataclasses.fields(Options)}


def _names(**wanted: str) -> tuple[str, ...]:
    return tuple(name for name, spelling in spellings().items() if wanted.items() <= vars(spelling).items())


SLURM_ONLY, REMOTE_ONLY = _names(scope="slurm"), _names(scope="remote")


def checked_name(name: object) -> str:
    """A kept cluster's, which becomes a file's name and a word in commands."""
    if not isinstance(name, str) or not re.fullmatch(_NAME, name) or name.lower() in ("auto", "none"):
        raise UsageError(
            f"{name!r} cannot name a kept cluster. Use up to 64 letters, digits, dots, dashes and underscores, "
            "other than auto and none, as in --keep resnet-50"
        )
    return name


def displaced(current: Mapping[str, Any], changes: Mapping[str, Any]) -> tuple[str, ...]:
    """The options that go because the changes contradict them."""
    contradicted = {
        "gpus": str(changes.get("device")).lower() == "cpu",
        "backend": str(changes.get("device")).lower() == "cpu" and "nccl" in str(current.get("backend")).lower(),
        "device": changes.get("gpus") is not None and str(current.get("device")).lower() == "cpu",
        "check_collectives": changes.get("recovery") is False,
        "idle": "keep" in changes and changes["keep"] is None,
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


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _warning_codes(given: str | Iterable[str] | None) -> tuple[str, ...]:
    text = ",".join(map(str, given)) if isinstance(given, Iterable) and not isinstance(given, str) else str(given or "")
    codes = set(re.findall(r"[^,\s]+", plain(text).lower().replace("_", "-"))) - {"none"}
    for code in sorted(codes - {"all", *CODES}):
        similar = difflib.get_close_matches(code, CODES, n=1)
        hint = f"Did you mean {similar[0]}?" if similar else f"Use all, or some of {', '.join(CODES)}."
        raise UsageError(f"--ignore {code}: no warning has that code. {hint}")
    return ("all",) if "all" in codes else tuple(sorted(codes))


def _text(value: object) -> str | None:
    return None if value is None or value == "" else str(value)


def _words(given: str | Iterable[str] | None) -> list[str]:
    """One text may hold several options, as in a shell. In a list, each item is an option as it stands."""
    try:
        return shlex.split(given) if isinstance(given, str) else list(map(str, given or ()))
    except ValueError as error:
        raise UsageError(f"--sbatch {given}: {str(error).lower()}.") from None
