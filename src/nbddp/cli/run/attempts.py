"""Running something until it ends for a reason other than a dead rank."""

import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from nbddp.errors import RankDiedError


@dataclass
class Signals:
    """The signals that ``nbddp run`` or ``nbddp check`` has received, and the handler that treats them as Stop."""

    received: list[int] = field(default_factory=list)

    def as_stop(self, number: int, _: object) -> None:
        """A scheduler's signal does what Ctrl-C does just now: during a run, that is Stop, on which a job saves."""
        self.received.append(number)
        if len(self.received) == 1 and callable(on_interrupt := signal.getsignal(signal.SIGINT)):
            on_interrupt(signal.SIGINT, None)


def repeat(attempt: Callable[[Signals], int], max_restarts: int) -> int:
    """Returns the exit code. ``attempt`` returns its own, or raises ``RankDiedError`` once it has said why."""
    signals = Signals()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's & leaves it ignored
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signals.as_stop)
    for restarts in range(max_restarts + 1):
        if restarts:
            print(f"nbddp: starting again ({restarts} of {max_restarts} restarts).", file=sys.stderr, flush=True)
        try:
            return attempt(signals)
        except KeyboardInterrupt:
            signals.received.append(signal.SIGINT)
        except RankDiedError:
            pass
        if signals.received:
            return 128 + signals.received[0]
    return 1
