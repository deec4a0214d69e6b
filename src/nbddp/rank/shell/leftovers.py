"""What a script changes in its process, which the next script must not find."""

import contextlib
import functools
import logging
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nbddp.rank import frames

_Setting = tuple[Callable[[], Any], Callable[[Any], object]]
"""How to read it, and how to set it."""


def _attribute(owner: object, name: str) -> _Setting:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


_SETTINGS: list[_Setting] = [
    (
        lambda: multiprocessing.get_start_method(allow_none=True),
        lambda own: multiprocessing.set_start_method(own, True),
    ),
    (lambda: logging.root.level, logging.root.setLevel),
    (lambda: logging.root.manager.disable, logging.disable),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_default_device, lambda own: torch.set_default_device(None if own.type == "cpu" else own)),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.is_anomaly_enabled, torch.autograd.set_detect_anomaly),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    *(_attribute(torch.backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
]


class Leftovers:
    """They stay for the cells that follow, which may go on with the script's model, and go when a script next begins.

    What a cell has set since then stands.
    """

    def __init__(self) -> None:
        self._undoings: list[Callable[[], object]] = []

    def undo(self) -> None:
        while self._undoings:
            self._undoings.pop()()

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        path = list(sys.path)
        folder, streams = os.getcwd(), (sys.stdout, sys.stderr)
        # basicConfig does nothing if there is a handler.
        cells_handlers, logging.root.handlers = logging.root.handlers, []
        handlers = _handlers()
        try:
            with self.settings_noted():
                yield
        finally:
            sys.stdout, sys.stderr = streams
            with contextlib.suppress(OSError):
                os.chdir(folder)
            self._undoings += [functools.partial(_drop_path, entry) for entry in sys.path if entry not in path]
            added = _handlers() - handlers
            self._undoings += [functools.partial(_drop_handler, *pair) for pair in added if _is_scripts(*pair)]
            prints = any(type(handler) is logging.StreamHandler for handler in cells_handlers)
            kept = (own for own in logging.root.handlers if not (prints and type(own) is logging.StreamHandler))
            logging.root.handlers = [*cells_handlers, *kept]

    @contextlib.contextmanager
    def settings_noted(self) -> Iterator[None]:
        """Only torch's, logging's level, and the environment."""
        settings, env = _read_settings(), dict(os.environ)
        try:
            yield
        finally:
            self._note_settings(settings)
            self._note_environment(env)

    def _note_settings(self, before: dict[_Setting, Any]) -> None:
        for setting, new in _read_settings().items():
            if before.get(setting, new) != new:
                self._undoings.append(functools.partial(_set_back, setting, before[setting], new))

    def _note_environment(self, before: dict[str, str]) -> None:
        for name in before.keys() | os.environ.keys():
            if (new := os.environ.get(name)) != before.get(name):
                setting = functools.partial(os.environ.get, name), functools.partial(_set_variable, name)
                self._undoings.append(functools.partial(_set_back, setting, before.get(name), new))


def _read_settings() -> dict[_Setting, Any]:
    values = {}
    for setting in _SETTINGS:
        with contextlib.suppress(RuntimeError):  # torch refuses to read TF32 in one way once it is set in the other
            values[setting] = setting[0]()
    return values


def _set_back(setting: _Setting, old: Any, new: Any) -> None:
    read, write = setting
    with contextlib.suppress(RuntimeError):
        if read() == new:
            write(old)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        del os.environ[name]
    else:
        os.environ[name] = value


def _drop_path(entry: str) -> None:
    with contextlib.suppress(ValueError):
        sys.path.remove(entry)


def _handlers() -> set[tuple[logging.Logger, logging.Handler]]:
    loggers = [
        logging.root,
        *(own for own in logging.root.manager.loggerDict.values() if isinstance(own, logging.Logger)),
    ]
    return {(logger, handler) for logger in loggers for handler in logger.handlers}


def _is_scripts(logger: logging.Logger, handler: logging.Handler) -> bool:
    """A library adds its own as it is imported, which it will not be again."""
    library = getattr(sys.modules.get(logger.name.partition(".")[0]), "__file__", None)
    return not library or frames.is_users(library) or isinstance(handler, logging.FileHandler)


def _drop_handler(logger: logging.Logger, handler: logging.Handler) -> None:
    logger.removeHandler(handler)
    handler.close()
