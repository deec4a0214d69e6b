"""JupyterLab in a real Chromium. For screenshots of the quick start: python tests/browser.py FOLDER"""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
import psutil
from playwright.sync_api import expect, sync_playwright

from support import ROOT, connections, has_ended, require, wait_until

expect.set_options(timeout=90_000)


@contextlib.contextmanager
def jupyterlab(folder, cells, theme="JupyterLab Light", route="doc/tree", scale=1.0):
    """A page that shows a notebook of these cells, with its kernel ready. The route "notebooks" is Notebook 7."""
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    require(chromium, "needs chromium on the PATH")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(notebook, folder / "train.ipynb")
    settings = {
        "apputils-extension/themes": {"theme": theme},
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }
    for name, values in settings.items():
        path = folder / f".jupyter/lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    private = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    env = os.environ | dict.fromkeys(private, str(folder / ".jupyter")) | {"JUPYTER_TOKEN": secrets.token_hex()}
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--LabApp.extension_manager=readonly"]
    options += ["--LabApp.expose_app_in_browser=True", "--JupyterNotebookApp.expose_app_in_browser=True"]
    with open(folder / ".server.log", "w") as log:
        server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=folder, env=env, stderr=log)
    try:
        port = wait_until(
            lambda: [c.laddr.port for c in connections(psutil.Process(server.pid)) if c.status == "LISTEN"]
        )[0]
        with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
            page = browser.new_page(viewport={"width": 1120, "height": 1400}, device_scale_factor=scale)
            page.set_default_timeout(90_000)
            page.goto(f"http://127.0.0.1:{port}/{route}/train.ipynb?token={env['JUPYTER_TOKEN']}")
            await_idle_kernel(page)
            yield page
    finally:
        started = psutil.Process(server.pid).children(recursive=True)
        # After a reload the server can wait for ever on the old page's connection. Its kernel notices that it is gone.
        server.kill()
        server.wait(60)
        wait_until(lambda: all(map(has_ended, started)), timeout_s=30, what="the end of the server's processes")


def await_idle_kernel(page):
    # The toolbar says "idle" before there is a kernel, and a cell that is run then is silently skipped.
    page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'")
    page.evaluate("async () => { await jupyterapp.restored; await jupyterapp.shell.currentWidget.revealed }")
    page.wait_for_function("jupyterapp.shell.currentWidget.sessionContext.isReady")


def cell(page, index):
    return page.locator(".jp-Notebook .jp-Cell").nth(index)


def run(page, index):
    cell(page, index).locator(".cm-content").click()
    page.keyboard.press("Control+Enter")
    expect(cell(page, index).locator(".jp-InputPrompt")).not_to_have_text("[ ]:")
    return cell(page, index)


def finish(page, index):
    expect(cell(page, index).locator(".jp-InputPrompt")).not_to_have_text("[*]:")
    return cell(page, index)


def screenshots(destination):
    source = nbformat.read(ROOT / "notebooks/01-quick-start.ipynb", as_version=4)
    cells = [cell.source for cell in source.cells if cell.cell_type == "code"][:4]
    cells.append("%ddp_plot --smooth 0.9")
    for theme in ("Light", "Dark"):
        with (
            tempfile.TemporaryDirectory() as folder,
            jupyterlab(Path(folder), cells, f"JupyterLab {theme}", scale=1.5) as page,
        ):
            for index in range(3):
                run(page, index)
                finish(page, index)
            run(page, 3)
            finish(page, 3)
            training = run(page, 3)
            expect(training.locator("img.widget-image")).to_have_count(2)
            training.scroll_into_view_if_needed()
            page.wait_for_timeout(2500)
            training.screenshot(path=f"{destination}/live-{theme.lower()}.png")
            finish(page, 3)
            expect(run(page, 4)).to_contain_text("At step")
            for width in (1120, 900):
                page.set_viewport_size({"width": width, "height": 1400})
                for index, name in [(3, "saved"), (4, "explorer")]:
                    cell(page, index).screenshot(path=f"{destination}/{name}-{theme.lower()}-{width}.png")


if __name__ == "__main__":
    screenshots(sys.argv[1])
