"""Jobs with all that real work adds, for ranks and for one process."""

import itertools

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import jobs
import nbddp
from nbddp.train import randomness
from nbddp.train.world import own_device, own_rank, world_size

X = jobs.Noisy(59).x
DATA = TensorDataset(X, X.sum(1, keepdim=True))


class Stream(IterableDataset):
    """Each rank has its own stretch of the samples, of these lengths."""

    def __init__(self, lengths):
        ends = list(itertools.accumulate(lengths, initial=0))
        self.own = range(ends[own_rank()], ends[own_rank() + 1])

    def __iter__(self):
        return (DATA[at] for at in self.own)


def stateful(dataset, batch_size, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, batch_size, **options)


def streamed():
    from datasets import Dataset
    from datasets.distributed import split_dataset_by_node

    whole = (
        Dataset.from_dict({"at": list(range(59))})
        .to_iterable_dataset(num_shards=world_size())
        .shuffle(0, buffer_size=1)
    )
    own = split_dataset_by_node(whole, own_rank(), world_size())
    return stateful(own, 4, collate_fn=lambda rows: DATA[[row["at"] for row in rows]])


LOADERS = {
    "own": lambda: nbddp.loader(jobs.Noisy(59), 4),
    "weighted": lambda: nbddp.loader(jobs.Noisy(59), 4, weights=range(59)),
    "plain": lambda: DataLoader(jobs.Noisy(59), 4, sampler=DistributedSampler(DATA, world_size(), own_rank())),
    "shuffled": lambda: stateful(jobs.Noisy(19), 4, shuffle=True),
    "uneven": lambda: stateful(Stream([6, 30, 0]), 2),
    "streamed": streamed,
    "streams": lambda: DataLoader(Stream([4, 14]), 2),
}


def step(model, batch):
    errors = model(batch[0]) - batch[1]
    return {"loss": errors.pow(2).mean(), "bias": errors}


def make(folder, loader="own", seed=0, stop_at=None, **options):
    """Its first layer is frozen until step 3. Returns the job, and a function that gives all that it has trained."""
    model = jobs.network(seed)
    model[0].requires_grad_(False)
    randomness.seed(f"{seed} {own_rank()}")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    state = {
        "ema": AveragedModel(model, own_device(), multi_avg_fn=get_ema_multi_avg_fn(0.9)),
        "losses": [],
        "epochs": 0,
    }

    def on_step(job):
        state["ema"].update_parameters(job.model)
        state["losses"].append(job.values["loss"])
        if job.step == 3:
            job.model.requires_grad_(True)
        if job.step == stop_at and own_rank() == world_size() - 1:
            job.stop()

    def on_epoch(job):
        state["epochs"] += 1

    parts = {"model": model, "optimizer": optimizer, "step": step, "train": LOADERS[loader](), "state": state}
    job = nbddp.Job(folder, val=DataLoader(DATA, 16), on_step=on_step, on_epoch=on_epoch, **parts | options)
    return job, lambda: (jobs.weights(model), jobs.weights(state["ema"])[:3], state["losses"], state["epochs"])
