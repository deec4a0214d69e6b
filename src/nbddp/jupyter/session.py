"""What the magics of one shell share."""

import ast
import functools
import itertools
import os
import sys
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics
from traitlets import Bool, default

from nbddp import _ipython
from nbddp.client.cluster import Cluster
from nbddp.client.frontend import Frontend
from nbddp.client.pushed import PushedValues
from nbddp.client.run import FollowedRun, View
from nbddp.errors import RankError, UsageError
from nbddp.jupyter import drift
from nbddp.jupyter.arguments import Parser
from nbddp.jupyter.view import BackgroundView, NotebookView, notice_stream
from nbddp.launch import kept
from nbddp.protocol.rank import Habits
from nbddp.results.results import Results


class NotebookFrontend(Frontend):
    """Shows runs in the cell that is running, and numbers them as the notebook does."""

    def __init__(self, session: "Session") -> None:
        super().__init__()
        self._session, self.pushed = session, session.pushed
        self.has_unseen_work = False

    def view(self, background: bool = False) -> View:
        if not hasattr(self._session.shell, "kernel"):
            return super().view(background)
        if not background:
            return NotebookView(self._session.widgets)
        view = self._session.background_view = BackgroundView(self._session.widgets)
        return view

    def new_results(self) -> Results:
        return Results(history=self._session.results.history, runs=self._session.results.runs)

    def note_run(self, run: FollowedRun) -> None:
        self._session.background_view = None
        if run.header.label and run.header.label != "%ddp_debug":
            last = self._session.last_run
            if last and (last.ending or last.metrics.entries()):
                self._session.eventful_run = last
            self._session.last_run = run

    def notify(self, text: str) -> None:
        self._session.notify(text)

    def habits(self) -> Habits:
        session = self._session
        return Habits(_ipython.autoreload_of(session.shell), session.auto, session.is_running_command)

    def cell_number(self) -> int:
        return self._session.cell_number()

    def advice_on(self, error: RankError) -> list[str]:
        here = [name for name in error._missing_names if name in self._session.shell.user_ns]
        pushes = [f"The notebook has a variable {name}. To copy it: %ddp_push {name}" for name in here]
        return [*pushes, *itertools.islice(filter(None, map(drift.advice_on, error._missing)), 1)]

    def report_earlier(self, text: str, has_unseen_work: bool) -> None:
        super().report_earlier(text, has_unseen_work)
        self.has_unseen_work = has_unseen_work


class Session(Magics):
    """The base of each group of magics."""

    widgets = Bool(help="Draw live charts in widgets. If false, they are a plain updating image.").tag(config=True)

    shell: InteractiveShell
    cluster: Cluster | None = None
    auto = False
    is_running_command = False
    """A shell command of auto mode, on one rank of each host."""
    has_cells_above = False
    """Some ran before the one that loaded nbddp."""
    last_run: FollowedRun | None = None
    """Of the user's code."""
    eventful_run: FollowedRun | None = None
    """The latest before that to have had charts, or an error."""
    background_view: BackgroundView | None = None
    """Of the latest run, if that was shown in the background."""

    @default("widgets")
    def _default_widgets(self) -> bool:
        return os.environ.get("NBDDP_WIDGETS", "1").lower() not in ("0", "false", "no", "off")

    @functools.cached_property
    def pushed(self) -> PushedValues:
        return PushedValues(self.shell.user_ns)

    @functools.cached_property
    def results(self) -> Results:
        """Its history and its named runs are shared by all of this notebook's clusters."""
        return Results()

    def show_background_run(self) -> bool:
        """In the cell that is running, if there is one in progress."""
        if self.background_view and self.last_run and not self.last_run.is_done():
            self.background_view.place()
            return True
        return False

    def notify(self, text: str) -> None:
        print(text, file=getattr(sys, notice_stream()))

    def end_auto(self) -> None:
        """The notebook is being run from the top, and its first cells were written to run here."""
        if self.auto:
            self.auto = False
            text = "Auto mode is off again: plain cells run in the notebook, until %ddp_auto on."
            above = " Any that you have just run above this one ran on the ranks, so run those again."
            self.notify(text + above if self.has_cells_above else text)

    def run_locally(self, code: str, first_line: int) -> object:
        """Returns the value of its last line."""
        dropped = code[: len(code) - len(code.lstrip())].count("\n")  # by IPython
        source = "\n" * (first_line - 1 + dropped) + self.shell.transform_cell(code)
        filename = self.shell.compile.cache(source, self.cell_number())
        tree = ast.parse(source, filename)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        exec(compile(tree, filename, "exec"), self.shell.user_ns)
        if not isinstance(last, ast.Expr):
            return None
        return eval(compile(ast.Expression(last.value), filename, "eval"), self.shell.user_ns)

    def cell_number(self) -> int:
        """What the notebook shows beside the cell that is running."""
        return int(self.shell.displayhook.prompt_count)

    def live_cluster(self) -> Cluster | None:
        return self.cluster if self.cluster and not self.cluster.ending else None

    def _cluster(self) -> Cluster:
        if cluster := self.live_cluster():
            return cluster
        if self.cluster and (ending := self.cluster.ending) and not isinstance(ending, UsageError):
            raise type(ending)(*ending.args)
        raise UsageError(self._no_cluster("Start one first, with %ddp_init --nprocs 2"))

    def _no_cluster(self, advice: str) -> str:
        names = [name for name in kept.names() if (record := kept.read(name)) is None or record.is_running]
        if not names:
            return f"No cluster is running. {advice}".strip()
        return (
            f"This notebook has no cluster. Kept ones are running: {', '.join(names)}. `nbddp shutdown NAME` ends one, "
            f"and this attaches to it:\n%ddp_attach {names[0]}"
        )

    def _parse(self, parser: Parser, line: str) -> dict[str, Any]:
        return parser.parse(line, self.shell.user_ns)


def current_session() -> Session | None:
    shell = get_ipython()
    return shell.magics_manager.registry.get("DDPMagics") if shell and shell.magics_manager else None
