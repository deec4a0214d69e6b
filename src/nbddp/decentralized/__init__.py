"""Decentralized data parallel: ranks average parameters with a few neighbours while the next step computes."""

from nbddp.decentralized.accum_adam import AccumAdam, AccumAdamW
from nbddp.decentralized.network import initialize_dist
from nbddp.decentralized.recipes import (
    LR_SCHEDULER_FN_TYPE,
    OPTIM_FN_TYPE,
    lr_scheduler_fn_cosine_with_warmup,
    optim_fn_accum_adam,
    optim_fn_accum_adamw,
    optim_fn_adam,
    optim_fn_adamw,
)
from nbddp.decentralized.topology import Edge, Topology, TopologyReg
from nbddp.decentralized.wrapper import DecentralizedDataParallel

__all__ = [
    "LR_SCHEDULER_FN_TYPE",
    "OPTIM_FN_TYPE",
    "AccumAdam",
    "AccumAdamW",
    "DecentralizedDataParallel",
    "Edge",
    "Topology",
    "TopologyReg",
    "initialize_dist",
    "lr_scheduler_fn_cosine_with_warmup",
    "optim_fn_accum_adam",
    "optim_fn_accum_adamw",
    "optim_fn_adam",
    "optim_fn_adamw",
]
