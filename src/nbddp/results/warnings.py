"""What a run tells the user about their training, beyond its output and its error."""

from dataclasses import dataclass

from nbddp.protocol.evidence import Code


@dataclass(frozen=True)
class RunWarning:
    """An item of ``cluster.warnings``."""

    code: Code
    ranks: list[int]
    """Those that it is about."""
    text: str
