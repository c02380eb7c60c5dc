"""Each kernel in each precision. A compacted model may be no further from exact float32 than twice the plain one is."""

import copy
import traceback
from contextlib import contextmanager
from itertools import product

import torch

import plait
from on_gpu.inputs import build, completions, padded, with_kernel

SIZES = {
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
DECODER = SIZES | {"num_key_value_heads": 1, "head_dim": 64, "initializer_range": 0.1}
LINEAR = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
MODELS = {
    "llama": ("CausalLM", DECODER),
    "mistral": ("CausalLM", DECODER | {"sliding_window": 24}),
    "qwen3_5_text": ("CausalLM", DECODER | LINEAR | {"layer_types": ["linear_attention", "full_attention"]}),
    "lfm2": ("CausalLM", DECODER | {"layer_types": ["conv", "full_attention"]}),
    "mixtral": ("CausalLM", DECODER | {"num_local_experts": 2}),  # each token takes both, so rounding reroutes none
    "modernbert": ("MaskedLM", SIZES | {"local_attention": 32}),
}
KERNELS, PRECISIONS = ("sdpa", "flash", "eager"), ("bf16", "bf16 autocast", "TF32")
FLOOR = 1e-3  # in TF32 the plain call may be exact by chance


def cases(toy):
    for kind, kernel, precision in product(MODELS, KERNELS, PRECISIONS):
        if (kernel, precision) != ("flash", "TF32") and (not toy or kind == "llama" or precision == "bf16"):
            yield kind, kernel, precision, "plain"
    yield from product(("llama", "qwen3_5_text"), ("sdpa", "flash"), ["bf16"], ["checkpointed"])
    yield from product(["llama"], ["sdpa"] if toy else ["sdpa", "flash"], ["bf16"], ["compiled"])


def rows(device, toy, failures):
    # Short branches that join in a block, long ones of several blocks, and rows that share nothing.
    size = 1 if toy else 20
    records = (
        completions(2, 60 * size, 4, 12) + completions(1, 60 * size, 2, 90 * size) + completions(1, 0, 3, 30 * size)
    )
    batch = padded(records, device)
    for case in cases(toy):
        try:
            theirs, ours, problem = check(*case, batch, toy)
        except Exception as error:  # one failure must not hide the others
            traceback.print_exc()
            theirs, ours, problem = torch.nan, torch.nan, repr(error)
        if problem:
            failures.append(f"{', '.join(case)}: {problem}")
        yield *case, f"{theirs:.1e}", f"{ours:.1e}", "FAILED" if problem else "ok"


def check(kind, kernel, precision, layers, batch, toy):
    """The errors of the plain and of the compacted model, and what is wrong."""
    head, options = MODELS[kind]
    device = batch["input_ids"].device
    model = build(kind, head, device, **options)
    exact = outcome(model, batch)
    plain = with_kernel(model.bfloat16() if precision == "bf16" else model, kernel)
    compact = plait.compact(copy.deepcopy(plain).cpu()).to(device)  # in the order in which a trainer does it
    if layers == "checkpointed":
        compact.train().gradient_checkpointing_enable()
    if layers == "compiled":
        for layer in compact.model.layers:
            layer.compile(backend="aot_eager" if toy else "inductor")
    with computing_in(precision, device):
        theirs, ours = (error_of(outcome(each, batch), exact) for each in (plain, compact))
    savings = plait.savings(compact)
    if set(savings.routes.values()) != {"flat"} or savings.unchanged:
        return theirs, ours, str(savings)
    return theirs, ours, "" if ours <= 2 * theirs + FLOOR else "compact is too far from the exact result"


@contextmanager
def computing_in(precision, device):
    before = torch.backends.fp32_precision
    if precision == "TF32":
        torch.backends.fp32_precision = "tf32"
    try:
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16 autocast"):
            yield
    finally:
        torch.backends.fp32_precision = before


def outcome(model, batch):
    """The logits at real tokens, and all gradients."""
    output = model(**batch)
    output.loss.backward()
    gradients = torch.cat([weight.grad.flatten().float() for weight in model.parameters() if weight.grad is not None])
    model.zero_grad()
    return output.logits.detach()[batch["attention_mask"].bool()].float(), gradients


def error_of(actual, exact):
    return max(float((ours - theirs).norm() / theirs.norm()) for ours, theirs in zip(actual, exact, strict=True))
