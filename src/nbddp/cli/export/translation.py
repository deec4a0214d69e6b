"""Working out, without running a notebook, where each of its statements runs and which a script cannot have."""

import ast
import re
from collections.abc import Callable
from typing import Any

from nbddp.cli import statements
from nbddp.cli.export.steps import InNotebook, LeftOut, OnRanks, Program, Pull, Push, Ranks, Step, WriteFile
from nbddp.cli.magic_lines import Magic, as_python, magic_of
from nbddp.cli.notebook_file import CodeCell
from nbddp.cli.statements import Statement
from nbddp.errors import UsageError
from nbddp.jupyter import segments
from nbddp.jupyter.arguments import (
    Parser,
    auto_parser,
    cell_parser,
    cluster_parser,
    names_parser,
    split_names,
    split_statement,
)
from nbddp.jupyter.pull_arguments import parse_pull
from nbddp.wording import parse_ranges

_CHANGES_NOTHING = frozenset(
    """load_ext reload_ext autoreload aimport pdb history matplotlib config pinfo pinfo2 who whos
    ddp_status ddp_profile ddp_memory ddp_wait ddp_shutdown""".split()  # noqa: SIM905
)
_AROUND_CODE = ("time", "capture", "prun")
_WHY = {
    "!": "a script has no shell commands; run it beforehand",
    "ddp_attach": "a script starts with ranks of its own, which have none of the kept cluster's variables",
    "ddp_restart": "a script has one set of ranks, so its variables carry on past here",
    "ddp_stop": "in a script, the background cell runs to its end",
    "ddp_copy": "a script's ranks are never replaced",
}
_NO_MOMENT = "in a script, the background cell has run to its end by now"
_NEEDS_JUPYTER = re.compile(r"get_ipython|(nbddp\.)?current_cluster|nbddp\.Cluster")
_NOTEBOOK = "notebook"
Place = Ranks | str
"""Some ranks, ``None`` for all, or ``_NOTEBOOK``."""


def translate(cells: list[CodeCell]) -> Program:
    translator = _Translator()
    for cell in cells:
        translator.add(cell)
    return translator.program


class _Translator:
    """Builds a ``Program`` for ``translate``, one cell at a time."""

    def __init__(self) -> None:
        self.program = Program()
        self._steps: list[Step] = []
        self._auto = False
        self._literals: dict[str, Any] = {}
        """The notebook's variables whose values are known, for ``--ranks $first``."""
        self._missing: set[str] = set()
        """The notebook's variables that a statement which was left out would have made."""

    def add(self, cell: CodeCell) -> None:
        self._steps = self.program.cells[cell.number] = []
        lines = cell.source.splitlines(keepends=True)
        code = "".join(lines[segments.first_code(lines) :]).lstrip()
        self._auto &= not segments.begins_notebook(cell.source)
        if "raises-exception" in cell.tags:
            self._steps.append(LeftOut(cell.source, "it is tagged raises-exception, and an error would end a script"))
        elif self._auto:
            self._route(code if code.startswith("%%") else cell.source)
        else:
            self._code(code if code.startswith("%%") else cell.source, _NOTEBOOK)

    def _route(self, source: str) -> None:
        for part in segments.split(source):
            if part.body is not None:
                self._route(part.body)
            else:
                self._code(part.code, _NOTEBOOK if part.place is segments.Place.NOTEBOOK or not self._auto else None)

    def _code(self, source: str, place: Place) -> None:
        try:
            found = statements.split(as_python(source))
        except (SyntaxError, ValueError) as error:
            self._steps.append(LeftOut(source, f"it is not valid Python ({error})"))
            return
        for statement in found:
            match statement.tree.body:
                case [ast.Expr() as only] if magic := magic_of(only):
                    self._magic(magic, place)
                case [ast.ImportFrom(module="__future__")]:
                    self.program.future_imports.append(statement.text)
                case _:
                    self._statement(_without_idle_calls(statement), place)

    def _statement(self, statement: Statement, place: Place) -> None:
        why = _obstacle(statement)
        if isinstance(place, str):
            why = why or self._lack(statement.needs())
            self._missing = self._missing | statement.binds() if why else self._missing - statement.binds()
            self._literals = statement.constants_after(self._literals)
        if why:
            self._steps.append(LeftOut(_as_typed(statement), why))
        elif isinstance(place, str):
            self._steps.append(InNotebook(statement, before_init=self.program.init_options is None))
        else:
            self._steps.append(OnRanks(statement, place))

    def _lack(self, names: set[str]) -> str | None:
        missing = sorted(names & self._missing)
        return f"it needs {', '.join(missing)}, which was left out" if missing else None

    # --- Magics

    def _magic(self, magic: Magic, place: Place) -> None:
        ours: dict[str, Callable[[Magic], None]] = {
            "ddp": self._ddp,
            "local": lambda magic: self._code(magic.body or "", _NOTEBOOK),
            "ddp_init": self._init,
            "ddp_auto": self._switch_auto,
            "ddp_shutdown": lambda _: setattr(self, "_auto", False),
            "ddp_push": self._push,
            "ddp_pull": self._pull,
        }
        try:
            if magic.name in ours and place == _NOTEBOOK:
                ours[magic.name](magic)
            elif magic.name in ("writefile", "file") and magic.body is not None:
                self._write_file(magic)
            elif (code := _plain_equivalent(magic)) is not None:
                self._code(code, place)
            elif magic.name not in _CHANGES_NOTHING:
                raise UsageError(_WHY.get(magic.name, "this magic needs a notebook"))
        except UsageError as error:
            why = re.sub(r"the notebook has no variable (\w+)", r"\1 is known only when the notebook runs", str(error))
            self._steps.append(LeftOut(f"{magic}\n{magic.body or ''}", why.partition(". See ")[0]))

    def _ddp(self, magic: Magic) -> None:
        parser = cell_parser()
        line, code = split_statement(magic.line) if magic.body is None else (magic.line, magic.body)
        # Only --ranks changes the numbers, so a variable in another option may stay unknown.
        unknown = {name: f"${name}" for name in re.findall(r"\w+", line)}
        options = parser.parse(line, unknown | self._literals)
        if "$" in options.get("ranks", ""):
            parser.parse(line, self._literals)  # which raises, and names the variable
        if "live" in options:
            raise UsageError(_NO_MOMENT)
        ranks = _ranks(options)
        if "tensorboard" in options:
            self._steps.append(LeftOut("--tensorboard", "the notebook writes those events; try Job(tensorboard=True)"))
        for tracker in ("wandb", "mlflow"):
            if tracker in options:
                self._steps.append(LeftOut(f"--{tracker}", f"the cluster sends those points; call {tracker} on rank 0"))
        if "stop_on_nan" in options:
            self._steps.append(LeftOut("--stop-on-nan", "it needs nbddp's ranks"))
        if "also_local" in options:
            self._code(code, _NOTEBOOK)
        self._code(code, ranks)

    def _init(self, magic: Magic) -> None:
        if magic.starts_cluster():
            self.program.init_options = {}
            self.program.init_options = cluster_parser("%ddp_init").parse(magic.line, self._literals)

    def _switch_auto(self, magic: Magic) -> None:
        if state := auto_parser().parse(magic.line, self._literals)["state"]:
            self._auto = state == "on"

    def _push(self, magic: Magic) -> None:
        parser = _with_ranks(names_parser("%ddp_push"))
        for flag in ("--scatter", "--weights", "--live"):
            parser.add_argument(flag, action="store_true")
        options = parser.parse(magic.line, self._literals)
        if "live" in options:
            raise UsageError(_NO_MOMENT)
        names = split_names(options["names"])
        if kept := tuple(name for name in names if name not in self._missing):
            self._steps.append(Push(kept, _ranks(options), "scatter" in options, "weights" in options))
        if why := self._lack(set(names)):
            raise UsageError(why)

    def _pull(self, magic: Magic) -> None:
        expressions, rank = parse_pull(magic.line, self._literals)
        if "" not in expressions:  # that one is only shown
            self._missing -= set(expressions)
            self._literals = {name: value for name, value in self._literals.items() if name not in expressions}
            self._steps.append(Pull(tuple(expressions), rank, tuple(expressions.values())))

    def _write_file(self, magic: Magic) -> None:
        parser = Parser(f"%%{magic.name}")
        parser.add_argument("path")
        parser.add_argument("--append", "-a", action="store_true")
        options = parser.parse(magic.line, self._literals)
        if "{" in options["path"]:
            raise UsageError("its name is known only when the notebook runs")
        self._steps.append(WriteFile(options["path"], magic.body or "", "append" in options))


