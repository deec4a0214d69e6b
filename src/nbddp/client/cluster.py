"""The ``Cluster``: what a notebook or a script holds. Each method checks its arguments and asks the supervisor."""

import ast
import contextlib
import dataclasses
import inspect as introspection
import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Self, TypeVar

from nbddp.client import finding, inspection
from nbddp.client.attachment import Attachment
from nbddp.client.frontend import Frontend
from nbddp.client.memory import Memory
from nbddp.client.status import Status
from nbddp.errors import Detached, NbddpError, RunIsEnding, Stopped, UsageError
from nbddp.launch import kept
from nbddp.launch.options import Options, flag_of
from nbddp.protocol import client as c
from nbddp.protocol import rank as p
from nbddp.results.timing import Timing
from nbddp.results.trackers.choosing import trackings
from nbddp.results.warnings import RunWarning
from nbddp.transfer.pickling import pack, unpack
from nbddp.transfer.scattering import shares
from nbddp.wording import clock, name_ranks, parse_ranges, plain, ranges

T = TypeVar("T")
RankList = int | str | Iterable[int] | None
_LOOKUP_S = 1.0
_LONGEST_LABEL = 60


class Cluster:
    """Ranks, one for each device, in one process group. They start at once.

    The arguments are the options of ``%ddp_init``::

        with nbddp.Cluster(nprocs=4) as cluster:
            cluster.run("x = rank * 2")
            assert cluster.gather("x") == [0, 2, 4, 6]

    With ``keep``, it attaches to the cluster of that name if one is running, and the end of the block only detaches.
    """

    def __init__(self, nprocs: int | None = None, *, frontend: Frontend | None = None, **options: Any) -> None:
        self._open(frontend, lambda new: new.open(Options(nprocs=nprocs, **options)))

    @classmethod
    def attach(cls, name: str | None = None, *, frontend: Frontend | None = None) -> Self:
        """The kept cluster of this name, or the only one. A run in progress becomes the background run."""
        return cls.__new__(cls)._open(frontend, lambda new: new.attach(name or finding.only_name("%ddp_attach")))

    @classmethod
    def for_inspection(cls, options: Options, queue_timeout_s: float, frontend: Frontend) -> Self:
        """Ranks for ``inspect`` alone. They form no group, and one that fails to start does not fail the others."""
        return cls.__new__(cls)._open(frontend, lambda new: new.open(options, queue_timeout_s))

    def _open(self, frontend: Frontend | None, how: Callable[[Attachment], Attachment]) -> Self:
        self._frontend = frontend or Frontend()
        self._earlier_warnings: list[RunWarning] = []
        self._results = self._frontend.new_results()
        self.metrics = self._results.metrics
        """What ``nbddp.log`` has recorded, by name, each from the latest run that logged it."""
        self.history = self._results.history
        """The same, but each with what earlier runs of the same model logged before."""
        self.runs = self._results.runs
        """The metrics of each run that was given a name."""
        self._attachment = how(self._new_attachment())
        self._options = self._attachment.layout.options
        return self

    @property
    def world_size(self) -> int:
        return self._attachment.layout.world_size

    @property
    def options(self) -> Options:
        return self._options

    @property
    def ending(self) -> NbddpError | None:
        """``None`` while it can be used. Else why not: it has been shut down, or is detached."""
        return self._attachment.connection.ending

    @property
    def warnings(self) -> list[RunWarning]:
        """Those of the latest run, each with ``code``, ``ranks`` and ``text``. A pull does not clear them."""
        latest = self._attachment.latest
        return [*self._earlier_warnings, *(latest.moment.warnings if latest else ())]

    @property
    def timing(self) -> Timing | None:
        """Where a step's time goes, in the run in progress or else the last that took steps. ``None`` before a few."""
        return self._attachment.timing

    def run(
        self,
        code: str,
        *,
        ranks: RankList = None,
        show: RankList = None,
        background: bool = False,
        name: str | None = None,
        tensorboard: str | os.PathLike[str] | None = None,
        watch: Iterable[str] = (),
        first_line: int = 1,
        stop_on_nan: bool = False,
        live: bool = False,
        wandb: str | None = None,
        mlflow: str | None = None,
    ) -> None:
        """Run IPython code on all ranks, or on some. Raises if a rank does. The options are those of ``%%ddp``."""
        if not isinstance(code, str):
            raise UsageError(f"run takes source code, not a {type(code).__name__}. For a function, use cluster.call.")
        watched = _checked_names([watch] if isinstance(watch, str) else watch)
        outdated = frozenset[str]() if "stale-value" in self._options.ignored else self._frontend.pushed.changed()
        number, habits = self._frontend.cell_number(), self._frontend.habits()
        cell = p.Execute(plain(code), number, first_line, watched, bool(stop_on_nan), outdated, habits)
        chosen, shown = self._choose(ranks), self._choose(show, "--show")
        shown = [rank for rank in chosen if rank in shown]
        if live:
            given: dict[str, object] = {"background": background, "name": name, "watch": watched}
            given |= {"stop_on_nan": stop_on_nan, "tensorboard": tensorboard, "wandb": wandb, "mlflow": mlflow}
            for option in (option for option, value in given.items() if value):
                raise UsageError(f"{flag_of(option)} is for a run of its own, so it cannot go with --live.")
            with contextlib.suppress(RunIsEnding):
                self._between_steps(cell, chosen, shown=tuple(shown))
                return
        attachment = self._idle()
        if live:
            self._frontend.notify("Nothing is running in the background, so this is an ordinary cell.")
        (attachment.follow_in_background if background else attachment.follow)(
            cell,
            chosen,
            shown=tuple(shown),
            label=f"Cell In[{cell.cell_number}] ({name or code.strip().partition(chr(10))[0][:_LONGEST_LABEL]})",
            name=name,
            trackings=trackings(tensorboard, wandb, mlflow),
        )

    def wait(self) -> None:
        """Wait for the run in the background, if there is one, and raise its error."""
        background, self._attachment.background = self._attachment.background, None
        if background:
            background.join()

    def stop(self) -> str:
        """Stop the run in the background, and say how it ended."""
        if not self._attachment.background:
            return "Nothing is running in the background."
        self._attachment.background.stop()
        try:
            self.wait()
        except Stopped as stopped:
            return str(stopped)
        return "It had already finished."

    def debug(self, rank: int | None = None) -> None:
        """Open pdb where the last error was raised: on this rank, or on the first that raised."""
        chosen = self._attached().connection.ask(c.GetFirstToRaise()) if rank is None else rank
        self._idle().follow(p.Debug(), self._choose(chosen, "--rank"), label="%ddp_debug")

    def call(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]:
        """Call ``function`` on every rank, and return the results by rank."""
        work, label = (
            inspection.packed(function, args, kwargs),
            f"The call of {getattr(function, '__name__', 'a function')}",
        )
        return [
            unpack(result)[0]["the result"] for result in self._idle().follow(work, self._choose(None), label=label)
        ]

    def push(
        self,
        variables: Mapping[str, Any],
        *,
        ranks: RankList = None,
        scatter: bool = False,
        weights: bool = False,
        live: bool = False,
    ) -> None:
        """Copy values to the ranks under these names, whole or split by rank. If a rank cannot take them, none does.

        With ``weights``, each is loaded in place into the ranks' own model, optimizer or scheduler of that name.
        With ``live``, that happens between two steps of the background run.
        """
        names = _checked_names(variables)
        chosen = self._choose(ranks)
        if scatter and weights:
            raise UsageError("--weights gives every rank the whole model, so it cannot go with --scatter.")
        if scatter:
            split = {name: shares(name, value, len(chosen)) for name, value in variables.items()}
            own = [{name: parts[place] for name, parts in split.items()} for place in range(len(chosen))]
            work = {r: p.Stage(pack(values, rehome=True), names=names) for r, values in zip(chosen, own, strict=True)}
        else:
            work = dict.fromkeys(chosen, p.Stage(pack(variables, rehome=True), bool(weights), names))
        if live:
            self._now(c.PushValues(work), chosen)
        else:
            self._idle().follow(c.PushValues(work), chosen)
        if weights:  # the ranks' own objects stay
            self._frontend.pushed.forget(variables)
        else:
            self._frontend.pushed.note(variables)

    def pull(self, name: str, rank: int = 0) -> Any:
        """A copy of one rank's variable or expression. Tensors arrive on the CPU, and a wrapped model unwrapped."""
        return self.fetch([name], rank)[0][name]

    def gather(self, name: str) -> list[Any]:
        """A copy of every rank's variable, by rank."""
        return [values[name] for values in self.fetch([name])]

    def fetch(self, names: Collection[str], ranks: RankList = None) -> list[dict[str, Any]]:
        """Several variables at once, a dict for each rank. What they share on the rank they share here."""
        order, chosen = c.PullValues(tuple(map(_checked_expression, names))), self._choose(ranks, "--rank")
        return [unpack(payload)[0] for payload in self._now(order, chosen, only_reads=True)]

    def memory(self) -> Memory:
        """What holds each rank's memory. During a background run, it looks between two steps."""
        return Memory(self._now(p.MeasureMemory(), self._choose(None), only_reads=True))

    def copy(self, *names: str, source: int | None = None, ranks: RankList = None) -> None:
        """Give the ranks that were replaced, or ``ranks``, these variables of a survivor's, or else all its models."""
        checked = _checked_names(names)
        origin = None if source is None else self._choose(source, "--from")[0]
        targets = None if ranks is None else tuple(self._choose(ranks, "--to"))
        self._idle().follow(c.Copy(checked, origin, targets), self._choose(None))

    def status(self) -> Status:
        """A table of the ranks. It does not wait for them."""
        rows, note = self._attached().connection.ask(c.GetStatus())
        status = Status(rows)
        if name := self._options.keep:
            lease = f"Kept as {name}. With no run and no notebook for {clock(self._options.idle_s)}, it saves and ends."
            note = f"{note}\n{lease}".strip()
        status.note = note
        return status

    def look_up(self, kind: p.LookUpKind, code: str, cursor: int = 0, detail: int = 0) -> Any:
        """Ask a rank's namespace, as an editor does. ``None`` if it does not answer at once."""
        connection = self._attachment.connection
        try:
            return None if connection.alert() else connection.ask(c.LookUpName(kind, code, cursor, detail, _LOOKUP_S))
        except NbddpError:
            return None

    def inspect(self, job: Callable[[inspection.Inspection], None]) -> None:
        """Lend the ranks to ``job``, on a thread of its own, even if some are stuck or dead. For ``nbddp.check``."""
        inspection.inspect(self._idle(), self._frontend.view(), job)

    def replace(self, ranks: RankList) -> None:
        """End these ranks and start fresh ones in their place. The others keep their variables."""
        order = c.Replace(tuple(self._choose(ranks)))
        self._idle().follow(order, self._choose(None))

    def configure(self, **options: Any) -> bool:
        """``%ddp_init`` once more. Returns whether the ranks stay. Others are started only if no variable is lost."""
        wanted, attachment = Options(**options), self._attached()
        fit, notice = attachment.connection.ask(c.Configure(wanted, attachment.surroundings()))
        if fit == "would lose variables":
            raise UsageError(
                "A cluster with other options is running, and it holds your variables, so nothing was changed. "
                f"To drop them and start afresh:\n%ddp_restart {wanted.flags_from(self._options)}"
            )
        if fit == "same":
            self._options = wanted
            if notice:
                self._frontend.notify(notice)
        else:
            self._restart(wanted)
        return bool(fit == "same")

    def restart(self, **changes: Any) -> None:
        """Start afresh, with these options changed. The ranks' variables are lost, and ``metrics`` are kept.

        So is a Slurm allocation, if the new options ask Slurm for the same, or only for fewer ranks. The old ranks go
        only once the new ones' hosts have been found fit.
        """
        self._restart(self._options.changed(**changes))

    def detach(self) -> None:
        """Leave a kept cluster, and its run, to go on alone."""
        if not self._options.keep:
            raise UsageError("Only a kept cluster can go on alone. Start it with keep='NAME', or with --keep NAME.")
        self._attachment.detach()

    def shutdown(self) -> None:
        """End every process, and remove every file, of the cluster. Calling it again does nothing."""
        if isinstance(self.ending, Detached) and (name := self._options.keep) in kept.names():
            print(
                f"Nothing was ended, as this is detached. nbddp.attach({name!r}).shutdown() ends it.", file=sys.stderr
            )
        self._attachment.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        (self.detach if self._options.keep else self.shutdown)()

    def __repr__(self) -> str:
        state = f"{self.world_size} ranks over {self._attachment.layout.backend}"
        if self.ending:
            state = "detached" if isinstance(self.ending, Detached) else "shut down"
        return f"<nbddp.Cluster{f' {self._options.keep}' if self._options.keep else ''}: {state}>"

    def _restart(self, options: Options) -> None:
        old, was = self._attachment, self._options
        try:
            if not self.ending and (was.keep, finding.route_for(was)) == (options.keep, finding.route_for(options)):
                old.start(options)
            else:
                self._move(options)
            self._options, self._earlier_warnings = options, []
        finally:
            if old.connection.ending:  # there is nothing to go back to, so the next restart builds on these
                self._options = options

    def _move(self, options: Options) -> None:
        """Restart under another supervisor."""
        old, was = self._attachment, self._options
        keeps_name = bool(options.keep and options.keep == was.keep and not self.ending)
        if options.keep and not keeps_name:
            finding.refuse_taken(options)
        if keeps_name or (was.slurm and options.slurm):  # the new one needs the old one's name, or perhaps its nodes
            finding.place_for(options).close()
            old.shutdown()
        self._attachment = self._new_attachment().open(options)
        old.shutdown()

    def _new_attachment(self) -> Attachment:
        return Attachment(self._frontend, self._results)

    def _attached(self) -> Attachment:
        if ending := self.ending:
            raise type(ending)(*ending.args)
        return self._attachment

    def _idle(self) -> Attachment:
        """For a new run."""
        self._attached().refuse_if_busy()
        self._earlier_warnings = []
        return self._attachment

    def _between_steps(self, order: c.Work, ranks: list[int], **header: Any) -> Any:
        """Raises ``RunIsEnding`` once the ranks are free for an ordinary run."""
        attachment = self._attached()
        if not attachment.is_training:
            raise RunIsEnding
        try:
            return attachment.follow_live(order, ranks, **header)
        except RunIsEnding as ending:
            raise (UsageError(*ending.args) if attachment.is_training else ending) from None

    def _now(self, order: c.Work, ranks: list[int], only_reads: bool = False) -> Any:
        """Between two steps of the background run, if there is one."""
        with contextlib.suppress(RunIsEnding):
            return self._between_steps(order, ranks)
        earlier, attachment = self.warnings, self._idle()
        self._earlier_warnings = earlier if only_reads else []
        return attachment.follow(order, ranks)

    def _choose(self, ranks: RankList, option: str = "--ranks") -> list[int]:
        everyone = list(range(self.world_size))
        if ranks is None or ranks == "all":
            return everyone
        chosen = sorted(parse_ranges(ranks, option))
        if chosen[-1] >= self.world_size:
            raise UsageError(f"{option} {ranges(chosen)}: this cluster has {name_ranks(everyone)}. Try {option} 0")
        return chosen


def attach(name: str | None = None) -> Cluster:
    """The kept cluster of this name, or the only one. It returns at once, and ``wait`` joins a run in progress."""
    return Cluster.attach(name)


def _checked_names(names: Iterable[str]) -> tuple[str, ...]:
    for name in (names := tuple(names)):
        if not (isinstance(name, str) and name.isidentifier()):
            raise UsageError(f"{name!r} is not the name of a variable. Assign it to one first, and use that name.")
    return tuple(map(plain, names))


def _checked_expression(text: str) -> str:
    with contextlib.suppress(SyntaxError, ValueError):
        if isinstance(text, str) and ast.parse(text, mode="eval"):
            return plain(text)
    raise UsageError(f"{text!r} is neither the name of a variable nor an expression, such as 'losses[-1]'.")


def _signature() -> introspection.Signature:
    """So that help and completion show the options."""
    kinds = introspection.Parameter
    first, *others = dataclasses.fields(Options)
    options = (kinds(option.name, kinds.KEYWORD_ONLY, default=option.default) for option in others)
    return introspection.Signature([kinds(first.name, kinds.POSITIONAL_OR_KEYWORD, default=first.default), *options])


Cluster.__signature__ = _signature()  # type: ignore[attr-defined]
