import common
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed

accelerator = Accelerator(gradient_accumulation_steps=2)
set_seed(1)
net = common.net()
batches = torch.utils.data.DataLoader(common.dataset(), 4, shuffle=True)
model, optimizer, batches = accelerator.prepare(net, torch.optim.Adam(net.parameters()), batches)


def train():
    for step, (x, y) in enumerate(batches):
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.mse_loss(model(x), y))
            common.at_step(step)
            optimizer.step()
            optimizer.zero_grad()


train()
own = torch.tensor([accelerator.process_index], device=accelerator.device)
common.keep((net.state_dict(), accelerator.gather(own)))
accelerator.end_training()
