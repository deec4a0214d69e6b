"""The trackers, behind one interface. Each imports its library when it is made."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

from nbddp.results.trackers.rows import Row

Ending = Literal["finished", "stopped", "failed"]
MOST_ROWS = 100
"""In one write. A row has up to nine values, and MLflow takes a thousand."""


class Tracker(Protocol):
    """One tracked run. Any method may be slow or raise, and a write that raises is tried again."""

    where: str
    """Where the user finds it, unless they have said so themselves."""

    def write(self, rows: Sequence[Row]) -> None: ...

    def flush(self) -> None:
        """Nothing further is waiting just now."""

    def close(self, ending: Ending) -> None: ...


class TensorBoard:
    """A folder of events for each rank, which TensorBoard overlays. It has a resumed job's past already."""

    where = ""

    def __init__(self, folder: str, name: str | None, ranks: int) -> None:
        from tensorboard.compat.proto import event_pb2, summary_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._folder, self._open = folder, EventFileWriter
        self._event, self._summary = event_pb2.Event, summary_pb2.Summary
        self._writers: dict[int, Any] = {}

    def write(self, rows: Sequence[Row]) -> None:
        for row in rows:
            for rank, value in () if row.is_part or row.is_past else row.by_rank.items():
                if rank not in self._writers:
                    self._writers[rank] = self._open(os.path.join(self._folder, f"rank{rank}"), 10_000)
                summary = self._summary(value=[self._summary.Value(tag=row.name, simple_value=value)])
                self._writers[rank].add_event(self._event(wall_time=row.time_s, step=row.step, summary=summary))

    def flush(self) -> None:
        for writer in self._writers.values():
            writer.flush()

    def close(self, ending: Ending) -> None:
        for writer in self._writers.values():
            writer.close()


class WeightsAndBiases:
    """Its own step may never go back, and is shared by all metrics. So ours is a metric, which charts are drawn by."""

    _STEP = "nbddp/step"

    def __init__(self, project: str, name: str | None, ranks: int) -> None:
        import wandb

        team, _, project = project.rpartition("/")
        # This process is not the training's, so its output, code and load would mislead.
        settings = wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True, save_code=False)
        self._run = wandb.init(team or None, project, name=name, config={"ranks": ranks}, settings=settings)
        self._run.define_metric("*", step_metric=self._STEP)
        self.where = os.path.dirname(self._run.dir) if self._run.offline else self._run.url or ""

    def write(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._run.log({**row.values(), self._STEP: row.step})

    def flush(self) -> None:
        pass

    def close(self, ending: Ending) -> None:
        self._run.finish(exit_code=int(ending == "failed"))


class MLflow:
    """A key may have only some characters there, so the others become underscores."""

    def __init__(self, experiment: str, name: str | None, ranks: int) -> None:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # its own seven take minutes, and say nothing
        import mlflow

        self._client, self._metric = mlflow.MlflowClient(), mlflow.entities.Metric
        known = self._client.get_experiment_by_name(experiment)
        experiment_id = known.experiment_id if known else self._client.create_experiment(experiment)
        info = self._client.create_run(experiment_id, run_name=name, tags={"ranks": ranks}).info
        self._id, self.where = info.run_id, f"the experiment {experiment}, as {info.run_name}"
        self._keys: dict[str, str] = {}

    def write(self, rows: Sequence[Row]) -> None:
        metrics = [
            self._metric(self._key(name), value, int(row.time_s * 1000), row.step)
            for row in rows
            for name, value in row.values().items()
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def flush(self) -> None:
        pass

    def close(self, ending: Ending) -> None:
        self._client.set_terminated(self._id, "KILLED" if ending == "stopped" else ending.upper())

    def _key(self, name: str) -> str:
        if name not in self._keys:
            parts = re.sub(r"[^\w/. -]", "_", name)[-240:].split("/")
            key = "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)
            self._keys[name] = f"{key} {len(self._keys)}" if key in self._keys.values() else key
        return self._keys[name]


TRACKERS: dict[str, Callable[[str, str | None, int], Tracker]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "mlflow": MLflow,
}
