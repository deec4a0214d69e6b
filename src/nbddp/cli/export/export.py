"""Writing a notebook as a script."""

import itertools
import json
import re
from collections import Counter
from pathlib import Path

from nbddp.cli.export.steps import InNotebook, LeftOut, OnRanks, Program, Pull, Push, Ranks, Step, WriteFile
from nbddp.cli.export.translation import translate
from nbddp.cli.notebook_file import NotebookFile
from nbddp.cli.statements import Statement, commented, indented, lines_of
from nbddp.errors import UsageError
from nbddp.wording import parse_ranges

_INHERITED = re.compile(r"os\.environ\b|os\.chdir\b|sys\.path\b")
_HEADER = '''"""Written by nbddp export. To run it: {visible}torchrun --nproc-per-node {nprocs}{nodes} SCRIPT"""

{future}import torch
import torch.distributed as dist

import nbddp
from nbddp.cli.exported import {imports}

rank, local_rank, world_size, device = join({options})
'''


def export(path: Path, output: Path | None = None) -> tuple[str, list[str]]:
    """The script, and a line for each thing that it lacks."""
    program = translate(NotebookFile(path).cells)
    written = [(path.parent / step.path).resolve() for step in program.steps() if isinstance(step, WriteFile)]
    if output is not None and output.resolve() in written:
        raise UsageError(f"-o {output}: the notebook writes that file itself, with %%writefile. Choose another name.")
    notes = [
        f"cell {number}: left out `{step.text.strip().splitlines()[0]}`: {step.why}"
        for number, steps in program.cells.items()
        for step in steps
        if isinstance(step, LeftOut)
    ]
    if not any(isinstance(step, OnRanks) for step in program.steps()):
        raise UsageError("\n".join([*notes, f"{path} runs nothing on the ranks. Start those cells with %%ddp."]))
    _inline_literal_pushes(program)
    _drop_idle_notebook(program)
    return _Writer(program).script(), notes


def _inline_literal_pushes(program: Program) -> None:
    """``lr = 0.1`` and ``%ddp_push lr`` become ``lr = 0.1`` on the ranks, if the notebook has no other use for it."""
    steps = program.steps()
    local = [step.statement for step in steps if isinstance(step, InNotebook)]
    uses = Counter(name for statement in local for name in statement.mentions())
    uses.update(n for s in steps if isinstance(s, Pull) or (isinstance(s, Push) and s.scatter) for n in s.names)
    pushed = {name for step in steps if isinstance(step, Push) for name in step.names}
    simple = {name: s for s in local for name in s.literal() if uses[name] == 1 and name in pushed}

    def inlined(step: Step) -> list[Step]:
        if isinstance(step, InNotebook) and step.statement in simple.values():
            return []
        if not isinstance(step, Push) or step.weights:
            return [step]
        others = tuple(name for name in step.names if name not in simple)
        assignments: list[Step] = [OnRanks(simple[name], step.ranks) for name in step.names if name in simple]
        return [*assignments, Push(others, step.ranks, step.scatter)] if others else assignments

    program.cells = {number: [new for step in old for new in inlined(step)] for number, old in program.cells.items()}


def _drop_idle_notebook(program: Program) -> None:
    """If the notebook's side only imports, the script can do without one."""
    steps = program.steps()
    if not any(isinstance(s, Push) or (isinstance(s, InNotebook) and not s.statement.is_import()) for s in steps):
        for own in program.cells.values():
            own[:] = [step for step in own if not isinstance(step, InNotebook | Pull)]


