"""Train under FSDP on two CPU ranks, and save what each rank found: FOLDER."""

import sys
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator, DistributedType, PartialState
from tiny import arguments, language_data, language_model
from torch.distributed.fsdp import fully_shard

import plait
from plait.integrations import Trainer


class ShardingAccelerator(Accelerator):
    """accelerate shards only on GPUs, and would fall back to DDP here."""

    def __init__(self, *args, fsdp_plugin=None, **kwargs):
        super().__init__(*args, fsdp_plugin=fsdp_plugin, **kwargs)
        self.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        self.state.fsdp_plugin = fsdp_plugin


def loss_in_parts(model, batch):
    inputs = {key: batch[key] for key in ("input_ids", "attention_mask")}
    logits = plait.ops.apply(lambda **part: model(**part).logits, inputs, max_tokens=8, checkpoint=True)
    return torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:])


def loss_at_labels(model, batch):
    return -plait.ops.label_log_probs(model, batch.main).sum() / (batch["labels"][:, 1:] != -100).sum()


def whole_weights(model):
    return torch.cat([parameter.full_tensor().detach().flatten() for parameter in model.parameters()])


def trained(model, data, **options):
    sharding = {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}
    batches = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 1, "gradient_accumulation_steps": 2}
    args = arguments(folder, num_train_epochs=1, **batches, **sharding)
    trainer = Trainer(model, args, train_dataset=data, **options)
    trainer.train()
    return trainer


transformers.trainer.Accelerator = ShardingAccelerator
folder, found = Path(sys.argv[1]), {}
Accelerator(cpu=True)
five = language_data(folder, 5)  # one at a time on two ranks, that leaves one a filler

found["plain"] = whole_weights(trained(language_model(), five).model)
trainer = trained(plait.compact(language_model()), five)
found["compact"], found["served"] = whole_weights(trainer.model), plait.savings(trainer.model).tokens
found["predicted"] = trainer.predict(five).predictions
found["in parts"] = whole_weights(trained(language_model(), five, loss_fn=loss_in_parts).model)
found["at labels"] = whole_weights(trained(plait.compact(language_model()), five, loss_fn=loss_at_labels).model)
try:
    plait.compact(fully_shard(language_model()))
except plait.Error as error:
    found["too late"] = str(error)
torch.save(found, folder / f"{torch.distributed.get_rank()}.pt")
