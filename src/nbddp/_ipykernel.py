"""Everything that reaches into the notebook's kernel, and what differs between ipykernel 6 and 7.

A kernel handles widget messages between cells. ipykernel 7 receives them in a thread of its own, though, so we take
those for our controls there. In ipykernel 6 they wait for the cell to end.
"""

import traceback
from collections.abc import Callable, Iterable
from typing import Any

from IPython.core.getipython import get_ipython

from nbddp import _python

_ours: set[str] = set()
_listening = False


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
    global _listening
    _ours.update(comm_ids)
    if not _listening and hears_while_busy():
        _listening, kernel = True, _kernel()
        kernel.shell_stream.io_loop.add_callback(kernel.shell_stream.on_recv, lambda m: _receive(kernel, m), copy=False)


def forget(comm_ids: Iterable[str]) -> None:
    _ours.difference_update(comm_ids)


def _receive(kernel: Any, frames: list[Any]) -> Any:
    message = _message_for_us(kernel.session, frames) if _ours else None
    if message is None:
        return kernel.shell_channel_thread_main(frames)
    # A widget sends nothing more until the kernel has gone busy and idle over its last message.
    kernel.session.send(kernel.iopub_socket, "status", {"execution_state": "busy"}, message)
    try:
        if comm := kernel.comm_manager.get_comm(message["content"]["comm_id"]):
            comm._msg_callback(message)  # not handle_msg, which would fire the running cell's pre_execute events
    finally:
        kernel.session.send(kernel.iopub_socket, "status", {"execution_state": "idle"}, message)
    return None


def _message_for_us(session: Any, frames: list[Any]) -> dict[str, Any] | None:
    try:
        parts = session.feed_identities(frames, copy=False)[1]
        message: dict[str, Any] = session.deserialize(parts, content=False, copy=False)
        if message["msg_type"] != "comm_msg":
            return None
        message["content"] = session.unpack(message["content"])
    except Exception:  # the kernel reports a bad message itself
        return None
    return message if message["content"].get("comm_id") in _ours else None
