import os

import common
import datasets
import peft
import tokenizers
import torch
import transformers
import trl


class Steps(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, **_):
        common.at_step(state.global_step)


transformers.set_seed(1)
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(32)}, "0"))
base = transformers.LlamaForCausalLM(
    transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
)
arguments = trl.SFTConfig(
    os.environ["RESULT"] + "-adapter",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    num_train_epochs=2,
    learning_rate=0.01,
    logging_steps=1,
    save_steps=2,
    bf16=False,
    ddp_find_unused_parameters=False,
)
trainer = trl.SFTTrainer(
    base,
    arguments,
    train_dataset=datasets.Dataset.from_dict({"input_ids": torch.randint(3, 32, (32, 8)).tolist()}),
    processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2", pad_token="0"),
    peft_config=peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
    callbacks=[Steps()],
)
net, train = trainer.model, trainer.train
train()
common.keep(net.state_dict())
