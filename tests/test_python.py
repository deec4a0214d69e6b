"""Faults of Python's own that we must keep clear of."""

import subprocess
import sys

import pytest

COLLECT_WHILE_READING_STACKS = """
import gc, threading
from nbddp._python import current_frames

class Garbage:
    def __del__(self):
        threading.Thread(target=int).start()

def read(depth):
    return read(depth - 1) if depth else current_frames()

for threshold in range(1, 30):  # with one of these, a collection falls due within the call
    gc.collect()
    gc.set_threshold(threshold)
    garbage = Garbage()
    garbage.cycle = garbage
    del garbage
    assert threading.get_ident() in read(1) and gc.isenabled()
gc.collect()
gc.disable()
assert current_frames() and not gc.isenabled()
"""
COLLECT_WHILE_WALKING_A_BUSY_STACK = """
import gc, threading, time
from nbddp._python import current_frames

class Garbage:
    def __del__(self):
        time.sleep(0)

def litter(phase, _):
    if phase == "stop":
        garbage = Garbage()
        garbage.cycle = garbage

def descend(depth):
    return descend(depth - 1) if depth else time.sleep(0)

def walk():
    for _ in range(5000):
        frame = current_frames()[threading.main_thread().ident]
        while frame and frame.f_code.co_name:
            frame = frame.f_back

gc.callbacks.append(litter)
gc.set_threshold(3, 10**6)
(walker := threading.Thread(target=walk)).start()
while walker.is_alive():
    for depth in range(30):
        descend(depth)
        sorted(str(number) for number in range(5))
"""


@pytest.mark.parametrize(
    "script", [COLLECT_WHILE_READING_STACKS, COLLECT_WHILE_WALKING_A_BUSY_STACK], ids=["deadlock", "crash"]
)
def test_reading_other_threads_stacks_is_safe_from_destructors(script):
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
