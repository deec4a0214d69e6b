"""What is asked of Slurm, and the scripts that ask it."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nbddp.errors import UsageError
from nbddp.launch.remote import setup_lines

# Slurm would give the one task on each node a part of what the node's ranks need, or put the log out of our sight.
_OURS = {
    "ntasks": "--nodes and --nprocs",
    "ntasks-per-node": "--nprocs",
    "tasks-per-node": "--nprocs",
    "ntasks-per-gpu": "--nprocs",
    "gpus-per-task": "--gpus-per-node",
    "chdir": "%cd",
    **dict.fromkeys(("output", "error", "wrap", "array", "wait", "clusters", "test-only", "help", "usage"), ""),
}
_SHORT = {"n": "ntasks", "o": "output", "e": "error", "a": "array", "D": "chdir", "W": "wait", "M": "clusters"}
_SHORT |= {"p": "partition", "A": "account", "t": "time", "N": "nodes", "c": "cpus-per-task", "J": "job-name"}
_SHORT |= {"w": "nodelist", "x": "exclude", "q": "qos", "C": "constraint", "d": "dependency", "b": "begin"}
_SHORT |= {"G": "gpus", "L": "licenses", "H": "hold", "s": "oversubscribe", "k": "no-kill"}
_STEP_SETTINGS = (
    "SLURM_NTASKS SLURM_NPROCS SLURM_TASKS_PER_NODE SLURM_NTASKS_PER_GPU SLURM_CPUS_PER_TASK SLURM_GPUS_PER_TASK "
    "SLURM_GPUS SLURM_GPUS_PER_SOCKET SLURM_TRES_PER_TASK SLURM_GPU_BIND SLURM_TRES_BIND SLURM_DISTRIBUTION"
)


@dataclass(frozen=True)
class Request:
    options: tuple[str, ...]
    """For sbatch, each as ``--name`` or ``--name=value``."""
    setup: tuple[str, ...]
    python: str

    def value(self, name: str) -> str | None:
        values = (value for flag, _, value in (o.partition("=") for o in self.options) if flag == f"--{name}")
        return next(values, None)

    def with_defaults(self, *defaults: str) -> tuple[str, ...]:
        named = {name_of(option).removeprefix("no-") for option in self.options}
        return (*(option for option in defaults if name_of(option).removeprefix("no-") not in named), *self.options)


def name_of(option: str) -> str:
    return option.removeprefix("--").partition("=")[0]


def normalized(words: Iterable[str]) -> tuple[str, ...]:
    """sbatch's options in any spelling, each as ``--name`` or ``--name=value``."""
    options: list[str] = []
    for word in words:
        if (short := re.fullmatch(r"-([A-Za-z])=?(.*)", word, re.DOTALL)) and short[1] in _SHORT:
            word = f"--{_SHORT[short[1]]}" + (f"={short[2].strip()}" if short[2] else "")
        if match := re.fullmatch(r"--([a-z][\w-]*)(?:(?:=|\s+)(.*))?", word, re.DOTALL):
            options.append(f"--{match[1].replace('_', '-')}" + ("" if match[2] is None else f"={match[2]}"))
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


def batch_script(options: Sequence[str], setup: Sequence[str], body: Sequence[str]) -> str:
    return "\n".join(["#!/bin/bash", *map(_directive, options), *setup_lines(setup), *body, ""])


def _directive(option: str) -> str:
    flag, equals, value = option.partition("=")
    if equals and not re.fullmatch(r"[\w@%+=:,./\[\]-]+", value, re.ASCII):
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'  # sbatch reads this line itself, and no shell does
    return f"#SBATCH {flag}{equals}{value}"


def srun_lines(command: Sequence[str], more: Sequence[str] = ()) -> list[str]:
    """One task on each node, with all the node's share of the allocation, whatever its tasks were meant to be."""
    flags = ["--ntasks-per-node=1", "--overlap", "--whole", "--cpu-bind=none", "--gpu-bind=none", "--mpi=none"]
    flags += ["--export=ALL", "--input=none", "--kill-on-bad-exit=0", "--wait=0", "--no-kill", *more]
    return [f"unset {_STEP_SETTINGS}", "exec " + shlex.join(["srun", *flags, *command])]


def env_for_sbatch() -> dict[str, str]:
    """Without what belongs to a job that this process may be running in."""
    kept = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
    return {name: value for name, value in os.environ.items() if not name.startswith("SLURM_") or name in kept}
