"""``mp.spawn`` and ``notebook_launcher`` where the ranks are running already: each rank calls the function itself."""

import inspect
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from nbddp import _torch
from nbddp.errors import UsageError
from nbddp.rank.collectives.groups import NO_DEADLINE
from nbddp.rank.patches.scripts import AdoptedGroup
from nbddp.rank.patches.wrapping import ImportWatcher, around, replace
from nbddp.rank.shell.leftovers import Leftovers
from nbddp.wording import count


class Launchers:
    """For a rank, or for an exported script. ``resizing`` is how to ask there for another number of ranks."""

    def __init__(self, group: AdoptedGroup, resizing: str) -> None:
        self._group, self._resizing, self._pid = group, resizing, os.getpid()
        self._rank, self._local_rank = int(os.environ.get("RANK", 0)), int(os.environ.get("LOCAL_RANK", 0))
        self._world_size = int(os.environ.get("WORLD_SIZE", 1))
        self._local_size = int(os.environ.get("LOCAL_WORLD_SIZE", self._world_size))
        self.ranks_in_run = self._world_size
        self.one_rank_may_spawn = False
        self.on_launch: Callable[[], None] = lambda: None
        spawning = self._spawning = sys.modules["torch.multiprocessing.spawn"]
        around(spawning, "start_processes", self._start_processes)
        replace(torch.multiprocessing, "start_processes", spawning.start_processes, listed_as=spawning)
        ImportWatcher({"accelerate.launchers": self._patch_accelerate})

    def _patch_accelerate(self, module: ModuleType) -> None:
        around(module, "notebook_launcher", self._notebook_launcher)

    def _start_processes(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = _arguments(original, args, kwargs)
        size = given["nprocs"]
        is_alone = self.ranks_in_run == 1 and self.one_rank_may_spawn and not size == self._world_size == 1
        if is_alone or os.getpid() != self._pid:
            return original(*args, **kwargs)
        own = "\nFor processes of your own, start the cell with %%ddp --ranks 0" if self.one_rank_may_spawn else ""
        self._refuse_misfit(f"spawn(nprocs={size})", size, "nprocs", own)
        self._call(given["fn"], self._rank if size == self._world_size else self._local_rank, *given["args"])
        return None if given["join"] else self._spawning.ProcessContext([], [])

    def _notebook_launcher(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        accelerate = sys.modules["accelerate.utils"]
        given = _arguments(original, args, kwargs)
        size = given["num_processes"]
        if size == 1 == self.ranks_in_run:
            return original(*args, **kwargs)  # which only calls the function
        total = self._world_size if size is None else size * given["num_nodes"]
        self._refuse_misfit(f"notebook_launcher(num_processes={size})", total, "num_processes")
        precision = accelerate.PrecisionType(given["mixed_precision"].lower()).value
        with accelerate.patch_environment(accelerate_mixed_precision=precision):
            self._call(given["function"], *given["args"])
        return None

    def _refuse_misfit(self, call: str, size: int, argument: str, otherwise: str = "") -> None:
        if self.ranks_in_run < self._world_size:
            raise UsageError(f"{call} calls its function once on each rank, so it needs them all. Leave out --ranks.")
        if size not in (self._world_size, self._local_size):
            resizing = f", or {self._resizing} {size}" if size > 0 else ""
            raise UsageError(
                f"{call} calls its function once on each rank that is running, and there "
                f"{'is' if self._world_size == 1 else 'are'} {count(self._world_size, 'rank')}. "
                f"Pass {argument}={self._world_size}{resizing}{otherwise}"
            )

    def _call(self, function: Callable[..., Any], *args: Any) -> None:
        self._refuse_shared(args)
        self.on_launch()
        leftovers = Leftovers()
        with self._group.in_script():
            try:
                with leftovers.settings_noted():
                    function(*args)
            except SystemExit as exit:
                if exit.code:
                    raise
            finally:
                leftovers.undo()  # they were that process's own
            with self._group.suspended():
                self._group.set_timeout(NO_DEADLINE)
                dist.barrier()  # a launcher returns once all its processes have ended

    def _refuse_shared(self, arguments: Any) -> None:
        """Each rank has made its own, so what one puts there no other would see."""
        for value in _torch.leaves(list(arguments)) if self._world_size > 1 else ():
            tensors = list(value.parameters()) if isinstance(value, torch.nn.Module) else [value]
            if type(value).__module__.removeprefix("torch.").startswith("multiprocessing."):
                raise UsageError(
                    f"The launcher is given a {type(value).__name__}, but each rank has made its own, so nothing would "
                    "pass through it. Use nbddp.all_gather(value) in the function, or keep the result in a variable."
                )
            if any(isinstance(each, torch.Tensor) and each.is_cpu and each.is_shared() for each in tensors):
                print(
                    "nbddp warning: the launcher is given tensors in shared memory, but each rank has made its own. "
                    "What one writes there, the others do not see.",
                    file=sys.stderr,
                )
                return


def _arguments(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments
