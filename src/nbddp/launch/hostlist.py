"""Lists of hosts, as people, Slurm and MPI write them."""

import codecs
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from nbddp.errors import UsageError
from nbddp.launch.machine import MOST_RANKS

MOST_HOSTS = 100_000
Slots = tuple[tuple[str, int | None], ...]
"""Each host, and its number of ranks if one was given."""

_NAME = r"(?:\w[\w.-]*@)?\w[\w.-]*"
_SEPARATOR = r"[,\s]+(?![^\[]*\])"
_COUNT = r"(?i)(?<![:\s])\s+(?:(?:slots|cpus?|gpus?)\s*=\s*|(?=[0-9]+(?:\s|$)))"
_SGE_LINE = re.compile(r"(([\w-]+)\S*\s+[0-9]+)\s+\S+@(?:\2(?:\.\S+)?|\S+\s+(?:UNDEFINED|<NULL>|[0-9]+,[0-9,:]+))")
_NAMED_ADDRESS = re.compile(
    r"((?:\S+@)?[0-9]+(?:\.[0-9]+){3})(?:\s+[A-Za-z][\w.-]*)+?((?:\s*:\s*|\s+(?:\w+\s*=\s*)?)[0-9]+)?"
)
_SSH_PORT = 22


def expand(text: str) -> list[str]:
    """``gpu-[08-09],a`` as ``gpu-08``, ``gpu-09`` and ``a``."""
    names: list[str] = []
    pending = [word for word in reversed(re.split(_SEPARATOR, text)) if word]
    while pending:
        if not (match := re.fullmatch(r"([^\[\]]*)\[([^\[\]]*)\](.*)", word := pending.pop())):
            names.append(word)
            continue
        for span in reversed(match[2].replace(" ", "").split(",")):
            ends = re.fullmatch("([0-9]+)(?:-([0-9]+))?", span)
            numbers = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)
            if not (ends and numbers):
                raise UsageError(f"{word}: expected numbers or rising ranges in the brackets, as in gpu-[1,4-6]")
            if numbers.stop - numbers.start + len(names) + len(pending) > MOST_HOSTS:
                raise UsageError(f"{text}: a list may name at most {MOST_HOSTS:,} hosts.")
            pending += [f"{match[1]}{number:0{len(ends[1])}}{match[3]}" for number in reversed(numbers)]
    return names


def compress(names: Iterable[str]) -> str:
    """The inverse of ``expand``, but for order and repeats."""
    stems: dict[str, list[str]] = defaultdict(list)
    for name in dict.fromkeys(names):
        stem = name.rstrip("0123456789")
        stems[stem].append(name[len(stem) :])
    words = []
    for stem, suffixes in stems.items():
        numbers = sorted(filter(None, suffixes), key=lambda digits: (len(digits), digits))
        runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: (len(p[1]), int(p[1]) - p[0]))]
        spans = ",".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
        if "" in suffixes:
            words.append(stem)
        if numbers:
            words.append(f"{stem}[{spans}]" if len(numbers) > 1 else stem + spans)
    return ",".join(words)


def parse(given: str | os.PathLike[str] | Iterable[str | tuple[str, int | None]]) -> Slots:
    """The value of ``--hosts``: ``a:4,b:2``, a list of such, or the name of a host file."""
    if isinstance(given, os.PathLike) or (isinstance(given, str) and ("/" in given or os.path.isfile(given))):
        return read(given)
    items = [given] if isinstance(given, str) else given
    words = [item if isinstance(item, str) else word_for(item) for item in items]
    return _merged(_entries(",".join(words), "--hosts"), "--hosts")


def word_for(slot: tuple[str, int | None]) -> str:
    """A leading zero says that the number is no port."""
    name, ranks = slot
    return name if ranks is None else f"{name}:{'0' if _looks_like_a_port(str(ranks)) else ''}{ranks}"


def _looks_like_a_port(digits: str) -> bool:
    return digits.isdecimal() and digits[0] != "0" and (int(digits) == _SSH_PORT or int(digits) > MOST_RANKS)


def read(path: str | os.PathLike[str]) -> Slots:
    """A line is ``a``, ``a:4``, ``a 4`` or ``a slots=4``, or as SGE or /etc/hosts has it.

    As in PBS, a host may also stand once for each rank.
    """
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise UsageError(f"The host file {path} cannot be read: {error.strerror}.") from None
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    entries = []
    for number, line in enumerate(data.decode("utf-16" if is_wide else "utf-8-sig", "replace").splitlines(), 1):
        line = re.sub(r"(?i)\smax[-_]slots\s*=\s*[0-9]+", "", line.partition("#")[0]).strip()
        if sge := _SGE_LINE.fullmatch(line):
            line = sge[1]  # the rest are its queue and its cores
        if named := _NAMED_ADDRESS.fullmatch(line):
            line = named[1] + (named[2] or "")  # the rest are names for that address
        line = re.sub(r"\s*:\s*(?=[0-9])", ":", re.sub(_COUNT, ":0", line))
        entries += _entries(line, f"{path}, line {number}")
    return _merged(entries, f"The host file {path}")


def _entries(text: str, where: str) -> list[tuple[str, int | None]]:
    entries = []
    for word in expand(text):
        match = re.fullmatch(rf"({_NAME})(?::0*([1-9][0-9]{{0,5}}))?", word, re.ASCII)
        if not match or match[1].isdigit():
            raise UsageError(
                f"{where}: {word!r} is not a host. Expected NAME or USER@NAME, and perhaps a number of ranks, as in "
                "a:4. A port or a key belongs in ~/.ssh/config."
            )
        if _looks_like_a_port(word.partition(":")[2]):
            raise UsageError(
                f"{where}: in {word}, the number is a count of ranks, but looks like a port. Write just {match[1]}, "
                f"and put a port into ~/.ssh/config. For that many ranks, write {match[1]}:0{match[2]}"
            )
        entries.append((match[1], int(match[2]) if match[2] else None))
    return entries


def _merged(entries: list[tuple[str, int | None]], where: str) -> Slots:
    if not entries:
        raise UsageError(f"{where} names no host. Try --hosts a,b")
    slots: dict[str, int | None] = {}
    for name, ranks in entries:
        slots[name] = (slots[name] or 1) + (ranks or 1) if name in slots else ranks
    return tuple(slots.items())
