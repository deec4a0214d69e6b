import os

import common
import torch
from fastai.basics import Callback, DataLoader, DataLoaders, Learner, MSELossFlat, set_seed
from fastai.callback import schedule  # noqa: F401  (it gives a Learner fit_one_cycle)
from fastai.callback.training import GradientAccumulation
from fastai.distributed import DistributedDL

if common.ACCELERATOR == "cpu":  # fastai sends its indices through a GPU
    DistributedDL._broadcast = lambda _, own, rank: (torch.distributed.broadcast(own := torch.tensor(own), rank), own)[
        1
    ].tolist()


class Steps(Callback):
    def before_backward(self):
        common.at_step(self.iter)


set_seed(1)
net = common.net()
loaders = DataLoaders(*(DataLoader(common.dataset(), 4, shuffle=shuffle) for shuffle in (True, False)))
if common.ACCELERATOR != "cpu":
    loaders.to(torch.device("cuda", int(os.environ["LOCAL_RANK"])))
learner = Learner(loaders, net, loss_func=MSELossFlat(), cbs=[Steps(), GradientAccumulation(8)])


def train():
    with learner.distrib_ctx(sync_bn=False):
        learner.fit_one_cycle(1)


train()
common.keep(net.state_dict())
