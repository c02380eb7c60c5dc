"""Trying a model out, and telling a real difference in its outputs from rounding."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_hook

from plait._core.hashing import below, mix
from plait._core.ragged import Array

MARGIN = 4
"""A run is refused only for a difference of this many times the rounding."""

_LENGTHS = (9, 5, 14, 6)


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Each module gets its own mode back, since a frozen part may have been in another than the whole."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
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
    ids = below(mix(np.arange(sum(lengths)), 0), getattr(config, "vocab_size", 100) - 1)
    if (pad_id := getattr(config, "pad_token_id", None)) is not None:
        ids += ids >= pad_id  # RoBERTa would not count its position
    return np.split(ids, np.cumsum(lengths)[:-1])


def tensors_in(output: Any) -> list[Tensor]:
    values = (
        output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else [output]
    )
    return [value for value in values if isinstance(value, Tensor)]


@contextmanager
def noting_dtypes() -> Iterator[set[torch.dtype]]:
    """Those of all modules' outputs. Under autocast, neither the weights nor the result show the coarsest."""
    dtypes: set[torch.dtype] = set()

    def note(_module: torch.nn.Module, _args: Any, output: Any) -> None:
        dtypes.update(each.dtype for each in tensors_in(output))

    with register_module_forward_hook(note):
        yield dtypes


def difference(actual: Tensor, expected: Tensor) -> Tensor:
    """Relative to the spread of each token's outputs, as GPT-2's logits share an offset that would hide a leak."""
    actual, expected = actual.float(), expected.float()
    if expected.shape[1] > 1:
        actual, expected = actual - actual.mean(1, keepdim=True), expected - expected.mean(1, keepdim=True)
    return (actual - expected).norm() / expected.norm().clamp(min=1e-12)


def rounding(model: torch.nn.Module, output: Tensor, seen: Collection[torch.dtype] = ()) -> float:
    """What the order of additions alone can change, in the coarsest type that the model computes in."""
    dtypes = {output.dtype, *seen, *(parameter.dtype for parameter in model.parameters())}
    if output.is_cuda and _rounds_products(output.device):
        dtypes.add(torch.float16)  # TF32 has as many bits
    return max(
        1e-4, *(8 * torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1)
    )


def _rounds_products(device: torch.device) -> bool:
    """Whether float32 is multiplied as TF32. torch has two settings for that, and raises if the wrong one is read."""
    values = torch.full((64, 64), 1 + 2**-12, dtype=torch.float32, device=device)
    return not torch.equal((values @ torch.eye(64, dtype=torch.float32, device=device)).float(), values)


def first_line(error: Exception) -> str:
    """`ValueError (what it says)`, for a message of one's own."""
    words = str(error).partition("\n")[0].rstrip(".")
    return f"{type(error).__name__} ({words})"
