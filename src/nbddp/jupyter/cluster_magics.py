"""The magics that start, show and end the cluster."""

import dataclasses

from IPython.core.magic import line_magic, no_var_expand
from IPython.display import display

from nbddp.errors import UsageError
from nbddp.jupyter.arguments import Parser, cluster_parser
from nbddp.jupyter.session import NotebookCluster, Session
from nbddp.launch import choosing
from nbddp.launch.options import Options


class ClusterMagics(Session):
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
        --run-ahead           on NCCL, do not wait for the gradients before an optimizer's step
        --no-recovery         leave torch's collectives and NCCL's settings wholly alone

        On other machines, where --nprocs is for each node:

            %ddp_init --slurm --nodes 2 --gpus-per-node 4 --partition gpu --time 2:00:00
            %ddp_init --hosts a:4,b:2

        --slurm               ask Slurm for nodes, or use the allocation that the notebook is in. With it:
                              --nodes, --gpus-per-node, --partition, --account, --time, --cpus-per-task, --mem,
                              --job-name, --comment, --nodelist, --exclude, and any other option of sbatch's
        --dry-run             print the batch script, and submit nothing
        --hosts a,b           log in to these with ssh; --hostfile FILE reads them from a file
        --setup LINE          a shell line to run first, such as "conda activate x"; may be repeated
        --python PATH         the interpreter there; by default that of what --setup activates, or the notebook's
        --interface NAME      the network between the hosts; by default one that works

        Run again with the same options, it keeps the cluster and its variables.
        """
        parser = cluster_parser("%ddp_init")
        parser.add_argument("--dry-run", action="store_true")
        given = self._parse(parser, line)
        dry_run, options = given.pop("dry_run", False), Options(**given)
        if dry_run:
            print(choosing.dry_run(options), end="")
            return
        cluster = self.live_cluster()
        if cluster is None:
            self.cluster = NotebookCluster(**dataclasses.asdict(options))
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
        parser.under_slurm = bool(self.cluster and self.cluster._options.slurm)
        changes = self._parse(parser, line)
        if "ranks" in changes:
            if len(changes) > 1:
                parser.error("--ranks replaces ranks within the running cluster, so it takes no other option")
            self._cluster().replace(changes["ranks"])
        elif self.cluster is None:
            self.cluster = NotebookCluster(**changes)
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
        print("The cluster has ended." if cluster else "No cluster is running.")

    def _show_status(self) -> None:
        if cluster := self.live_cluster():
            display(cluster.status())
        else:
            print("No cluster is running. Start one with %ddp_init")
