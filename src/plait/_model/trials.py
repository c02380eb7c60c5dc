"""Trying a model out on a few tokens, and leaving it as it was."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait._core.ragged import Array
from plait._core.randomness import draw_below, hash_with
from plait._model.anatomy import is_compiled

_LENGTHS = (9, 5, 14, 6)


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Each module gets its own mode back, since a frozen part may have been in another than the whole."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        for module, _ in modes:
            # On a CPU, a call in evaluation mode repacks these weights for good, and they then have no backward pass.
            if type(module).__module__.startswith("bitsandbytes."):
                module.training = True
        with torch.no_grad(), ExitStack() as contexts:
            # A caller's activation checkpoint must not count what a trial saves: its second pass makes no trial.
            contexts.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
            if hasattr(torch.compiler, "set_stance") and any(map(is_compiled, model.modules())):
                contexts.enter_context(torch.compiler.set_stance("force_eager"))  # no trial is worth compiling
            yield
    finally:
        for module, training in modes:
            module.training = training
        torch.clear_autocast_cache()  # weights that were cast without gradients must not serve the next call


def random_rows(config: Any, *, longer: int | None = None, limit: int | None = None) -> list[Array]:
    """A few short rows of seeded ids, and one of the length `longer`."""
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    limits = [each for each in (limit, getattr(config, "max_position_embeddings", None)) if each and each > 0]
    lengths = [min([length, *limits]) for length in (*_LENGTHS, longer) if length]
    ids = draw_below(hash_with(np.arange(sum(lengths)), 0), getattr(config, "vocab_size", 100) - 1)
    if (pad_id := getattr(config, "pad_token_id", None)) is not None:
        ids += ids >= pad_id  # RoBERTa would not count its position
    return np.split(ids, np.cumsum(lengths)[:-1])


def tensors_in(output: Any) -> list[Tensor]:
    values = (
        output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else [output]
    )
    return [value for value in values if isinstance(value, Tensor)]


def first_line(error: Exception) -> str:
    """`ValueError (what it says)`, for a message of one's own."""
    words = str(error).partition("\n")[0].rstrip(".")
    return f"{type(error).__name__} ({words})"
