"""Asking ranks to run probes, so that one rank's hang or death costs only its own answer."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from nbddp.client.inspection import Call, Inspection
from nbddp.errors import Stopped
from nbddp.health import requests
from nbddp.health.findings import Fault, Seat
from nbddp.health.probes.entry import perform
from nbddp.protocol.client import RankFacts
from nbddp.protocol.rank import Finished
from nbddp.transfer.pickling import unpack

LEAST_PATIENCE_S = 20.0
_PATIENCE_FACTOR = 10
_GRACE_S, _GRACE_TOGETHER_S = 2.0, 15.0
_POLL_S = 0.05


class Bench:
    """The deadlines of a check, and the ``Fault`` for each way in which a rank can fail to answer."""

    def __init__(self, inspection: Inspection, describe: Callable[[str], str]) -> None:
        """``describe`` makes the run's status from the step in progress."""
        self._inspection, self._run, self._describe = inspection, inspection.run, describe
        self.ranks: tuple[RankFacts, ...] = ()
        self._collect()

    def seat(self, number: int) -> Seat:
        return Seat(self.ranks[number].host, self.ranks[number].local_rank)

    def ask(
        self, doing: str, asked: Mapping[int, requests.Request], timeout_s: float, together: bool = False
    ) -> dict[int, Any]:
        """Each rank's answer, or a ``Fault``. Ranks that work ``together`` may all be held up by one."""
        if self._run.stop_times:
            raise Stopped
        self._collect()
        answers: dict[int, Any] = {number: fault for number in asked if (fault := self._unfit(number))}
        waiting = asked.keys() - answers.keys()
        task = self._inspection.call({number: self._call(number, asked[number]) for number in sorted(waiting)})
        began, least_s = time.monotonic(), max(LEAST_PATIENCE_S, timeout_s / _PATIENCE_FACTOR)
        while waiting and (elapsed_s := time.monotonic() - began) < timeout_s:
            self._run.note = self._describe(f"{doing}, {len(answers)} of {len(asked)} done")
            answers |= {number: _answer(result, doing) for number, result in self._collect(task).items()}
            answers |= {n: _death(self.ranks[n], doing) for n in waiting - answers.keys() if self.ranks[n].exit}
            waiting -= answers.keys()
            if self._stop_is_due(together):
                break
            if not together and sum(not isinstance(a, Fault) for a in answers.values()) >= len(waiting):
                # The others have shown how long it takes on this machine, today.
                timeout_s = min(timeout_s, max(least_s, _PATIENCE_FACTOR * elapsed_s))
        self._inspection.interrupt(task)
        if self._run.stop_times:
            raise Stopped
        silence = Fault("no_answer", f"no answer in {timeout_s:.0f} s, while {doing}")
        return answers | {number: self._unfit(number) or silence for number in waiting}

    def _collect(self, task: int | None = None) -> Mapping[int, Finished]:
        collected = self._inspection.collect(task, _POLL_S)
        self.ranks = collected.ranks
        fit = (number for number in range(len(self.ranks)) if not self._unfit(number))
        self._inspection.clean_up = {number: self._call(number, requests.CloseProbeStore()) for number in fit}
        return collected.results

    def _stop_is_due(self, together: bool) -> bool:
        """Probes are short, and one that is interrupted could leave its peers waiting. A second Stop does not wait."""
        stops, grace_s = self._run.stop_times, _GRACE_TOGETHER_S if together else _GRACE_S
        return len(stops) > 1 or any(time.monotonic() > stopped_at + grace_s for stopped_at in stops)

    def _unfit(self, number: int) -> Fault | None:
        rank = self.ranks[number]
        if rank.exit:
            return _death(rank, "idle" if rank.has_started else "starting")
        if not rank.has_started:
            return Fault("no_answer", f"its process did not start in {self._inspection.options.timeout:g} s")
        if rank.silent_s:
            return Fault("no_answer", f"its host has been unreachable for {rank.silent_s} s")
        if rank.is_stuck:
            return Fault("no_answer", "it is stuck in an earlier cell, and did not respond to Stop")
        return None

    def _call(self, number: int, request: requests.Request) -> Call:
        return perform, (request, number, self.ranks[number].device)


def sift(answers: Mapping[int, Any], condemn: Callable[[int, Fault], None]) -> dict[int, Any]:
    """The answers that are not faults. Those go to ``condemn``."""
    for number, answer in answers.items():
        if isinstance(answer, Fault):
            condemn(number, answer)
    return {number: answer for number, answer in answers.items() if not isinstance(answer, Fault)}


def _answer(result: Finished, doing: str) -> Any:
    if failure := result.failure:
        return Fault("device_error", f"{failure.name}: {failure.message}, while {doing}")
    if result.value is None:
        return Fault("device_error", f"sys.exit was called, while {doing}")
    answer = unpack(result.value)[0]["the result"]
    if isinstance(answer, Fault) and answer.verdict != "wrong_result":
        return Fault(answer.verdict, f"{answer.evidence}, while {doing}")
    return answer


def _death(rank: RankFacts, doing: str) -> Fault:
    assert rank.exit is not None
    if rank.exit.cause:  # its host has gone
        return Fault("no_answer", rank.exit.cause)
    lines = [line for line in rank.exit.last_output.splitlines() if "rror" in line]
    last_words = f": {lines[-1].strip()}" if lines else ""
    return Fault("device_error", f"its process {rank.exit.ending} while {doing}{last_words}")
