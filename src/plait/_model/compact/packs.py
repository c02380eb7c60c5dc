"""Refusing a pack that goes through unchanged, unless the plain call keeps its sequences apart.

Whoever packs for a compacted model counts on it to do that.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from plait._core.errors import Error
from plait._model.anatomy import has_flash_attention, restarts
from plait._model.compact.calls import BOUNDS, Backbone, cache_in
from plait._model.compact.proof import Routes

_FOR_FLASH = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}


def is_marked_as_pack(arguments: Mapping[str, Any]) -> bool:
    """By its bounds. This reads no tensor's values, so it may be compiled. With a mask, that says who sees whom."""
    return arguments.get("attention_mask") is None and any(arguments.get(name) is not None for name in BOUNDS)


def may_be_pack(arguments: Mapping[str, Any]) -> bool:
    if isinstance(bounds := arguments.get("cu_seq_lens_q"), Tensor) and bounds.numel() <= 2:
        return False
    mask, has_bounds = arguments.get("attention_mask"), any(name in arguments for name in BOUNDS)
    if mask is None:
        return has_bounds or restarts(arguments.get("position_ids"))
    return has_bounds and isinstance(mask, Tensor) and mask.ndim == 2 and bool(mask.all())


def leaks(backbone: Backbone, routes: Routes, arguments: Mapping[str, Any], *, reads_values: bool = True) -> bool:
    """Whether the plain call may let the sequences of this pack read each other."""
    cache = cache_in(arguments)
    if "Paged" in type(cache).__name__:  # continuous batching, which keeps them apart itself
        return False
    has_cache = cache is not None or bool(arguments.get("use_cache"))
    if not any(name in arguments for name in BOUNDS):  # only the model can say that such positions are a pack's
        return routes.knows_packs_by_position and (has_cache or not routes.splits_by_position)
    if has_flash_attention(backbone.config) and arguments.keys() >= _FOR_FLASH and cache is None:
        return not routes.splits_by_bounds
    if has_cache or "attention_mask" in arguments or "position_ids" not in arguments:
        return True
    return not routes.splits_by_position or (reads_values and not _positions_mark_bounds(arguments))


def _positions_mark_bounds(arguments: Mapping[str, Any]) -> bool:
    positions = arguments["position_ids"]
    if positions.ndim == 3:  # with images: the three axes of those may follow the text's own positions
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
