"""Run a notebook with no browser, print what it printed, and save it as a web page."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbconvert import HTMLExporter


def main(source: str, page: str) -> None:
    notebook = nbformat.read(source, as_version=4)
    NotebookClient(notebook, store_widget_state=False).execute()
    for cell in notebook.cells:
        # A progress line leaves an empty display behind, which nbconvert warns of.
        outputs = cell.get("outputs", [])
        outputs[:] = [output for output in outputs if output.get("data") != {}]
        for output in outputs:
            if text := output.get("text") or output.get("data", {}).get("text/plain"):
                print(text.rstrip())
    Path(page).parent.mkdir(parents=True, exist_ok=True)
    Path(page).write_text(HTMLExporter().from_notebook_node(notebook)[0], encoding="utf-8")
    print(f"The notebook, with its charts: {page}")


if __name__ == "__main__":
    main(*sys.argv[1:])
