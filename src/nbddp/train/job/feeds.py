"""A job's training data, step by step: from an ``nbddp.loader``, or from any other loader."""

import contextlib
import dataclasses
import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from nbddp.errors import UsageError
from nbddp.train import coordination, randomness
from nbddp.train.data import Place, TrainingLoader
from nbddp.train.world import own_rank, world_size
from nbddp.wording import name_ranks

is_lending = False
"""Whether ranks run the same batch in this step on purpose, for the check of ``same-data``."""


@dataclass(frozen=True)
class Portion:
    """The batches of one step."""

    batches: Iterator[Any]
    sizes: Sequence[int]
    """0 for another rank's batch, which is run only to keep that rank company."""
    samples: int
    """Of all ranks together."""
    done: float | None
    """The part of the epoch that is over after it, if that is known."""
    is_surely_last: bool = False


class OwnFeed:
    """An ``nbddp.loader`` knows its place, and gives all ranks batches of the same sizes."""

    def __init__(self, batches: TrainingLoader, accumulate: int) -> None:
        self.state = self._batches = batches
        """What checkpoints save."""
        self._accumulate = accumulate

    def steps_per_epoch(self) -> int | None:
        return -(-len(self._batches) // self._accumulate)

    def begin(self) -> None:
        self._batches.go_to(Place(0))

    def restarts_epoch(self) -> str:
        return ""

    def before_save(self, epoch: int, is_within: bool, has_no_batch_left: bool) -> None:
        if has_no_batch_left:
            self._batches.go_to(Place(epoch, len(self._batches.sampler.dataset)))

    def portions(self, epoch: int) -> Generator[Portion]:
        sizes, each = self._batches.coming_sizes(), self._accumulate
        steps, whole = [sizes[start : start + each] for start in range(0, len(sizes), each)], self.steps_per_epoch()
        batches: Any = iter(self._batches)
        with contextlib.closing(batches):  # a traceback would keep its workers alive
            for left, own in zip(reversed(range(len(steps))), steps, strict=True):
                yield Portion(batches, own, sum(own) * world_size(), 1 - left / (whole or 1), not left)
            next(batches, None)  # so that the loader sees its epoch end

    def end_epoch(self) -> None:
        pass

    def close(self) -> None:
        pass


class ForeignFeed:
    """Any other loader. The ranks compare notes before each step, since they may run out at different times.

    Its state is the loader's own if that has one, and is always taken from an epoch that has been begun. Making an
    iterator draws random numbers, and torchdata's would make two from the state of an epoch that has ended.
    """

    def __init__(self, batches: Any, accumulate: int) -> None:
        self.state, self._batches, self._accumulate = self, batches, accumulate
        self._is_stateful = hasattr(batches, "state_dict") and hasattr(batches, "load_state_dict")
        self._is_stateful &= bool(getattr(batches, "use_stateful_dataloader", True))  # Accelerate's has them either way
        self._has_told = self._has_loaded = False
        self._epoch = 0
        self.begin()

    def steps_per_epoch(self) -> int | None:
        with contextlib.suppress(TypeError):  # a DataLoader has a length only if its dataset has
            return -(-len(self._batches) // self._accumulate)
        return None

    def begin(self) -> None:
        self._iterator: Iterator[Any] | None = None
        self._steps, self._has_run_out, self._restarts = 0, False, ""
        self._saved: Any = None

    def restarts_epoch(self) -> str:
        """Why, if it does after the state that was loaded."""
        return self._restarts

    def before_save(self, epoch: int, is_within: bool, has_no_batch_left: bool) -> None:
        self._epoch, self._has_run_out = epoch, self._has_run_out or has_no_batch_left
        if self._is_stateful and not is_within:
            self._open(epoch)

    def state_dict(self) -> dict[str, Any]:
        own = self._saved if self._iterator is None else self._is_stateful and self._batches.state_dict()
        as_own_loaders = {} if self._steps else dataclasses.asdict(Place(self._epoch))  # so that one can take over
        return as_own_loaders | {
            "ranks": world_size(),
            "steps": self._steps,
            "has_run_out": self._has_run_out,
            "loader": own or None,
            "generators": [generator.get_state() for generator in self._generators()],
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.begin()
        if saved.get("ranks") != world_size():
            self._restarts = (
                "The data was shared out in another way" if saved.get("steps", saved.get("samples")) else ""
            )
            return
        for generator, state in zip(self._generators(), saved["generators"], strict=False):
            generator.set_state(state)
        if self._is_stateful and saved["loader"] is not None:
            self._saved, self._steps, self._has_run_out = saved["loader"], saved["steps"], saved["has_run_out"]
        elif saved["steps"]:
            self._restarts = "Its loader has no state_dict, as nbddp.loader and torchdata's StatefulDataLoader have"

    def portions(self, epoch: int) -> Generator[Portion]:
        is_resumed_at_start, whole = self._saved is not None and not self._steps, self.steps_per_epoch()
        self._open(epoch)
        while True:
            own = self._take()
            if not own and is_resumed_at_start and not self._steps:  # its state was that of the last epoch's end
                with randomness.preserved():
                    self._iterator, self._has_run_out = iter(self._batches), False
                own = self._take()
            batches, sizes = with_company(own, self._accumulate)
            if not batches:
                break
            self._tell_of_idle_ranks(sizes, epoch)
            self._steps += 1
            done = min(1, self._steps / whole) if whole else None
            with _lending(not all(all(own[: len(batches)]) for own in sizes)):
                yield Portion(iter(batches), sizes[own_rank()][: len(batches)], sum(map(sum, sizes)), done)
        if not self._steps:
            raise UsageError(f"Job(train=): the loader gave no batch in epoch {epoch + 1}. Can it be read only once?")

    def end_epoch(self) -> None:
        self.begin()

    def close(self) -> None:
        """Leave the loader ready for any epoch, with no worker."""
        self._iterator = None
        if type(self._batches).__module__.startswith("torchdata."):
            self._batches.load_state_dict({})
        # A Hugging Face stream would go back to the state that it was given, whenever that epoch came again.
        if self._has_loaded and hasattr(dataset := getattr(self._batches, "dataset", None), "_starting_state_dict"):
            vars(dataset)["_starting_state_dict"] = None

    def _open(self, epoch: int) -> None:
        if self._iterator is not None:
            return
        for part in self._parts():
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        saved, self._saved = self._saved, None
        if saved is None:
            self._iterator = iter(self._batches)
            return
        self._has_loaded = True
        with randomness.preserved():  # the run that was saved has drawn these numbers already
            self._batches.load_state_dict(saved)
            self._iterator = iter(self._batches)
        # torchdata 0.11 counts the batches that it skips a second time, so the next resume would skip twice as many.
        if isinstance(saved, dict) and "_num_yielded" in saved.keys() & getattr(self._iterator, "__dict__", ()):
            vars(self._iterator)["_num_yielded"] = saved["_num_yielded"]

    def _take(self) -> list[Any]:
        assert self._iterator is not None
        own = [] if self._has_run_out else list(itertools.islice(self._iterator, self._accumulate))
        self._has_run_out = len(own) < self._accumulate
        return own

    def _parts(self) -> list[Any]:
        batches, batch_sampler = self._batches, getattr(self._batches, "batch_sampler", None)
        parts = [batches, batch_sampler, getattr(batch_sampler, "sampler", None)]
        parts += [getattr(batches, name, None) for name in ("sampler", "dataset")]
        return list({id(part): part for part in parts}.values())

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(part, "generator", None) for part in self._parts())
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _tell_of_idle_ranks(self, sizes: list[list[int]], epoch: int) -> None:
        idle = [rank for rank, own in enumerate(sizes) if not any(own)]
        if idle and not self._has_told:
            self._has_told = True
            coordination.notify(
                f"The data ran out on {name_ranks(idle)} after {self._steps:,} steps of epoch {epoch + 1}. "
                "The others finish theirs, so no sample is left out."
            )


Feed = OwnFeed | ForeignFeed


def feed_for(batches: Any, accumulate: int) -> Feed:
    return (OwnFeed if isinstance(batches, TrainingLoader) else ForeignFeed)(batches, accumulate)


@contextlib.contextmanager
def _lending(lends: bool) -> Iterator[None]:
    global is_lending
    is_lending = lends
    try:
        yield
    finally:
        is_lending = False


def with_company(own: list[Any], most: int) -> tuple[list[Any], list[list[int]]]:
    """As many batches as the rank with the most has, and every rank's sizes.

    A rank that has too few borrows another's, since the collectives in a model's passes need all ranks.
    """
    rows = coordination.numbers_from_each([*map(size_of, own), *[0] * (most - len(own))])
    sizes, batches = [list(map(int, row)) for row in rows], []
    for place in range(most):
        holders = [rank for rank, row in enumerate(sizes) if row[place]]
        if not holders:
            break
        lent = [own[place] if own_rank() == holders[0] else None]
        if len(holders) < world_size():
            dist.broadcast_object_list(lent, holders[0])
        batches.append(own[place] if place < len(own) else lent[0])
    return batches, sizes


def size_of(batch: Any) -> int:
    """The length of its first tensor or array. Batches that have none weigh alike."""
    return max(1, next(_lengths(batch), 1))


def _lengths(batch: Any) -> Iterator[int]:
    if getattr(batch, "ndim", 0) and isinstance(batch, Sized):
        yield len(batch)
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _lengths(part)
    elif dataclasses.is_dataclass(batch):
        yield from _lengths([getattr(batch, field.name) for field in dataclasses.fields(batch)])
