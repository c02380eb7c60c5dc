"""Rows that are padded on the left, whose tokens stand in other columns than they would alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from plait._model import trials
from plait._model.anatomy import input_device, parameters_of
from plait._model.reference import REFUSAL_MARGIN, Reference

_PADDING = 7


def is_left_padded(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.ndim == 2 and bool(((mask[:, :1] == 0) & (mask[:, -1:] != 0)).any())


def with_positions(head: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Add `position_ids` that count from each row's first token, as `generate` does, where the model needs them."""
    mask = inputs.get("attention_mask")
    if "position_ids" in inputs or "position_ids" not in parameters_of(head) or not is_left_padded(mask):
        return dict(inputs)
    counts_itself = any(hasattr(getattr(each, "embeddings", None), "padding_idx") for each in head.modules())  # RoBERTa
    if counts_itself or head.config.is_encoder_decoder:
        return dict(inputs)
    return {**inputs, "position_ids": (inputs["attention_mask"].long().cumsum(1) - 1).clamp(min=0)}


def minds_left_padding(model: Any, call: Callable[..., Any], pad_id: int, first_position: int | None) -> bool:
    """Whether the first output for a row changes when padding is put before it. None is for no `position_ids`."""

    def run(ids: Tensor, padding: int) -> Tensor:
        mask = torch.nn.functional.pad(torch.ones_like(ids), (padding, 0))
        inputs = {"input_ids": torch.nn.functional.pad(ids, (padding, 0), value=pad_id), "attention_mask": mask}
        if first_position is not None:
            inputs["position_ids"] = (mask.cumsum(1) - 1 + first_position) * mask
        return trials.tensors_in(call(**inputs))[0][0]

    rows = [torch.from_numpy(row)[None].to(input_device(model)) for row in trials.random_rows(model.config)]

    def run_all(padding: int) -> dict[str, Tensor]:
        outputs = [run(ids, padding) for ids in rows]
        by_token = outputs[0].ndim > 1
        return {"outputs": torch.cat([values[padding:] if by_token else values[None] for values in outputs]).flatten(1)}

    alone = Reference(model, partial(run_all, 0))
    return alone.mismatch(alone.differences(partial(run_all, _PADDING)), REFUSAL_MARGIN * alone.tolerance) is not None
