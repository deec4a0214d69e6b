"""How much room this machine has."""

import time
from typing import NamedTuple

import psutil


class Reading(NamedTuple):
    """Two clocks: the wall's, and the idle time of the cores that this process may use."""

    at_s: float
    idle_s: float

    def had_idle(self, cores: float, since: "Reading") -> bool:
        """Whether so many were idle, on average."""
        return self.idle_s - since.idle_s >= cores * (self.at_s - since.at_s)


def read() -> Reading:
    """Under Slurm, the node's other cores are not spare."""
    times = psutil.cpu_times(percpu=True)
    own = psutil.Process().cpu_affinity() if hasattr(psutil.Process, "cpu_affinity") else range(len(times))
    return Reading(time.monotonic(), sum(times[core].idle for core in own if core < len(times)))
