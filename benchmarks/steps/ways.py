"""What the cases share."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

import plait

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2, GPT2, T5 = "distilbert/distilgpt2", "openai-community/gpt2", "google-t5/t5-small"


class Way(NamedTuple):
    """`result(model, batch)` is a loss, whose backward pass is part of the step, or scores that need no gradients.

    A way with other data is only a yardstick, and its results are not compared.
    """

    model: torch.nn.Module
    result: Callable
    batches: Sequence
    is_other_data: bool = False


def load(auto_class, name, **options):
    return auto_class.from_pretrained(name, **options).float().to(DEVICE).eval()


def compacted(model):
    return plait.compact(copy.deepcopy(model))


def batches(source, spec, batch_size, count):
    loader = plait.Loader(plait.prepare(source, spec), batch_size=batch_size, seed=0)
    return [batch.to(DEVICE) for batch in itertools.islice(loader, count)]
