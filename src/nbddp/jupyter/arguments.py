"""Parsing a magic's line."""

import argparse
import difflib
import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar

from nbddp.errors import UsageError

T = TypeVar("T")
_VARIABLE = re.compile(r"\$\{(\w+)\}|\$([A-Za-z_]\w*)|^\{([A-Za-z_]\w*)\}$|(?<==)\{([A-Za-z_]\w*)\}$")
# What a word processor or a web page makes of quotes, dashes and spaces.
_TYPOGRAPHY = str.maketrans({"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\u00a0": " ", "\u2212": "-"})
_SPECIAL = re.compile(
    r"""(?P<single>'[^']*')|"(\\.|[^"\\])*"|\\.|(?P<comment>((?<!\S)#|#(?!\S)).*)|(?P<comma>,\s+(?=[0-9]))"""
)


class Parser(argparse.ArgumentParser):
    """Raises short errors, and leaves out of its result the options that were not given."""

    under_slurm = False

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
        options, unknown = self.parse_known_args(with_sbatch_glued([word.replace("\0", "$") for word in words]))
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
    parser, number, text = Parser(prog), _or_auto(int, "a whole number"), _or_auto(str, "text")
    parser.add_argument("--nprocs", "-n", "--nproc-per-node", type=number)
    parser.add_argument("--device")
    parser.add_argument("--gpus", type=text)
    parser.add_argument("--backend", type=text)
    parser.add_argument("--init-method", type=text)
    parser.add_argument("--threads", type=number)
    parser.add_argument("--timeout", type=_or_auto(float, "a number of seconds"))
    parser.add_argument("--check-collectives", action=argparse.BooleanOptionalAction)
    parser.add_argument("--recovery", action=argparse.BooleanOptionalAction)
    parser.add_argument("--run-ahead", action=argparse.BooleanOptionalAction)
    parser.add_argument("--hosts", "--host", type=text)
    parser.add_argument("--hostfile", "--host-file", type=text)
    parser.add_argument("--slurm", action=argparse.BooleanOptionalAction)
    parser.add_argument("--nodes", "-N", "--nnodes", type=number)
    parser.add_argument("--gpus-per-node", type=text)
    parser.add_argument("--partition", "-p", type=text)
    parser.add_argument("--account", "-A", type=text)
    parser.add_argument("--time", "-t", type=text)
    parser.add_argument("--cpus-per-task", "-c", "--cpus", type=number)
    parser.add_argument("--mem", "--memory", type=text)
    parser.add_argument("--job-name", "-J", type=text)
    parser.add_argument("--comment", type=text)
    parser.add_argument("--nodelist", "-w", type=text)
    parser.add_argument("--exclude", "-x", type=text)
    parser.add_argument("--sbatch", action="extend", type=_or_none(shlex.split), metavar="OPTIONS")
    parser.add_argument("--setup", action="extend", type=_or_none(lambda line: [line]), metavar="LINE")
    parser.add_argument("--interface", type=text)
    parser.add_argument("--python", type=text)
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
    flags = r"--(background|also[-_]local)\b"
    valued = r"""(--\w[\w-]*(=|\s+)|-r[=\s]*(?=[0-9$]))("[^"]*"|'[^']*'|,\s+|\S)+"""
    options = re.match(rf"(\s*({flags}|{valued}))*\s*", line)
    assert options is not None
    if not line[options.end() :]:
        raise UsageError(
            "%ddp needs a statement, as in %ddp print(rank). For a whole cell, use %%ddp on its first line."
        )
    return options[0], line[options.end() :]
