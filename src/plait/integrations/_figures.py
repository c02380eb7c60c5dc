"""Means over batches and ranks: the loss in evaluation, and what else a `loss_fn` gives to log."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor

from plait._core.errors import Error, show

_TAKEN = ("epoch", "step", "grad_norm", "learning_rate", "runtime")


class Figures:
    """Each is weighted by the targets of the batches that had it, so a mix's datasets may give different ones."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[Any, int]] = {}

    def add(self, figures: Mapping[str, Any], targets: int) -> None:
        for name, value in figures.items() if targets else ():
            total, count = self._sums.get(name, (0.0, 0))
            mean = value.detach().float().reshape(()) if isinstance(value, Tensor) else value
            self._sums[name] = total + mean * targets, count + targets  # still a tensor, so that no GPU is waited for

    def take(self) -> dict[str, float]:
        """The means since the last call, which all ranks must make."""
        own = [(name, float(total), count) for name, (total, count) in self._sums.items()]
        self._sums = {}
        for name, total, count in gather_object(own):
            self.add({name: total / count}, count)
        sums, self._sums = self._sums, {}
        return {name: total / count for name, (total, count) in sums.items()}


def loss_and_figures(result: Any) -> tuple[Tensor, dict[str, Any]]:
    """What a `loss_fn` returned: the loss alone, or a mapping that has it under "loss"."""
    figures = dict(result) if isinstance(result, Mapping) else {"loss": result}
    loss = figures.pop("loss", None)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise Error(
            f"loss_fn must return the mean loss as a tensor, or a mapping with that under 'loss', not {show(result)}."
        )
    for name, value in figures.items():
        if not (isinstance(value, int | float) or (hasattr(value, "shape") and torch.Size(value.shape).numel() == 1)):
            raise Error(f"loss_fn's {show(name)} must be one number to log, not {show(value)}. Take its mean.")
        if name in _TAKEN:
            raise Error(f"The Trainer logs {show(name)} itself. Give loss_fn's figure another name.")
    return loss, figures
