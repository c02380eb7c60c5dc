"""Telling from a call's arguments whether it holds packed sequences."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

BOUNDS = ("cu_seq_lens_q", "seq_idx")
FLASH_BOUNDS = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}


def has_bounds(arguments: Mapping[str, Any]) -> bool:
    """Tell whether the call states where its sequences end. This reads no tensor's values, so it can be compiled."""
    return any(arguments.get(name) is not None for name in BOUNDS)


def is_pack(arguments: Mapping[str, Any]) -> bool:
    """Tell whether the call is meant as a pack: it has bounds, or positions that start again and no padding."""
    if has_bounds(arguments):
        return True
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    if mask is not None and not (is_all_ones(mask) and len(mask) == 1):
        return False
    return isinstance(positions, Tensor) and positions.ndim == 2 and bool((positions.diff(dim=1) < 1).any())


def is_unmasked_pack(arguments: Mapping[str, Any]) -> bool:
    """Tell whether the call is a pack of several sequences that no mask keeps apart.

    Beside a mask of ones only bounds count, since transformers then reads no pack from the positions.
    """
    bounds, mask = arguments.get("cu_seq_lens_q"), arguments.get("attention_mask")
    if isinstance(bounds, Tensor) and bounds.numel() <= 2:
        return False
    return is_pack(arguments) if mask is None else has_bounds(arguments) and is_all_ones(mask)


def is_all_ones(mask: Any) -> bool:
    """Tell whether an attention mask has one entry for each token, and hides no token."""
    return isinstance(mask, Tensor) and mask.ndim == 2 and bool(mask.all())


def bounds_arguments(bounds: Tensor, longest: int) -> dict[str, Any]:
    """Return the keywords by which flash attention learns a pack's bounds."""
    return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}
