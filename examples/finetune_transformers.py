"""Fine-tunes DistilGPT2 on Python's help topics with the Transformers Trainer.

torchrun --standalone --nproc-per-node 2 examples/finetune_transformers.py
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from bucketline.integrations.transformers import attach

CONTEXT = 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder"
)
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--output", default="build/finetuned", help="the folder for checkpoints")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False)["input_ids"])
trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(arguments.model),
    TrainingArguments(
        arguments.output,
        max_steps=arguments.steps,
        per_device_train_batch_size=2,
        logging_steps=5,
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
    ),
    train_dataset=[{"input_ids": ids, "labels": ids} for ids in tokens.unfold(0, CONTEXT, CONTEXT)],
)
state = attach(trainer)
trainer.train()
if trainer.is_world_process_zero():
    print(state.report())
trainer.accelerator.end_training()
