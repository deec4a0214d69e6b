"""A rank's end."""

import asyncio
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import zmq

from nbddp._ipyparallel.shared import (
    EVENTS_TOPIC,
    Unconfigured,
    connection_file,
    private_config,
    signed,
    verified,
    without_debugpy,
)
from nbddp.protocol import codec
from nbddp.protocol.rank import Batch, Command

with without_debugpy():
    import ipykernel.debugger  # noqa: F401  (making a kernel would import it)
    from ipyparallel.engine import app as engine_app
    from ipyparallel.engine.kernel import IPythonParallelKernel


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


class _EngineApp(Unconfigured, engine_app.IPEngine):  # type: ignore[misc]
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
        config = private_config(folder)
        config.IPEngine.update(url_file=connection_file(folder, "engine"), enable_nanny=False, max_heartbeat_misses=0)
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
                    on_command(verified(self._app.session, self._app.shell_socket.recv_multipart(copy=False)[2:]))
                except zmq.ContextTerminated:
                    return
                except Exception:
                    traceback.print_exc()

        threading.Thread(target=listen, name="nbddp-commands", daemon=True).start()

    def send(self, batch: Batch) -> None:
        """For one thread at a time."""
        frames = signed(self._app.session, codec.encode(batch, self._parcels, self._name))
        self._events.send_multipart([EVENTS_TOPIC, *frames], copy=False)
