"""Turning values into a ``Payload`` and back, with cloudpickle."""

import io
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import cloudpickle

from nbddp.errors import UsageError
from nbddp.protocol.rank import Payload
from nbddp.transfer.classes import main_namespace, recognisable

Reducer = Callable[[Any], Any]
_DEEPEST_SEARCH = 8
_SMALL_BYTES = 1 << 16


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """The cloudpickle pickler behind ``pack``, which adds our reducers and can send a function's globals apart."""

    def __init__(self, file: io.BytesIO, buffers: list[Any], reducer: Reducer | None, rehome: bool) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffers.append)
        self._reducers = [reducer] if reducer else []
        if "torch" in sys.modules and reducer is not _share_with_worker:
            from nbddp.transfer.tensors import TensorReducer

            self._reducers.append(TensorReducer())
        self._home = main_namespace() if rehome else None
        self.borrowed: dict[str, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        for reducer in self._reducers:
            if (reduced := reducer(value)) is not NotImplemented:
                return reduced
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        if self._home is not None and self._home.get(name := value.__name__) is value:
            self.borrowed[name] = value  # so that plain pickle, and torch.save, find it there by name
        if isinstance(value, type):
            return recognisable(value, reduced, bind=self._home is None)
        if value.__globals__ is self._home:
            # Give the function the other side's namespace, and send the globals that it uses separately.
            make, (code, _, *rest), (state, slots), *tail = reduced
            self.borrowed.update(slots["__globals__"])
            return (make, (code, _Namespace(), *rest), (state, {**slots, "__globals__": {}}), *tail)
        return reduced


class _Namespace:
    """A placeholder that unpickles as the receiving process's ``__main__`` namespace."""

    def __reduce__(self) -> tuple[Any, ...]:
        return main_namespace, ()


def pack(values: Mapping[str, Any], *, reducer: Reducer | None = None, rehome: bool = False) -> Payload:
    """Pickle named values together, so that what they share stays shared.

    With ``rehome``, functions from cells arrive as if a cell on the other side had defined them: they read that
    side's variables. The variables that they use here travel along, as the second result of ``unpack``.
    """
    try:
        return _pack(values, reducer, rehome)
    except (UsageError, MemoryError):
        raise
    except Exception as error:
        for name, value in values.items():
            if path := _unpicklable_part(name, value, reducer, set()):
                raise UsageError(
                    f"{name} cannot be copied, because {path} does not pickle ({type(error).__name__}: {error}). "
                    "Nothing was changed. Make that part where it is needed, or leave it out."
                ) from None
        raise


def _pack(values: Mapping[str, Any], reducer: Reducer | None, rehome: bool) -> Payload:
    file = io.BytesIO()
    buffers: list[Any] = []
    pickler = _Pickler(file, buffers, reducer, rehome)
    pickler.dump(dict(values))
    sent = set(values)
    while unsent := {name: value for name, value in pickler.borrowed.items() if name not in sent}:
        sent.update(unsent)
        pickler.dump(unsent)
    # After the pickles comes a byte for each buffer, which spares a tensor's a second copy on arrival.
    file.write(bytes(hasattr(memoryview(buffer).obj, "is_copied_on_arrival") for buffer in buffers))
    return Payload(file.getvalue(), tuple(buffers))


def unpack(payload: Payload) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values that were packed, and the variables that their functions use."""
    file = io.BytesIO(payload.data)
    end = len(payload.data) - len(payload.buffers)
    buffers = (b if copied else _writable(b) for b, copied in zip(payload.buffers, payload.data[end:], strict=True))
    unpickler = pickle.Unpickler(file, buffers=buffers)
    values, borrowed = unpickler.load(), {}
    while file.tell() < end:
        borrowed.update(unpickler.load())
    return values, borrowed


class ForWorker:
    """Pickles as a process object that brings along the classes, functions and variables from cells that it uses."""

    def __init__(self, process: object) -> None:
        self._process = process

    def __reduce__(self) -> tuple[Any, ...]:
        payload = pack({"the worker": self._process}, reducer=_share_with_worker, rehome=True)
        return _arrive_in_worker, (payload.data, [bytearray(buffer) for buffer in payload.buffers])


def _share_with_worker(value: Any) -> Any:
    """multiprocessing's own reductions, which pass pipes and shared memory to a child."""
    reducers = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    return reducers[type(value)](value) if type(value) in reducers else NotImplemented


def _arrive_in_worker(data: bytes, buffers: list[bytearray]) -> Any:
    values, borrowed = unpack(Payload(data, tuple(buffers)))
    main_namespace().update(borrowed)  # by these names, batches that hold such classes find their way back too
    return values["the worker"]


def _writable(buffer: Any) -> Any:
    view = memoryview(buffer)
    # Small frames lie anywhere in ZeroMQ's receive buffer, so an array made from one could be misaligned.
    return bytearray(view) if view.readonly or view.nbytes <= _SMALL_BYTES else view


def _unpicklable_part(path: str, value: Any, reducer: Reducer | None, seen: set[int], depth: int = 0) -> str | None:
    if id(value) in seen:
        return None
    seen.add(id(value))
    try:
        _pack({"": value}, reducer, rehome=False)
    except Exception:
        for suffix, part in _parts(value) if depth < _DEEPEST_SEARCH else ():
            if found := _unpicklable_part(path + suffix, part, reducer, seen, depth + 1):
                return found
        return f"{path}, a {type(value).__name__},"
    return None


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{place}]", item) for place, item in enumerate(value))
    elif isinstance(value, FunctionType):
        for name in value.__code__.co_names:
            if name in value.__globals__:
                yield f"'s global {name}", value.__globals__[name]
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield f"'s variable {name}", cell.cell_contents
    else:
        yield from ((f".{name}", item) for name, item in getattr(value, "__dict__", {}).items())
