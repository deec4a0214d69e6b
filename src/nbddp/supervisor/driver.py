"""Doing the user's work on the ranks, and leaving the cluster fit for the next, however it ends."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from nbddp import features, gpu_settings
from nbddp.errors import NbddpError, RankDiedError, Stopped
from nbddp.features import Feature
from nbddp.launch.options import Options
from nbddp.protocol import host as m
from nbddp.protocol import rank as p
from nbddp.results.warnings import RunWarning
from nbddp.supervisor import reports
from nbddp.supervisor.membership import Ranks
from nbddp.supervisor.recovery.recovery import Postponed, Recovery
from nbddp.supervisor.runs.run import Run
from nbddp.supervisor.runs.task import Task, death_error
from nbddp.supervisor.startup import greet
from nbddp.wording import name_ranks

_REPLACEMENT_PATIENCE_S = 1.0
_KILL_S = 30.0
_GREETING_S = 0.1
_STUCK_PATIENCE_S = 0.5


class Driver:
    """Runs in the thread of the current run."""

    def __init__(self, ranks: Ranks, options: Options) -> None:
        self.ranks, self.options = ranks, options
        self.recovery = Recovery(ranks)
        self.unsettled: Task | None = None
        """A task that ended badly, and that ranks are still in or that has not been mended yet."""
        self.last_replaced: set[int] = set()
        self._mourned: set[str] = set()
        self._gpu_settings = gpu_settings.among(os.environ)

    @property
    def recovers(self) -> bool:
        """It may not though the options ask for it, if torch has moved what that needs."""
        return self.ranks.all[0].spec.recovery

    def require(self, feature: Feature) -> None:
        features.require(feature, self.ranks.all[0].spec.without)

    def perform(self, run: Run, work: Mapping[int, p.UserWork]) -> dict[int, Any]:
        """Each rank's result, or the error that the run ends with."""
        self.settle(run)
        if absent := [number for number in work if self.ranks.all[number].exit]:
            raise death_error([self.ranks.all[number] for number in absent], {}, len(self.ranks.all))
        if run.stop_times:
            raise Stopped("Stopped before anything ran.")
        self._note_late_settings(run)
        task = Task(self.ranks, work, self.options.check_collectives, self.options.run_ahead)
        task.wait(run, self._recover_in_run)
        error = task.error(run)
        self._mourn(rank.spec for rank in task.dead())
        if error is None and not any(rank.state.failed_groups for rank in self.ranks.all):
            return task.values()
        self.unsettled = task
        if not task.busy() and not self.ranks.lost:
            self._mend(run, _REPLACEMENT_PATIENCE_S)
        if error is not None:
            raise error
        return task.values()

    def settle(self, run: Run) -> None:
        """Finish whatever an earlier run left open, and report what has happened since."""
        self.ranks.pump(run, 0)
        self.ranks.end_if_taken_away(any(rank.exit and rank.spec.name not in self._mourned for rank in self.ranks.all))
        if self.unsettled:
            self._outwait(run, self.unsettled)
        if self.ranks.lost:
            raise NbddpError(reports.lost(self.ranks.lost))
        if dead := [rank for rank in self.ranks.all if rank.exit and rank.spec.name not in self._mourned]:
            error = death_error(dead, {}, len(self.ranks.all))
            self._mourn(rank.spec for rank in dead)
            self._mend(run, _REPLACEMENT_PATIENCE_S)
            raise RankDiedError(f"This happened between cells, and this one was not run.\n{error}", error.ranks)
        is_whole = all(rank.in_group and not rank.exit for rank in self.ranks.all) and not self.recovery.has_cut_all
        if self.unsettled or not is_whole:
            self._mend(run, math.inf)
            if self.unsettled and not run.stop_times:  # a rank died meanwhile
                self.settle(run)

    def replace(self, run: Run, numbers: Collection[int]) -> None:
        if self.ranks.launcher.lost_nodes:
            raise NbddpError(f"{self.ranks.launcher.alert()}\nSo no rank can be replaced. %ddp_restart starts afresh.")
        doomed = [self.ranks.all[number] for number in numbers]
        self._mourn(rank.spec for rank in doomed)
        for rank in doomed:
            self.ranks.ask(m.Kill(rank.spec))
        if not self.ranks.pump_until(run, lambda: all(rank.exit for rank in doomed), _KILL_S) and not self.ranks.lost:
            raise NbddpError(
                f"SIGKILL did not end {name_ranks(numbers)} in {_KILL_S:g} s. Its driver or disk may hang."
            )
        self.settle(run)
        run.notify(reports.after_death(numbers, len(self.ranks.all), recovery=True))

    def refresh(self) -> None:
        """Catch up with the ranks between runs. Output that comes in now waits for the next run."""
        self.ranks.pump(None, 0)
        if not self.ranks.lost:
            self.ranks.pump_until(None, lambda: greet(self.ranks), _GREETING_S)

    @property
    def _recover_in_run(self) -> Callable[[Run, Task], None] | None:
        """For a run whose ranks are all in handlers of Stop."""

        def recover(run: Run, task: Task) -> None:
            try:
                self.recovery.mend(run, task, self.options.timeout, patience_s=0)
            except (NbddpError, Postponed) as error:
                self.ranks.send(self.ranks.alive(), p.Release(None))  # their collectives must not seem to work
                run.notify(f"The cluster could not be mended in time for the handler of Stop. {error}")

        return recover if self.recovers else None

    def _note_late_settings(self, run: Run) -> None:
        if self.ranks.all[0].spec.device == "cpu":
            return
        known, self._gpu_settings = self._gpu_settings, gpu_settings.among(os.environ)
        for name, value in sorted(self._gpu_settings.items() - known.items()):
            run.notify(gpu_settings.too_late(name, value, self.ranks.launcher.is_remote, in_notebook=True))

    def _mourn(self, specs: Iterable[p.RankSpec]) -> None:
        dead = list(specs)
        self._mourned.update(spec.name for spec in dead)
        self.last_replaced = {spec.rank for spec in dead} or self.last_replaced

    def _outwait(self, run: Run, task: Task) -> None:
        if task.was_stopped and not self.ranks.pump_until(run, lambda: not task.advance(run), _STUCK_PATIENCE_S):
            raise NbddpError(f"Nothing was run. {task.still_busy(task.busy())}")
        while task.advance(run):
            if run.stop_times:
                task.wait(run, self._recover_in_run)
                if not task.busy():
                    self._mend(run, _REPLACEMENT_PATIENCE_S)
                raise Stopped(task.still_busy(task.busy()) if task.busy() else "Stopped the earlier cell.")
            ranks = name_ranks(rank.spec.rank for rank in task.busy())
            run.status = f"Waiting for {ranks} to finish an earlier cell. Stop interrupts that."
            task.pause(run)
        run.status = ""

    def _mend(self, run: Run, patience_s: float) -> None:
        if not self.recovers or self.ranks.launcher.lost_nodes:
            self.unsettled = None
            return
        try:
            self.recovery.mend(run, self.unsettled, self.options.timeout, patience_s)
        except Postponed:
            return
        except NbddpError as error:
            if any(rank.exit and rank.in_group for rank in self.ranks.all):
                return  # the next command reports this new death, and tries again
            self._mourned.update(rank.spec.name for rank in self.ranks.all if rank.exit)
            advice = "The variables are still there: %ddp_pull what you need, then %ddp_restart"
            if self.recovery.has_cut_all:
                advice = "The ranks can go on. Before you train, see whether they differ: nbddp.check_replicas(model)"
            text = f"The cluster could not be mended, and its replicas may differ:\n{error}\n{advice}"
            run.warn(RunWarning("suspect-state", list(range(len(self.ranks.all))), text))
        except Exception:
            self.unsettled = None  # or every later command would end in it too, even a pull
            raise
        finally:
            run.status = ""
        self.unsettled = None
