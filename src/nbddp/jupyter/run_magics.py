"""The magics that run code on the ranks, and that look back at runs."""

import re

from IPython.core.magic import line_cell_magic, line_magic, no_var_expand
from IPython.display import display

from nbddp.charts.look import Look
from nbddp.errors import UsageError
from nbddp.jupyter.arguments import Parser, cell_parser, split_names, split_statement
from nbddp.jupyter.session import Session


class RunMagics(Session):
    """``%%ddp``, the background run, the debugger, ``%ddp_plot``, ``%ddp_profile`` and ``%ddp_memory``."""

    @no_var_expand
    @line_cell_magic
    def ddp(self, line: str, cell: str | None = None) -> None:
        """Run a cell, or one statement, on the ranks.

            %%ddp --ranks 0,2-3
            print(rank, device)

            %ddp x = rank * 2

        --ranks 0,2-3       only on these ranks
        --show 0            show only these ranks' output; errors always show
        --also-local        run it in the notebook too, as for imports and definitions
        --background        return at once; see %ddp_wait and %ddp_stop
        --live              run it between two steps of the background run
        --watch loss        plot this variable at each optimizer step
        --stop-on-nan       fail before an update with a NaN, and find where it began
        --name lr=0.1       keep this run's metrics, for %ddp_plot
        --tensorboard DIR   also write the metrics as TensorBoard events
        --wandb PROJECT     also track them in Weights & Biases, as one run
        --mlflow EXPERIMENT the same in MLflow

        Each rank starts with rank, local_rank, world_size, device, torch, dist and nbddp.
        """
        line, code = split_statement(line) if cell is None else (line, cell)
        options, cluster = self._parse(cell_parser(), line) if line else {}, self._cluster()
        first_line, watch = 1 if cell is None else 2, split_names(options.pop("watch", []))
        if options.get("background") and not options.get("live"):
            self.show_background_run()  # this may be its own cell, run again, which is about to be refused
        if options.pop("also_local", False):
            with self.pushed.changing_on_both_sides():
                self.run_locally(code, first_line)
        cluster.run(code, watch=watch, first_line=first_line, **options)

    @no_var_expand
    @line_magic
    def ddp_wait(self, line: str) -> None:
        """Wait for the run in the background, and raise its error if it has one.

        %ddp_wait
        """
        self._parse(Parser("%ddp_wait"), line)
        self._cluster().wait()

    @no_var_expand
    @line_magic
    def ddp_stop(self, line: str) -> None:
        """Stop the run in the background.

        %ddp_stop
        """
        self._parse(Parser("%ddp_stop"), line)
        print(self._cluster().stop())

    @no_var_expand
    @line_magic
    def ddp_debug(self, line: str) -> None:
        """Open pdb where the last error was raised.

            %ddp_debug --rank 1

        --rank R   on this rank; by default the first that raised
        """
        parser = Parser("%ddp_debug")
        parser.add_argument("--rank", "-r", type=int)
        self._cluster().debug(**self._parse(parser, line))

    @no_var_expand
    @line_magic
    def ddp_plot(self, line: str) -> None:
        """Look closely at a metric: the whole curve of the latest model, and beside it the runs of %%ddp --name.

            %ddp_plot
            %ddp_plot loss lr=0.1 lr=0.01
            %ddp_plot accuracy --steps 1950:2000 --smooth 0.9

        --steps 100:200   only these steps; -50: is the last fifty
        --smooth 0.9      draw the mean of the last 1 / (1 - 0.9) values
        --log             on a log scale
        --ranks 0,2-3     only these ranks
        """
        from nbddp.jupyter.explorer import Sources, explore

        parser = Parser("%ddp_plot")
        parser.is_intermixed = True
        parser.add_argument("words", nargs="*", default=[])
        parser.add_argument("--steps")
        parser.add_argument("--smooth", "--smoothing", type=float)
        parser.add_argument("--log", action="store_true")
        parser.add_argument("--ranks", "--rank", "-r")
        options = self._parse(parser, re.sub(r"--steps\s+(?=-)", "--steps=", line))  # or -50: would be an option
        sources = Sources(self.results.history, self.results.runs, options.pop("words", []))
        explore(sources, Look.of(**options), widgets=self.widgets and hasattr(self.shell, "kernel"))

    @no_var_expand
    @line_magic
    def ddp_profile(self, line: str) -> None:
        """Show where a step's time goes and why, in the background run or else in the last run that trained.

        %ddp_profile
        """
        self._parse(Parser("%ddp_profile"), line)
        cluster = self._cluster()
        if not cluster.options.recovery:
            raise UsageError("Without recovery no steps are seen. Try %ddp_restart --recovery")
        if cluster.timing is None:
            print("There are no steps to go by yet. It takes seven in one cell, and in the background a moment more.")
        else:
            display(cluster.timing)

    @no_var_expand
    @line_magic
    def ddp_memory(self, line: str) -> None:
        """List what holds each rank's memory: variables, parameters, optimizer state, graphs and torch's cache.

        %ddp_memory
        """
        self._parse(Parser("%ddp_memory"), line)
        display(self._cluster().memory())
