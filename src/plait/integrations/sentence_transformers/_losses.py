"""A loss for each dataset of a mix."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from plait._core.errors import SpecError, show


class Losses:
    """The trainer's `loss`, in place of a dict by the mix's names, which it takes only for its own datasets.

    As in such a dict, each may be a function from the model to a loss.
    """

    def __init__(self, losses: Mapping[str, Any]) -> None:
        if not isinstance(losses, Mapping) or not losses:
            raise SpecError(f"Losses takes a mapping from the mix's names to losses, not {show(losses)}.")
        self._losses = dict(losses)

    def __call__(self, model: torch.nn.Module) -> dict[str, Any]:
        """The trainer calls a loss that is no module with the model, and keeps the result."""
        return _Movable(
            {name: loss if isinstance(loss, torch.nn.Module) else loss(model) for name, loss in self._losses.items()}
        )


class _Movable(dict[str, Any]):
    def to(self, device: torch.device) -> dict[str, Any]:
        return {name: loss.to(device) for name, loss in self.items()}
