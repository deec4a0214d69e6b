"""Everything that extends or reaches into ipyparallel: a lean controller, an engine and a client.

Commands travel to an engine on its shell channel and events come back on IOPub. They are signed pickles, since making
and parsing Jupyter's headers would cost more than running an empty cell does.
"""

import asyncio
import contextlib
import hmac
import itertools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import zmq
from traitlets.config import Config

from nbddp.protocol import codec
from nbddp.protocol.rank import Batch, Command


@contextlib.contextmanager
def _without_debugpy() -> Iterator[None]:
    """Jupyter's visual debugger costs more to import than all the rest, and in ipykernel 6 prints a warning."""
    hidden = [name for name in ("debugpy", "debugpy.server") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


with _without_debugpy():
    import ipykernel.debugger  # noqa: F401  (making a kernel would import it)
    import ipyparallel
    from ipyparallel.controller.app import IPController
    from ipyparallel.engine import app as engine_app
    from ipyparallel.engine.kernel import IPythonParallelKernel

_EVENTS_TOPIC = b"nbddp"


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


def _signed(session: Any, frames: codec.Frames) -> list[Any]:
    return [session.sign(frames[:1]), *frames]


def _verified(session: Any, frames: Sequence[zmq.Frame]) -> Any:
    signature, *rest = (frame.buffer for frame in frames)
    if not hmac.compare_digest(signature, session.sign(rest[:1])):
        raise ValueError("A message did not bear this cluster's signature.")
    return codec.decode(rest)


class _Unconfigured:
    """Keeps an application from reading configuration files."""

    def load_config_file(self, *args: Any, **kwargs: Any) -> None:
        """Not even the machine's or the environment's, where a hosted notebook names its kernel and extensions."""


class _Controller(_Unconfigured, IPController):  # type: ignore[misc]
    """ipyparallel's controller, cut down to passing messages."""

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
        self.hub.resubmit.close(linger=0)  # it would dial the task scheduler for ever, and there is none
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
    config.HeartMonitor.period = 60_000  # ms. Nothing depends on the beats, and an idle cluster does little else
    controller = _Controller.instance(config=config)
    controller.initialize([])
    controller.start()


class _Kernel(IPythonParallelKernel):  # type: ignore[misc]
    """A rank's kernel. It only holds the shell."""

    def _publish_status(self, *args: Any, **kwargs: Any) -> None:
        """Nobody listens for busy and idle."""

    def start(self) -> None:
        super().start()
        self.shell_stream.stop_on_recv()  # commands wait for Engine.serve


class _KernelApp(engine_app.IPKernelApp):  # type: ignore[misc]
    """Sets that shell up."""

    def init_code(self) -> None:
        """A script runs no start-up file, neither IPython's nor PYTHONSTARTUP."""
        self.shell.user_ns_hidden.update(self.shell.user_ns)


class _EngineApp(_Unconfigured, engine_app.IPEngine):  # type: ignore[misc]
    """Registers with the controller, and otherwise leaves the process as a script's."""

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
        engine_app.Kernel, engine_app.IPKernelApp = _Kernel, _KernelApp
        path = list(sys.path)
        self._loop = asyncio.new_event_loop()  # it runs only to register
        asyncio.set_event_loop(self._loop)
        self._app = _EngineApp.instance(config=config, ident=name)
        self._app.initialize([])
        self._loop.run_until_complete(self._app.register())
        # There is no task scheduler, and ZeroMQ would dial it ten times a second for ever.
        self._app.shell_socket.disconnect("{interface}:{task}".format_map(self._app.connection_info))
        asyncio.set_event_loop(asyncio.new_event_loop())
        sys.path[:] = path
        self.shell = self._app.kernel.shell
        self._name, self._parcels = name, codec.Parcels(folder, are_passed_on=True)
        # The kernel's own IOPub socket belongs to a thread, which would have to be woken for each batch.
        self._events = self._app.shell_socket.context.socket(zmq.PUB)
        self._events.setsockopt(zmq.SNDHWM, 0)
        self._events.connect("{interface}:{iopub}".format_map(self._app.connection_info))

    def serve(self, on_command: Callable[[Command], None]) -> None:
        def listen() -> None:
            while True:
                try:  # the first two frames are the addresses of the controller and the client
                    on_command(_verified(self._app.session, self._app.shell_socket.recv_multipart(copy=False)[2:]))
                except zmq.ContextTerminated:
                    return
                except Exception:
                    traceback.print_exc()

        threading.Thread(target=listen, name="nbddp-commands", daemon=True).start()

    def send(self, batch: Batch) -> None:
        """For one thread at a time."""
        frames = _signed(self._app.session, codec.encode(batch, self._parcels, self._name))
        self._events.send_multipart([_EVENTS_TOPIC, *frames], copy=False)


class Client(ipyparallel.Client):  # type: ignore[misc]
    """The supervisor's end. It addresses engines by name, so it need not wait for the hub's heartbeats."""

    def __init__(self, folder: str, on_batch: Callable[[Batch], None]) -> None:
        self._folder, self._on_batch = folder, on_batch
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
        encoded = codec.encode_for_each(command, codec.Parcels(self._folder), names)

        def send_each() -> None:
            for name, frames in zip(names, encoded, strict=True):
                self._mux_socket.send_multipart([name.encode(), *_signed(self.session, frames)], copy=False)

        self._io_loop.add_callback(send_each)

    def disconnect(self) -> None:
        self.close(linger=0)
        self._own_context.destroy(linger=0)

    def _connect(self, *args: Any) -> None:
        self._own_context.setsockopt(zmq.LINGER, 0)
        self._own_context.setsockopt(zmq.SNDHWM, 0)  # so a send never blocks
        super()._connect(*args)

    def _start_io_thread(self) -> None:
        self._task_socket.disconnect(self._config["task"])  # as the engines do
        super()._start_io_thread()

    def _dispatch_iopub(self, frames: list[zmq.Frame]) -> None:
        if frames[0].bytes != _EVENTS_TOPIC:
            return
        try:
            batch = _verified(self.session, frames[1:])
        except FileNotFoundError:  # a parcel has gone with its rank, or with the whole cluster
            return
        self._on_batch(batch)
