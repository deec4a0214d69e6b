"""Deciding which hosts to test together next, until each failure has a name. Pure, with no clock and no job.

The members of a failed pair each get a partner that is known to be good. One that fails with two good hosts is bad. If
both pass, the link between them is. All suspects are retried at once, so rounds grow with the faults and not the hosts.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

Group = tuple[str, ...]
Pair = frozenset[str]
MOST_HOSTS_IN_ALL_PAIRS = 4
"""So few meet in three rounds. With more, each host meets one other unless something fails."""
_WITNESSES = 2
_MOST_BLIND_TRIES = 3
_MOST_SETBACKS = 3


@dataclass(frozen=True)
class Outcome:
    """The result of one job, for the ``Planner``. A failure that it does not explain may lie with any member."""

    worked: frozenset[str] = frozenset()
    """Hosts that did their part, with another host if the job had one."""
    faulty: frozenset[str] = frozenset()
    """Hosts with a fault that is surely their own."""
    unavailable: frozenset[str] = frozenset()
    failed_pairs: frozenset[Pair] = frozenset()


class Planner:
    """Tells a ``Survey`` which hosts to test together next, and from the outcomes names bad hosts and links."""

    def __init__(self, hosts: Sequence[str], size: int, spares: Sequence[str] = (), all_pairs: bool = False) -> None:
        """``size`` is the hosts in a job. ``spares`` are used only where a suspect has no other partner."""
        self._hosts, self._size, self._spares = list(hosts), size, list(spares)
        self._all_pairs = all_pairs and size == 2 and len(hosts) <= MOST_HOSTS_IN_ALL_PAIRS
        self._worked: set[str] = set()
        self._faulty: set[str] = set()
        self._done: set[str] = set()
        """Hosts that get no further job."""
        self._from_failed_crowd: set[str] = set()
        self._setbacks: Counter[str] = Counter()
        self._met: set[Pair] = set()
        self._failed_with: defaultdict[str, set[str]] = defaultdict(set)

    def next_round(self) -> list[Group]:
        """Groups with no host in common. There are none once all is known that can be."""
        settled = self._worked | self._done | self.bad_hosts().keys()
        waiting = [host for host in self._hosts if host not in settled]
        suspects = [host for host in waiting if self._failed_with[host]]
        rest = [host for host in waiting if not self._failed_with[host]]
        groups = _chunks([host for host in rest if host not in self._from_failed_crowd], self._size)
        groups += _chunks([host for host in rest if host in self._from_failed_crowd], 2)
        if self._size > 1:
            odd = [group[0] for group in groups if len(group) == 1]
            groups = [group for group in groups if len(group) > 1]
            with_good, lonely = self._with_good_partners(suspects + odd)
            groups += with_good
            groups = groups or self._with_any_partners(lonely) or [(host,) for host in lonely]
        return groups or self._unmet_pairs()

    def record(self, group: Group, outcome: Outcome) -> None:
        self._worked |= outcome.worked if len(group) > 1 else set()
        self._faulty |= outcome.faulty
        self._done |= outcome.faulty | outcome.unavailable | set(group if len(group) == 1 else ())
        failed_pairs = set(outcome.failed_pairs)
        if not (outcome.faulty or outcome.unavailable or failed_pairs or outcome.worked >= set(group)):
            if len(group) == 2:
                failed_pairs.add(frozenset(group))
            else:
                self._from_failed_crowd.update(group)
        # A start fails at its first bad host, so with many of those a large job would find only one in each round.
        self._setbacks.update(set(group) - outcome.worked)
        self._from_failed_crowd.update(host for host in group if self._setbacks[host] >= _MOST_SETBACKS)
        for first, second in failed_pairs:
            self._failed_with[first].add(second)
            self._failed_with[second].add(first)
        if len(group) == 2:
            self._met.add(frozenset(group))

    def bad_hosts(self) -> dict[str, list[str]]:
        """Hosts that worked with nobody, with the good hosts that they failed with."""
        return {
            host: sorted(witnesses)
            for host, partners in self._failed_with.items()
            if host not in self._worked and len(witnesses := partners & self._worked) >= _WITNESSES
        }

    def bad_links(self) -> dict[Pair, bool]:
        """Failed pairs that no bad host accounts for, and whether both ends are known to be good."""
        culprits = self.bad_hosts().keys() | (self._faulty - self._worked)
        pairs = {frozenset((host, other)) for host, partners in self._failed_with.items() for other in partners}
        return {pair: pair <= self._worked for pair in pairs if not pair & culprits}

    def _good(self) -> list[str]:
        return [host for host in self._hosts if host in self._worked and host not in self._done]

    def _with_good_partners(self, hosts: Collection[str]) -> tuple[list[Group], list[str]]:
        """The pairs, and the hosts that are left without a partner."""
        free = dict.fromkeys(sorted(self._good(), key=lambda host: len(self._failed_with[host])))
        pairs: list[Group] = []
        lonely = []
        for host in hosts:
            if partner := next((good for good in free if good not in self._failed_with[host]), None):
                del free[partner]
                pairs.append((host, partner))
            else:
                lonely.append(host)
        return pairs, lonely

    def _with_any_partners(self, hosts: Collection[str]) -> list[Group]:
        """With nobody known to be good, try others, but not for ever: everything may be broken."""
        free = dict.fromkeys(host for host in hosts if len(self._failed_with[host]) < _MOST_BLIND_TRIES)
        pairs: list[Group] = []
        while free:
            del free[host := next(iter(free))]
            if partner := next((other for other in free if other not in self._failed_with[host]), None):
                del free[partner]
            elif self._spares and not pairs:
                self._hosts.append(partner := self._spares.pop(0))
            else:
                continue
            pairs.append((host, partner))
        return pairs

    def _unmet_pairs(self) -> list[Group]:
        pairs: list[Group] = []
        for pair in itertools.combinations(self._good() if self._all_pairs else (), 2):
            if frozenset(pair) not in self._met and all(set(pair).isdisjoint(other) for other in pairs):
                pairs.append(pair)
        return pairs


def _chunks(hosts: Sequence[str], size: int) -> list[Group]:
    return [tuple(hosts[start : start + size]) for start in range(0, len(hosts), size)]
