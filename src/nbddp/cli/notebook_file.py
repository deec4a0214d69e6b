"""Reading and writing .ipynb files."""

import json
import os
import re
import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbddp.errors import UsageError


@dataclass(frozen=True)
class CodeCell:
    """One code cell of a ``NotebookFile``."""

    number: int
    """Counting every cell from the top, from 1, as JupyterLab's status bar does."""
    source: str
    tags: frozenset[str]
    stored: dict[str, Any]
    """The cell in the notebook's JSON."""


class NotebookFile:
    """A checked .ipynb file, whose code cells ``nbddp run`` and ``nbddp export`` read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._json = self._checked(self._parsed())
        self._check_language()
        cells = [self._code_cell(number, cell) for number, cell in enumerate(self._json["cells"], 1)]
        self.cells = [cell for cell in cells if cell and cell.source.strip() and "skip-execution" not in cell.tags]
        """The cells that Run All would run."""

    def save(self, path: Path) -> None:
        """Whole or not at all, since it may be the user's only copy."""
        path = path.resolve()
        partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
        text = json.dumps(self._json, indent=1, ensure_ascii=False, sort_keys=True) + "\n"
        try:
            with open(partial, "xb") as file:
                file.write(text.encode(errors="backslashreplace"))  # a lone surrogate becomes its JSON escape
                file.flush()
                os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, partial)
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)

    def _refusal(self, why: str) -> UsageError:
        return UsageError(f"{self._path} cannot be read as a notebook: {why}")

    def _parsed(self) -> Any:
        data = self._path.read_bytes()
        try:
            text = data.decode(json.detect_encoding(data))
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise self._refusal(f"line {line} is not UTF-8. Save the file as UTF-8.") from None
        if conflict := re.search(r"^<{7} ", text, re.MULTILINE):
            raise self._refusal(
                f"line {text.count(chr(10), 0, conflict.start()) + 1} starts a merge conflict. Resolve it."
            )
        try:
            return json.loads(text, strict=False)
        except json.JSONDecodeError as error:
            where = f"{error.msg} at line {error.lineno}, column {error.colno}" if text.strip() else "it is empty"
            raise self._refusal(f"it is not JSON ({where}). Save it again from Jupyter.") from None

    def _checked(self, notebook: Any) -> dict[str, Any]:
        if isinstance(notebook, dict) and "worksheets" in notebook:
            raise self._refusal("it has format 3. Convert it with: jupyter nbconvert --to notebook --inplace FILE")
        if not isinstance(notebook, dict) or not isinstance(notebook.get("cells"), list):
            raise self._refusal('it has no list of "cells". Save it again from Jupyter.')
        return notebook

    def _check_language(self) -> None:
        metadata = _section(self._json, "metadata")
        language = _section(metadata, "kernelspec").get("language") or _section(metadata, "language_info").get("name")
        if str(language or "").strip() and "python" not in str(language).lower():
            raise self._refusal(f"its language is {language}, and nbddp runs Python.")

    def _code_cell(self, number: int, cell: Any) -> CodeCell | None:
        kind = cell.get("cell_type") if isinstance(cell, dict) else None
        if kind in ("markdown", "raw"):
            return None
        if kind != "code":
            raise self._refusal(f"cell {number} has the type {kind!r}, not code, markdown or raw.")
        source = cell.get("source")
        lines = [source] if isinstance(source, str) else source
        if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
            raise self._refusal(f'cell {number} has no text as its "source".')
        tags = _section(cell, "metadata").get("tags")
        text = re.sub(r"\r\n?", "\n", "".join(lines)).lstrip("\ufeff")
        return CodeCell(number, text, frozenset(map(str, tags if isinstance(tags, list) else [tags])), cell)


def _section(holder: dict[str, Any], name: str) -> dict[str, Any]:
    return section if isinstance(section := holder.get(name), dict) else {}
