"""Running a notebook's cells in order, and saving it with their outputs."""

import signal
import sys
from pathlib import Path
from typing import Any

from nbddp.cli import magic_lines
from nbddp.cli.notebook_file import CodeCell, NotebookFile
from nbddp.cli.run.attempts import Signals
from nbddp.cli.run.kernel import Kernel, KernelDiedError
from nbddp.cli.run.outputs import Outputs
from nbddp.errors import RankDiedError, UsageError
from nbddp.jupyter.arguments import Parser
from nbddp.jupyter.session import Session
from nbddp.launch.local.children import NOTICES
from nbddp.launch.options import displaced


class NotebookRun:
    """Runs a notebook for ``nbddp run``, in a fresh kernel at each attempt, and saves it with its outputs."""

    def __init__(self, path: Path, destination: Path, overrides: dict[str, Any]) -> None:
        self._notebook, self._folder = NotebookFile(path), path.resolve().parent
        self._destination, self._overrides = destination, overrides
        if overrides and not any(magic_lines.may_start_cluster(cell.source) for cell in self._notebook.cells):
            option = next(iter(overrides)).replace("_", "-")
            raise UsageError(f"--{option} overrides %ddp_init, and {path} has none. Add it, or leave the option out.")

    def attempt(self, signals: Signals) -> int:
        for cell in self._notebook.cells:
            cell.stored.update(outputs=[], execution_count=None)
        with Kernel(self._folder) as kernel:

            def stop(*_: object) -> None:
                signals.received.append(signal.SIGINT)
                kernel.interrupt()

            previous = signal.signal(signal.SIGINT, stop)
            try:
                return self._run_cells(kernel, signals)
            finally:
                signal.signal(signal.SIGINT, previous)

    def _run_cells(self, kernel: Kernel, signals: Signals) -> int:
        outputs, cells = Outputs(), self._notebook.cells
        kernel.prepare(f"__import__({__name__!r}, fromlist=['']).override_init({self._overrides!r})")
        steps = [(cell, cell.source) for cell in cells]
        if magic_lines.ends_in_background(cell.source for cell in cells):
            steps.append((cells[-1], "%ddp_wait"))
        for cell, code in steps:
            error = None if signals.received else self._run_cell(kernel, outputs, cell, code)
            if signals.received:
                raise KeyboardInterrupt
            if error is not None and ("raises-exception" not in cell.tags or error == KernelDiedError.__name__):
                print(f"nbddp: cell {cell.number} failed with {error}. See {self._destination}", file=sys.stderr)
                if error == RankDiedError.__name__:
                    raise RankDiedError(error)
                return 1
        self._notebook.save(self._destination)
        return 0

    def _run_cell(self, kernel: Kernel, outputs: Outputs, cell: CodeCell, code: str) -> str | None:
        """Returns the name of its error, if it failed."""
        outputs.begin(cell)
        try:
            return kernel.execute(code, outputs.take)
        except KernelDiedError as error:
            outputs.take("error", {"ename": type(error).__name__, "evalue": str(error), "traceback": [str(error)]})
            return type(error).__name__
        finally:
            outputs.end()
            self._notebook.save(self._destination)


def override_init(overrides: dict[str, Any]) -> None:
    """In the kernel: make ``%ddp_init`` see the command line's options in place of its own."""
    parse = Session._parse
    for number in NOTICES:  # a scheduler signals every process, and the command passes that on as Stop
        signal.signal(number, lambda *_: None)

    def overriding(self: Session, parser: Parser, line: str) -> dict[str, Any]:
        options = parse(self, parser, line)
        return merged(options, overrides) if parser.prog == "%ddp_init" else options

    Session._parse = overriding  # type: ignore[method-assign]


def merged(own: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The notebook's options go too if the command line's contradict them."""
    dropped = (*displaced(own, overrides), "keep", "idle")  # a run neither leaves a cluster behind nor takes one over
    return {name: value for name, value in own.items() if name not in dropped} | overrides
