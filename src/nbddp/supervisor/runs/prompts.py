"""The ranks' questions for the user, in the order in which to ask them."""

from collections import Counter
from collections.abc import Callable

from nbddp.protocol.client import Question
from nbddp.protocol.rank import Answer, Ask
from nbddp.supervisor.clock import now

_FLOOR_S = 0.5
_RESUME = ("c", "cont", "continue")
_QUIT = ("q", "quit", "exit")


class Prompts:
    """One answer serves all ranks that ask the same, and one rank at a time has the debugger."""

    def __init__(self, reply: Callable[[int, Answer], None]) -> None:
        self._reply = reply
        self._open: list[Question] = []
        self._turns: Counter[tuple[int, str]] = Counter()
        self._answers: dict[tuple[str, int], str | None] = {}
        self._floor = (-1, 0.0)
        """The rank that is being debugged, and until when the others wait for its next prompt."""
        self._closed = False

    def add(self, rank: int, ask: Ask) -> None:
        self._turns[rank, ask.prompt] += 1
        self._open.append(Question(rank, ask, self._turns[rank, ask.prompt]))
        self._reply_where_known()

    def next(self) -> Question | None:
        rank, until = self._floor
        own = [question for question in self._open if question.rank == rank]
        # The floor passes on if that rank is long in coming back: it may wait for the others in a collective.
        return next(iter(own if own or now() < until else self._open), None)

    def answer(self, question: Question, text: str | None) -> None:
        if not question.ask.debugger:
            self._answers[question.ask.prompt, question.turn] = text
        elif question in self._open:
            command = "q" if text is None else text.strip()
            self._floor = (-1, 0) if command in _RESUME else (question.rank, now() + _FLOOR_S)
            self._closed = command in _QUIT
            self._send(question, text)
        self._reply_where_known()

    def close(self) -> None:
        """End every debugger, which would swallow Stop."""
        self._closed = True
        self._reply_where_known()

    def _reply_where_known(self) -> None:
        for question in list(self._open):
            key = question.ask.prompt, question.turn
            if question.ask.debugger and self._closed:
                self._send(question, None)
            elif not question.ask.debugger and key in self._answers:
                self._send(question, self._answers[key])

    def _send(self, question: Question, text: str | None) -> None:
        self._open.remove(question)
        self._reply(question.rank, Answer(question.ask.number, text))
