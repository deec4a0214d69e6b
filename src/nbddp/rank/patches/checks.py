"""What the warnings need to see besides the step boundary: shuffles, files that are overwritten, and imports."""

import builtins
import io
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from nbddp import _torch
from nbddp.rank.checks.checks import Checks
from nbddp.rank.checks.names import NameCheck
from nbddp.rank.patches.wrapping import ImportWatcher, around, before, eager_only, replace


def watch_shuffles(checks: Checks) -> None:
    around(DistributedSampler, "__iter__", lambda original, sampler: checks.on_shuffle(sampler, original(sampler)))


def watch_imports(names: NameCheck) -> None:
    before(SourceFileLoader, "get_code", lambda loader, *_: names.note_import(loader.name, loader.path))


def watch_files(checks: Checks) -> None:
    note = eager_only(checks.on_overwrite)

    def saving_to(argument: str) -> Callable[..., Any]:
        """These write from compiled code."""

        def save(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            note(args[1] if len(args) > 1 else kwargs.get(argument))
            return result

        return save

    def watch_safetensors(module: ModuleType) -> None:
        around(module, "save_file", saving_to("filename"))

    around(torch, "save", saving_to("f"))
    replace(torch.serialization, "save", torch.save)  # where pickle looks for it
    ImportWatcher({"safetensors.torch": watch_safetensors})
    _torch.never_compiled(_Open.__call__)
    replace(io, "open", _Open(note))
    replace(builtins, "open", io.open)


class _Open:
    """``open``, which tells of a file that it has emptied. Like the original, it is no method if a class holds it."""

    __wrapped__: Any = staticmethod(io.open)
    __name__ = __qualname__ = "open"

    def __init__(self, note: Callable[[Any], None]) -> None:
        self._note, self.__doc__, self.__module__ = note, io.open.__doc__, "io"

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        opened = self.__wrapped__(file, mode, *args, **kwargs)
        if "w" in mode:
            self._note(file)
        return opened

    def __reduce__(self) -> str:
        return "open"

    def __repr__(self) -> str:
        return repr(self.__wrapped__)
