"""Steps in bf16 on models of real sizes: padded, packed, and compacted."""

import copy
from functools import partial

import torch
from memory import with_peak
from timing import race

import plait
from on_gpu.checks import MODELS as TOY_MODELS
from on_gpu.inputs import PACKED, build, completions, packed, padded, with_kernel

LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 16384,
    "tie_word_embeddings": True,
}
QWEN_3_5 = {  # 0.8B
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
STEPS = {  # the model, and the arguments of `completions`
    "Llama 1B, 8 completions of 2 prompts": ("llama", LLAMA_1B, (2, 520, 8, 90)),
    "Llama 1B, 2 long answers to a long prompt": ("llama", LLAMA_1B, (1, 4000, 2, 4000)),
    "Llama 1B, 16 rows that share nothing": ("llama", LLAMA_1B, (1, 0, 16, 800)),
    "Qwen3.5 0.8B, 8 completions of a prompt": ("qwen3_5_text", QWEN_3_5, (1, 520, 8, 90)),
    "ModernBERT base, 64 passages": ("modernbert", {}, (1, 0, 64, 256)),
}
TOLERANCE = 0.01  # of the loss


def own_loss(model, stream):
    return model(**stream | {"use_cache": False}).loss


def loss_at_labels(model, stream):
    return -plait.ops.label_log_probs(model, stream).sum() / (stream["labels"] != -100).sum()


def step(model, loss_of, stream):
    loss = loss_of(model, stream)
    loss.backward()
    model.zero_grad()
    return loss.item()  # which waits for the backward pass too


def ways_of(model, records, device):
    """The packed batch is left out where the plain model would let its sequences read each other."""
    rows, flash = padded(records, device), with_kernel(copy.deepcopy(model), "flash")
    ways = {"padded, SDPA": (model, own_loss, rows), "padded, flash": (flash, own_loss, rows)}
    if plait.check_packing(flash, PACKED):
        ways["packed, flash"] = flash, own_loss, packed(records, device)
    for name, plain in (("SDPA", model), ("flash", flash)):
        compact = plait.compact(copy.deepcopy(plain))
        ways[f"compact, {name}"] = compact, own_loss, rows
        ways[f"compact, {name}, at labels"] = compact, loss_at_labels, rows
    return {name: partial(step, *way) for name, way in ways.items()}


def rows(device, toy, failures):
    for name, (kind, sizes, (prompts, prompt_length, answers, longest)) in STEPS.items():
        head, toy_sizes = TOY_MODELS[kind]
        if toy:
            sizes, prompt_length, answers, longest = toy_sizes, min(prompt_length, 30), min(answers, 3), 12
        model = build(kind, head, device, **sizes).bfloat16()
        ways = ways_of(model, completions(prompts, prompt_length, answers, longest), device)
        losses, peaks = {}, {}
        for way, call in ways.items():
            try:
                call()  # tries the model out, and has cuDNN build its graphs
                losses[way], peaks[way] = with_peak(call, device)
            except torch.cuda.OutOfMemoryError:
                yield name, way, "out of memory", "", ""
        seconds = race({way: ways[way] for way in losses}, rounds=1 if toy else 5)
        for way, taken in seconds.items():
            first = next(iter(seconds))
            if not abs(losses[way] - losses[first]) <= TOLERANCE * losses[first]:
                failures.append(f"{name}: the loss is {losses[way]:.4f} {way}, and {losses[first]:.4f} {first}")
            yield name, way, f"{1000 * taken:.0f}", f"{seconds[first] / taken:.2f}", f"{peaks[way]:,.0f}"
