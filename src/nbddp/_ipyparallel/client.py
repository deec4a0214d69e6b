"""The supervisor's end."""

import os
from collections.abc import Callable
from typing import Any

import zmq

from nbddp._ipyparallel.shared import EVENTS_TOPIC, connection_file, signed, verified, without_debugpy
from nbddp.protocol import codec
from nbddp.protocol.rank import Batch, Command

with without_debugpy():
    import ipyparallel


class Client(ipyparallel.Client):  # type: ignore[misc]
    """The supervisor's end. It addresses engines by name, so it need not wait for the hub's heartbeats."""

    def __init__(self, folder: str, on_batch: Callable[[Batch], None]) -> None:
        self._folder, self._on_batch = folder, on_batch
        self._own_context = zmq.Context()
        super().__init__(
            connection_file(folder, "client"),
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
                self._mux_socket.send_multipart([name.encode(), *signed(self.session, frames)], copy=False)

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
        if frames[0].bytes != EVENTS_TOPIC:
            return
        try:
            batch = verified(self.session, frames[1:])
        except FileNotFoundError:  # a parcel has gone with its rank, or with the whole cluster
            return
        self._on_batch(batch)
