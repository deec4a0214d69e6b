"""What the user may choose about a cluster, checked as far as that is possible before anything starts."""

import dataclasses
import math
import os
import re
import shlex
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from nbddp.errors import UsageError
from nbddp.wording import parse_ranges

_LOOPBACK_NAMES = ("127.0.0.1", "localhost")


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

    def __post_init__(self) -> None:
        for name in ("nprocs", "threads"):
            value = getattr(self, name)
            if value is not None and (not hasattr(value, "__index__") or value < 1):
                raise UsageError(f"--{name} {value}: expected a whole number from 1 up. Try --{name} 2")
        if not (isinstance(self.timeout, int | float) and 0 < self.timeout < math.inf):
            raise UsageError(f"--timeout {self.timeout}: expected a positive number of seconds. Try --timeout 300")
        device = str(self.device).lower()
        object.__setattr__(self, "device", "cuda" if device == "gpu" else device)
        if self.device not in ("auto", "cpu", "cuda"):
            raise UsageError(f"--device {self.device}: expected auto, cpu or cuda. To choose GPUs, try --gpus 0,2")
        if self.gpus is not None:
            object.__setattr__(self, "gpus", parse_ranges(self.gpus, "--gpus"))
            if self.device == "cpu":
                raise UsageError("--gpus and --device cpu contradict each other. Leave one out.")
        if self.backend is not None:
            object.__setattr__(self, "backend", str(self.backend).lower())
            if not re.fullmatch("gloo|nccl|cpu:gloo,cuda:nccl", self.backend):
                raise UsageError(f"--backend {self.backend}: expected gloo, nccl or cpu:gloo,cuda:nccl.")
        if self.check_collectives and not self.recovery:
            raise UsageError("--check-collectives needs the interception that --no-recovery turns off. Leave one out.")
        self.store_url()

    def store_url(self) -> str | None:
        """Where the ranks meet. ``None`` means a file in the cluster's own folder, which only its owner can reach."""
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
            if urlsplit(f"//{match[1]}").hostname not in _LOOPBACK_NAMES:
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
        return dataclasses.replace(self, **changes)

    def flags_from(self, other: "Options") -> str:
        """The options to type to get from ``other`` to these."""
        flags = []
        for name, value in dataclasses.asdict(self).items():
            if value == getattr(other, name):
                continue
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                flags.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                text = "auto" if value is None else ",".join(map(str, value)) if name == "gpus" else str(value)
                flags.append(f"--{flag} {shlex.quote(text)}")
        return " ".join(flags)
