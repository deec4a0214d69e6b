"""A job's curves: in its folder, in the live chart and in TensorBoard. Only rank 0 keeps them."""

import json
import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbddp.errors import CheckpointError, UsageError
from nbddp.protocol.rank import Redrawn
from nbddp.train import sink
from nbddp.train.checkpoint import storage
from nbddp.train.job.folder import HISTORY
from nbddp.train.logging import log
from nbddp.wording import count

_FORMAT = 1


@dataclass(frozen=True)
class HistoryRow:
    """The values that a job recorded at one step, which make one line of its history file."""

    step: int
    epoch: int | None
    """Set in the row that ends an epoch."""
    values: dict[str, float]

    def line(self) -> bytes:
        values = {name: value if math.isfinite(value) else str(value) for name, value in self.values.items()}
        return json.dumps({"step": self.step, "epoch": self.epoch, "values": values}).encode() + b"\n"


def read(folder: Path) -> list[HistoryRow]:
    try:
        lines = (folder / HISTORY).read_bytes().split(b"\n")[:-1]  # a kill may have cut the last one short
    except FileNotFoundError:
        return []
    rows, damaged = [], []
    for number, line in enumerate(lines, 1):
        try:
            fields = json.loads(line)
            if number > 1 or type(fields.get("format")) is not int:
                rows.append(_row_of(fields))
            elif fields["format"] != _FORMAT:
                raise CheckpointError(
                    f"{folder / HISTORY} has format {fields['format']}, not {_FORMAT}. Upgrade nbddp."
                )
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            damaged += [number] if line.strip() else []
    if damaged:
        lost = f"{count(len(damaged), 'line')} of {folder / HISTORY}, from line {damaged[0]:,} on"
        print(f"The charts leave out {lost}, which cannot be read. The checkpoints are not affected.", file=sys.stderr)
    return rows


def _row_of(fields: Any) -> HistoryRow:
    step, epoch = fields["step"], fields["epoch"]
    if not all(type(number) is int and 0 <= number < 2**53 for number in (step, 0 if epoch is None else epoch)):
        raise ValueError
    return HistoryRow(step, epoch, {name: float(value) for name, value in fields["values"].items()})


def summary_writer() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter  # type: ignore[attr-defined,unused-ignore]
    except ImportError:
        raise UsageError("Job(tensorboard=True) needs TensorBoard. Install it with: pip install tensorboard") from None
    return SummaryWriter


class History:
    """Writes a job's rows to its history file, the live chart and TensorBoard, for ``Loop``.

    Opening it drops what came after this step and epoch, which is about to be done again, and shows the rest.
    """

    def __init__(self, folder: Path, start: Redrawn, epoch: int, tensorboard: bool) -> None:
        self._start, step = start, start.step
        rows = [row for row in (read(folder) if step else []) if row.step <= step and (row.epoch or 0) <= epoch]
        header = json.dumps({"format": _FORMAT}).encode() + b"\n"
        storage.replace_file(folder / HISTORY, lambda file: file.writelines([header, *(row.line() for row in rows)]))
        self.epochs = [row for row in rows if row.epoch is not None]
        self._path = (folder / HISTORY).absolute()
        self._unwritten: list[HistoryRow] = []
        self._shown: set[str] = set()
        self._board = (
            summary_writer()(str(self._path.with_name("tensorboard")), purge_step=step + 1) if tensorboard else None
        )
        for row in rows:
            self._show(row)

    def add(self, row: HistoryRow) -> None:
        self._unwritten.append(row)
        self._show(row)
        if row.epoch is not None:
            self.epochs.append(row)
        for name, value in row.values.items() if self._board else ():
            self._board.add_scalar(name, value, row.step)  # type: ignore[union-attr]

    def flush(self) -> None:
        """Called before each checkpoint, so the file reaches at least as far as any of them."""
        with open(self._path, "ab") as file:
            file.writelines(row.line() for row in self._unwritten)
            file.flush()
            os.fsync(file.fileno())
        self._unwritten.clear()
        if self._board:
            self._board.flush()

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _show(self, row: HistoryRow) -> None:
        for name in row.values.keys() - self._shown:
            self._shown.add(name)
            # An earlier start or resume in this cell has drawn some of the same steps.
            sink.current.redraw(name, self._start)
        log(row.values, step=row.step)
