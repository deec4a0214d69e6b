"""What differs between releases of Python."""

import gc
import operator
import sys
from types import FrameType
from typing import Any


def current_frames() -> dict[int, FrameType]:
    """``sys._current_frames``, which in Python 3.11 can deadlock the process (CPython's issue 106883).

    It holds the lock on the list of threads, and may start a garbage collection. If a destructor then lets go of the
    GIL, as a ``DataLoader``'s or a process group's does, a thread that starts or ends takes the GIL and waits for ever.
    """
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames()
    steps: Any = (gc.disable, sys._current_frames, gc.enable)
    found: list[Any] = list(map(operator.call, steps))  # all in C, so no other thread finds collection turned off
    return dict(found[1])
