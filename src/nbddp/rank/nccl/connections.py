"""NCCL makes a communicator at first use, of a group and of each pair that exchanges messages.

An abort cannot end that. So the members first meet in a way that a cut can end, and then another thread makes the
call, and is left to it if a member fails meanwhile.
"""

from collections.abc import Callable
from typing import Any

import torch

from nbddp.protocol.rank import Op
from nbddp.rank.collectives.groups import Group, Groups
from nbddp.rank.collectives.ledger import Ledger
from nbddp.rank.collectives.waits import Waits, in_this_threads_modes
from nbddp.rank.safe_points import calls_users_code

WHOLE_GROUP = "all"
_ROOM_BYTES = 1 << 30


class Connections:
    """Makes the first call on a NCCL communicator for ``Launches``, in a way that a cut can end."""

    def __init__(self, groups: Groups, ledger: Ledger, waits: Waits) -> None:
        self._groups, self._ledger, self._waits = groups, ledger, waits

    @calls_users_code
    def call(self, group: Group, op: Op, call: Callable[[], Any], in_batch: bool) -> Any:
        """Make a call into NCCL that may be the first of its kind."""
        is_pair = op.channel.kind == "message" and not in_batch
        members = tuple(sorted(op.channel.members)) if is_pair else group.spec.members
        key = f"{members[0]}-{members[1]}" if is_pair else WHOLE_GROUP
        if key in group.connected:
            return call()
        with self._ledger.waiting_for(op._replace(root=None)):
            self._groups.meet(group.spec.name, f"connect/{group.spec.name}#{group.generation}/{key}", members)
            _make_room()
            # A batch cannot leave its thread.
            result = call() if in_batch else self._waits.aside(op, in_this_threads_modes(call))
        group.connected.add(key)
        return result


def _make_room() -> None:
    """NCCL allocates outside torch's cache, which may hold all of the GPU's memory and use little of it."""
    if torch.cuda.mem_get_info()[0] < _ROOM_BYTES:
        torch.cuda.empty_cache()
