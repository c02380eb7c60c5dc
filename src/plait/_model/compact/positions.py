"""The positions that a model gives its tokens when a call has none, and what it scales by a call's length."""

from __future__ import annotations

from typing import Any, Literal, get_args

import torch
from torch import Tensor

from plait._model.compact.calls import Call

Numbering = Literal["columns", "unmasked", "after padding"]
"""Most models number the columns, and OPT the unmasked tokens. RoBERTa counts on from its padding id."""

NUMBERINGS: tuple[Numbering, ...] = get_args(Numbering)


def pad_id_of(config: Any) -> int:
    return max(getattr(config, "pad_token_id", None) or 0, 0)


def default_positions(call: Call, numbering: Numbering, pad_id: int) -> Tensor:
    """Return the `position_ids` that a model with this numbering makes up for the call."""
    columns = torch.arange(call.shape[1], device=call.tokens.device).expand(call.shape)
    if numbering == "unmasked":
        return (call.real.cumsum(1) - 1).clamp(min=0)
    if numbering == "columns":
        return columns
    if "input_ids" not in call.by_token:
        return columns + pad_id + 1
    counted = call.tokens != pad_id
    return counted.cumsum(1) * counted + pad_id


def rope_limit(config: Any) -> float:
    """Return the length past which dynamic and long RoPE take all frequencies from the call's last position."""
    given = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    limits: list[Any] = [float("inf")]
    for rope in (given, *(each for each in given.values() if isinstance(each, dict))):  # or one for each layer type
        kind = str(rope.get("rope_type") or rope.get("type"))
        if "dynamic" in kind or kind in ("longrope", "su") or "long_mscale" in rope:
            limits.append(rope.get("original_max_position_embeddings"))
            limits.append(getattr(config, "original_max_position_embeddings", None))
            limits.append(config.max_position_embeddings)
    return min(filter(None, limits))


def unscaled_columns(config: Any) -> float:
    """Return the number of columns past which Llama 4 scales a query by its column, whatever its position."""
    return config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", False) else float("inf")
