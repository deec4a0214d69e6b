"""What the magics of one shell share."""

import os
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics
from traitlets import Bool, default

from nbddp.client.cluster import Cluster
from nbddp.client.textview import TextView
from nbddp.errors import UsageError
from nbddp.jupyter.arguments import Parser
from nbddp.jupyter.view import BackgroundView, NotebookView
from nbddp.supervisor.runs.run import View


class NotebookCluster(Cluster):
    def _view(self, background: bool = False) -> View:
        session = current_session()
        if session is None or not hasattr(session.shell, "kernel"):
            return TextView(redraws=not background)
        return (BackgroundView if background else NotebookView)(session.widgets)

    def _cell_number(self) -> int:
        session = current_session()
        return session.cell_number() if session else super()._cell_number()

    def _advice_on_name(self, name: str) -> str:
        session = current_session()
        return (
            f"The notebook has a variable {name}. To copy it: %ddp_push {name}"
            if session and name in session.shell.user_ns
            else ""
        )


class Session(Magics):
    """The base of each group of magics."""

    widgets = Bool(help="Draw live charts in widgets. If false, they are a plain updating image.").tag(config=True)

    shell: InteractiveShell
    cluster: Cluster | None = None
    auto = False

    @default("widgets")
    def _default_widgets(self) -> bool:
        return os.environ.get("NBDDP_WIDGETS", "1").lower() not in ("0", "false", "no", "off")

    def cell_number(self) -> int:
        """What the notebook shows beside the cell that is running."""
        return int(self.shell.displayhook.prompt_count)

    def live_cluster(self) -> Cluster | None:
        return self.cluster if self.cluster and self.cluster._driver else None

    def _cluster(self) -> Cluster:
        if cluster := self.live_cluster():
            return cluster
        raise UsageError("No cluster is running. Start one first, with %ddp_init --nprocs 2")

    def _parse(self, parser: Parser, line: str) -> dict[str, Any]:
        return parser.parse(line, self.shell.user_ns)


def current_session() -> Session | None:
    shell = get_ipython()
    return shell.magics_manager.registry.get("DDPMagics") if shell and shell.magics_manager else None
