"""Where a ``Cluster`` shows its runs."""

import sys

from nbddp.client.pushed import PushedValues
from nbddp.client.run import FollowedRun, View
from nbddp.client.textview import TextView
from nbddp.errors import RankError
from nbddp.protocol.rank import Habits
from nbddp.results.results import Results


class Frontend:
    """A script's or a terminal's. The magics have their own, for a notebook."""

    def __init__(self) -> None:
        self._cells = 0
        self.pushed = PushedValues({})
        """A script has no one namespace, so none of its variables is followed."""

    def view(self, background: bool = False) -> View:
        return TextView(in_background=background)

    def new_results(self) -> Results:
        """Where a new ``Cluster`` keeps its runs' metrics."""
        return Results()

    def note_run(self, run: FollowedRun) -> None:
        """This is the latest, whether it is begun here or found in a kept cluster."""

    def notify(self, text: str) -> None:
        """Show a line that reports no fault."""
        print(text, file=sys.stderr)

    def cell_number(self) -> int:
        """By which messages name the code that ``run`` is given."""
        self._cells += 1
        return self._cells

    def habits(self) -> Habits:
        return Habits()

    def advice_on(self, error: RankError) -> list[str]:
        """What to tell a user whose code on the ranks does not find something that is here."""
        return []

    def report_earlier(self, text: str, has_unseen_work: bool) -> None:
        """What became of a kept cluster. ``has_unseen_work``: a run is in progress, or has ended with nobody there."""
        print(text, flush=True)
