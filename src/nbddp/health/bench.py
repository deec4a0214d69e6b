"""Asking ranks to run probes, so that one rank's hang or death costs only its own answer."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from nbddp.errors import NbddpError, RankDiedError, Stopped
from nbddp.features import Feature
from nbddp.health import requests
from nbddp.health.findings import Fault, Seat
from nbddp.protocol import rank as p
from nbddp.supervisor import reports
from nbddp.supervisor.driver import Driver
from nbddp.supervisor.membership import Rank, Ranks
from nbddp.supervisor.runs.run import Run
from nbddp.supervisor.runs.task import Task
from nbddp.transfer.pickling import pack, unpack
from nbddp.wording import name_ranks

LEAST_PATIENCE_S = 20.0
_PATIENCE_FACTOR = 10
_GRACE_S, _GRACE_TOGETHER_S = 2.0, 15.0
_INTERRUPT_S = 5.0
_POLL_S = 0.05


class Bench:
    """Sends an ``Exam``'s requests to the ranks of one cluster, and collects their answers.

    For the thread that drives ``run``. As a context manager, it leaves a user's cluster fit for the next cell.
    """

    def __init__(self, driver: Driver, run: Run, describe: Callable[[str], str]) -> None:
        """``describe`` makes the run's status from the step in progress."""
        self._driver, self._ranks, self._run, self._describe = driver, driver.ranks, run, describe
        self._interrupted: dict[Rank, int] = {}
        self._stuck_earlier: list[Rank] = []

    def __enter__(self) -> "Bench":
        self._driver.require(Feature.HEALTH_CHECK)
        self._ranks.pump(self._run, 0)
        earlier = self._driver.unsettled
        if earlier and earlier.was_stopped and earlier.advance(self._run):
            self._stuck_earlier = earlier.busy()  # likely the very reason for the check
        else:
            self._settle()
        return self

    def __exit__(self, *_: object) -> None:
        self._ranks.pump_until(self._run, lambda: not self._stuck(), _INTERRUPT_S)
        stuck = [rank.spec.rank for rank in self._stuck()]
        self._close_stores([rank for rank in self.ranks if not self._unfit(rank) and rank.spec.rank not in stuck])
        if stuck:
            self._driver.unsettled = self._driver.unsettled or _Leftover(self._ranks, stuck)
            offer = reports.offer_to_replace(stuck, self._driver.recovers)
            self._run.notify(
                f"The check could not interrupt {name_ranks(stuck)}.\n{self._ranks.launcher.alert() or offer}"
            )
        elif not self._stuck_earlier and not self._ranks.lost and not self._run.stop_times:
            self._settle()

    @property
    def ranks(self) -> list[Rank]:
        return self._ranks.all

    @property
    def gpus_asked(self) -> int:
        """Of Slurm, for each node."""
        return 0 if self._driver.options.device == "cpu" else self._driver.options.gpus_asked()

    def seat(self, number: int) -> Seat:
        spec = self.ranks[number].spec
        return Seat(self._ranks.launcher.hosts[spec.node], int(spec.env["LOCAL_RANK"]))

    def ask(
        self, doing: str, asked: Mapping[int, requests.Request], timeout_s: float, together: bool = False
    ) -> dict[int, Any]:
        """Each rank's answer, or a ``Fault``. Ranks that work ``together`` may all be held up by one."""
        if self._run.stop_times:
            raise Stopped
        answers: dict[int, Any] = {number: fault for number in asked if (fault := self._unfit(self.ranks[number]))}
        waiting = {number: self.ranks[number] for number in asked if number not in answers}
        work = {number: _call(rank, asked[number]) for number, rank in waiting.items()}
        task, began = self._ranks.assign(work), time.monotonic()
        least_s = max(LEAST_PATIENCE_S, timeout_s / _PATIENCE_FACTOR)
        while waiting and (elapsed_s := time.monotonic() - began) < timeout_s:
            self._run.status = self._describe(f"{doing}, {len(answers)} of {len(asked)} done")
            self._ranks.pump(self._run, _POLL_S)
            for number, rank in list(waiting.items()):
                if rank.exit or rank.has_finished(task):
                    answers[number] = _answer(waiting.pop(number), task, doing)
            if self._ranks.lost or self._stop_is_due(together):
                break
            if not together and sum(not isinstance(a, Fault) for a in answers.values()) >= len(waiting):
                # The others have shown how long it takes on this machine, today.
                timeout_s = min(timeout_s, max(least_s, _PATIENCE_FACTOR * elapsed_s))
        self._interrupt(list(waiting.values()), task)
        if self._run.stop_times:
            raise Stopped
        if self._ranks.lost:
            raise NbddpError(reports.lost(self._ranks.lost))
        silence = Fault("no_answer", f"no answer in {timeout_s:.0f} s, while {doing}")
        return answers | {number: self._unfit(rank) or silence for number, rank in waiting.items()}

    def _stop_is_due(self, together: bool) -> bool:
        """Probes are short, and one that is interrupted could leave its peers waiting. A second Stop does not wait."""
        stops, grace_s = self._run.stop_times, _GRACE_TOGETHER_S if together else _GRACE_S
        return len(stops) > 1 or any(time.monotonic() > stopped_at + grace_s for stopped_at in stops)

    def _unfit(self, rank: Rank) -> Fault | None:
        if rank.exit:
            return _death(rank, "starting" if rank.info is None else "idle")
        if rank.info is None:
            return Fault("no_answer", f"its process did not start in {self._driver.options.timeout:g} s")
        if silent_s := self._ranks.launcher.silent_nodes().get(rank.spec.node):
            return Fault("no_answer", f"its host has been unreachable for {silent_s} s")
        if rank in self._stuck_earlier:
            return Fault("no_answer", "it is stuck in an earlier cell, and did not respond to Stop")
        return None

    def _interrupt(self, ranks: list[Rank], task: int) -> None:
        self._interrupted |= dict.fromkeys(ranks, task)
        self._ranks.question(ranks, p.Hold(task))
        self._ranks.send(ranks, p.Stop(task, {}, 0))

    def _stuck(self) -> list[Rank]:
        return [rank for rank, task in self._interrupted.items() if not rank.exit and not rank.has_finished(task)]

    def _close_stores(self, idle: list[Rank]) -> None:
        work = {rank.spec.rank: _call(rank, requests.CloseStore()) for rank in idle}
        task = self._ranks.assign(work)
        self._ranks.pump_until(self._run, lambda: all(r.exit or r.has_finished(task) for r in idle), _INTERRUPT_S)

    def _settle(self) -> None:
        try:
            self._driver.settle(self._run)
        except RankDiedError as error:
            self._run.notify(reports.after_death(error.ranks, len(self.ranks), self._driver.recovers))
            self._driver.settle(self._run)


