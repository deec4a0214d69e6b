"""Writing a run's metrics as TensorBoard events, a folder for each rank."""

import importlib.util
import os
import time
from typing import Any

from nbddp.errors import UsageError
from nbddp.protocol.rank import Points


def prepare_folder(folder: str | os.PathLike[str]) -> str:
    """In the notebook, so that even a run for the background is refused at once."""
    if not importlib.util.find_spec("tensorboard"):
        raise UsageError("--tensorboard needs the tensorboard package. Try %pip install tensorboard")
    path = os.path.abspath(os.path.expanduser(folder))
    try:
        os.makedirs(path, exist_ok=True)
        if not os.access(path, os.W_OK):
            raise PermissionError(0, "Permission denied")
    except OSError as error:
        raise UsageError(f"--tensorboard {folder}: {error.strerror}. Name a folder that you can write to.") from None
    return path


class EventFiles:
    """The supervisor writes them, so they grow while no notebook is attached."""

    def __init__(self, folder: str) -> None:
        self._folder = prepare_folder(folder)
        from tensorboard.compat.proto import event_pb2, summary_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._event, self._summary, self._open = event_pb2.Event, summary_pb2.Summary, EventFileWriter
        self._writers: dict[int, Any] = {}

    def write(self, rank: int, points: Points) -> None:
        if rank not in self._writers:
            self._writers[rank] = self._open(os.path.join(self._folder, f"rank{rank}"), 10_000, flush_secs=2)
        now = time.time()
        for name, part in points.parts():
            for step, value in zip(points.steps[part], points.values[part], strict=True):
                summary = self._summary(value=[self._summary.Value(tag=name, simple_value=value)])
                self._writers[rank].add_event(self._event(wall_time=now, step=step, summary=summary))

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()
