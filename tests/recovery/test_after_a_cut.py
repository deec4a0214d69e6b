"""What gloo's threads do once their connections are cut: they may lag behind, or spin."""

import hashlib
import itertools
import select
import socket
import sys
import threading
from pathlib import Path

import pytest

from nbddp.rank.collectives import patience, sockets
from support import wait_until

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def seconds_until_lost(monkeypatch, threads_at):
    polls = itertools.count()
    monkeypatch.setattr(patience, "gloos_runnable_threads", lambda: threads_at(next(polls) / 100))
    waiting = patience.Patience()
    return next(poll for poll in itertools.count(1) if waiting.has_run_out(0.01)) / 100


@pytest.mark.parametrize(
    ("threads_at", "expected_s"),
    [
        pytest.param(lambda now: [], 0.4, id="asleep"),
        pytest.param(lambda now: [("loop", 7 + now)], 0.49, id="spinning"),
        pytest.param(lambda now: [("worker", 7)] * (now < 2), 2.2, id="with no core for 2 s"),
        pytest.param(lambda now: [("loop", now), ("worker", 7)], 4, id="with no core for ever"),
    ],
)
def test_an_operation_is_not_given_up_while_a_thread_waits_for_its_turn(monkeypatch, threads_at, expected_s):
    assert seconds_until_lost(monkeypatch, threads_at) == pytest.approx(expected_s, abs=0.02)


@on_linux
def test_a_thread_of_gloos_is_seen_with_its_cpu_time_until_it_sleeps():
    rest, end = threading.Event(), threading.Event()

    def work():
        Path(f"/proc/self/task/{threading.get_native_id()}/comm").write_text("gloo (a) R")
        while not rest.is_set():
            hashlib.pbkdf2_hmac("sha256", b"", b"", 100_000)  # which lets go of the GIL
        end.wait()

    def cpu_s():
        return dict(patience.gloos_runnable_threads()).get(str(thread.native_id))

    thread = threading.Thread(target=work)
    thread.start()
    try:
        wait_until(lambda: (cpu_s() or 0) > 0.05)
        rest.set()
        wait_until(lambda: cpu_s() is None)
    finally:
        rest.set()
        end.set()
        thread.join()


@on_linux
def test_a_cut_connection_stops_waking_its_event_loop_and_no_other_does():
    with socket.create_server(("127.0.0.1", 0)) as server:
        ours, other = socket.create_connection(server.getsockname()), server.accept()[0]
    with ours, other, select.epoll() as loop:
        group = [each for each in sockets.connections() if each.descriptor == ours.fileno()]
        for end in (ours, other):
            loop.register(end, select.EPOLLIN)
        sockets.cut(group)
        wait_until(lambda: len(loop.poll(0)) == 2)
        sockets.stop_spinning(group)
        assert set(dict(loop.poll(0))) == {ours.fileno(), other.fileno()}
        assert set(dict(loop.poll(0))) == {other.fileno()}
        loop.unregister(ours)  # as gloo will, and it ends the process if that fails
