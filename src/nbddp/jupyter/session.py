"""What the magics of one shell share."""

import functools
import os
import sys
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics
from traitlets import Bool, default

from nbddp.client.cluster import Cluster
from nbddp.client.frontend import Frontend
from nbddp.client.pushed import PushedValues
from nbddp.client.run import FollowedRun, View
from nbddp.errors import UsageError
from nbddp.jupyter.arguments import Parser
from nbddp.jupyter.view import BackgroundView, NotebookView, notice_stream
from nbddp.launch import kept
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
        print(text, file=getattr(sys, notice_stream()))

    def cell_number(self) -> int:
        return self._session.cell_number()

    def advice_on_name(self, name: str) -> str:
        is_here = name in self._session.shell.user_ns
        return f"The notebook has a variable {name}. To copy it: %ddp_push {name}" if is_here else ""

    def report_earlier(self, text: str, has_unseen_work: bool) -> None:
        super().report_earlier(text, has_unseen_work)
        self.has_unseen_work = has_unseen_work


class Session(Magics):
    """The base of each group of magics."""

    widgets = Bool(help="Draw live charts in widgets. If false, they are a plain updating image.").tag(config=True)

    shell: InteractiveShell
    cluster: Cluster | None = None
    auto = False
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
