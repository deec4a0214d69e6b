"""A run's output: each rank's in its own order, with what ranks print alike merged into one."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Sequence

from nbddp.protocol.rank import Clear, Display, Text
from nbddp.results.output import Line, Output, Shown, sent_bytes
from nbddp.supervisor.runs.merging import HOLD_S, Merger
from nbddp.supervisor.runs.terminal import Screen, shorten
from nbddp.wording import name_ranks

MOST_LINES = 10_000
MOST_BYTES = 1_000_000
"""With the tails, this stays well under the 3 MB in 3 s at which Jupyter's server starts to drop output."""
MOST_DISPLAYS = 500
TAIL_LINES = 20
_TAIL_CHARACTERS = 4000
_ALL_TAILS_BYTES = 300_000
_CHUNK_CHARACTERS = 16_000
_LONGEST_VALUE = 100_000
_MOST_LIVE_LINES = 100
_LONGEST_LIVE_LINE = 1000
_ENCODED = ("image/png", "image/jpeg")
_RANDOM = re.compile(
    r"""(?<=["#])T_[0-9a-f]{5}"""  # a pandas Styler's ids
    r"""|( id="|url\(#|href="#)(image|[a-z]|C[0-9a-f]+_[0-9a-f]+_)[0-9a-f]{10}\b|<dc:date>[^<]*"""  # matplotlib's SVG
    r"""|(?<!>)\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b(?!<)"""  # plotly's ids, but no table's text
)


