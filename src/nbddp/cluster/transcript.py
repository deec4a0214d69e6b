"""A run's output: each rank's in its own order, with what ranks print alike merged into one."""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from nbddp.cluster.terminal import Screen
from nbddp.protocol import Clear, Display, Text
from nbddp.wording import name_ranks

HOLD_S = 0.8
"""How long a line waits for the other ranks to print the same."""
MOST_LINES = 10_000
MOST_CHARACTERS = 1_000_000
MOST_DISPLAYS = 500
TAIL_LINES = 20
_TAIL_CHARACTERS = 4000
_LOOKAHEAD = 200


@dataclass(frozen=True)
class Line:
    stream: str
    text: str


@dataclass(frozen=True)
class Shown:
    """A rich output. Two are equal if they look the same."""

    look: int
    display: Display = field(compare=False)


class Output(NamedTuple):
    ranks: tuple[int, ...]
    """Empty for a line of nbddp's own."""
    item: Line | Shown | Clear


class Transcript:
    def __init__(self, ranks: Collection[int], log_pattern: str = "") -> None:
        self._ranks, self._log_pattern = set(ranks), log_pattern
        self._screens: dict[tuple[int, str], Screen] = defaultdict(Screen)
        self._queues: dict[int, deque[tuple[float, Line | Shown]]] = defaultdict(deque)
        self._queued: Counter[Line | Shown] = Counter()
        self._opened_at: dict[tuple[int, str], float] = {}
        self._lines: Counter[int] = Counter()
        self._characters: Counter[int] = Counter()
        self._displays: Counter[int] = Counter()
        self._tails: dict[int, deque[Line]] = {}
        self._clearing: set[int] = set()
        self._has_cleared: set[int] = set()
        self._ready: list[Output] = []
        self._shown_lines = self._shown_characters = 0

    def add(self, rank: int, event: Text | Display | Clear, now: float) -> None:
        if isinstance(event, Clear):
            self._clearing.add(rank)
        if rank in self._clearing and not (isinstance(event, Clear) and event.wait):
            self._clear(rank)
        if rank in self._has_cleared:
            now -= HOLD_S  # or a loop that clears and prints would never show anything
        if isinstance(event, Text):
            self._add_text(rank, event, now)
        elif isinstance(event, Display):
            self._add_display(rank, event, now)

    def _clear(self, rank: int) -> None:
        self._clearing.discard(rank)
        self._has_cleared.add(rank)
        self._release(rank)
        self._shown_lines = max(0, self._shown_lines - self._lines.pop(rank, 0))
        self._shown_characters = max(0, self._shown_characters - self._characters.pop(rank, 0))
        self._displays.pop(rank, None)
        self._tails.pop(rank, None)
        for stream in ("stdout", "stderr"):
            self._screens.pop((rank, stream), None)
            self._opened_at.pop((rank, stream), None)
        self._ready.append(Output((rank,), Clear(wait=False)))

    def _add_text(self, rank: int, text: Text, now: float) -> None:
        key, content = (rank, text.stream), text.text
        screen = self._screens[key]
        if text.skipped_bytes or (rank in self._tails and len(content) > _TAIL_CHARACTERS):
            self._overflow(rank)
            screen.close()
            content = content[-_TAIL_CHARACTERS:]
            content = content.partition("\n")[2] or content
        for line in screen.write(content):
            self._add_line(rank, Line(text.stream, line), now)
        if not screen.open_lines():
            self._opened_at.pop(key, None)
        elif "\r" in content:
            self._opened_at[key] = now - HOLD_S  # a bar: nothing is gained by waiting
        else:
            self._opened_at.setdefault(key, now)

    def _add_display(self, rank: int, display: Display, now: float) -> None:
        if display.data.keys() == {"text/plain"} and display.display_id is None:
            # One item, so that the rows of different ranks' tensors are neither merged nor interleaved.
            rows = Screen().write(display.data["text/plain"][:MOST_CHARACTERS] + "\n")
            self._add_line(rank, Line("stdout", "\n".join(rows)), now)
        elif display.update:
            self._ready.append(Output((rank,), Shown(0, display)))
        elif self._displays[rank] < MOST_DISPLAYS:
            self._displays[rank] += 1
            # The text beside a rich form often holds an address, which differs between ranks.
            look = {kind: data for kind, data in display.data.items() if kind != "text/plain"}
            shown = Shown(hash(repr((look, display.display_id and rank))), display)
            if display.display_id:  # its updates must not overtake it
                self._release(rank)
                self._ready.append(Output((rank,), shown))
            else:
                self._enqueue(rank, shown, now)
        elif self._displays[rank] == MOST_DISPLAYS:
            self._displays[rank] += 1
            self._enqueue(rank, Line("stderr", f"[nbddp shows the first {MOST_DISPLAYS} displays of a run]"), now)

    def add_notice(self, text: str) -> None:
        self._merge(None)
        self._ready.append(Output((), Line("stdout", text)))

    def take(self, now: float, hold: bool = True) -> list[Output]:
        """What is ready to show for good."""
        self._merge(now if hold else None)
        ready, self._ready = self._ready, []
        return ready

    def live_lines(self, now: float) -> list[Output]:
        """Lines that may yet change: progress bars, and the latest line of a rank that prints too much."""
        lines = [
            Output((rank,), Line(stream, text))
            for (rank, stream), opened_at in sorted(self._opened_at.items())
            if now - opened_at >= HOLD_S
            for text in self._screens[rank, stream].open_lines()
        ]
        return lines + [Output((rank,), tail[-1]) for rank, tail in sorted(self._tails.items()) if tail]

    def close(self) -> None:
        """Let out all that is held back."""
        for (rank, stream), screen in sorted(self._screens.items()):
            for line in screen.close():
                self._add_line(rank, Line(stream, line), 0)
        self._opened_at.clear()
        self._merge(None)
        tails, self._tails = self._tails, {}
        if tails:
            self.add_notice(
                f"[... too much output from {name_ranks(tails)}; the last lines follow. "
                f"The whole of it is in {self._log_pattern} until the cluster ends.]"
            )
            self._shown_lines = self._shown_characters = 0
            for rank, tail in tails.items():
                for last in tail:
                    self._enqueue(rank, last, 0)
            self._merge(None)

    def _add_line(self, rank: int, line: Line, now: float) -> None:
        self._lines[rank] += 1
        self._characters[rank] += len(line.text)
        shown_too_much = self._shown_lines > 2 * MOST_LINES or self._shown_characters > MOST_CHARACTERS
        if shown_too_much or self._lines[rank] > MOST_LINES or self._characters[rank] > MOST_CHARACTERS // 2:
            self._overflow(rank)
        if rank in self._tails:
            self._tails[rank].append(line)
        else:
            self._enqueue(rank, line, now)

    def _overflow(self, rank: int) -> None:
        self._tails.setdefault(rank, deque(maxlen=TAIL_LINES))

    def _enqueue(self, rank: int, item: Line | Shown, now: float) -> None:
        if self._queues[rank]:
            self._queued[item] += 1
        self._queues[rank].append((now, item))

    def _release(self, rank: int) -> None:
        while self._queues[rank]:
            self._emit([rank])

    def _merge(self, now: float | None) -> None:
        """Emit queue heads, for as long as some are complete or have waited long enough. ``None`` waits for nothing."""
        while groups := list(self._head_groups()):
            # A head that waits behind another rank's head should let that one go first, and then merge with it.
            free = [ranks for ranks in groups if not self._is_awaited(ranks)] or groups
            due = [r for r in free if now is None or len(r) >= len(self._ranks) or now - self._since(r) >= HOLD_S]
            overdue = now is not None and any(now - self._since(ranks) >= 2 * HOLD_S for ranks in groups)
            if not due and not overdue:
                return
            self._emit((due or free)[0])

    def _head_groups(self) -> Iterator[list[int]]:
        groups: dict[Line | Shown, list[int]] = defaultdict(list)
        for rank in sorted(self._queues):
            if self._queues[rank]:
                groups[self._queues[rank][0][1]].append(rank)
        return iter(groups.values())

    def _is_awaited(self, ranks: list[int]) -> bool:
        item = self._queues[ranks[0]][0][1]
        if len(ranks) >= len(self._ranks) or not self._queued[item]:
            return False
        others = (queue for rank, queue in self._queues.items() if rank not in ranks)
        return any(later == item for queue in others for _, later in itertools.islice(queue, _LOOKAHEAD))

    def _since(self, ranks: list[int]) -> float:
        return max(self._queues[rank][0][0] for rank in ranks)

    def _emit(self, ranks: list[int]) -> None:
        for rank in ranks:
            _, item = self._queues[rank].popleft()
            if self._queues[rank]:
                head = self._queues[rank][0][1]
                self._queued[head] -= 1
                if not self._queued[head]:
                    del self._queued[head]
        self._shown_lines += 1
        self._shown_characters += len(item.text) if isinstance(item, Line) else 0
        self._ready.append(Output(tuple(ranks), item))
