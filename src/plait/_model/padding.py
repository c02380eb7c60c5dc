"""Where a call's padding is, and whether the model's head would read an output there."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait._core.ragged import Array
from plait._model.anatomy import is_for_task, labels_read_padding, parameters_of
from plait._model.images import has_images, position_counter


def is_left_padded(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.ndim == 2 and bool(((mask[:, :1] == 0) & (mask[:, -1:] != 0)).any())


def lengths_and_side(mask: Tensor, *, may_be_left: bool = True) -> tuple[Array, bool]:
    """Return how many columns each row needs, and whether the padding is on the left.

    A masked token between real ones is no padding, so [1, 0, 1, 0] needs three columns.
    """
    if not mask.numel():
        return np.zeros(len(mask), np.int64), False
    steps = torch.arange(1, mask.shape[1] + 1, device=mask.device)
    from_left, from_right = torch.stack([(mask * steps).amax(1), (mask * steps.flip(0)).amax(1)]).cpu().numpy()
    if may_be_left and from_right.sum() < from_left.sum():
        return from_right, True
    return from_left, False


def with_positions(head: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Add `position_ids` that count from each row's first token, as `generate` does, where the model needs them."""
    mask = inputs.get("attention_mask")
    if "position_ids" in inputs or "position_ids" not in parameters_of(head) or not is_left_padded(mask):
        return dict(inputs)
    counts_itself = any(hasattr(getattr(each, "embeddings", None), "padding_idx") for each in head.modules())  # RoBERTa
    if counts_itself or head.config.is_encoder_decoder or (has_images(inputs) and position_counter(head) is not None):
        return dict(inputs)
    return {**inputs, "position_ids": (inputs["attention_mask"].long().cumsum(1) - 1).clamp(min=0)}


def reads_padding(head: Any, arguments: Mapping[str, Any]) -> bool:
    """Tell whether the head's own result may depend on an output at padding."""
    if "start_positions" in arguments or labels_read_padding(head, arguments) or pools_padding(head, arguments):
        return True
    mask = arguments.get("attention_mask")
    pools = is_for_task(head, "SequenceClassification") or is_for_task(head, "MultipleChoice")
    return pools and isinstance(mask, Tensor) and not mask.any(-1).all()  # a row without tokens


def pools_padding(head: Any, arguments: Mapping[str, Any]) -> bool:
    """Tell whether a decoder's classifier would read padding.

    Such a head reads each row's last token that is not the config's padding id, or else the last column.
    """
    mask, ids = arguments.get("attention_mask"), arguments.get("input_ids")
    is_classifier = is_for_task(head, "SequenceClassification") and hasattr(head, "score")
    if not (is_classifier and isinstance(mask, Tensor) and mask.ndim == 2 and mask.numel()):
        return False
    pad_id = getattr(head.config.get_text_config(), "pad_token_id", None)
    if ids is None or pad_id is None or ids.shape != mask.shape:
        return not mask[:, -1].all()
    last = (torch.arange(ids.shape[1], device=ids.device) * (ids != pad_id)).argmax(1, keepdim=True)
    return not mask.gather(1, last.to(mask.device)).all()