class _Writer:
    """Turns a ``Program`` into the text of the script that ``export`` returns."""

    def __init__(self, program: Program) -> None:
        self._program = program
        steps = program.steps()
        self._has_notebook = any(isinstance(step, InNotebook | Push | Pull) for step in steps)
        later = (step.statement.text for step in steps if isinstance(step, InNotebook) and not step.before_init)
        self._drifts = any(map(_INHERITED.search, later))
        taken = {name for step in steps if isinstance(step, OnRanks) for name in step.statement.binds()}
        taken.update(name for step in steps if isinstance(step, Push) for name in step.names)
        self._defines_display = "display" in taken
        # The user's own `rank` may be a matrix's, and `dist` a distance.
        self._dist = "torch.distributed" if "dist" in taken else "dist"
        self._rank = f"{self._dist}.get_rank()" if "rank" in taken else "rank"
        self._notebook = next(name for n in itertools.count() if (name := "notebook" + "_" * n) not in taken)

    def script(self) -> str:
        cells = [f"# %% Cell {number}\n{self._cell(steps)}" for number, steps in self._program.cells.items() if steps]
        return "\n".join([self._header(), *cells, "from nbddp.cli.exported import leave\n\nleave()\n"])

    def _header(self) -> str:
        given = self._program.init_options or {}
        gpus = parse_ranges(given["gpus"], "--gpus") if given.get("gpus") else ()
        options = ['device="cpu"'] if str(given.get("device")).lower() == "cpu" else []
        options += [f"threads={given['threads']}"] if given.get("threads") else []
        on_hosts = any(given.get(name) for name in ("slurm", "hosts", "hostfile"))
        header = _HEADER.format(
            nprocs=given.get("nprocs") or str(given.get("gpus_per_node") or len(gpus) or "N").rpartition(":")[2],
            visible=f"CUDA_VISIBLE_DEVICES={','.join(map(str, gpus))} " if gpus else "",
            nodes=" --nnodes N --rdzv-backend c10d --rdzv-endpoint HOST" * on_hosts,
            future="".join(dict.fromkeys(self._program.future_imports)),
            imports="Notebook, join" if self._has_notebook else "join",
            options=", ".join(options),
        )
        note = "rank 0 runs the notebook's own cells, on variables of their own"
        return header + f"{self._notebook} = Notebook(globals())  # {note}\n" * self._has_notebook

    def _cell(self, steps: list[Step]) -> str:
        blocks = [list(group) for _, group in itertools.groupby(steps, _place)]
        texts = []
        for block, following in itertools.zip_longest(blocks, [block[0] for block in blocks[1:]]):
            texts.append(self._block(block))
            # In a notebook, what one cell has written is there for the next on every rank.
            if isinstance(block[0], OnRanks | InNotebook) and not isinstance(following, Push | Pull):
                texts.append(f"{self._dist}.barrier()\n")
        return "".join(texts)

    def _block(self, steps: list[Step]) -> str:
        code = self._code([step.statement for step in steps if isinstance(step, OnRanks | InNotebook)])
        match steps[0]:
            case OnRanks(ranks=ranks):
                return self._only_on(ranks, code)
            case InNotebook(before_init=before_init):
                apart = "apart=True" if self._drifts and not before_init else ""
                inherited = before_init and _INHERITED.search(code)  # ranks start with the notebook's environment
                return self._only_on(None if inherited else (0,), _under(f"with {self._notebook}.cell({apart}):", code))
            case Push(names=names, ranks=ranks, scatter=scatter, weights=weights):
                options = {"ranks": list(ranks or ()), "scatter": scatter, "weights": weights}
                return self._call("push", names, [f"{name}={value}" for name, value in options.items() if value])
            case Pull(names=names, rank=rank, expressions=expressions):
                chosen = [f"rank={rank}"] if rank != 0 else []
                return self._call(
                    "pull", expressions, chosen if names == expressions else [*chosen, f"into={[*names]}"]
                )
            case WriteFile(path=path, text=text, append=append):
                arguments = [repr(path), "\n    ".join(map(repr, lines_of(text) or [""])), f"append={append}"]
                call = "write_file(\n" + "".join(f"    {argument},\n" for argument in arguments) + ")\n"
                return f"from nbddp.cli.exported import write_file\n{call}"
            case LeftOut(text=text, why=why):
                return commented(f"TODO: left out, as {why}.\n{text}")

    def _code(self, statements: list[Statement]) -> str:
        text = "".join(statement.comments + statement.text for statement in statements).lstrip("\n")
        displays = not self._defines_display and any("display" in statement.needs() for statement in statements)
        return "from IPython.display import display\n" * displays + text

    def _only_on(self, ranks: Ranks, code: str) -> str:
        if ranks is None:
            return code
        return _under(f"if {self._rank} == {ranks[0]}:" if len(ranks) == 1 else f"if {self._rank} in {ranks}:", code)

    def _call(self, method: str, names: tuple[str, ...], options: list[str]) -> str:
        quoted = [json.dumps(name, ensure_ascii=False) for name in names]
        return f"{self._notebook}.{method}({', '.join(quoted + options)})\n"


def _place(step: Step) -> object:
    if isinstance(step, OnRanks):
        return step.ranks
    return step.before_init if isinstance(step, InNotebook) else id(step)


def _under(opening: str, code: str) -> str:
    only_comments = not Statement("", code).tree.body
    return code if only_comments else f"{opening}\n{indented(code)}"
