"""The magics that move variables."""

from IPython.core.magic import line_magic, no_var_expand

from nbddp.errors import UsageError
from nbddp.jupyter.arguments import Parser, names_parser, split_names
from nbddp.jupyter.pull_arguments import parse_pull
from nbddp.jupyter.session import Session


class TransferMagics(Session):
    """``%ddp_push``, ``%ddp_pull`` and ``%ddp_copy``."""

    @no_var_expand
    @line_magic
    def ddp_push(self, line: str) -> None:
        """Copy variables from the notebook to the ranks.

            %ddp_push learning_rate dataset

        --ranks 0,2-3   only to these ranks
        --scatter       split each by rank, along its first axis
        --weights       load each into the ranks' own model, optimizer or scheduler of that name, in place
        --live          between two steps of the background run
        """
        parser = names_parser("%ddp_push")
        parser.add_argument("--ranks", "--rank", "-r")
        for flag in ("--scatter", "--weights", "--live"):
            parser.add_argument(flag, action="store_true")
        options, cluster = self._parse(parser, line), self._cluster()
        names = split_names(options.pop("names"))
        for name in names:
            if name not in self.shell.user_ns:
                raise UsageError(f"The notebook has no variable {name}. To copy from the ranks: %ddp_pull {name}")
        values = {name: self.shell.user_ns[name] for name in names}
        cluster.push(values, **options)

    @no_var_expand
    @line_magic
    def ddp_pull(self, line: str) -> object:
        """Copy variables from a rank to the notebook. A wrapped model arrives as its plain module, on the CPU.

            %ddp_pull model accuracy
            %ddp_pull losses[-100:] as tail
            %ddp_pull model.module.fc.weight.norm()      only shows it

        --rank R   from this rank (0)
        --all      from every rank, as a list by rank

        During a background run, it copies between two steps.
        """
        wanted = parse_pull(line, self.shell.user_ns)
        by_rank = self._cluster().fetch(wanted.expressions.values(), wanted.rank)
        pulled = {
            name: [values[expression] for values in by_rank] if wanted.rank is None else by_rank[0][expression]
            for name, expression in wanted.expressions.items()
        }
        shown = pulled.pop("", None)
        self.shell.user_ns.update(pulled)
        self.pushed.forget(name for name, expression in wanted.expressions.items() if name == expression)
        return shown

    @no_var_expand
    @line_magic
    def ddp_copy(self, line: str) -> None:
        """Give a rank that was replaced a survivor's variables. A model goes with its optimizer, scheduler and scaler.

            %ddp_copy                 all models
            %ddp_copy model epoch     these variables

        --from R     from this rank; by default the first survivor
        --to 1,3     to these ranks; by default those that were replaced
        """
        parser = Parser("%ddp_copy")
        parser.add_argument("names", nargs="*", metavar="NAME", default=[])
        parser.add_argument("--from", type=int)
        parser.add_argument("--to")
        options = self._parse(parser, line)
        self._cluster().copy(*split_names(options["names"]), source=options.get("from"), ranks=options.get("to"))
