"""Everything that reaches into the notebook's kernel, and what differs between ipykernel 6 and 7.

A kernel handles widget messages between cells. ipykernel 7 receives them in a thread of its own, though, so we take
those for our controls there, and those with which a reloaded page finds its widgets. In ipykernel 6 they wait
for the cell to end.
"""

import threading
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from IPython.core.getipython import get_ipython

from nbddp import _python

_ours: set[str] = set()
_listening = False
_has_said_idle = threading.Event()
_AGAIN_S = 1.0
_WIDGETS_COMM = "jupyter.widget"
_PAGES_COMM = "jupyter.widget.control"
_ANSWERED = ("kernel_info_request", "comm_info_request", "comm_open", "comm_msg", "comm_close")


def _kernel() -> Any:
    return getattr(get_ipython(), "kernel", None)


def overlook_no_request() -> None:
    """ipykernel 7.0 to 7.3 reply past the stream that reads their socket, and so now and then take its wake-up call.

    The next cell then never starts (ipykernel's issue 1554). 7.4 replies through the stream, and has no such attribute.
    """
    manager = getattr(getattr(_kernel(), "shell_channel_thread", None), "manager", None)
    if manager and hasattr(manager, "_shell_socket"):
        manager._shell_socket = _kernel().shell_stream


def on_shutdown(callback: Callable[[], None]) -> Callable[[], None] | None:
    """In a kernel, ``callback`` runs as soon as that is told to restart or end, even during a cell, on another thread.

    Returns a function that takes it off again.
    """
    if not _kernel():
        return None
    shell: Any = get_ipython()

    def observer(change: Any) -> None:
        if change["new"]:
            callback()

    shell.observe(observer, "exit_now")
    return lambda: shell.unobserve(observer, "exit_now")


def is_hidden_request() -> bool:
    """Whether the code that runs is a front end's own. VS Code's is not silent, but is kept out of the history."""
    request = kernel.get_parent("shell").get("content", {}) if (kernel := _kernel()) else {}
    return bool(request.get("silent") or request.get("store_history") is False)


def hears_while_busy() -> bool:
    return bool(getattr(_kernel(), "shell_channel_thread", None)) and hasattr(_kernel(), "shell_channel_thread_main")


def hears_now() -> bool:
    """Whether a control would be answered at once. For any thread."""
    if hears_while_busy():
        return True
    stack = traceback.walk_stack(_python.main_frame())
    return not any(frame.f_code.co_name == "do_execute" for frame, _ in stack)


def hear_while_busy(comm_ids: Iterable[str]) -> None:
    """Until they are forgotten, these widgets are answered at once, and so is a page that has been reloaded."""
    global _listening
    _ours.update(comm_ids)
    if not _listening and hears_while_busy():
        _listening, kernel = True, _kernel()
        kernel.shell_stream.io_loop.add_callback(kernel.shell_stream.on_recv, lambda m: _receive(kernel, m), copy=False)


def forget(comm_ids: Iterable[str]) -> None:
    _ours.difference_update(comm_ids)


def say_busy_again() -> None:
    """Each of our answers ends in "idle", which the page believes. Only for the thread of a cell that is running."""
    if _has_said_idle.is_set():
        _has_said_idle.clear()
        _say(_kernel(), "busy", _kernel().get_parent("shell"))


def _receive(kernel: Any, frames: list[Any]) -> Any:
    try:
        sender, parts = kernel.session.feed_identities(frames, copy=False)
        message = kernel.session.deserialize(parts, content=False, copy=False) if _ours else {}
        if message.get("msg_type") in _ANSWERED:
            message["content"] = kernel.session.unpack(message["content"])
        answer = _answer_to(kernel, sender, message)
    except Exception:  # the kernel reports a bad message itself
        answer = None
    if answer is None:
        return kernel.shell_channel_thread_main(frames)
    # A page sends nothing more until the kernel has gone busy and idle over its last message.
    _say(kernel, "busy", message)
    try:
        answer()
    finally:
        _say_idle(kernel, message)
    if message["msg_type"] == "kernel_info_request":  # a new page may not be listening yet, and would wait for ever
        kernel.shell_stream.io_loop.call_later(_AGAIN_S, lambda: _say_idle(kernel, message) if _ours else None)
    return None


def _say_idle(kernel: Any, request: dict[str, Any]) -> None:
    _say(kernel, "idle", request)
    _has_said_idle.set()


def _answer_to(kernel: Any, sender: list[bytes], message: dict[str, Any]) -> Callable[[], object] | None:
    """A page that has been loaded asks what the kernel is, and then for its widgets, over a comm of its own.

    If it has not heard within 4 s, as on a slow machine, it asks for a list of them, and then for each.
    """
    kind, comms = message.get("msg_type"), kernel.comm_manager
    if kind == "kernel_info_request":
        reply = {"status": "ok", **kernel.kernel_info}
        return lambda: kernel.session.send(kernel.shell_stream, "kernel_info_reply", reply, message, sender)
    if kind == "comm_info_request" and message["content"].get("target_name") == _WIDGETS_COMM:
        own = [key for key, comm in comms.comms.copy().items() if comm.target_name == _WIDGETS_COMM]
        listed = {"status": "ok", "comms": {key: {"target_name": _WIDGETS_COMM} for key in own}}
        return lambda: kernel.session.send(kernel.shell_stream, "comm_info_reply", listed, message, sender)
    if kind == "comm_open" and message["content"]["target_name"] == _PAGES_COMM:
        return lambda: comms.comm_open(None, sender, message)
    comm = comms.comms.get(message["content"]["comm_id"]) if kind in ("comm_msg", "comm_close") else None
    if comm and comm.target_name == _WIDGETS_COMM and message["content"]["data"].get("method") == "request_state":
        return lambda: _send_state(kernel, comm, message)
    if comm is None or not (comm.comm_id in _ours or comm.target_name == _PAGES_COMM):
        return None
    if kind == "comm_close":
        return lambda: comms.comm_close(None, sender, message)
    return lambda: comm._msg_callback(message)  # not handle_msg, which would fire the running cell's pre_execute events


def _send_state(kernel: Any, comm: Any, request: dict[str, Any]) -> None:
    """The widget's own answer would name the running cell as its cause, and the page would not take it."""
    from ipywidgets.widgets.widget import _remove_buffers

    state, paths, buffers = _remove_buffers(comm._msg_callback.__self__.get_state())
    content = {"comm_id": comm.comm_id, "data": {"method": "update", "state": state, "buffer_paths": paths}}
    kernel.session.send(kernel.iopub_socket, "comm_msg", content, request, buffers=buffers)


def _say(kernel: Any, state: str, request: dict[str, Any]) -> None:
    kernel.session.send(kernel.iopub_socket, "status", {"execution_state": state}, request)
