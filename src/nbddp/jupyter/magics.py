"""The magics. Each parses its line, calls the ``Cluster`` and shows the result."""

import dataclasses
import os
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_cell_magic, line_magic, magics_class, no_var_expand
from IPython.display import display
from traitlets import Bool, default

from nbddp.cluster.cluster import Cluster
from nbddp.cluster.options import Options
from nbddp.cluster.run import View
from nbddp.cluster.textview import TextView
from nbddp.errors import UsageError
from nbddp.jupyter.arguments import Parser, cluster_parser, names_parser, split_names, split_statement
from nbddp.jupyter.view import NotebookView
from nbddp.protocol import Execute


class _NotebookCluster(Cluster):
    def _view(self) -> View:
        magics = _magics()
        return NotebookView(magics.widgets) if magics and hasattr(magics.shell, "kernel") else TextView()


@magics_class
class DDPMagics(Magics):
    widgets = Bool(help="Draw live charts in widgets. If false, they are a plain updating image.").tag(config=True)

    shell: InteractiveShell
    cluster: Cluster | None = None

    @default("widgets")
    def _default_widgets(self) -> bool:
        return os.environ.get("NBDDP_WIDGETS", "1").lower() not in ("0", "false", "no", "off")

    @no_var_expand
    @line_magic
    def ddp_init(self, line: str) -> None:
        """Start one rank for each device, and form their process group.

            %ddp_init --nprocs 4

        --nprocs N, -n N      how many ranks; by default one for each GPU, or 2 on the CPU
        --device D            auto, cpu or cuda
        --gpus 0,2            which GPUs, counting within CUDA_VISIBLE_DEVICES
        --backend B           nccl or gloo; by default nccl if each rank has a GPU of its own
        --init-method URL     where ranks meet: env://, tcp://127.0.0.1:PORT or file:///PATH
        --threads T           CPU threads for each rank; by default its share of the cores
        --timeout S           how long start-up may take (120). Collectives have no deadline
        --check-collectives   compare every collective across the ranks before it runs
        --no-recovery         leave torch's collectives and NCCL's settings wholly alone

        Run again with the same options, it keeps the cluster and its variables.
        """
        options = Options(**self._parse(cluster_parser("%ddp_init"), line))
        cluster = self._live_cluster()
        if cluster is None:
            self.cluster = _NotebookCluster(**dataclasses.asdict(options))
        elif cluster._is_lost():
            cluster.restart(**dataclasses.asdict(options))
        elif cluster._reconfigure(options):
            print("The cluster is already running, and keeps its variables.")
        elif cluster._has_state:
            raise UsageError(
                "A cluster with other options is running, and it holds your variables, so nothing was changed. "
                f"To drop them and start afresh:\n%ddp_restart {options.flags_from(cluster._options)}"
            )
        else:
            cluster.restart(**dataclasses.asdict(options))
        self._show_status()

    @no_var_expand
    @line_cell_magic
    def ddp(self, line: str, cell: str | None = None) -> None:
        """Run a cell, or one statement, on the ranks.

            %%ddp --ranks 0,2-3
            print(rank, device)

            %ddp x = rank * 2

        --ranks 0,2-3   only on these ranks
        --watch loss    plot this variable at each optimizer step

        Each rank starts with rank, local_rank, world_size, device, torch, dist and nbddp.
        """
        parser = Parser("%%ddp")
        parser.add_argument("--ranks", "--rank", "-r")
        parser.add_argument("--watch", action="append")
        if cell is None:
            line, code = split_statement(line)
        options = self._parse(parser, line)
        # The count has already moved on to the next cell in newer IPythons, so ask the history.
        number = len(self.shell.history_manager.input_hist_raw) - 1 if self.shell.history_manager else 0
        watch = tuple(split_names(options.get("watch", [])))
        work = Execute(code if cell is None else cell, number, 1 if cell is None else 2, watch)
        self._cluster()._execute(work, options.get("ranks"))

    @no_var_expand
    @line_magic
    def ddp_push(self, line: str) -> None:
        """Copy variables from the notebook to the ranks.

            %ddp_push learning_rate dataset

        --ranks 0,2-3   only to these ranks
        """
        parser = names_parser("%ddp_push")
        parser.add_argument("--ranks", "--rank", "-r")
        options, cluster = self._parse(parser, line), self._cluster()
        names = split_names(options["names"])
        for name in names:
            if name not in self.shell.user_ns:
                raise UsageError(f"The notebook has no variable {name}. To copy from the ranks: %ddp_pull {name}")
        cluster.push({name: self.shell.user_ns[name] for name in names}, ranks=options.get("ranks"))

    @no_var_expand
    @line_magic
    def ddp_pull(self, line: str) -> None:
        """Copy variables from a rank to the notebook. A wrapped model arrives as its plain module, on the CPU.

            %ddp_pull model accuracy

        --rank R   from this rank (0)
        --all      from every rank, as a list by rank
        """
        parser = names_parser("%ddp_pull")
        choice = parser.add_mutually_exclusive_group()
        choice.add_argument("--rank", "-r", type=int)
        choice.add_argument("--all", action="store_true")
        options, cluster = self._parse(parser, line), self._cluster()
        names = split_names(options["names"])
        by_rank = cluster._fetch(names, cluster._choose(None if "all" in options else options.get("rank", 0), "--rank"))
        for name in names:
            self.shell.user_ns[name] = [values[name] for values in by_rank] if "all" in options else by_rank[0][name]

    @no_var_expand
    @line_magic
    def ddp_copy(self, line: str) -> None:
        """Give a rank that was replaced a survivor's variables. Name together all that belong together.

            %ddp_copy model optimizer scheduler

        --from R     from this rank; by default the first survivor
        --to 1,3     to these ranks; by default those that were replaced last
        """
        parser = names_parser("%ddp_copy")
        parser.add_argument("--from", type=int)
        parser.add_argument("--to")
        options = self._parse(parser, line)
        self._cluster().copy(*split_names(options["names"]), source=options.get("from"), ranks=options.get("to"))

    @no_var_expand
    @line_magic
    def ddp_status(self, line: str) -> None:
        """Show each rank's host, pid, device, backend and state.

        %ddp_status
        """
        self._parse(Parser("%ddp_status"), line)
        self._show_status()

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
        changes = self._parse(parser, line)
        if "ranks" in changes:
            if len(changes) > 1:
                parser.error("--ranks replaces ranks within the running cluster, so it takes no other option")
            self._cluster().replace(changes["ranks"])
        elif self.cluster is None:
            self.cluster = _NotebookCluster(**changes)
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
        if cluster := self._live_cluster():
            cluster.shutdown()
        print("The cluster has ended." if cluster else "No cluster is running.")

    def _show_status(self) -> None:
        if cluster := self._live_cluster():
            display(cluster.status())
        else:
            print("No cluster is running. Start one with %ddp_init")

    def _parse(self, parser: Parser, line: str) -> dict[str, Any]:
        return parser.parse(line, self.shell.user_ns)

    def _live_cluster(self) -> Cluster | None:
        return self.cluster if self.cluster and self.cluster._driver else None

    def _cluster(self) -> Cluster:
        if cluster := self._live_cluster():
            return cluster
        raise UsageError("No cluster is running. Start one first, with %ddp_init --nprocs 2")


def _magics() -> DDPMagics | None:
    shell = get_ipython()
    return shell.magics_manager.registry.get("DDPMagics") if shell and shell.magics_manager else None


def current_cluster() -> Cluster | None:
    """The cluster that ``%ddp_init`` started, or ``None`` if none is running."""
    magics = _magics()
    return magics._live_cluster() if magics else None


def load_ipython_extension(shell: InteractiveShell) -> None:
    if _magics() is None:  # %reload_ext must not lose the cluster
        shell.register_magics(DDPMagics)
