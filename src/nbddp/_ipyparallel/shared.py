"""What the controller, the engines and the client have in common."""

import contextlib
import hmac
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import zmq
from traitlets.config import Config

from nbddp.protocol import codec

EVENTS_TOPIC = b"nbddp"


@contextlib.contextmanager
def without_debugpy() -> Iterator[None]:
    """Jupyter's visual debugger costs more to import than all the rest, and in ipykernel 6 prints a warning."""
    hidden = [name for name in ("debugpy", "debugpy.server") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


def connection_file(folder: str, role: str) -> str:
    return f"{folder}/profile/security/ipcontroller-{role}.json"


def controller_is_up(folder: str) -> bool:
    # The engines' file is written after the client's, and made private once it is whole.
    with contextlib.suppress(FileNotFoundError), open(connection_file(folder, "engine")) as file:
        return file.read().endswith("}")
    return False


def private_config(folder: str) -> Config:
    config = Config()
    # A profile of the cluster's own: the user's is neither read nor written.
    config.ProfileDir.location = f"{folder}/profile"
    config.BaseIPythonApplication.ipython_dir = folder
    config.Application.log_level = "ERROR"
    # Remembering every signature guards against replay, which a private socket rules out, and grows for ever.
    config.Session.digest_history_size = 0
    return config


def signed(session: Any, frames: codec.Frames) -> list[Any]:
    return [session.sign(frames[:1]), *frames]


def verified(session: Any, frames: Sequence[zmq.Frame]) -> Any:
    signature, *rest = (frame.buffer for frame in frames)
    if not hmac.compare_digest(signature, session.sign(rest[:1])):
        raise ValueError("A message did not bear this cluster's signature.")
    return codec.decode(rest)


class Unconfigured:
    """Keeps an application from reading configuration files."""

    def load_config_file(self, *args: Any, **kwargs: Any) -> None:
        """Not even the machine's or the environment's, where a hosted notebook names its kernel and extensions."""
