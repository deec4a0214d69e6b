"""The magics that start, show and end the cluster."""

import inspect

from IPython.core.magic import line_magic, no_var_expand
from IPython.display import display

from nbddp.client import finding
from nbddp.client.cluster import Cluster
from nbddp.errors import Attached, UsageError
from nbddp.jupyter.arguments import Parser, cluster_options_help, cluster_parser
from nbddp.jupyter.outcome import show_outcome
from nbddp.jupyter.session import NotebookFrontend, Session
from nbddp.launch import choosing
from nbddp.launch.options import Options


class ClusterMagics(Session):
    """``%ddp_init`` and ``%ddp_attach``, ``%ddp_status``, ``%ddp_restart`` and ``%ddp_shutdown``."""

    @no_var_expand
    @line_magic
    def ddp_init(self, line: str) -> None:
        """Start one rank for each device, and form their process group.

            %ddp_init --nprocs 4
            %ddp_init --slurm --nodes 2 --gpus-per-node 4 --partition gpu --time 2:00:00
            %ddp_init --hosts a:4,b:2 --keep resnet

        {options}

        With --dry-run, it prints Slurm's batch script, and submits nothing.
        Run again with the same options, it keeps the cluster and its variables.
        """
        parser = cluster_parser("%ddp_init")
        parser.add_argument("--dry-run", action="store_true")
        given = self._parse(parser, line)
        dry_run, options = given.pop("dry_run", False), Options(**given)
        if dry_run:
            print(choosing.dry_run(options), end="")
            return
        self.end_auto()
        if "keep" in given and options.keep is None:
            print("--keep auto and --keep none mean that the cluster is not kept. To keep it, give another name.")
        cluster, frontend = self.live_cluster(), NotebookFrontend(self)
        if cluster is None or (cluster.options.keep and options.keep not in (None, cluster.options.keep)):
            self._turn_to(Cluster(frontend=frontend, **given))
        elif cluster.configure(**given):
            print("The cluster is already running, and keeps its variables.")
            if options.keep:  # this may be the cell that attached, whose dashboard has just been cleared
                self.show_background_run()
        self._show_status()
        if frontend.has_unseen_work:
            raise Attached(
                "Nothing is wrong. This only stops Run All, since the cells below could build the model afresh over "
                "the work shown above. Go on from any cell. A second Run All is not stopped."
            )

    ddp_init.__doc__ = inspect.cleandoc(ddp_init.__doc__ or "").format(options=cluster_options_help())

    @no_var_expand
    @line_magic
    def ddp_attach(self, line: str) -> None:
        """Attach to a cluster that was started with --keep. A run in progress becomes this notebook's background run.

            %ddp_attach resnet

        With one kept cluster, its name may be left out.
        """
        parser = Parser("%ddp_attach")
        parser.add_argument("name", nargs="?", default=None)
        name, cluster = self._parse(parser, line)["name"], self.live_cluster()
        if cluster and not cluster.options.keep:
            raise UsageError(
                "This notebook has a cluster that is not kept, and its variables would be lost. Nothing was changed. "
                "To end it first:\n%ddp_shutdown"
            )
        if cluster and name in (None, cluster.options.keep):
            print(f"This notebook is already attached to {cluster.options.keep}.")
            self.show_background_run()
        else:
            self._turn_to(Cluster.attach(name, frontend=NotebookFrontend(self)))
        self._show_status()

    def _turn_to(self, cluster: Cluster) -> None:
        if earlier := self.live_cluster():
            earlier.detach()
            print(f"Detached from {earlier.options.keep}, which goes on.")
        self.cluster = cluster

    @no_var_expand
    @line_magic
    def ddp_status(self, line: str) -> None:
        """Show each rank's host, pid, device, backend and state, and the last run: how it goes, or how it ended.

        %ddp_status
        """
        self._parse(Parser("%ddp_status"), line)
        self._show_status()
        if self.last_run and not self.show_background_run():
            has_pictures = hasattr(self.shell, "kernel")
            show_outcome("The last run", self.last_run, has_pictures)
            if self.eventful_run and not (self.last_run.ending or self.last_run.metrics.entries()):
                show_outcome("An earlier one", self.eventful_run, has_pictures)

    @no_var_expand
    @line_magic
    def ddp_restart(self, line: str) -> None:
        """Start afresh, losing the ranks' variables. It takes any option of %ddp_init, and keeps the others.

            %ddp_restart --nprocs 2

        --ranks 1   replace only these ranks; the others keep their variables

        The value auto takes an option back to its default.
        """
        parser = cluster_parser("%ddp_restart")
        parser.add_argument("--ranks", "--rank")
        parser.add_argument("--dry-run", action="store_true")
        parser.under_slurm = bool(self.cluster and self.cluster.options.slurm)
        changes = self._parse(parser, line)
        if "ranks" not in changes and changes.pop("dry_run", False):
            print(choosing.dry_run((self.cluster.options if self.cluster else Options()).changed(**changes)), end="")
            return
        if "ranks" in changes:
            if len(changes) > 1:
                parser.error("--ranks replaces ranks within the running cluster, so it takes no other option")
            self._cluster().replace(changes["ranks"])
        elif self.cluster is None:
            if changes.get("keep"):
                finding.refuse_taken(Options(**changes))
            self.cluster = Cluster(frontend=NotebookFrontend(self), **changes)
        else:
            self.cluster.restart(**changes)
        self._show_status()

    @no_var_expand
    @line_magic
    def ddp_shutdown(self, line: str) -> None:
        """End the ranks and free their devices.

        %ddp_shutdown
        """
        self._parse(Parser("%ddp_shutdown"), line)
        if cluster := self.live_cluster():
            cluster.shutdown()
        self.auto = False
        print("The cluster has ended." if cluster else self._no_cluster(""))

    def _show_status(self) -> None:
        if cluster := self.live_cluster():
            display(cluster.status())
        elif self.cluster and not isinstance(self.cluster.ending, UsageError):
            print(self.cluster.ending)
        else:
            print(self._no_cluster("Start one with %ddp_init"))
