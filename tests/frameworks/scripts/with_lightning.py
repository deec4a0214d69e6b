import common
import lightning
import torch


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = common.net()

    def training_step(self, batch, _):
        loss = torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def on_before_optimizer_step(self, optimizer):
        common.at_step(self.global_step)

    def validation_step(self, batch, _):
        self.log("val_loss", torch.nn.functional.mse_loss(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def train():
    trainer.fit(net, batches, batches)


lightning.seed_everything(1)
net, batches = Regression(), torch.utils.data.DataLoader(common.dataset(), 8, shuffle=True)
trainer = lightning.Trainer(accelerator=common.ACCELERATOR, devices=2, strategy="ddp", max_epochs=2, logger=False)
train()
common.keep(net.state_dict())
