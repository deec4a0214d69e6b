"""Cutting a plain cell of auto mode into the parts that run in different places. Pure functions."""

import io
import re
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from IPython.core.inputtransformer2 import TransformerManager

_ASSIGNED = r"[\w\s,.\[\]()]+=\s*"
_OWN_MAGIC = re.compile(
    rf"\?{{0,2}}(%%?ddp\w*|{_ASSIGNED}%ddp_\w+|%%local|%(load|reload|unload)_ext\s+nbddp|%config\s+DDPMagics)\b"
)
_INSTALL = re.compile(r"[%!](pip|conda|mamba|uv)\b|(pip|conda)\s+(un)?install\s")  # ranks would race each other
_OF_THE_EDITOR = re.compile(
    r"%(%writefile|%file|debug\s*(#.*)?$|pdb|load|loadpy|history|hist|recall|rep|save|notebook|tensorboard"
    r"|(re)?load_ext\s+tensorboard)(?!\w)"
)
_COMMAND = re.compile(
    r"(%time\s+)?!|(?P<name>\w+)\s*=\s*(!|%sx\b)|%(sx|system|mkdir|rmdir|rm|mv|cp)\b"
    r"|(mkdir|rmdir|rm|mv|cp) +(-\w+ +)*[\w./~][^=()]*$|%%(!|(bash|sh|script|sx|system)\b)"
)
_NAMES_FILES = re.compile(r"(%%writefile|%%file|%load|[%!](pip|conda|mamba|uv))\b.*[${]")
_AROUND_CODE = re.compile(r"%%(time|capture)\b")
_BEGINNING = re.compile(r"%(re)?load_ext\s+nbddp\b|%ddp_init(?![\w?])(?!.*--dry[-_]run)")


class Place(Enum):
    """Where a ``Segment`` runs."""

    NOTEBOOK = auto()
    RANKS = auto()
    HOSTS = auto()
    """On one rank of each."""


@dataclass(frozen=True)
class Segment:
    """Whole statements that run in one place."""

    place: Place
    first_line: int
    code: str
    body: str | None = None
    """Of ``%%time`` or ``%%capture``, if that is to be cut up in its turn. ``code`` is then the magic's line."""

    @property
    def assigned(self) -> list[str]:
        """The variables that the output of a shell command, or of ``%%capture``, goes to."""
        line = self.code.partition("\n")[0].partition(" #")[0]
        if line.startswith("%%capture"):
            return [word for word in line.split()[1:] if word.isidentifier()]
        if line.startswith("%%"):
            return re.findall(r"\s--(?:out|err)[= ]\s*(\w+)", line)
        command = _COMMAND.match(self.code)
        return [command["name"]] if command and command["name"] else []

    @property
    def may_name_variables(self) -> bool:
        """As ``%%writefile {name}.yaml`` does, which the user has made on the ranks."""
        return bool(_NAMES_FILES.match(self.code))


def first_code(lines: list[str]) -> int | None:
    """Comments may stand above a cell magic."""
    return next((place for place, line in enumerate(lines) if line.strip()[:1] not in ("", "#")), None)


def place_of(line: str) -> Place:
    """Of a statement that begins with this line."""
    stays = _OWN_MAGIC.match(line) or _INSTALL.match(line) or _OF_THE_EDITOR.match(line.rstrip())
    if line[:1].isspace():
        return Place.RANKS
    if stays or line.strip() in ("exit", "quit"):
        return Place.NOTEBOOK
    return Place.HOSTS if _COMMAND.match(line) else Place.RANKS


def split(cell: str, first_line: int = 1) -> list[Segment]:
    lines = re.findall(r"[^\n]*\n|[^\n]+", cell)
    at = first_code(lines)
    if at is None or not lines[at].startswith("%%"):
        return list(_statements(lines, first_line))
    body = "".join(lines[at + 1 :])
    if _AROUND_CODE.match(lines[at]) and any(part.place is not Place.RANKS for part in split(body)):
        return [Segment(Place.NOTEBOOK, first_line + at, lines[at], body)]
    return [Segment(place_of(lines[at]), first_line + at, lines[at] + body)]


def begins_notebook(cell: str) -> bool:
    """Whether it loads nbddp or starts the ranks, and so stands above ``%ddp_auto on``."""
    for part in split(cell):
        body = part.code.partition("\n")[2] if part.code.startswith("%%local") else part.body
        if begins_notebook(body) if body is not None else _BEGINNING.match(part.code):
            return True
    return False


def _statements(lines: list[str], first_line: int) -> Iterator[Segment]:
    start = at = 0
    while at < len(lines):
        place, end = place_of(lines[at]), at + 1
        if place is not Place.RANKS and not _is_unfinished("".join(lines[start:at])):
            while end < len(lines) and lines[end - 1].endswith("\\\n"):
                end += 1
            yield from _for_ranks(lines[start:at], first_line + start)
            yield Segment(place, first_line + at, "".join(lines[at:end]))
            start = end
        at = end
    yield from _for_ranks(lines[start:], first_line + start)


def _for_ranks(lines: list[str], first_line: int) -> Iterator[Segment]:
    if (at := first_code(lines)) is not None:
        yield Segment(Place.RANKS, first_line + at, "".join(lines[at:]))


def _is_unfinished(code: str) -> bool:
    """Whether the next line is inside a string or brackets, or continues this one."""
    if code.endswith("\\\n") and not code.splitlines()[-1].lstrip().startswith("#"):
        return True
    try:
        for _ in tokenize.generate_tokens(io.StringIO(TransformerManager().transform_cell(code)).readline):
            pass
    except tokenize.TokenError:
        return True
    except SyntaxError:  # whoever runs it says so
        pass
    return False
