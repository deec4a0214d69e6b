"""Judging speed: each device or link against the fastest of its like, and never on one measurement."""

import threading
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
_LONGER_WINDOWS = (2, 4, 8)


@dataclass(frozen=True)
class Like:
    """Things that should be equally fast."""

    name: Hashable
    least_share: float
    """Below this share of the fastest one's speed, one of them is slow."""


@dataclass(frozen=True)
class Slowness:
    """A slow device's or link's best speed and the speed that it was compared with, as ``Pace`` reports them."""

    speed: float
    yardstick: float
    measurements: int = 1 + len(_LONGER_WINDOWS)

    def describe(self, write: Callable[[float], str]) -> str:
        return (
            f"at best {write(self.speed)} in {self.measurements} measurements, "
            f"{self.speed / self.yardstick:.0%} of the {write(self.yardstick)} of its like"
        )


class Pace(Generic[K]):
    """The speeds so far. Jobs that run side by side share it, since a job may hold nothing to compare with."""

    def __init__(self) -> None:
        self._recording = threading.Lock()
        self._speeds: dict[Like, dict[K, float]] = {}
        self._measured_again: set[K] = set()

    def find_slow(
        self,
        speeds: Mapping[K, float],
        likes: Mapping[K, Like],
        measure: Callable[[Collection[K], int], Mapping[K, float]],
    ) -> dict[K, Slowness]:
        """``measure`` takes how many times longer to look than at first, and leaves out what it cannot judge."""
        best = dict(speeds)
        self._record(best, likes)
        suspects = {key for key in best if self._lags(key, best[key], likes[key])}
        self._measured_again |= suspects
        # A healthy peer is measured at the same time. If it has slowed too, the machine is busy, and that is all.
        peers = {likes[key]: key for key in sorted(best, key=best.__getitem__) if key not in suspects}
        for longer in _LONGER_WINDOWS:
            if not suspects:
                break
            fresh = measure(suspects | {peers[likes[key]] for key in suspects if likes[key] in peers}, longer)
            best |= {key: max(best[key], speed) for key, speed in fresh.items()}
            self._record(best, likes)
            beside = {like: fresh[peer] for like, peer in peers.items() if peer in fresh}
            suspects = {
                key
                for key in suspects & fresh.keys()
                if self._lags(key, best[key], likes[key])
                and fresh[key] < likes[key].least_share * beside.get(likes[key], float("inf"))
            }
        return {key: Slowness(best[key], self._yardstick(key, likes[key])) for key in suspects}

    def overtaken(self) -> set[K]:
        """What seemed fast enough only because its faster like had not been measured yet."""
        return {
            key
            for like, speeds in self._speeds.items()
            for least in [like.least_share * max(speeds.values())]
            for key, speed in speeds.items()
            if speed < least and key not in self._measured_again
        }

    def _record(self, speeds: Mapping[K, float], likes: Mapping[K, Like]) -> None:
        with self._recording:
            for key, speed in speeds.items():
                self._speeds.setdefault(likes[key], {})[key] = speed

    def _yardstick(self, key: K, like: Like) -> float:
        with self._recording:
            return max((speed for other, speed in self._speeds[like].items() if other != key), default=0.0)

    def _lags(self, key: K, speed: float, like: Like) -> bool:
        return speed < like.least_share * self._yardstick(key, like)
