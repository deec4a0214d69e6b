import browser
from playwright.sync_api import expect
from support import wait_until

TRAIN = """%%ddp
import itertools, math, time
for step in itertools.count():
    nbddp.log(loss=math.exp(-step / 200) + rank)
    time.sleep(0.01)
"""


def test_the_chart_moves_while_the_cell_runs_and_stays_after_stop_and_a_reload(tmp_path):
    with browser.jupyterlab(tmp_path, ["%load_ext nbddp\n%ddp_init --nprocs 2", TRAIN]) as page:
        expect(browser.run(page, 0).locator("table tbody tr")).to_have_count(2)
        training = browser.run(page, 1)
        chart = training.locator("img.widget-image")
        expect(chart).to_have_js_property("naturalWidth", 660)
        seen = set()
        wait_until(lambda: seen.add(chart.screenshot()) or len(seen) >= 3, what="three different pictures")
        expect(training.locator(".jp-InputPrompt")).to_have_text("[*]:")

        page.locator("[data-command='notebook:interrupt-kernel']").click()
        expect(training).to_contain_text("KeyboardInterrupt")
        browser.finish(page, 1)
        page.keyboard.press("ControlOrMeta+s")
        wait_until(lambda: page.wait_for_timeout(10) or "image/png" in (tmp_path / "train.ipynb").read_text())
        page.reload()
        expect(training.locator(".jp-RenderedImage img")).to_have_js_property("naturalWidth", 660)
