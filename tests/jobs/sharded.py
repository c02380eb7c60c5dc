"""Train under FSDP on two CPU ranks, and save what each rank found: FOLDER."""

import copy
import sys
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator
from architectures import as_padded, batch_for, build
from sharding import SHARDING, ShardingAccelerator, whole_weights
from tiny import arguments, end_job, language_data, language_model
from torch.distributed.fsdp import fully_shard

import plait
from plait.integrations import Trainer


def loss_in_parts(model, batch):
    inputs = {key: batch[key] for key in ("input_ids", "attention_mask")}
    logits = plait.ops.apply(lambda **part: model(**part).logits, inputs, max_tokens=8, checkpoint=True)
    return torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:])


def loss_at_labels(model, batch):
    return -plait.ops.label_log_probs(model, batch.main).sum() / (batch["labels"][:, 1:] != -100).sum()


def trained(model, data, **options):
    batches = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 1, "gradient_accumulation_steps": 2}
    args = arguments(folder, num_train_epochs=1, **batches, **SHARDING)
    trainer = Trainer(model, args, train_dataset=data, **options)
    trainer.train()
    return trainer


def sharded_first(kind, options):
    """Shard a model as accelerate would, then compact it. Return its gradients, the right ones and its savings.

    The ranks' batches differ in the prefixes that they share, and in how often they need the head.
    """
    plain = build(kind, vocab_size=2**17, hidden_size=8, tie_word_embeddings=False, **options)
    model, batches = copy.deepcopy(plain), [batch_for(plain, longest=12), batch_for(plain, seed=3, longest=90)]
    for unit in (*model.model.layers, model.model.embed_tokens):
        fully_shard(unit)
    fully_shard([model.model.norm, model.lm_head], reshard_after_forward=False)
    plait.compact(fully_shard(model)).train().gradient_checkpointing_enable()
    rank = torch.distributed.get_rank()
    for use_cache in (rank == 0, False):  # the first call of one rank goes through unchanged
        model.zero_grad()
        plait.ops.label_log_probs(model, batches[rank] | {"use_cache": use_cache}).sum().backward()
    (sum(plait.ops.label_log_probs(plain, batch).sum() for batch in batches) / 2).backward()
    actual = {name: weight.grad.full_tensor() for name, weight in model.named_parameters()}
    expected = {name: weight.grad for name, weight in plain.named_parameters()}
    return actual, expected, str(plait.savings(model))


def with_an_image_on_one_rank():
    text = build("gemma3_text").config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=110
    )
    plain = transformers.Gemma3ForConditionalGeneration(config).eval()
    model, batch = plait.compact(copy.deepcopy(plain)), as_padded([[5, 6, 7, 8, 9, 10, 11, 12], [5, 6, 7]])
    for layer in model.model.language_model.layers:
        fully_shard(layer)
    if torch.distributed.get_rank():
        batch["input_ids"][0, 1:5], batch["pixel_values"] = 110, torch.ones(1, 3, 8, 8)
    return fully_shard(model)(**batch).loss.item(), plain(**batch).loss.item(), plait.savings(model).tokens


transformers.trainer.Accelerator = ShardingAccelerator
folder = Path(sys.argv[1])
found = {}
Accelerator(cpu=True)
five = language_data(folder, 5)  # one at a time on two ranks, that leaves one a filler

found["plain"] = whole_weights(trained(language_model(), five).model)
trainer = trained(plait.compact(language_model()), five)
found["compact"], found["served"] = whole_weights(trainer.model), plait.savings(trainer.model).tokens
found["predicted"] = trainer.predict(five).predictions
found["in parts"] = whole_weights(trained(language_model(), five, loss_fn=loss_in_parts).model)
found["at labels"] = whole_weights(trained(plait.compact(language_model()), five, loss_fn=loss_at_labels).model)
for kind, options in {"llama": {}, "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]}}.items():
    found[kind] = sharded_first(kind, options)
found["image"] = with_an_image_on_one_rank()
torch.save(found, folder / f"{torch.distributed.get_rank()}.pt")
end_job()
