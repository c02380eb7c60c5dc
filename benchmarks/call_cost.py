"""How many tokens take as long as one more call of a model, forward and backward.

    python benchmarks/call_cost.py

The same 1,024 tokens run in one call and in eight. `call_cost` in _core/parts.py follows from this.
"""

from functools import partial

import torch
from steps.ways import DEVICE, DISTILGPT2, MINILM, T5, load
from timing import print_table, race
from transformers import AutoModel

ROWS, WIDTH, CALLS = 32, 32, 8


def step(model, calls):
    model.zero_grad()
    parts = torch.full((ROWS, WIDTH), 100, device=DEVICE).chunk(calls)
    loss = sum(model(part, attention_mask=torch.ones_like(part))[0].sum() for part in parts)
    loss.backward()
    loss.item()  # on a GPU, this waits for the backward pass too


def measure(name):
    model = load(AutoModel, name)
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    one, many = race({calls: partial(step, model, calls) for calls in (1, CALLS)}, rounds=5).values()
    a_call = (many - one) / (CALLS - 1)
    return name, f"{1000 * a_call:.0f}", f"{a_call / (one - a_call) * ROWS * WIDTH:.0f}"


if __name__ == "__main__":
    print_table(["Model", "ms a call", "As many tokens"], map(measure, (MINILM, T5, DISTILGPT2)))
