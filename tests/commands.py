"""Running the ``nbddp`` command."""

import subprocess
import sys

import nbformat

NBDDP = [sys.executable, "-m", "nbddp"]


def command(folder, *arguments):
    return subprocess.run([*NBDDP, *arguments], cwd=folder, capture_output=True, text=True)


def write_notebook(path, *sources, tags=None):
    """``tags`` are by cell, counting from 1."""
    cells = [
        nbformat.v4.new_code_cell(source, metadata={"tags": (tags or {}).get(number, [])})
        for number, source in enumerate(sources, 1)
    ]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
