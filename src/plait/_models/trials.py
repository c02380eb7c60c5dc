"""Trying a model out, and telling a real difference in its outputs from rounding."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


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


def difference(actual: Tensor, expected: Tensor) -> Tensor:
    """Relative to the spread of each token's outputs, as GPT-2's logits share an offset that would hide a leak."""
    actual, expected = actual.float(), expected.float()
    if expected.shape[1] > 1:
        actual, expected = actual - actual.mean(1, keepdim=True), expected - expected.mean(1, keepdim=True)
    return (actual - expected).norm() / expected.norm().clamp(min=1e-12)


def rounding(model: torch.nn.Module, output: Tensor) -> float:
    """What the order of additions alone can change, in the coarsest type that the model computes in."""
    dtypes = {output.dtype, *(parameter.dtype for parameter in model.parameters())}
    if output.is_cuda and torch.get_float32_matmul_precision() != "highest":
        dtypes.add(torch.float16)  # TF32 has as many bits
    return max(
        1e-4, *(8 * torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1)
    )


def first_line(error: Exception) -> str:
    """`ValueError (what it says)`, for a message of one's own."""
    words = str(error).partition("\n")[0].rstrip(".")
    return f"{type(error).__name__} ({words})"
