"""What the default loss gives a model, and what it would get wrong without a word."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from plait._core.errors import Error, show
from plait._core.padding import IGNORED
from plait._encoding.spec.batch import MODEL_INPUTS, Batch
from plait._input.unread import is_weight, seems_to_matter
from plait._model.anatomy import is_stock, unwrapped
from plait._model.padding_side import with_positions
from plait.integrations._calls import streams_in


def known_labels(batch: Batch) -> Tensor:
    """The batch's `labels`. An optional value is 0 where it is missing, which here becomes -100, or NaN."""
    labels, mask = batch["labels"], batch.get("labels_mask")
    if mask is None:
        return labels
    is_missing = ~mask.reshape(-1, *[1] * (labels.ndim - 1))
    return labels.masked_fill(is_missing, torch.nan if labels.is_floating_point() else IGNORED)


def model_inputs(model: Any, batch: Batch, *, needs_loss: bool) -> dict[str, Any]:
    """The main stream, and whatever else the model's `forward` names; with no main stream, everything."""
    named = inspect.signature(model.forward).parameters
    if "input_ids" not in batch:
        if "input_ids" in named and named.keys().isdisjoint(batch):
            raise Error(
                f"The model takes input_ids, but the batch has {show(list(batch))} and no main stream. "
                "Say how to run it with loss_fn(model, batch), and with predict_fn for predictions."
            )
        return dict(batch)
    inputs = {**batch.main, **{key: value for key, value in batch.items() if key in named}}
    if "shift_labels" in inputs:  # transformers prefers them, but computes no loss at all without labels
        inputs.setdefault("labels", inputs["shift_labels"])
    if "labels_mask" in batch and "labels_mask" not in named and not batch.info.filler:
        inputs["labels"] = known_labels(batch)
        if needs_loss and inputs["labels"].is_floating_point() and not batch["labels_mask"].all():
            raise Error(
                "Some records have no labels, which a loss over floats cannot leave out. select() those that have "
                "them, or pass a loss_fn that reads labels_mask."
            )
    return inputs if unwrapped(model) is None else with_positions(model, inputs)


def require_all_read(model: Any, batch: Batch, inputs: Mapping[str, Any], also_read: Collection[str]) -> None:
    """Refuse a second stream, or a value such as `weight`, that the model's own loss would pass over."""
    named = inspect.signature(model.forward).parameters
    read = {key for key in inputs if key in named or key in MODEL_INPUTS or not is_stock(model)}.union(also_read)
    for name, value in batch.items():
        if name in read:
            continue
        is_stream = isinstance(value, dict) and any(streams_in(value))
        if is_stream or is_weight(name) or (seems_to_matter(name, frozenset()) and not name.endswith("_mask")):
            rename = " The model takes its targets as 'labels'." if name == "label" and "labels" not in batch else ""
            raise Error(
                f"The model's own loss would pass over the batch's {name!r}.{rename} Pass a loss_fn that reads it, or "
                "leave it out of the spec. If it is only for the metrics, add it to label_names."
            )
