"""Faults of Python's own that we must keep clear of."""

import subprocess
import sys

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


def test_reading_the_stacks_cannot_deadlock_with_a_destructor():
    subprocess.run([sys.executable, "-c", COLLECT_WHILE_READING_STACKS], check=True, timeout=60)
