import argparse
import datetime
import os
import sys

import common
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()
    dist.init_process_group("gloo", "env://", datetime.timedelta(minutes=5), int(os.environ["WORLD_SIZE"]))
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(common.net())
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler("cpu")
    sampler = DistributedSampler(data := common.dataset())
    for epoch in range(arguments.epochs):
        sampler.set_epoch(epoch)
        for x, y in DataLoader(data, 8, sampler=sampler):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = torch.nn.functional.mse_loss(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    common.keep((model.module.state_dict(), arguments.epochs))
    dist.barrier()
    dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(main())
