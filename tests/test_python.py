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
    assert threading.get_ident() not in read(1) and gc.isenabled()
gc.collect()
(other := threading.Thread(target=threading.Event().wait, daemon=True)).start()
assert other.ident in current_frames() and gc.isenabled()
gc.disable()
assert other.ident in current_frames() and not gc.isenabled()
"""
WALK_ANOTHER_THREADS_STACK = """
import gc, threading
from nbddp._python import current_frames

def descend(depth):
    return descend(depth - 1) if depth else (arrived.set(), done.wait())

arrived, done, collections, depth = threading.Event(), threading.Event(), [], 0
(thread := threading.Thread(target=descend, args=(50,), daemon=True)).start()
arrived.wait()
frame = current_frames()[thread.ident]
gc.callbacks.append(lambda *_: collections.append(depth))
gc.set_threshold(1)
while frame := frame.f_back:
    depth += 1
assert depth > 50 and not [at for at in collections if 5 < at < 50]  # in one, the frame could return
"""
LOOK_AND_LET_GO = """
import gc, threading, weakref
from nbddp.rank import frames

def step(look):
    activations = threading.Event()
    look()
    return weakref.ref(activations)

def from_another_thread():
    (thread := threading.Thread(target=frames.working_site)).start()
    thread.join()

gc.set_threshold(10**9)
for switch in (gc.enable, gc.disable):
    switch()
    assert step(frames.working_site)() is None and step(from_another_thread)() is None
"""


def test_looking_at_the_stack_keeps_none_of_its_variables_alive():
    subprocess.run([sys.executable, "-c", LOOK_AND_LET_GO], check=True, timeout=60)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="it collects only between bytecodes, which is safe")
@pytest.mark.parametrize(
    "script", [COLLECT_WHILE_READING_STACKS, WALK_ANOTHER_THREADS_STACK], ids=["deadlock", "crash"]
)
def test_reading_other_threads_stacks_is_safe_from_destructors(script):
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
