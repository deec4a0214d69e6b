"""The controller's process."""

import itertools
import sys
import threading
from typing import Any

import zmq

from nbddp._ipyparallel.shared import Unconfigured, private_config, without_debugpy

with without_debugpy():
    from ipyparallel.controller.app import IPController


class _Controller(Unconfigured, IPController):  # type: ignore[misc]
    """ipyparallel's controller, cut down to passing messages."""

    heartmonitor_process: Any
    _socket_numbers = itertools.count(1)

    def next_port(self, pool_name: str = "common") -> int:
        # These only name Unix sockets. The stock method would bind each on every interface to see if it is free.
        return next(self._socket_numbers)

    def construct_url(self, kind: str, channel: str, index: Any = None) -> str:
        # The stock controller binds "path-N" where its peers dial "path:N".
        return ":".join(super().construct_url(kind, channel, index).rsplit("-", 1))

    def init_hub(self) -> None:
        super().init_hub()
        # The hub would parse and remember every message, for a task database that nobody reads.
        self.hub.monitor.setsockopt(zmq.UNSUBSCRIBE, b"")
        self.hub.monitor.setsockopt(zmq.SUBSCRIBE, b"heartmonitor")
        self.hub.resubmit.close(linger=0)  # it would dial the task scheduler for ever, and there is none
        process = self.heartmonitor_process
        self.heartmonitor_process = threading.Thread(target=process._target, kwargs=process._kwargs, daemon=True)


def run_controller(folder: str) -> None:
    """Serve as the controller, in one process, on Unix sockets in ``folder``."""
    config = private_config(folder)
    config.IPController.update(
        transport="ipc", ip=f"{folder}/s", location="localhost", use_threads=True, db_class="NoDB"
    )
    config.IPController.broadcast_scheduler_depth = 0
    config.TaskScheduler.scheme_name = "none"
    # The launcher sees a death at once. A rank that is only silent, in a debugger say, must never be dropped.
    config.HeartMonitor.max_heartmonitor_misses = sys.maxsize
    config.HeartMonitor.period = 60_000  # ms. Nothing depends on the beats, and an idle cluster does little else
    controller = _Controller.instance(config=config)
    controller.initialize([])
    controller.start()
