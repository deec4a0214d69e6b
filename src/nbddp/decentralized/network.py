"""A topology laid onto process groups."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

from nbddp import _torch
from nbddp.decentralized.mixing import Matrix
from nbddp.decentralized.topology import Topology
from nbddp.errors import UsageError
from nbddp.train import coordination
from nbddp.train.world import ensure_group, own_device, own_rank

Members = tuple[int, ...]
_made: dict[Members, str] = {}
"""The groups made for earlier models, by name. A cell that is run again should not open more connections."""


def initialize_dist() -> tuple[int, int]:
    """Join the ranks, unless they have joined, and choose the GPU by ``LOCAL_RANK``. Returns rank and world size."""
    ensure_group()
    return dist.get_rank(), dist.get_world_size()


@dataclass(frozen=True)
class Route:
    """One rank's part in one round: messages to and from its neighbours, or one all-reduce in a clique."""

    members: Members
    """Of the group that carries it."""
    weights: tuple[float, ...]
    """For each source, or one for all others in the clique."""
    sources: Members = ()
    targets: Members = ()
    is_clique: bool = False


class Network:
    """A topology's routes and process groups on this rank, over which each ``Exchange`` sends.

    It knows groups by name only, so that a copy works on another rank. All ranks make it together.
    """

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.everyone: Members = tuple(range(topology.world_size))
        self._routes: dict[tuple[int, int], Route] = {}
        cliques = {clique for matrix in topology.matrices for clique in _cliques(matrix)}
        # Not the default group: there the user's small collectives would queue behind whole buckets.
        self._names = _groups_for(sorted(cliques | {self.everyone})) if self.has_peers else {}

    @property
    def has_peers(self) -> bool:
        return len(self.everyone) > 1

    def group(self, members: Members | None = None) -> dist.ProcessGroup:
        group = _torch.listed_groups().get(self._names[members or self.everyone])
        if group is None:
            raise UsageError("This model's process group is gone. Wrap its module again, on all ranks.")
        return group

    def device(self) -> torch.device:
        """Where to send from: the GPU if NCCL is there, even with gloo beside it."""
        return own_device() if "nccl" in dist.get_backend_config() else torch.device("cpu")

    def route(self, step: int) -> Route:
        key = own_rank(), step % len(self.topology.matrices)
        if key not in self._routes:
            self._routes[key] = _route(self.topology.matrices[key[1]], key[0])
        return self._routes[key]

    def gather(self, numbers: list[int]) -> list[list[int]]:
        """Every rank's numbers."""
        if not self.has_peers:
            return [numbers]
        own = torch.tensor(numbers, device=self.device())
        everyones = [torch.empty_like(own) for _ in self.everyone]
        dist.all_gather(everyones, own, self.group())
        return [each.tolist() for each in everyones]

    def mean(self, tensor: torch.Tensor) -> torch.Tensor:
        """The mean over all ranks. It is summed in single precision at least, and ``tensor`` may be overwritten."""
        if not self.has_peers:
            return tensor
        total = tensor.to(self.device(), torch.promote_types(tensor.dtype, torch.float32)).contiguous()
        dist.all_reduce(total, group=self.group())
        return total.div_(len(self.everyone)).to(tensor)


def _route(matrix: Matrix, rank: int) -> Route:
    for clique in _cliques(matrix):
        if rank in clique:
            return Route(clique, (float(matrix[clique[0], clique[1]]),), is_clique=True)
    sources, targets = (
        tuple(other for other in np.flatnonzero(line).tolist() if other != rank)
        for line in (matrix[rank], matrix[:, rank])
    )
    return Route(tuple(range(len(matrix))), tuple(matrix[rank, list(sources)].tolist()), sources, targets)


def _cliques(matrix: Matrix) -> list[Members]:
    """Sets of three or more ranks that mix only with each other, all with one weight. An all-reduce does that best."""
    linked = (matrix > 0) | (matrix.T > 0) | np.eye(len(matrix), dtype=bool)

    def is_clique(members: Members) -> bool:
        weights = matrix[np.ix_(members, members)][~np.eye(len(members), dtype=bool)]
        return bool((weights == weights[0]).all() and linked[list(members)].sum() == len(members) ** 2)

    neighbourhoods = {tuple(np.flatnonzero(row).tolist()) for row in linked}
    return [members for members in neighbourhoods if len(members) > 2 and is_clique(members)]


def _groups_for(wanted: list[Members]) -> dict[Members, str]:
    """The name of a group for each set of ranks. A rank that has been replaced learns the names from the others."""
    held = {name: tuple(dist.get_process_group_ranks(group)) for name, group in _torch.listed_groups().items()}
    reports = coordination.from_each((_made, held))
    usable = {
        members: name
        for made, _ in reports
        for members, name in made.items()
        if all(member < len(reports) and reports[member][1].get(name) == members for member in members)
    }
    for members in wanted:
        if members not in usable:
            group = dist.new_group(list(members))
            if own_rank() in members:
                usable[members] = group.group_name
    _made.update(pair for names in coordination.from_each(usable) for pair in names.items())
    return {members: _made[members] for members in wanted}
