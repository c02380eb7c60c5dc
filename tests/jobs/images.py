"""Train on chats with images on two CPU ranks, under DDP and then FSDP, and save what each rank found: FOLDER."""

import sys
from pathlib import Path

import torch
import transformers
import vision
from accelerate import Accelerator
from sharding import SHARDING, ShardingAccelerator, whole_weights
from tiny import arguments, end_job, weights

import plait
from plait.integrations import Trainer


def trainer(records, **options):
    data = plait.prepare(records, plait.recipes.chat(vision.processor("qwen3_vl")))
    args = arguments(folder, **{"max_steps": 1, "train_sampling_strategy": "sequential"} | options)
    return Trainer(plait.compact(vision.model("qwen3_vl")), args, train_dataset=data)


def refusal(records, **options):
    try:
        trainer(records, **options).train()
    except plait.Error as error:
        return str(error)
    return None


folder = Path(sys.argv[1])
Accelerator(cpu=True)
one_without = [vision.chat(0), vision.chat(), vision.chat(), vision.chat(1)]
run = trainer(one_without, per_device_train_batch_size=1, gradient_checkpointing=True, max_steps=2)
run.train()
found = {"ddp": weights(run.model), "ddp refusal": refusal(one_without, ddp_find_unused_parameters=False)}

transformers.trainer.Accelerator = ShardingAccelerator
found["fsdp refusal"] = refusal(one_without, **SHARDING)
copies_on_one_rank = [vision.chat(0), vision.chat(0, answer="Tiles."), vision.chat(1), vision.chat(2)]
run = trainer(copies_on_one_rank, per_device_train_batch_size=2, **SHARDING)
run.train()
found["fsdp"], found["savings"] = whole_weights(run.model), plait.savings(run.model)
torch.save(found, folder / f"{torch.distributed.get_rank()}.pt")
end_job()
