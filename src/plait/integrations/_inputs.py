"""What the default loss gives a model, and what it would get wrong without a word."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from plait._check_packing import check_packing
from plait._core.errors import Error, show
from plait._core.padding import IGNORED
from plait._core.unread import seems_to_matter
from plait._dataset import Dataset, records_of
from plait._mix import Mix
from plait._spec.batch import Batch
from plait._spec.classes import classes_held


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
    return inputs


def require_same_classes(trained: Dataset | Mix | None, evaluated: Dataset) -> None:
    if isinstance(trained, Dataset) and isinstance(evaluated, Dataset):
        learnt, own = (classes_held(data.spec.fields) for data in (trained, evaluated))
        for name in learnt.keys() & own.keys():
            if tuple(own[name][0]) != tuple(learnt[name][0])[: len(own[name][0])]:
                raise Error(
                    f"This dataset numbers the classes of {name!r} as {show(own[name][0])}, and the training set as "
                    f"{show(learnt[name][0])}. Prepare it with the training set's spec."
                )


def warn_of_unused(batch: Batch, used: Collection[str]) -> None:
    """Of values such as `weight`, which look as if the loss should read them."""
    for name in batch.keys() - {*used, "labels_mask", "attention_mask"}:
        if seems_to_matter(name, frozenset()) and not name.endswith("_mask"):
            message = f"The batch's {name!r} has no effect on the model's own loss. Pass a loss_fn that reads it."
            warnings.warn(message, stacklevel=2)


def warn_of_unsafe_packs(model: Any, data: Dataset | Mix | None) -> None:
    datasets = data.datasets.values() if isinstance(data, Mix) else [data] if isinstance(data, Dataset) else []
    for spec in {each.spec for each in datasets if _has_packed_main(each)}:
        try:
            check = check_packing(model, spec)
        except Error as error:  # a head that takes a whole row for one record
            warnings.warn(f"The main stream is packed. {error}", stacklevel=3)
        except Exception:  # it cannot run yet: it needs more than tokens, or the autocast that training brings
            return
        else:
            if not check:
                warnings.warn(str(check), stacklevel=3)


def _has_packed_main(data: Dataset) -> bool:
    compiled = records_of(data).compiled
    return compiled.main is not None and compiled.streams[compiled.main].layout.packed is not None
