"""Real JupyterLab and Notebook 7, in Chromium."""

import ipykernel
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


def test_chart_and_bars_move_while_the_cell_runs_and_the_picture_stays(tmp_path):
    with browser.jupyterlab(tmp_path, [INIT, "%%ddp" + TRAIN]) as page:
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


def test_in_notebook_7_a_kept_run_outlives_a_reload_and_a_restart_and_stops_run_all(tmp_path, kept):
    counting = "%%ddp\nimport time; print('began'); step = 0\nwhile True: nbddp.log(loss=step % 50); step += 1; time.sleep(0.01)"
    verdict = "import nbddp; c = nbddp.current_cluster(); c.stop(); print('missing:', abs(c.pull('step') - (c.metrics['loss'].values[:, 0] >= 0).sum()) // 2)"
    with browser.jupyterlab(
        tmp_path, ["%load_ext nbddp\n%ddp_init --nprocs 2 --keep mine", counting, verdict], route="notebooks"
    ) as page:
        start(page)
        await_pictures(browser.run(page, 1), 2)
        save_and_reload(page, tmp_path / "train.ipynb", "nbddp dashboard")
        page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel")
        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        browser.await_idle_kernel(page)
        page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
        attached = browser.cell(page, 0)
        expect(attached).to_contain_text("This only stops Run All")
        expect(attached).to_contain_text("[0-1] began")
        await_pictures(attached, 3)
        attached.get_by_role("button", name="Stop").click()
        expect(attached).to_contain_text("Every rank keeps its variables")
        expect(browser.run(page, 2)).to_contain_text("missing: 0")
