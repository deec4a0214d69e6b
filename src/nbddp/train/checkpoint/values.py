"""Putting values in the terms that ``torch.load(weights_only=True)`` accepts, and back."""

import collections
import hashlib
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from nbddp.errors import UsageError
from nbddp.train.replicas import checksum

TAG = "__nbddp__"
_AS_THEY_ARE = (type(None), bool, int, float, complex, str, bytearray, torch.dtype, torch.device, torch.Size)
_LONGEST_INT_BITS = 2000  # torch's reader lacks the opcode for longer ones


def is_sharded(value: object) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(value, "placements")


def has_shards(model: torch.nn.Module) -> bool:
    # After a forward pass FSDP holds whole parameters, so they alone do not tell.
    return any(hasattr(module, "reshard") for module in model.modules()) or any(map(is_sharded, model.parameters()))


def laid_out_like(value: Any, parameter: torch.Tensor) -> Any:
    """Fused optimizers need their state laid out as the parameter is, channels-last for one."""
    if torch.is_tensor(value) and value.shape == parameter.shape and value.stride() != parameter.stride():
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    return value


def encode(value: Any, where: str, shards: dict[str, torch.Tensor]) -> Any:
    """Sharded tensors go into ``shards``, and leave their key behind."""
    kind = type(value)
    if kind is int and value.bit_length() > _LONGEST_INT_BITS:
        return {TAG: "int", "hex": hex(value)}
    if kind in _AS_THEY_ARE:
        return value
    if is_sharded(value):
        shards[where] = value.detach()
        return {TAG: "sharded", "key": where, "shape": tuple(value.shape), "dtype": value.dtype}
    if kind in (torch.Tensor, torch.nn.Parameter):
        return value.detach()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUmM":
        form = "array" if isinstance(value, np.ndarray) else "scalar"
        return {TAG: form, "dtype": value.dtype.str, "shape": value.shape, "data": _as_tensor(value.tobytes())}
    if kind is bytes:
        return {TAG: "bytes", "data": _as_tensor(value)}
    if isinstance(value, pathlib.PurePath):
        return {TAG: "path", "text": str(value)}
    if kind in (list, tuple, set):
        items = [encode(item, f"{where}.{number}", shards) for number, item in enumerate(value)]
        return {TAG: "set", "items": items} if kind is set else kind(items)
    if isinstance(value, Mapping):
        return _encode_mapping(value, where, shards)
    fix = "Give it a name of its own in the state" if hasattr(value, "state_dict") else "Save it as a dict of those"
    raise UsageError(
        f"{where} is a {kind.__name__}. A checkpoint runs no code when it is loaded, so it holds only numbers, text, "
        f"tensors, arrays, and lists and dicts of them. {fix}."
    )


def _encode_mapping(mapping: Mapping[Any, Any], where: str, shards: dict[str, torch.Tensor]) -> Any:
    items = {key: encode(item, f"{where}.{key}", shards) for key, item in mapping.items()}
    if TAG in items or any(type(key) not in (str, int, float, bool) for key in items):
        return {TAG: "dict", "items": [(encode(key, f"A key of {where}", shards), item) for key, item in items.items()]}
    return _like(mapping, items)


def _like(mapping: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    if isinstance(mapping, collections.Counter):  # MultiStepLR's milestones
        return collections.Counter(items)
    if not isinstance(mapping, collections.OrderedDict):
        return items
    ordered = collections.OrderedDict(items)
    vars(ordered).update(vars(mapping))  # a module notes its layers' versions there
    return ordered


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def on_cpu(encoded: Any, copies: dict[object, torch.Tensor]) -> Any:
    """So that the file opens on a machine with no GPU. Tied weights are copied, and stored, once."""
    if isinstance(encoded, torch.Tensor) and not encoded.is_cpu:
        if encoded.layout != torch.strided:
            return encoded.cpu()
        view = (encoded.device, encoded.data_ptr(), encoded.dtype, encoded.shape, encoded.stride())
        return copies[view] if view in copies else copies.setdefault(view, encoded.cpu())
    if type(encoded) in (list, tuple):
        return type(encoded)(on_cpu(item, copies) for item in encoded)
    if isinstance(encoded, dict):
        return _like(encoded, {key: on_cpu(item, copies) for key, item in encoded.items()})
    return encoded


def decode(value: Any, sharded: Callable[[dict[str, Any]], torch.Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(decode(item, sharded) for item in value)
    if not isinstance(value, dict):
        return value
    match value.get(TAG):
        case "sharded":
            return sharded(value)
        case "array" | "scalar" as form:
            array = np.ndarray(value["shape"], _plain_dtype(value["dtype"]), value["data"].numpy().tobytes()).copy()
            return array if form == "array" else array[()]
        case "bytes":
            return value["data"].numpy().tobytes()
        case "int":
            return int(value["hex"], 16)
        case "path":
            return pathlib.Path(value["text"])
        case "set":
            return set(decode(value["items"], sharded))
        case "dict":
            return dict(decode(value["items"], sharded))
    return _like(value, {key: decode(item, sharded) for key, item in value.items()})


def _plain_dtype(text: str) -> np.dtype[Any]:
    dtype = np.dtype(text)
    if dtype.hasobject:  # the bytes would be taken for pointers
        raise ValueError("an array of objects")
    return dtype


def digest(encoded: Any) -> bytes:
    """Equal for equal values, so that ranks can find out what they have in common without sending it."""
    if isinstance(encoded, torch.Tensor):
        parts = [str(checksum(encoded)).encode()]
    elif isinstance(encoded, dict | list | tuple):
        parts = [digest(item) for item in (encoded.items() if isinstance(encoded, dict) else encoded)]
    else:
        parts = [repr(encoded).encode()]
    return hashlib.blake2b(b"".join(parts), digest_size=12).digest()
