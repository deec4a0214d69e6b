"""Real JupyterLab and Notebook 7, in Chromium."""

import re

import ipykernel
import pytest
from playwright.sync_api import expect

import browser
from support import wait_until

INIT = "%load_ext nbddp\n%ddp_init --nprocs 2\n%ddp only_on_the_ranks = 41 + rank"
MODEL = """%%ddp
model = nbddp.parallelize(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def train(): optimizer.zero_grad(); model(torch.ones(1)).sum().backward(); optimizer.step()
"""
FIFTY = "%%ddp\nfor step in range(50): train(); nbddp.log(loss=step + rank / 8, rate=1)"
TRAIN = """
import itertools, math, time
from tqdm.auto import tqdm
for step in tqdm(itertools.count(), "training"):
    train()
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


def open_without_its_kernel(page, path, until_saved):
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    save_and_reload(page, path, until_saved)
    browser.await_idle_kernel(page)


def press_stop(page, cell):
    if ipykernel.version_info >= (7,):
        cell.get_by_role("button", name="Stop").click()
    else:  # it hears no widget during a cell
        expect(cell.get_by_role("button", name="Stop")).to_have_count(0)
        page.evaluate("jupyterapp.commands.execute('notebook:interrupt-kernel')")


def pictures(cell):
    return cell.locator("img:visible")


def test_chart_and_bars_move_go_on_in_the_next_run_and_can_be_explored(tmp_path):
    with browser.jupyterlab(tmp_path, [INIT, MODEL, "%%ddp" + TRAIN, FIFTY, "%ddp_plot"]) as page:
        start(page)
        browser.run(page, 1)
        training = browser.run(page, 2)
        await_pictures(training, 3)
        expect(pictures(training)).to_have_count(1)
        expect(training).to_contain_text("[1] training: ")
        expect(training.locator(".jp-InputPrompt")).to_have_text("[*]:")
        press_stop(page, training)
        expect(training).to_contain_text("KeyboardInterrupt")
        expect(training).to_contain_text("%ddp_plot opens a closer look")

        browser.run(page, 3)
        charts = pictures(browser.finish(page, 3))
        expect(charts).to_have_count(2)
        last_step = int(re.search(r"step ([\d,]+)", charts.first.get_attribute("alt"))[1].replace(",", ""))
        assert last_step > 49

        explorer = browser.run(page, 4)
        expect(explorer).to_contain_text(f"At step {last_step:,}: rank 0 49.0rank 1 49.125mean 49.0625")
        chart = explorer.locator("img.widget-image")
        whole = chart.get_attribute("src")
        explorer.locator(".widget-slider", has_text="Steps").locator(".widget-readout").fill(f"0-{last_step - 40}")
        page.keyboard.press("Enter")
        expect(explorer).to_contain_text(f"At step {last_step - 40:,}: rank 0 9.0")
        expect(chart).not_to_have_attribute("src", whole)
        expect(pictures(explorer)).to_have_count(1)

        page.set_viewport_size({"width": 900, "height": 2400})
        open_without_its_kernel(page, tmp_path / "train.ipynb", f"step {last_step - 40:,}")
        expect(training.locator(".jp-RenderedImage img")).to_have_js_property("naturalWidth", 660)
        expect(charts).to_have_count(2)
        upper, lower = (each.bounding_box() for each in charts.all())
        assert upper["width"] == lower["width"] == 440 and lower["y"] >= upper["y"] + upper["height"]
        expect(pictures(explorer)).to_have_count(1)
        expect(explorer.get_by_text("model not found")).to_have_count(1)
        expect(explorer.get_by_text("model not found")).to_be_hidden()


@pytest.mark.timeout(480)  # it loads JupyterLab five times
def test_a_reload_in_the_middle_of_a_run_brings_back_progress_stop_and_the_outcome(tmp_path):
    # From here on a page's request for all widgets gets no answer, as if that had come too late.
    status_then_deaf = (
        "%ddp_status\nimport ipywidgets; ipywidgets.Widget._handle_control_comm_msg = lambda message: None"
    )
    crashing = "%%ddp\nimport os, time\nwhile not os.path.exists('crash'): print('at work'); time.sleep(0.3)\n1 / 0"
    cells = [INIT, MODEL, "%%ddp" + TRAIN, status_then_deaf, crashing, "%%ddp --background" + TRAIN]
    path = tmp_path / "train.ipynb"
    with browser.jupyterlab(tmp_path, cells) as page:
        start(page)
        browser.run(page, 1)
        training = browser.run(page, 2)
        await_pictures(training, 2)
        save_and_reload(page, path, "before the end")
        assert "image/png" in path.read_text()
        await_pictures(training, 3)
        expect(pictures(training)).to_have_count(1)
        expect(training.locator(".jupyter-widgets pre")).to_contain_text("[1] training: ")
        page.wait_for_function("jupyterapp.shell.currentWidget.sessionContext.session.kernel.status === 'busy'")
        press_stop(page, training)
        expect(training).to_contain_text("KeyboardInterrupt")
        browser.await_idle_kernel(page)
        status = browser.run(page, 3)
        expect(status).to_contain_text("KeyboardInterrupt")
        expect(pictures(status)).to_have_count(1)

        logs_nothing = browser.run(page, 4)
        expect(logs_nothing).to_contain_text("before the end")
        expect(logs_nothing.get_by_role("button", name="Stop")).to_have_count(0)
        save_and_reload(page, path, "[0-1] at work")
        expect(logs_nothing.get_by_role("button", name="Stop")).to_be_visible()
        (tmp_path / "crash").touch()
        expect(logs_nothing).to_contain_text("ZeroDivisionError")
        browser.await_idle_kernel(page)

        background = browser.run(page, 5)
        await_pictures(background, 2)
        browser.run(page, 5)
        expect(background).to_contain_text("is running in the background")
        await_pictures(background, 2)
        save_and_reload(page, path, "is running in the background")
        await_pictures(background, 3)
        press_stop(page, background)
        expect(background).to_contain_text("Every rank keeps its variables")

        open_without_its_kernel(page, path, "image/png")
        expect(training.get_by_text("%ddp_status shows what became of this run")).to_be_visible()
        expect(pictures(training)).to_have_count(1)


def test_completion_a_control_and_pdb(tmp_path):
    with browser.jupyterlab(tmp_path, [INIT, "%%ddp\nonly_on", STILL, "%%ddp --ranks 1\nbreakpoint()\npass"]) as page:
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
