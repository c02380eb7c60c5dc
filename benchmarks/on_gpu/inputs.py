"""Models with random weights, and batches of random tokens."""

import torch
import transformers
from flash import use_flash
from torch.nn.utils.rnn import pad_sequence

import plait

PAD = 0


def build(kind, head, device, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, pad_token_id=PAD, **options)
    with device:
        return getattr(transformers, f"AutoModelFor{head}").from_config(config).float().eval()


def with_kernel(model, kernel):
    if kernel == "flash":
        return use_flash(model)
    model.set_attn_implementation(kernel)
    return model


def completions(prompts, prompt_length, answers, longest):
    """Each prompt with several answers, whose tokens are the labels."""
    generator, records = torch.Generator().manual_seed(0), []
    for _ in range(prompts):
        prompt = torch.randint(5, 100, (prompt_length,), generator=generator)
        for length in torch.randint(longest // 3 + 2, longest + 1, (answers,), generator=generator).tolist():
            ids = torch.cat([prompt, torch.randint(5, 100, (length,), generator=generator)])
            records.append({"ids": ids, "labels": ids.where(torch.arange(len(ids)) >= max(prompt_length, 1), -100)})
    return records


def padded(records, device):
    ids, labels = (
        pad_sequence([each[key] for each in records], True, fill) for key, fill in (("ids", PAD), ("labels", -100))
    )
    return {"input_ids": ids.to(device), "attention_mask": (ids != PAD).long().to(device), "labels": labels.to(device)}


PACKED = plait.Spec({"text": plait.Tokens("ids", aligned={"labels": "labels"}, layout="packed")})


def packed(records, device):
    return PACKED.collate([{key: values.tolist() for key, values in each.items()} for each in records]).to(device).main
