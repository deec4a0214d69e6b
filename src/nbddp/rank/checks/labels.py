"""How the warnings speak of the user's objects."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from nbddp.rank.models.followers import variables


def of_parameters(parameters: Sequence[torch.Tensor], namespace: Mapping[str, Any]) -> list[str]:
    """Each by the variable that holds it, if one does."""
    names: dict[int, str] = {}
    for variable, value in variables(namespace).items():
        if issubclass(type(value), nn.Module):
            names = {id(own): f"`{variable}.{name}`" for name, own in value.named_parameters()} | names
        elif issubclass(type(value), torch.Tensor):
            names.setdefault(id(value), f"`{variable}`")
    return [names.get(id(each)) or f"a parameter of shape {list(each.shape)}" for each in parameters]


def of_owner(parameter: torch.Tensor, namespace: Mapping[str, Any]) -> str:
    """The variable that holds it or its module, or else nothing."""
    (label,) = of_parameters([parameter], namespace)
    return f"`{label.strip('`').partition('.')[0]}`" if label.startswith("`") else ""
