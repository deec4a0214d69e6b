"""Aborting a group's communicators, without the C++ stack that torch's watchdog prints for each aborted collective."""

import os
import threading

import torch.distributed as dist

from nbddp import _torch
from nbddp.features import Feature

_WATCHDOG_NOTICES_S = 1.0  # it looks every 0.1 s
_FATAL_ONLY = 3


class Aborter:
    """Aborts NCCL groups for ``Groups``, each on a thread of its own, and mutes torch's C++ log meanwhile."""

    def __init__(self) -> None:
        self._muting = threading.Lock()
        self._unmuting: threading.Timer | None = None
        self._usual_level = 0

    def start(self, group: dist.ProcessGroup) -> threading.Thread:
        """Aborting one communicator can wait for another's kernels, so each gets a thread."""
        thread = threading.Thread(target=self._abort, args=(group,), name="nbddp-abort", daemon=True)
        thread.start()
        return thread

    def _abort(self, group: dist.ProcessGroup) -> None:
        self._mute_for_a_while()
        group.abort()
        self._mute_for_a_while()

    def _mute_for_a_while(self) -> None:
        if "TORCH_CPP_LOG_LEVEL" in os.environ or Feature.QUIET_ABORT in _torch.without:  # the first: it is wanted
            return
        with self._muting:
            if self._unmuting:
                self._unmuting.cancel()
            else:
                self._usual_level = _torch.swap_cpp_log_level(_FATAL_ONLY)
            self._unmuting = threading.Timer(_WATCHDOG_NOTICES_S, self._unmute)
            self._unmuting.daemon = True
            self._unmuting.start()

    def _unmute(self) -> None:
        with self._muting:
            if self._unmuting is threading.current_thread():
                _torch.swap_cpp_log_level(self._usual_level)
                self._unmuting = None
