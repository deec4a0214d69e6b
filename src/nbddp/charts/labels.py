"""Users' names, made to fit on a chart."""

from collections.abc import Sequence

_CONTEXT = 8


def shortened(text: str, longest: int) -> str:
    """The middle goes, since names tend to differ at their ends."""
    if len(text) <= longest:
        return text
    head = (longest - 1) // 2
    return f"{text[:head]}…{text[head + 1 - longest :]}"


def _alike_for(one: str, other: str) -> int:
    return next(at for at in range(len(one) + 1) if one[at : at + 1] != other[at : at + 1])


def shortened_apart(names: Sequence[str], longest: int) -> list[str]:
    """Different names stay different: each keeps the place where it parts from the one most like it."""
    labels = [shortened(name, longest) for name in names]
    for at in [at for at, label in enumerate(labels) if labels.count(label) > 1]:
        name = names[at]
        alike = max(_alike_for(name, other) for other in names if other != name)
        labels[at] = "…" + shortened(name[max(0, alike - _CONTEXT) :], longest - 1)
    return [f"{at + 1}. {label}" for at, label in enumerate(labels)] if len(set(labels)) < len(labels) else labels
