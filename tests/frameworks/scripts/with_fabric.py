import os

import common
import torch
from lightning import Fabric, seed_everything

fabric = Fabric(accelerator=common.ACCELERATOR, devices=2, strategy="ddp", precision="bf16-mixed")
fabric.launch()
seed_everything(1)
net = common.net()
model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters()))
batches = fabric.setup_dataloaders(torch.utils.data.DataLoader(common.dataset(), 8, shuffle=True))


def train():
    for step, (x, y) in enumerate(batches):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), y)
        fabric.backward(loss)
        common.at_step(step)
        optimizer.step()
    return loss


losses = fabric.all_gather(train().detach())
fabric.print("gathered", len(losses))
fabric.save(os.environ["RESULT"] + ".ckpt", {"model": model})
common.keep((net.state_dict(), losses, torch.load(os.environ["RESULT"] + ".ckpt")))
