"""The extension. Each magic parses its line, calls the ``Cluster`` and shows the result."""

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import magics_class

from nbddp import _ipykernel
from nbddp.client.cluster import Cluster
from nbddp.jupyter.auto import Router
from nbddp.jupyter.auto_magics import AutoMagics
from nbddp.jupyter.check_magic import CheckMagic
from nbddp.jupyter.cluster_magics import ClusterMagics
from nbddp.jupyter.drift import Drift
from nbddp.jupyter.editor import Editor
from nbddp.jupyter.post_mortem import debug_on_ranks
from nbddp.jupyter.run_magics import RunMagics
from nbddp.jupyter.session import current_session
from nbddp.jupyter.transfer_magics import TransferMagics


@magics_class  # it takes in the magics that have been declared since the last class that it decorated
class DDPMagics(ClusterMagics, RunMagics, AutoMagics, TransferMagics, CheckMagic):
    """All the magics, under the name that ``%config`` knows."""


def current_cluster() -> Cluster | None:
    """The cluster that ``%ddp_init`` started, or ``None`` if none is running."""
    session = current_session()
    return session.live_cluster() if session else None


def load_ipython_extension(shell: InteractiveShell) -> None:
    if getattr(shell, "is_rank", False):  # there each of our magics says where it belongs
        return
    if session := current_session():  # %reload_ext must not lose the cluster
        session.end_auto()
    else:
        _ipykernel.overlook_no_request()
        session = DDPMagics(shell)
        shell.register_magics(session)
        shell.input_transformers_cleanup.append(Router(session))
        session.has_cells_above = session.cell_number() > 1
        Editor(session).install()
        Drift(session.live_cluster, session.notify).install(shell)
        debug_on_ranks(session)
