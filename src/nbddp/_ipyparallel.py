"""Everything that extends or reaches into ipyparallel: a lean controller, an engine and a client.

Commands travel to an engine on its shell channel and events come back on IOPub, as two message types of our own.
"""

import asyncio
import contextlib
import itertools
import os
import pickle
import sys
import threading
from collections.abc import Callable
from typing import Any

import ipyparallel
import zmq
from ipyparallel.controller.app import IPController
from ipyparallel.engine import app as engine_app
from ipyparallel.engine.kernel import IPythonParallelKernel
from traitlets.config import Config

from nbddp.protocol import Batch, Command

_COMMAND, _EVENTS = "nbddp_command", "nbddp_events"


def _connection_file(folder: str, role: str) -> str:
    return f"{folder}/profile/security/ipcontroller-{role}.json"


def controller_is_up(folder: str) -> bool:
    # The engines' file is written after the client's, and made private once it is whole.
    with contextlib.suppress(FileNotFoundError), open(_connection_file(folder, "engine")) as file:
        return file.read().endswith("}")
    return False


def _config(folder: str) -> Config:
    config = Config()
    # A profile of the cluster's own: the user's is neither read nor written.
    config.ProfileDir.location = f"{folder}/profile"
    config.BaseIPythonApplication.ipython_dir = folder
    config.Application.log_level = "ERROR"
    # Remembering every signature guards against replay, which a private socket rules out, and grows for ever.
    config.Session.digest_history_size = 0
    return config


def _encode(record: object) -> list[Any]:
    buffers: list[pickle.PickleBuffer] = []
    data = pickle.dumps(record, protocol=5, buffer_callback=buffers.append)
    return [data, *(buffer.raw() for buffer in buffers)]


def _decode(message: dict[str, Any]) -> Any:
    data, *buffers = message["buffers"]
    return pickle.loads(data, buffers=buffers)


class _Controller(IPController):  # type: ignore[misc]
    heartmonitor_process: Any
    _socket_numbers = itertools.count(1)

    def next_port(self, pool_name: str = "common") -> int:
        # These only name Unix sockets. The stock method would bind each on every interface to see if it is free.
        return next(self._socket_numbers)

    def construct_url(self, kind: str, channel: str, index: Any = None) -> str:
        # The stock controller binds "path-N" where its peers dial "path:N".
        return ":".join(super().construct_url(kind, channel, index).rsplit("-", 1))

    def init_hub(self) -> None:
        super().init_hub()
        # The hub would parse and remember every message, for a task database that nobody reads.
        self.hub.monitor.setsockopt(zmq.UNSUBSCRIBE, b"")
        self.hub.monitor.setsockopt(zmq.SUBSCRIBE, b"heartmonitor")
        process = self.heartmonitor_process
        self.heartmonitor_process = threading.Thread(target=process._target, kwargs=process._kwargs, daemon=True)


def run_controller(folder: str) -> None:
    """Serve as the controller, in one process, on Unix sockets in ``folder``."""
    config = _config(folder)
    config.IPController.update(
        transport="ipc", ip=f"{folder}/s", location="localhost", use_threads=True, db_class="NoDB"
    )
    config.IPController.broadcast_scheduler_depth = 0
    config.TaskScheduler.scheme_name = "none"
    # The launcher sees a death at once. A rank that is only silent, in a debugger say, must never be dropped.
    config.HeartMonitor.max_heartmonitor_misses = sys.maxsize
    controller = _Controller.instance(config=config)
    controller.initialize([])
    controller.start()


class _Kernel(IPythonParallelKernel):  # type: ignore[misc]
    def _publish_status(self, *args: Any, **kwargs: Any) -> None:
        """Nobody listens for busy and idle, which would triple the traffic."""

    def pre_handler_hook(self) -> None:
        """The stock hooks swap SIGINT's handler, which belongs to the main thread."""

    post_handler_hook = pre_handler_hook


class _EngineApp(engine_app.IPEngine):  # type: ignore[misc]
    def init_signal(self) -> None:
        """SIGTERM keeps its default action, as under torchrun."""

    def init_crash_handler(self) -> None:
        """An uncaught error is an ordinary traceback on stderr."""

    def redirect_output(self, iopub_socket: Any) -> None:
        """The rank captures its own output, from the descriptors up."""


class Engine:
    """An ipyparallel engine that serves its channels from a background thread.

    That leaves the main thread to the user's code, with no event loop running in it, as in a script. It also
    means that a command is heard at once, whatever that code is doing.
    """

    def __init__(self, folder: str, name: str, shell_class: type) -> None:
        config = _config(folder)
        config.IPEngine.update(url_file=_connection_file(folder, "engine"), enable_nanny=False, max_heartbeat_misses=0)
        config.HistoryManager.enabled = False
        _Kernel.shell_class.default_value = shell_class  # it is not configurable
        engine_app.Kernel = _Kernel
        path = list(sys.path)
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        self._app = _EngineApp.instance(config=config, ident=name)
        self._app.initialize([])
        self._loop.run_until_complete(self._app.register())
        asyncio.set_event_loop(asyncio.new_event_loop())
        sys.path[:] = path
        self.shell = self._app.kernel.shell

    def serve(self, on_command: Callable[[Command], None]) -> None:
        self._app.kernel.shell_handlers[_COMMAND] = lambda _stream, _ids, message: on_command(_decode(message))
        threading.Thread(target=self._loop.run_forever, name="nbddp-commands", daemon=True).start()

    def send(self, batch: Batch) -> None:
        self._app.session.send(self._app.kernel.iopub_socket, _EVENTS, buffers=_encode(batch), ident=b"nbddp")


class Client(ipyparallel.Client):  # type: ignore[misc]
    """The notebook's end. It addresses engines by name, so it need not wait for the hub's heartbeats."""

    def __init__(self, folder: str, on_batch: Callable[[Batch], None]) -> None:
        self._on_batch = on_batch
        self._own_context = zmq.Context()
        super().__init__(
            _connection_file(folder, "client"),
            context=self._own_context,
            ipython_dir=folder,
            profile_dir=os.path.join(folder, "profile"),
            digest_history_size=0,
        )

    def activate(self, *args: Any, **kwargs: Any) -> None:
        """Leave ``%px`` to the user's own ipyparallel clients."""

    def send(self, names: list[str], command: Command) -> None:
        buffers = _encode(command)

        def send_each() -> None:
            for name in names:
                self.session.send(self._mux_stream, _COMMAND, buffers=buffers, ident=name.encode())

        self._io_loop.add_callback(send_each)

    def disconnect(self) -> None:
        self.close(linger=0)
        self._own_context.destroy(linger=0)

    def _connect(self, *args: Any) -> None:
        self._own_context.setsockopt(zmq.LINGER, 0)
        super()._connect(*args)

    def _dispatch_iopub(self, frames: list[zmq.Frame]) -> None:
        message = self.session.deserialize(self.session.feed_identities(frames, copy=False)[1], copy=False)
        if message["header"]["msg_type"] == _EVENTS:
            self._on_batch(_decode(message))
