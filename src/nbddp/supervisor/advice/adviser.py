"""Collecting one run's evidence until there is enough to judge."""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import assert_never

from nbddp.protocol import evidence as e
from nbddp.results.warnings import RunWarning
from nbddp.supervisor.advice import findings, replicas

_OTHERS_FOLLOW_S = 1.0
"""A finding waits so long for the other ranks' like it, so that the warning can name them all."""
_EARLIER_NAN_FOLLOWS_S = 3.0
_BETWEEN_RANKS: frozenset[e.Code] = frozenset({"replicas-differ", "same-data", "same-file"})


def codes_to_check(ignored: Collection[str], ranks: int, world_size: int) -> frozenset[e.Code]:
    codes = frozenset(code for code in e.CODES if code not in ignored)
    if ranks == 1:
        codes -= _BETWEEN_RANKS
    return codes if ranks == world_size > 1 else codes - {"not-wrapped"}


class Adviser:
    """A ``Run`` gives it each rank's evidence and the time, and it calls ``warn``: once for each code."""

    def __init__(self, ranks: Collection[int], warn: Callable[[RunWarning], None]) -> None:
        self._ranks, self._warn = frozenset(ranks), warn
        self._told: set[e.Code] = set()
        self._replicas: dict[object, dict[int, e.Replica]] = defaultdict(dict)
        self._reasons: dict[object, tuple[str, str]] = {}
        self._once_equal: set[object] = set()
        self._unwrapped: dict[int, dict[int, e.Unwrapped]] = defaultdict(dict)
        self._batches: dict[object, dict[int, list[e.TrainingBatch]]] = defaultdict(dict)
        self._files: dict[object, dict[int, e.Written]] = defaultdict(dict)
        self._not_finite: list[tuple[int, e.NotFinite]] = []
        self._own: dict[e.Code, dict[int, e.OwnFinding]] = defaultdict(dict)
        self._due: dict[e.Code, tuple[float, Callable[[], RunWarning]]] = {}

    def take(self, rank: int, evidence: e.Evidence, now: float) -> None:
        match evidence:
            case e.Replica():
                (gathered := self._replicas[evidence.moment])[rank] = evidence
                if gathered.keys() == set(evidence.members):
                    self._judge_replicas(self._replicas.pop(evidence.moment))
            case e.Unwrapped():
                (latest := self._unwrapped[evidence.optimizer])[rank] = evidence
                is_same_look = len({own.is_last or own.steps for own in latest.values()}) == 1
                if latest.keys() == self._ranks and is_same_look:
                    self._tell(replicas.of_unwrapped(latest))
            case e.TrainingBatch():
                (batches := self._batches[evidence.training, evidence.members]).setdefault(rank, []).append(evidence)
                if all(len(batches.get(member, ())) >= e.BATCHES_COMPARED for member in evidence.members):
                    self._tell(findings.of_batches(batches))
            case e.Written():
                (writers := self._files[evidence.path, evidence.node])[rank] = evidence
                if len(writers) > 1:
                    self._due.setdefault("same-file", (now + _OTHERS_FOLLOW_S, lambda: findings.of_file(writers)))
            case e.NotFinite():
                self._not_finite.append((rank, evidence))
                is_known = {own for own, found in self._not_finite if found.name is None} == self._ranks
                due_at = now if is_known else self._due.get("not-finite", (now + _EARLIER_NAN_FOLLOWS_S,))[0]
                self._due["not-finite"] = due_at, lambda: findings.of_not_finite(self._not_finite)
            case e.RepeatedOrder() | e.StaleOptimizer() | e.StaleModules() | e.StaleValues() | e.Shadowed():
                (own := self._own[code := findings.code_of(evidence)]).setdefault(rank, evidence)
                self._due.setdefault(code, (now + _OTHERS_FOLLOW_S, lambda: findings.of_own(own)))
                if own.keys() == self._ranks:
                    self._tell(findings.of_own(own))
            case _:
                assert_never(evidence)

    def tick(self, now: float) -> None:
        for code in [code for code, (due_at, _) in self._due.items() if due_at <= now]:
            self._tell(self._due.pop(code)[1]())

    def conclude(self) -> None:
        """The ranks have left the run, so judge by what there is."""
        for gathered in self._replicas.values():
            if len(gathered) > 1:
                self._judge_replicas(gathered)
        for batches in self._batches.values():
            self._tell(findings.of_batches(batches))
        self.tick(float("inf"))

    def _judge_replicas(self, gathered: replicas.Replicas) -> None:
        model = next(iter(gathered.values())).moment[0]
        if found := replicas.reason(gathered):
            self._reasons.setdefault(model, found)
        self._tell(replicas.of_replicas(gathered, self._reasons.get(model), model in self._once_equal))
        self._once_equal.add(model)

    def _tell(self, warning: RunWarning | None) -> None:
        if warning and warning.code not in self._told:
            self._told.add(warning.code)
            self._warn(warning)
