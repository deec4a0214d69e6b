"""Hearing the dashboard's controls while a cell runs.

A kernel handles widget messages between cells. ipykernel 7 receives them in a thread of its own, though, so we take
those for our controls there. On other kernels the controls work in background runs only.
"""

from collections.abc import Iterable
from typing import Any

from IPython.core.getipython import get_ipython

_ours: set[str] = set()
_listening = False


def hear_while_busy(comm_ids: Iterable[str]) -> None:
    global _listening
    _ours.update(comm_ids)
    kernel: Any = getattr(get_ipython(), "kernel", None)
    if (
        not _listening
        and getattr(kernel, "shell_channel_thread", None)
        and hasattr(kernel, "shell_channel_thread_main")
    ):
        _listening = True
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
