"""Where a run's steps go, and its picture."""

import html
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from nbddp.wording import count, duration, table

Phase = Literal["data", "forward", "backward", "optimizer", "communication", "waiting", "other"]
PHASES: tuple[Phase, ...] = get_args(Phase)
_COLOURS = dict(zip(PHASES, ("#E69F00", "#56B4E9", "#0072B2", "#009E73", "#CC79A7", "#D55E00", "#9aa0a6"), strict=True))
_MOST_ROWS = 16


@dataclass(frozen=True, repr=False)
class Timing:
    """``cluster.timing``: the mean of a run's recent steps."""

    step_s: float
    shares: Mapping[Phase, Mapping[int, float]]
    """By phase and rank. Each rank's add up to 1."""
    cause: Phase | None
    """``None`` if nothing stands out. It is never ``waiting``, which is an effect."""
    ranks: list[int]
    """Those that the cause is true of."""
    possible_step_s: float
    """Without the cause."""
    verdict: str
    steps: int
    """How many it rests on."""

    def __repr__(self) -> str:
        rows = [[f"rank {rank}", *(f"{self.shares[phase][rank]:.0%}" for phase in PHASES)] for rank in self._shown()]
        return "\n".join([self._title(), *table([["", *PHASES], *rows]), "", self.verdict])

    def _repr_html_(self) -> str:
        head = "".join(f"<th>{_key(phase)}</th>" for phase in PHASES)
        rows = "".join(
            f'<tr><th>rank {rank}</th><td style="width: 260px">{self.bar(rank, 14)}</td>'
            + "".join(f"<td>{self.shares[phase][rank]:.0%}</td>" for phase in PHASES)
            + "</tr>"
            for rank in self._shown()
        )
        return (
            f"<p>{self._title()}</p><table><tr><th></th><th></th>{head}</tr>{rows}</table>"
            f'<p style="max-width: 880px; white-space: pre-wrap">{as_html(self.verdict)}</p>'
        )

    def bar(self, rank: int, height_px: int) -> str:
        """One rank's step as a stacked bar, in HTML."""
        shares = {phase: self.shares[phase].get(rank, 0) for phase in PHASES}
        parts = "".join(
            f'<div title="{phase}: {duration(share * self.step_s)}" '
            f'style="width: {share:.1%}; background: {_COLOURS[phase]}"></div>'
            for phase, share in shares.items()
        )
        return f'<div style="display: flex; min-width: 200px; height: {height_px}px">{parts}</div>'

    def _shown(self) -> list[int]:
        """Where there are too many, those of the cause come first."""
        return sorted(sorted(self.shares["other"], key=lambda rank: rank not in self.ranks)[:_MOST_ROWS])

    def _title(self) -> str:
        ranks = len(self.shares["other"])
        more = f" These are {_MOST_ROWS} of the {ranks} ranks." if ranks > _MOST_ROWS else ""
        return f"A step takes {duration(self.step_s)}, by the mean of {count(self.steps, 'recent step')}.{more}"


def legend() -> str:
    """For ``Timing.bar``."""
    return " &nbsp; ".join(map(_key, PHASES))


def as_html(text: str) -> str:
    """A page would also take the user's dollar signs for mathematics."""
    return html.escape(text).replace("$", "<span>$</span>")


def _key(phase: Phase) -> str:
    return f'<span style="white-space: nowrap"><span style="color: {_COLOURS[phase]}">■</span> {phase}</span>'
