"""Parsing a magic's line."""

import argparse
import difflib
import re
import shlex
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar

from nbddp.errors import UsageError
from nbddp.launch.options import Options, flag_of, spellings

T = TypeVar("T")
_VARIABLE = re.compile(r"\$\{(\w+)\}|\$([A-Za-z_]\w*)|^\{([A-Za-z_]\w*)\}$|(?<==)\{([A-Za-z_]\w*)\}$")
# What a word processor or a web page makes of quotes, dashes and spaces.
_TYPOGRAPHY = str.maketrans({"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\u00a0": " ", "\u2212": "-"})
_SPECIAL = re.compile(
    r"""(?P<single>'[^']*')|"(\\.|[^"\\])*"|\\.|(?P<comment>((?<!\S)#|#(?!\S)).*)|(?P<comma>,\s+(?=\w))"""
)


class Parser(argparse.ArgumentParser):
    """Raises short errors, and leaves out of its result the options that were not given."""

    under_slurm = False
    is_intermixed = False
    """Whether options may stand between its other words."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{self.prog}: {message}. See {self.prog}? for the options and an example.")

    def words(self, line: str) -> list[str]:
        """With variables not yet filled in."""
        line = re.sub(r"(?<!\S)[\u2013\u2014](?=\w)", "--", line.translate(_TYPOGRAPHY)).replace("\u2013", "-")
        try:
            return list(map(dashed, shlex.split(_SPECIAL.sub(_for_shlex, line))))
        except ValueError as error:
            self.error(str(error).lower())

    def parse(self, line: str, namespace: Mapping[str, Any]) -> dict[str, Any]:
        # Variables are filled in after the split, so that a value with spaces or quotes stays one value.
        words = [_VARIABLE.sub(lambda match: self._value(match, namespace), word) for word in self.words(line)]
        parse = self.parse_known_intermixed_args if self.is_intermixed else self.parse_known_args
        options, unknown = parse(with_sbatch_glued([word.replace("\0", "$") for word in words]))
        if unknown := pass_to_sbatch(vars(options), unknown, self.under_slurm):
            known = [flag for action in self._actions for flag in action.option_strings]
            similar = difflib.get_close_matches(unknown[0].partition("=")[0], known, n=1)
            self.error(f"unknown option {unknown[0]}" + (f" (did you mean {similar[0]}?)" if similar else ""))
        return vars(options)

    def _value(self, match: re.Match[str], namespace: Mapping[str, Any]) -> str:
        name = next(filter(None, match.groups()))
        if name not in namespace:
            self.error(f"the notebook has no variable {name}")
        value = namespace[name]
        return ",".join(map(str, value)) if isinstance(value, list | tuple | range | set) else str(value)


def _for_shlex(special: re.Match[str]) -> str:
    if special["single"]:
        return special[0].replace("$", "\0")  # as in a shell, that $ is text
    return "" if special["comment"] else "," if special["comma"] else special[0]


def dashed(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def _or_auto(convert: Callable[[str], T], expected: str) -> Callable[[str], T | None]:
    def converted(text: str) -> T | None:
        try:
            return None if text.lower() in ("auto", "none") else convert(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}") from None

    return converted


def _or_none(split: Callable[[str], list[str]]) -> Callable[[str], list[str]]:
    convert = _or_auto(split, "balanced quotes")
    return lambda text: convert(text) or []


def with_sbatch_glued(words: list[str]) -> list[str]:
    """argparse would not take ``--qos=high`` as the value of ``--sbatch``."""
    glued: list[str] = []
    for word in words:
        if glued[-1:] == ["--sbatch"]:
            glued[-1] += f"={word}"
        else:
            glued.append(word)
    return glued


def pass_to_sbatch(options: dict[str, Any], unknown: list[str], slurm: bool = False) -> list[str]:
    """Under Slurm, options that we do not know are sbatch's. Returns the words that are still unknown."""
    if not (unknown and options.get("slurm", slurm) and unknown[0].startswith("-")):
        return unknown
    options["sbatch"] = [*options.get("sbatch", ()), *unknown]
    return []


def cluster_parser(prog: str) -> Parser:
    kinds: dict[str, dict[str, Any]] = {
        "count": {"type": _or_auto(int, "a whole number")},
        "seconds": {"type": _or_auto(float, "a number of seconds")},
        "text": {"type": _or_auto(str, "text")},
        "word": {},
        "switch": {"action": argparse.BooleanOptionalAction},
        "words": {"action": "extend", "type": _or_none(shlex.split)},
        "lines": {"action": "extend", "type": _or_none(lambda line: [line])},
    }
    parser = Parser(prog)
    for name, spelling in spellings().items():
        shown: dict[str, Any] = {"metavar": spelling.shown} if spelling.shown else {}
        parser.add_argument(flag_of(name), *spelling.aliases, **kinds[spelling.kind], **shown, help=_for_command(name))
    return parser


def _for_command(name: str) -> str:
    """An option's line in ``--help``. The magics show ``cluster_options_help``."""
    if name in ("keep", "idle"):  # a command's ranks end with it
        return argparse.SUPPRESS
    text = spellings()[name].help or "as in sbatch"
    return f"without it, {text}" if getattr(Options, name) is True else text


def cluster_options_help() -> str:
    """A line for each option that has help of its own, and then those that are simply sbatch's."""
    lines, for_sbatch = [], []
    for name, spelling in spellings().items():
        flag = flag_of(f"no_{name}" if getattr(Options, name) is True else name)
        if spelling.help:
            lines.append(f"{flag + ' ' + spelling.shown:22}{spelling.help}")
        else:
            for_sbatch.append(flag)
    return "\n".join(
        [*lines, "", *textwrap.wrap(f"As in sbatch: {', '.join(for_sbatch)}", 100, break_on_hyphens=False)]
    )


def cell_parser() -> Parser:
    parser = Parser("%%ddp")
    parser.add_argument("--ranks", "--rank", "-r")
    parser.add_argument("--watch", action="append")
    for option in ("--show", "--name", "--tensorboard", "--wandb", "--mlflow"):
        parser.add_argument(option)
    for flag in ("--also-local", "--background", "--live", "--stop-on-nan"):
        parser.add_argument(flag, action="store_true")
    return parser


def auto_parser() -> Parser:
    parser = Parser("%ddp_auto")
    parser.add_argument("state", nargs="?", type=str.lower, choices=["on", "off"], default=None)
    return parser


def names_parser(prog: str) -> Parser:
    parser = Parser(prog)
    parser.add_argument("names", nargs="+", metavar="NAME")
    return parser


def split_names(words: list[str]) -> list[str]:
    """``a b``, ``a, b`` and ``a,b`` are the same names."""
    return list(dict.fromkeys(name for word in words for name in word.split(",") if name))


def split_statement(line: str) -> tuple[str, str]:
    """The options at the start of ``%ddp --ranks 0 x = 1``, and the statement after them."""
    flags = r"--(background|live|also[-_]local|stop[-_]on[-_]nan)\b"
    valued = r"""(--\w[\w-]*(=|\s+)|-r[=\s]*(?=[0-9$]))("[^"]*"|'[^']*'|,\s+|\S)+"""
    options = re.match(rf"(\s*({flags}|{valued}))*\s*", line)
    assert options is not None
    if not line[options.end() :]:
        raise UsageError(
            "%ddp needs a statement, as in %ddp print(rank). For a whole cell, use %%ddp on its first line."
        )
    return options[0], line[options.end() :]
