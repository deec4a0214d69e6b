"""Letting torch's ``SyncBatchNorm`` work on CPU ranks, so that a GPU notebook can be tried on a laptop."""

from torch import nn

from nbddp import _torch
from nbddp.features import Feature
from nbddp.rank.patches.wrapping import around
from nbddp.train.batchnorm import synchronized_forward


def allow_on_cpu() -> None:
    if Feature.CPU_SYNC_BATCHNORM in _torch.without:
        return
    around(nn.SyncBatchNorm, "forward", lambda _forward, layer, input: synchronized_forward(layer, input))
    around(nn.parallel.DistributedDataParallel, _torch.DDP_BATCHNORM_CHECK, lambda *_: None)
