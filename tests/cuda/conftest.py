"""Each test has a deadline. One that is about to miss it leaves the ranks' stacks, and does not spoil the next test."""

import contextlib
import os
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from gpus import IS_SIMULATED, SET_UP, on_gpus, running
from nbddp.protocol.rank import STACK_SIGNAL

DEADLINE_S = 120
MOST_VALUABLE_FIRST = ["stories", "step_boundary", "recovery", "aborted_results", "notebooks", "nccl", "devices"]


def pytest_xdist_auto_num_workers():
    return 3 if IS_SIMULATED else 0  # some tests fill a real GPU's memory, which workers would share


def pytest_collection_modifyitems(items):
    def place(item):
        name = item.path.stem.removeprefix("test_")
        return MOST_VALUABLE_FIRST.index(name) if name in MOST_VALUABLE_FIRST else len(MOST_VALUABLE_FIRST)

    own = [number for number, item in enumerate(items) if item.path.parent == Path(__file__).parent]
    for number, item in zip(own, sorted((items[number] for number in own), key=place), strict=True):
        items[number] = item
        if not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(DEADLINE_S))


def print_stacks():
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            for path in (Path(file.path) for file in process.open_files() if file.path.endswith(".stack")):
                os.truncate(path, 0)
                for thread in process.threads():
                    os.kill(thread.id, STACK_SIGNAL)
                    time.sleep(0.02)
                print(
                    f"{path.stem}, at {process.cpu_percent(0.3):.0f}% of a core:\n{path.read_text()}", file=sys.stderr
                )


@pytest.fixture(autouse=True)
def stacks_before_the_deadline(request):
    timer = threading.Timer(request.node.get_closest_marker("timeout").args[0] - 10, print_stacks)
    timer.start()
    yield
    timer.cancel()
    timer.join()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    failed_before = item.session.testsfailed
    yield
    for cluster in running if item.session.testsfailed > failed_before else ():
        cluster.restart()
        cluster.run(SET_UP)
    return True


@pytest.fixture(scope="module")
def cluster():
    with on_gpus(2, "nccl") as started:
        yield started
