"""Sending a bucket's parameters to the neighbours, and mixing in theirs a step later.

Mixing adds ``sum_j W_ij (s_j - s_i)`` to the parameters, where s is what was sent. Rows of W sum to 1, so that is
``x_i <- sum_j W_ij x_j``; but in this form a change that the user has made to x_i meanwhile is not lost.
"""

import itertools
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist

from nbddp import _torch
from nbddp.decentralized import pending_exchanges
from nbddp.decentralized.network import Network, Route
from nbddp.decentralized.pending_exchanges import Pending
from nbddp.train import aborts

_ALIGNMENT = 16


class Flat:
    """One buffer with a view for each parameter, laid out as that parameter is: channels-last, say."""

    def __init__(self, like: Sequence[torch.Tensor], device: torch.device, dtype: torch.dtype) -> None:
        # foreach kernels vectorise only over aligned tensors.
        offsets = [0, *itertools.accumulate(-(-each.numel() // _ALIGNMENT) * _ALIGNMENT for each in like)]
        self.whole = torch.zeros(offsets[-1], dtype=dtype, device=device)
        self.views = [
            self.whole.as_strided(each.shape, dense_strides(each), offset)
            for each, offset in zip(like, offsets, strict=False)
        ]


def dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    return torch.empty_like(tensor, device="meta").stride()


class Exchange:
    """Sends one ``Bucket``'s parameters to the neighbours, and mixes in theirs at the next step."""

    def __init__(self, parameters: Sequence[torch.Tensor], network: Network) -> None:
        self._parameters, self._network = list(parameters), network
        self._sent: Flat | None = None
        self._received: list[Flat] = []
        self._rooms: dict[torch.dtype, list[Flat]] = {}
        self._route: Route | None = None
        self._pending: list[Pending] = []
        self.may_be_replaced = False
        """Other weights may have been loaded since the start, and what is in flight would not concern those."""
        weakref.finalize(self, pending_exchanges.finish_in_background, self._pending).atexit = False
        pending_exchanges.finish_at_exit(self, self._pending)

    def __reduce__(self) -> tuple[Any, ...]:
        return Exchange, (self._parameters, self._network)

    def start(self, step: int) -> None:
        """Send the parameters as they are, for ``mix`` at this step."""
        route, self.may_be_replaced = self._network.route(step), False
        if not route.weights and not route.targets:
            return
        device, dtype = self._network.device(), self._parameters[0].dtype
        if self._sent is None:
            self._sent = Flat(self._parameters, device, dtype)
        if route.is_clique:  # a sum's rounding goes into the weights, and in half precision outweighs an update
            dtype = torch.promote_types(dtype, torch.float32)
        self._received = self._rooms.setdefault(dtype, [])
        while len(self._received) < len(route.weights):
            self._received.append(Flat(self._parameters, device, dtype))
        _torch.foreach.copy_(self._sent.views, self._parameters)
        sent, group = self._sent.whole, self._network.group(route.members)
        self._pending += [Pending(work, group, sent.is_cuda) for work in self._issue(route, sent, group)]
        self._route = route

    def _issue(self, route: Route, sent: torch.Tensor, group: dist.ProcessGroup) -> list[Any]:
        if route.is_clique:
            return [dist.all_reduce(self._received[0].whole.copy_(sent), group=group, async_op=True)]
        rooms = zip(self._received, route.sources, strict=False)
        receives = [dist.P2POp(dist.irecv, room.whole, source, group) for room, source in rooms]
        return dist.batch_isend_irecv(receives + [dist.P2POp(dist.isend, sent, to, group) for to in route.targets])

    def mix(self, factor: float) -> None:
        """Wait for the neighbours' parameters, and move ``factor`` of the way to the weighted mean."""
        route, self._route = self._route, None
        while self._pending:
            self._pending.pop().work.wait()  # off the list first: on gloo, a second wait for a message never ends
        if route is None or self._sent is None or (self.may_be_replaced and self._has_changed(self._sent)):
            return
        for received, weight in zip(self._received, route.weights, strict=False):
            received.whole.sub_(self._sent.whole, alpha=len(route.members) if route.is_clique else 1)
            if (is_aborted := aborts.when_reached(received.whole.device)) is not None:
                received.whole.masked_fill_(is_aborted, 0)  # the step is then this rank's own, with no mixing
            _torch.foreach.add_(self._parameters, self._beside_parameters(received), alpha=factor * weight)

    def _beside_parameters(self, flat: Flat) -> list[torch.Tensor]:
        """gloo sends from the CPU, also for ranks that share a GPU."""
        device = self._parameters[0].device
        return flat.views if flat.whole.device == device else [view.to(device) for view in flat.views]

    def _has_changed(self, sent: Flat) -> bool:
        return not all(map(torch.equal, self._parameters, self._beside_parameters(sent)))

    def abandon(self, cut_groups: Collection[str]) -> None:
        """Give up what is in flight, and the buffers that it may yet write to."""
        self._pending[:] = [pending for pending in self._pending if pending.group.group_name not in cut_groups]
        pending_exchanges.finish_in_background(self._pending)
        self._sent, self._received, self._rooms, self._route = None, [], {}, None
