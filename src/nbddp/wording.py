"""How ranks and sizes are written, in messages and in options."""

import math
import re
from collections.abc import Iterable, Sequence
from itertools import groupby

from nbddp.errors import UsageError

_LARGEST_INDEX = 1_000_000
_UNITS_S = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def ranges(numbers: Iterable[int]) -> str:
    """``[0, 2, 3]`` as ``0,2-3``."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(sorted(set(numbers))), lambda p: p[1] - p[0]))
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def parse_ranges(given: str | int | Iterable[int], option: str) -> tuple[int, ...]:
    """``0,2-3`` as ``(0, 2, 3)``, in the order given. Python's way to print a list or a tuple is accepted too."""
    text = str(given) if isinstance(given, str) or not isinstance(given, Iterable) else ",".join(map(str, given))
    if span := re.fullmatch(r"range\(([0-9]+), *([0-9]+)\)", text):
        text = f"{span[1]}-{int(span[2]) - 1}"
    numbers: list[int] = []
    for part in re.split(r"[,\s]+", re.sub(r"\s*-\s*", "-", text.strip("[](){}, \t"))):
        match = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) <= _LARGEST_INDEX:
            raise UsageError(f"{option} {text}: expected numbers from 0 up, or ranges. Try {option} 0,2-3")
        numbers.extend(range(int(match[1]), int(match[2] or match[1]) + 1))
    return tuple(dict.fromkeys(numbers))


def name_ranks(ranks: Iterable[int]) -> str:
    """``rank 1``, or ``ranks 0,2-3``."""
    ranks = set(ranks)
    return f"rank{'s' if len(ranks) > 1 else ''} {ranges(ranks)}"


def cell_names(text: str) -> str:
    """Put the name that the notebook shows for a cell in place of IPython's file name for it."""
    text = re.sub(r'(?:File ")?<ipython-input-(\d+)-\w+>"?', r"Cell In[\1]", text)
    return re.sub(r"(Cell In\[\d+\], line \d+),? in <module>", r"\1", text)


def at(site: str) -> str:
    return f"\n      at {site}" if site else ""


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def numeral(value: float, digits: int = 4) -> str:
    """To so many significant digits, but a count in full: ``0.1235``, ``123456``."""
    return f"{value:.0f}" if 10 ** (digits - 1) <= abs(value) < 1e9 else f"{value:.{digits}g}"


def size(n_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if n_bytes < 1000:
            return f"{n_bytes:.3g} {unit}"
        n_bytes /= 1000
    return f"{n_bytes:.3g} TB"


def duration(seconds: float) -> str:
    """``0.42 ms``, ``58 ms`` or ``1.3 s``."""
    number, unit = (seconds, "s") if seconds >= 0.9995 else (seconds * 1000, "ms")
    return f"{number:,.0f} {unit}" if number >= 10 else f"{round(number, 2):.2g} {unit}"


def clock(seconds: float) -> str:
    """``1:05:00``, or ``2-01:05:00``, as Slurm writes a span of time."""
    minutes, second = divmod(max(0, round(seconds)), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    return f"{f'{days}-{hour:02}' if days else hour}:{minute:02}:{second:02}"


def parse_seconds(given: float | str, option: str) -> float:
    text, number = str(given).strip().lower(), r"[0-9]*\.?[0-9]+(?:e[-+]?[0-9]+)?"
    seconds = math.nan
    if re.fullmatch(number, text):
        seconds = float(text)
    elif re.fullmatch(r"[0-9]+(:[0-9]+){1,2}", text):
        seconds = sum(int(part) * 60**place for place, part in enumerate(reversed(text.split(":"))))
    elif re.fullmatch(rf"({number}\s*(d|h|m|min|s)\s*)+", text):
        seconds = sum(float(n) * _UNITS_S[unit] for n, unit in re.findall(rf"({number})\s*([dhms])", text))
    if not seconds <= 365 * _UNITS_S["d"]:
        raise UsageError(f"{option} {given}: expected seconds, or a time such as 10m or 1:30:00, of at most a year.")
    return seconds


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Its lines, with the columns aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def plain(value: object) -> str:
    """As text, and never a subclass of the user's, which another process could not unpickle."""
    return str.__str__(value if isinstance(value, str) else str(value))


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]
