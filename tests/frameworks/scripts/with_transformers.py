import os

import common
import torch
import transformers


class Steps(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, **_):
        common.at_step(state.global_step)


transformers.set_seed(1)
net = transformers.GPT2LMHeadModel(
    transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
)
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (32, 8))]
arguments = transformers.TrainingArguments(
    os.environ["RESULT"] + "-output", per_device_train_batch_size=4, num_train_epochs=2, logging_steps=1
)
trainer = transformers.Trainer(net, arguments, train_dataset=data, callbacks=[Steps()])
train = trainer.train
train()
common.keep((net.state_dict(), arguments.world_size))
