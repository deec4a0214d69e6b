"""Real JupyterLab and Notebook 7, in Chromium."""

import ipykernel
import pytest
from playwright.sync_api import expect

import browser
from support import wait_until

INIT = "%load_ext nbddp\n%ddp_init --nprocs 2\n%ddp only_on_the_ranks = 41 + rank"
TRAIN = """
import itertools, math, time
from tqdm.auto import tqdm
for step in tqdm(itertools.count(), "training"):
    nbddp.log(loss=math.exp(-step / 200) + rank)
    time.sleep(0.01)
"""
STILL = "%%ddp\nimport time\nfor step in range(50): nbddp.log(loss=0.8**step)\ntime.sleep(1000)"


def start(page):
    browser.run(page, 0)
    expect(browser.finish(page, 0).locator("table tbody tr")).to_have_count(2)


def await_pictures(cell, count):
    chart, seen = cell.locator("img.widget-image"), set()
    expect(chart).to_have_js_property("naturalWidth", 660)
    wait_until(
        lambda: seen.add(chart.screenshot()) or len(seen) >= count, what=f"{count} different pictures", pause_s=0.3
    )


def save_and_reload(page, path, until_saved):
    page.evaluate("jupyterapp.commands.execute('docmanager:save')")
    wait_until(lambda: until_saved in path.read_text())
    page.reload()


@pytest.mark.parametrize("route", ["doc/tree", "notebooks"], ids=["JupyterLab", "Notebook 7"])
def test_chart_and_bars_move_while_the_cell_runs_and_the_picture_stays(tmp_path, route):
    with browser.jupyterlab(tmp_path, [INIT, "%%ddp" + TRAIN], route=route) as page:
        start(page)
        training = browser.run(page, 1)
        await_pictures(training, 3)
        expect(training).to_contain_text("[1] training: ")
        expect(training.locator(".jp-InputPrompt")).to_have_text("[*]:")

        if ipykernel.version_info >= (7,):
            training.get_by_role("button", name="Stop").click()
        else:  # it hears no widget during a cell
            expect(training.get_by_role("button", name="Stop")).to_have_count(0)
            page.evaluate("jupyterapp.commands.execute('notebook:interrupt-kernel')")
        expect(training).to_contain_text("KeyboardInterrupt")
        browser.finish(page, 1)
        save_and_reload(page, tmp_path / "train.ipynb", "image/png")
        expect(training.locator(".jp-RenderedImage img")).to_have_js_property("naturalWidth", 660)


def test_completion_a_control_pdb_and_a_reload_in_the_middle_of_a_run(tmp_path):
    cells = [
        INIT,
        "%%ddp\nonly_on",
        STILL,
        "%%ddp --ranks 1\nbreakpoint()\npass",
        "%%ddp --background" + TRAIN,
        "%ddp_stop",
    ]
    with browser.jupyterlab(tmp_path, cells) as page:
        start(page)
        browser.cell(page, 1).locator(".cm-content").click()
        page.keyboard.press("ControlOrMeta+End")
        page.keyboard.press("Tab")
        expect(page.locator(".jp-Completer")).to_contain_text("only_on_the_ranks")
        page.keyboard.press("Escape")

        still = browser.run(page, 2)
        chart = still.locator("img.widget-image")
        expect(still).to_contain_text("running")
        linear = chart.get_attribute("src")
        if ipykernel.version_info >= (7,):
            still.get_by_label("Log scale").check()
            expect(chart).not_to_have_attribute("src", linear)
        page.locator("[data-command='notebook:interrupt-kernel']").click()
        expect(still).to_contain_text("KeyboardInterrupt")

        debugging = browser.run(page, 3)
        for command, then in [("p only_on_the_ranks", "[1] 42"), ("continue", "continue")]:
            debugging.locator("input.jp-Stdin-input:placeholder-shown").fill(command)  # the last one lingers, filled
            page.keyboard.press("Enter")
            expect(debugging).to_contain_text(then)
        browser.finish(page, 3)

        background = browser.run(page, 4)
        await_pictures(background, 2)
        save_and_reload(page, tmp_path / "train.ipynb", "nbddp dashboard")
        browser.await_idle_kernel(page)
        await_pictures(background, 3)
        expect(browser.run(page, 5)).to_contain_text("Every rank keeps its variables")


def test_a_run_in_the_foreground_outlives_a_reload_with_its_metrics(tmp_path):
    until_told = (
        "%%ddp\nimport os, time\nwhile not os.path.exists('end'): nbddp.log(loss=time.time() % 1); time.sleep(0.01)"
    )
    with browser.jupyterlab(
        tmp_path, [INIT, until_told, "import nbddp; nbddp.current_cluster().metrics['loss']"]
    ) as page:
        start(page)
        training = browser.run(page, 1)
        await_pictures(training, 2)
        save_and_reload(page, tmp_path / "train.ipynb", "nbddp dashboard")
        expect(training).to_be_visible()
        (tmp_path / "end").touch()
        browser.await_idle_kernel(page)
        expect(browser.run(page, 2)).to_contain_text("points from 2 of 2 ranks")