def sift(answers: Mapping[int, Any], condemn: Callable[[int, Fault], None]) -> dict[int, Any]:
    """The answers that are not faults. Those go to ``condemn``."""
    for number, answer in answers.items():
        if isinstance(answer, Fault):
            condemn(number, answer)
    return {number: answer for number, answer in answers.items() if not isinstance(answer, Fault)}


class _Leftover(Task):
    """Queued behind the probes that ranks are stuck in. Until it is done, later cells are refused, and do not hang."""

    def __init__(self, ranks: Ranks, stuck: list[int]) -> None:
        work = {number: _call(ranks.all[number], requests.CloseStore()) for number in stuck}
        super().__init__(ranks, work)

    @property
    def was_stopped(self) -> bool:
        return True


def _call(rank: Rank, request: requests.Request) -> p.Call:
    arguments = (request, rank.spec.rank, rank.spec.device)
    return p.Call(pack({"function": requests.perform, "args": arguments, "kwargs": {}}))


def _answer(rank: Rank, task: int, doing: str) -> Any:
    if rank.finished is None or not rank.has_finished(task):
        return _death(rank, doing)
    if failure := rank.finished.failure:
        return Fault("device_error", f"{failure.name}: {failure.message}, while {doing}")
    if rank.finished.value is None:
        return Fault("device_error", f"sys.exit was called, while {doing}")
    answer = unpack(rank.finished.value)[0]["the result"]
    if isinstance(answer, Fault) and answer.verdict != "wrong_result":
        return Fault(answer.verdict, f"{answer.evidence}, while {doing}")
    return answer


def _death(rank: Rank, doing: str) -> Fault:
    assert rank.exit is not None
    if rank.exit.cause:  # its host has gone
        return Fault("no_answer", rank.exit.cause)
    lines = [line for line in rank.exit.last_output.splitlines() if "rror" in line]
    last_words = f": {lines[-1].strip()}" if lines else ""
    return Fault("device_error", f"its process {reports.ending(rank.exit)} while {doing}{last_words}")
