"""How the warnings speak of the user's objects."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from nbddp.rank.models.followers import variables


def of_parameters(parameters: Sequence[torch.Tensor], namespace: Mapping[str, Any]) -> list[str]:
    """Each by the variable that holds it, if one does."""
    paths = _paths(namespace)
    return [f"`{paths[id(p)]}`" if id(p) in paths else f"a parameter of shape {list(p.shape)}" for p in parameters]


def of_owner(parameter_id: int, namespace: Mapping[str, Any]) -> str:
    """The variable that holds it or its module, or else nothing."""
    variable = _paths(namespace).get(parameter_id, "").partition(".")[0]
    return variable and f"`{variable}`"


def _paths(namespace: Mapping[str, Any]) -> dict[int, str]:
    paths: dict[int, str] = {}
    for variable, value in variables(namespace).items():
        if issubclass(type(value), nn.Module):
            paths = {id(own): f"{variable}.{name}" for name, own in value.named_parameters()} | paths
        elif issubclass(type(value), torch.Tensor):
            paths.setdefault(id(value), variable)
    return paths