def _with_ranks(parser: Parser) -> Parser:
    parser.add_argument("--ranks", "--rank", "-r")
    return parser


def _ranks(options: dict[str, Any]) -> Ranks:
    return None if options.get("ranks", "all") == "all" else tuple(sorted(parse_ranges(options["ranks"], "--ranks")))


def _plain_equivalent(magic: Magic) -> str | None:
    if magic.name in _AROUND_CODE and (magic.body is not None or not magic.line.startswith("-")):
        return magic.line if magic.body is None else magic.body
    if magic.name in ("env", "set_env") and (setting := re.fullmatch(r"(\w+)\s*[=\s]\s*([^${]*)", magic.line.strip())):
        return f"import os\nos.environ[{setting[1]!r}] = {setting[2]!r}"
    if magic.name == "cd" and (folder := re.fullmatch(r"""["']?([^-${"'][^${"']*)["']?""", magic.line.strip())):
        return f"import os\nos.chdir(os.path.expanduser({folder[1]!r}))"
    return None


def _without_idle_calls(statement: Statement) -> Statement:
    """Drop magics that change nothing."""
    for node in ast.walk(statement.tree):
        magic = magic_of(node)
        if isinstance(node, ast.Expr) and magic and magic.name in _CHANGES_NOTHING:
            return _without_idle_calls(statement.replacing(node, "pass"))
    return statement


def _obstacle(statement: Statement) -> str | None:
    for node in ast.walk(statement.tree):
        if magic := magic_of(node):
            return f"it has {str(magic).split()[0]} inside it"
        if isinstance(node, ast.Call) and _NEEDS_JUPYTER.fullmatch(name := ast.unparse(node.func)):
            return f"{name}() needs a notebook"
    try:
        compile(statement.text, "<cell>", "exec", dont_inherit=True)
    except SyntaxError as error:
        return f"a script cannot have it ({error.msg})"
    return None


def _as_typed(statement: Statement) -> str:
    """With its magics as the user wrote them."""
    text = statement.text
    for node in ast.walk(statement.tree):
        if isinstance(node, ast.Call) and (magic := magic_of(node)):
            text = text.replace(ast.get_source_segment(statement.text, node) or "\0", str(magic))
    return text
