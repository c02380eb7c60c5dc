"""Calls that go through unchanged: counting them, warning of many, and refusing a pack that would leak.

Whoever packs for a compacted model counts on it to keep the sequences apart.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from plait._core.errors import Error
from plait._model.anatomy import has_flash_attention
from plait._model.compact.calls import Backbone, cache_in
from plait._model.compact.routes import Routes
from plait._model.packs import FLASH_BOUNDS, has_bounds

_PATIENCE = 5  # so many unchanged training calls in a row bring the warning


class NoSavingWarner:
    """Warns only once. All the backbones of a model share one warner."""

    def __init__(self) -> None:
        self._has_warned = False

    def warn(self, name: str, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"compact saves nothing on {name}: its training calls go through unchanged, since {reason}. The "
                "results are those of the plain model.",
                stacklevel=2,
            )


class CallCounts:
    """What `savings` reports of one backbone's calls."""

    def __init__(self, warner: NoSavingWarner) -> None:
        self.tokens = 0
        self.computed = 0
        self.images = 0
        self.computed_images = 0
        self.unchanged: Counter[str] = Counter()
        self._warner = warner
        self._streak = 0

    def add_compacted(self, tokens: int, computed: int) -> None:
        self.tokens += tokens
        self.computed += computed
        if torch.is_grad_enabled():
            self._streak = 0

    def add_images(self, images: int, computed: int) -> None:
        self.images += images
        self.computed_images += computed

    def add_unchanged(self, name: str, reason: str) -> None:
        self.unchanged[reason] += 1
        if torch.is_grad_enabled():
            self._streak += 1
            if self._streak >= _PATIENCE:
                self._warner.warn(name, reason)


def leaks(backbone: Backbone, routes: Routes, arguments: Mapping[str, Any], *, reads_values: bool = True) -> bool:
    """Tell whether the plain call may let this pack's sequences read each other. A trace cannot read values."""
    cache = cache_in(arguments)
    if "Paged" in type(cache).__name__:  # continuous batching, which keeps them apart itself
        return False
    has_cache = cache is not None or bool(arguments.get("use_cache"))
    if not has_bounds(arguments):  # positions that start again are a pack's only for a model that reads them so
        return routes.knows_packs_by_position and (has_cache or not routes.splits_by_position)
    if has_flash_attention(backbone.config) and arguments.keys() >= FLASH_BOUNDS and cache is None:
        return not routes.splits_by_bounds
    if has_cache or "attention_mask" in arguments or "position_ids" not in arguments:
        return True
    return not routes.splits_by_position or (reads_values and not _positions_mark_bounds(arguments))


def _positions_mark_bounds(arguments: Mapping[str, Any]) -> bool:
    """Tell whether the `position_ids` break off wherever the pack's bounds start a sequence."""
    positions = arguments["position_ids"]
    if positions.ndim == 3:  # a multimodal model's three axes, and before them perhaps the text's own positions
        if len(positions) != 4:
            return False
        positions = positions[0]
    breaks = torch.nn.functional.pad(positions.diff(dim=1) != 1, (1, 0), value=True).cpu()
    if "cu_seq_lens_q" in arguments:
        starts = torch.as_tensor(arguments["cu_seq_lens_q"]).flatten().long().cpu()
        return bool(breaks.flatten()[starts[starts < breaks.numel()]].all())
    return bool((breaks[:, 1:] | (arguments["seq_idx"].diff(dim=1) == 0).cpu()).all())


def leak_error(backbone: Backbone, reason: str) -> Error:
    return Error(
        f"{type(backbone.module).__name__} gets this pack unchanged, since {reason}, and would let its sequences "
        "read each other. Pad the batch, or add the mask that check_packing names for the plain model."
    )
