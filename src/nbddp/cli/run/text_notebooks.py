"""Recognising a notebook that jupytext has saved as text. Run as a script, it would skip each magic in silence."""

import re
import shlex
from pathlib import Path

from nbddp.errors import UsageError

_DOCUMENTS = (".md", ".markdown", ".myst", ".mnb", ".qmd", ".rmd")
_STRUCTURE = re.compile(r"^# +(jupytext:|%%(\s|$)|\+(\s|$)|In\[)", re.MULTILINE)
_RUNS_ON_RANKS = re.compile(
    r"^(# ?)?(%%ddp\b|%ddp\s+(?!%run\b)|%ddp_auto\s+on\b)|^# %%.*language=\"ddp\"", re.MULTILINE
)
_STARTS = re.compile(r"^(# ?)?%ddp_init\b", re.MULTILINE)


def refuse_text_notebook(file: Path) -> None:
    text = file.read_text(errors="replace").removeprefix("\ufeff")
    # A script's comments may show how to run it from a notebook, so one sign is not enough.
    is_exported = "nbddp.cli.exported" in text  # what it has left out is in comments
    has_magics = sum(bool(sign.search(text)) for sign in (_RUNS_ON_RANKS, _STARTS, _STRUCTURE)) >= 2
    if file.suffix.lower() in _DOCUMENTS or (has_magics and not is_exported):
        source, notebook = shlex.quote(str(file)), shlex.quote(str(file.with_suffix(".ipynb")))
        raise UsageError(
            f"{file} is a notebook in jupytext's form, and as a script it would not run nbddp's magics. Convert it:\n"
            f"jupytext --to ipynb --update {source} && nbddp run {notebook}"
        )
