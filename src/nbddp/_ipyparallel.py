"""Everything that extends or reaches into ipyparallel: a lean controller, an engine and a client.

Commands travel to an engine on its shell channel and events come back on IOPub. They are signed pickles, since making
and parsing Jupyter's headers would cost more than running an empty cell does.
"""

import asyncio
import contextlib
import hmac
import itertools
import mmap
import os
import pickle
import secrets
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import zmq
from traitlets.config import Config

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
_PARCEL_BYTES = 4_000_000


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


class _Parcel(NamedTuple):
    """A large record, left in a file. Through the sockets, the controller would hold a copy for each receiver."""

    path: str
    sizes: list[int]
    """Of the pickle, and then of each buffer."""

    def collect(self) -> Any:
        """The record's buffers are read-only views of the file, which lasts as long as they do."""
        with open(self.path, "rb") as file:
            os.unlink(self.path)
            whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        edges = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        data, *buffers = (whole[start:end] for start, end in edges)
        return pickle.loads(data, buffers=buffers)


class _Codec:
    """Records to frames and back, between processes that share ``folder``."""

    def __init__(self, folder: str, session: Any) -> None:
        self._folder, self._sign = folder, session.sign

    def encode(self, record: object, receivers: int) -> list[list[Any]]:
        """The frames for each receiver."""
        chunks: list[Any] = []  # large bytes objects land here as they are, uncopied
        found: list[pickle.PickleBuffer] = []
        pickle.Pickler(SimpleNamespace(write=chunks.append), 5, buffer_callback=found.append).dump(record)
        buffers = [buffer.raw() for buffer in found]
        sizes = [sum(map(len, chunks)), *map(len, buffers)]
        if receivers and sum(sizes) >= _PARCEL_BYTES:
            paths = [f"{self._folder}/parcel-{secrets.token_hex(8)}" for _ in range(receivers)]
            if _deposit([*chunks, *buffers], paths):
                return [self._signed(pickle.dumps(_Parcel(path, sizes))) for path in paths]
        return [[*self._signed(b"".join(chunks)), *buffers]] * receivers

    def decode(self, frames: Sequence[zmq.Frame]) -> Any:
        signature, data, *buffers = (frame.buffer for frame in frames)
        if not hmac.compare_digest(signature, self._sign([data])):
            raise ValueError("A message did not bear this cluster's signature.")
        record = pickle.loads(data, buffers=buffers)
        return record.collect() if isinstance(record, _Parcel) else record

    def _signed(self, data: bytes) -> list[Any]:
        return [self._sign([data]), data]


def _deposit(parts: Sequence[Any], paths: Sequence[str]) -> bool:
    """Write one file under all these names. Returns false, and leaves none, on a disk that is full or has no links."""
    try:
        with open(paths[0], "wb") as file:
            file.writelines(parts)
        for path in paths[1:]:
            os.link(paths[0], path)
    except OSError:
        for path in paths:
            with contextlib.suppress(OSError):
                os.unlink(path)
        return False
    return True


class _Unconfigured:
    def load_config_file(self, *args: Any, **kwargs: Any) -> None:
        """Not even the machine's or the environment's, where a hosted notebook names its kernel and extensions."""


class _Controller(_Unconfigured, IPController):  # type: ignore[misc]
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
    def _publish_status(self, *args: Any, **kwargs: Any) -> None:
        """Nobody listens for busy and idle."""

    def start(self) -> None:
        super().start()
        self.shell_stream.stop_on_recv()  # commands wait for Engine.serve


class _KernelApp(engine_app.IPKernelApp):  # type: ignore[misc]
    def init_code(self) -> None:
        """A script runs no start-up file, neither IPython's nor PYTHONSTARTUP."""
        self.shell.user_ns_hidden.update(self.shell.user_ns)


class _EngineApp(_Unconfigured, engine_app.IPEngine):  # type: ignore[misc]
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
        self._codec = _Codec(folder, self._app.session)
        # The kernel's own IOPub socket belongs to a thread, which would have to be woken for each batch.
        self._events = self._app.shell_socket.context.socket(zmq.PUB)
        self._events.setsockopt(zmq.SNDHWM, 0)
        self._events.connect("{interface}:{iopub}".format_map(self._app.connection_info))

    def serve(self, on_command: Callable[[Command], None]) -> None:
        def listen() -> None:
            while True:
                try:  # the first two frames are the addresses of the controller and the client
                    on_command(self._codec.decode(self._app.shell_socket.recv_multipart(copy=False)[2:]))
                except zmq.ContextTerminated:
                    return
                except Exception:
                    traceback.print_exc()

        threading.Thread(target=listen, name="nbddp-commands", daemon=True).start()

    def send(self, batch: Batch) -> None:
        """For one thread at a time."""
        (frames,) = self._codec.encode(batch, receivers=1)
        self._events.send_multipart([_EVENTS_TOPIC, *frames], copy=False)


class Client(ipyparallel.Client):  # type: ignore[misc]
    """The notebook's end. It addresses engines by name, so it need not wait for the hub's heartbeats."""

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
        encoded = self._codec.encode(command, len(names))

        def send_each() -> None:
            for name, frames in zip(names, encoded, strict=True):
                self._mux_socket.send_multipart([name.encode(), *frames], copy=False)

        self._io_loop.add_callback(send_each)

    def disconnect(self) -> None:
        self.close(linger=0)
        self._own_context.destroy(linger=0)

    def _connect(self, *args: Any) -> None:
        self._own_context.setsockopt(zmq.LINGER, 0)
        self._own_context.setsockopt(zmq.SNDHWM, 0)  # so a send never blocks
        self._codec = _Codec(self._folder, self.session)
        super()._connect(*args)

    def _start_io_thread(self) -> None:
        self._task_socket.disconnect(self._config["task"])  # as the engines do
        super()._start_io_thread()

    def _dispatch_iopub(self, frames: list[zmq.Frame]) -> None:
        if frames[0].bytes != _EVENTS_TOPIC:
            return
        try:
            batch = self._codec.decode(frames[1:])
        except FileNotFoundError:  # a parcel has gone with the folder: the cluster has ended
            return
        self._on_batch(batch)