class Transcript:
    """Takes the ranks' raw output, and gives lines and displays that are ready to show, within a run's limits."""

    def __init__(self, ranks: Collection[int], log_pattern: str = "") -> None:
        self._log_pattern = log_pattern
        self._screens: dict[tuple[int, str], Screen] = defaultdict(Screen)
        self._merger: Merger[Line | Shown] = Merger(len(ranks))
        self._opened_at: dict[tuple[int, str], float] = {}
        self._lines: Counter[int] = Counter()
        self._bytes: Counter[int] = Counter()
        self._displays: Counter[int] = Counter()
        self._tails: dict[int, deque[Line]] = {}
        self._clearing: set[int] = set()
        self._has_cleared: set[int] = set()
        self._ready: list[Output] = []
        self._showings: dict[int, list[list[int]]] = defaultdict(list)
        """By its look, the ranks that each display stands for."""
        self._shown_lines = self._shown_bytes = self._shown_displays = 0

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
        self._shown_bytes = max(0, self._shown_bytes - self._bytes.pop(rank, 0))
        self._shown_displays = max(0, self._shown_displays - self._displays.pop(rank, 0))
        self._tails.pop(rank, None)
        self._showings.clear()
        for stream in ("stdout", "stderr"):
            self._screens.pop((rank, stream), None)
            self._opened_at.pop((rank, stream), None)
        self._ready.append(Output((rank,), Clear(wait=False)))

    def _add_text(self, rank: int, text: Text, now: float) -> None:
        key, content = (rank, text.stream), text.text
        screen = self._screens[key]
        if text.skipped_bytes:
            for line in screen.close():  # the head of a very long line
                self._add_line(rank, Line(text.stream, line), now)
            self._overflow(rank)
        start = 0
        while start < len(content):
            end = start + _CHUNK_CHARACTERS
            if rank in self._tails:
                end = len(content)
                tail = "\n".join(content[max(start, end - _TAIL_CHARACTERS) :].split("\n")[-TAIL_LINES - 1 :])
                if end - len(tail) > start:
                    start = end - len(tail)
                    screen.close()
            for line in screen.write(content[start:end]):
                self._add_line(rank, Line(text.stream, line), now)
            start = end
        if not screen.open_lines():
            self._opened_at.pop(key, None)
        elif "\r" in content:
            self._opened_at[key] = now - HOLD_S  # a bar: nothing is gained by waiting
        else:
            self._opened_at.setdefault(key, now)

    def _add_display(self, rank: int, display: Display, now: float) -> None:
        if display.data.keys() == {"text/plain"} and display.display_id is None:
            # One item, so that the rows of different ranks' tensors are neither merged nor interleaved.
            rows = Screen().write(shorten(display.data["text/plain"], _LONGEST_VALUE) + "\n")
            self._add_line(rank, Line("stdout", "\n".join(rows)), now)
        elif display.update:
            self._ready.append(Output((rank,), Shown(0, display)))
        elif self._displays[rank] <= MOST_DISPLAYS:
            self._displays[rank] += 1
            shown = Shown(hash((_look(display), display.display_id and rank)), display)
            if display.display_id:  # its updates must not overtake it
                self._release(rank)
                self._show((rank,), shown)
            else:
                self._merger.add(rank, shown, now)

    def add_notice(self, text: str) -> None:
        self._merger.merge(None, self._show)
        self._ready.append(Output((), Line("stdout", text)))

    def take(self, now: float, hold: bool = True) -> list[Output]:
        """What is ready to show for good."""
        self._merger.merge(now if hold else None, self._show)
        ready, self._ready = self._ready, []
        return ready

    def live_lines(self, now: float) -> list[Output]:
        """Lines that may yet change: progress bars, and the latest line of a rank that prints too much."""
        lines = [
            (rank, Line(stream, text))
            for (rank, stream), opened_at in sorted(self._opened_at.items())
            if now - opened_at >= HOLD_S
            for text in self._screens[rank, stream].open_lines()
        ]
        lines += [(rank, tail[-1]) for rank, tail in sorted(self._tails.items()) if tail]
        return [
            Output((rank,), Line(stream, shorten(text, _LONGEST_LIVE_LINE)))
            for rank, (stream, text) in lines[:_MOST_LIVE_LINES]
        ]

    def close(self) -> None:
        """Let out all that is held back."""
        for (rank, stream), screen in sorted(self._screens.items()):
            for line in screen.close():
                self._add_line(rank, Line(stream, line), 0)
        self._opened_at.clear()
        self._merger.merge(None, self._show)
        tails, self._tails = self._tails, {}
        if tails:
            self.add_notice(
                f"[... too much output from {name_ranks(tails)}; the last lines follow. "
                f"The whole of it is in {self._log_pattern} until the cluster ends. A log starts again at 256 MB.]"
            )
            for rank, tail in tails.items():
                for last in _last_within(tail, _ALL_TAILS_BYTES // len(tails)):
                    self._merger.add(rank, last, 0)
            self._merger.merge(None, lambda ranks, line: self._ready.append(Output(ranks, line)))

    def _add_line(self, rank: int, line: Line, now: float) -> None:
        self._lines[rank] += 1 + line.text.count("\n")
        self._bytes[rank] += sent_bytes(line.text)
        if self._lines[rank] > MOST_LINES or self._bytes[rank] > MOST_BYTES // 2 or self._is_full():
            self._overflow(rank)
        if rank in self._tails:
            self._tails[rank].append(line)
        else:
            self._merger.add(rank, line, now)

    def _is_full(self) -> bool:
        return self._shown_lines >= 2 * MOST_LINES or self._shown_bytes > MOST_BYTES

    def _overflow(self, rank: int) -> None:
        if rank not in self._tails:
            self._tails[rank] = deque(maxlen=TAIL_LINES)

    def _release(self, rank: int) -> None:
        self._show_or_hold_back(rank, self._merger.release(rank))

    def _show(self, ranks: tuple[int, ...], item: Line | Shown) -> None:
        if isinstance(item, Shown) and (first := self._shown_before(ranks, item)):
            self._ready.append(Output(ranks, Line("stdout", f"The same as {name_ranks(first)} showed above.")))
        elif isinstance(item, Shown):
            self._shown_displays += 1
            if self._shown_displays <= MOST_DISPLAYS:
                self._ready.append(Output(ranks, item))
            elif self._shown_displays == MOST_DISPLAYS + 1:
                notice = f"[nbddp shows the first {MOST_DISPLAYS} displays of a run]"
                self._ready.append(Output((), Line("stderr", notice)))
        elif self._is_full():
            for rank in ranks:
                self._show_or_hold_back(rank, [item, *self._merger.release(rank)])
        else:
            self._shown_lines += 1 + item.text.count("\n")
            self._shown_bytes += sent_bytes(item.text)
            self._ready.append(Output(ranks, item))

    def _shown_before(self, ranks: tuple[int, ...], item: Shown) -> tuple[int, ...]:
        """The ranks that showed this without waiting for these: a first figure takes seconds, and not equally many."""
        for showing in self._showings[item.look]:
            if set(ranks).isdisjoint(showing):
                first = tuple(showing)
                showing += ranks
                return first
        self._showings[item.look].append(list(ranks))
        return ()

    def _show_or_hold_back(self, rank: int, items: Sequence[Line | Shown]) -> None:
        """Lines that were queued when the run's output became too much go before those in the rank's tail."""
        held = []
        for item in items:
            if isinstance(item, Line) and self._is_full():
                held.append(item)
            else:
                self._show((rank,), item)
        if held:
            self._tails[rank] = deque([*held, *self._tails.get(rank, ())], maxlen=TAIL_LINES)


def _look(display: Display) -> str:
    """Without what differs each time that it is drawn, such as the address in the text beside a rich form."""
    forms = [(kind, data) for kind, data in display.data.items() if kind != "text/plain"]
    return repr([data if kind in _ENCODED else _RANDOM.sub("", str(data)) for kind, data in forms])


def _last_within(lines: Sequence[Line], most_bytes: int) -> list[Line]:
    kept: list[Line] = []
    for stream, text in reversed(lines):
        if (size := sent_bytes(text)) > most_bytes:
            return kept[::-1] or [Line(stream, shorten(text, max(20, most_bytes // 6)))]
        most_bytes -= size
        kept.append(Line(stream, text))
    return kept[::-1]
