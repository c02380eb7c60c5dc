"""Refuse a batch that the model would misread, or of which its own loss would ignore a part."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from plait._core.errors import Error
from plait._core.padding import IGNORED
from plait._encoding.spec.batch import MODEL_INPUTS, Batch
from plait._input.unread import is_weight, seems_to_matter
from plait._model.anatomy import is_compiled, is_stock, predicts_next
from plait._model.guard import check_virtual_tokens, checked_calls
from plait._model.images import has_images


def streams_in(entries: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield each stream of a batch with its dotted path, which is "" for the main stream."""
    if "input_ids" in entries:
        yield path, entries
    for key, value in entries.items():
        if isinstance(value, dict):
            yield from streams_in(value, f"{path}.{key}".removeprefix("."))


class CallChecker:
    """Checks that the model reads packs and padding rightly, whoever calls it. Each layout is checked once."""

    def __init__(self) -> None:
        self._passed: set[Any] = set()

    @contextmanager
    def checking(self, model: torch.nn.Module, batch: Batch, purpose: str) -> Iterator[None]:
        """Check the calls within the block. Each `purpose` gets its own check, since other code makes its calls."""
        streams = dict(streams_in(batch))
        dataset = batch.info.datasets[0] if batch.info.datasets else ""
        layouts = {path: (_layout_of(each), has_images(each)) for path, each in streams.items()}
        cases = {(purpose, dataset, path, layout) for path, layout in layouts.items() if any(layout)}
        if cases <= self._passed:
            yield
            return
        for stream in streams.values():
            check_virtual_tokens(model, stream)
        packs = [each["input_ids"] for each in streams.values() if "cu_seq_lens_q" in each]
        uncompiled = torch.compiler.set_stance("force_eager") if is_compiled(model) else nullcontext()
        with uncompiled, checked_calls(model, packs):
            yield
        self._passed |= cases


def _layout_of(stream: Mapping[str, Any]) -> tuple[Any, ...] | None:
    """Return what a model could get wrong about a stream's layout, or None for plain rows without padding."""
    mask = stream.get("attention_mask")
    if "cu_seq_lens_q" in stream:
        # Whether a mask lacks the model's sliding window shows only on long sequences.
        longest = None if mask is None else stream["max_length_q"]
        first_position = int(stream["position_ids"][0, :1].sum())
        return "packed", longest, first_position
    if mask is None or mask.shape != stream["input_ids"].shape or mask.ndim != 2 or mask.all():
        return None
    is_right_padded = bool(mask[:, 0].all())
    pad_id = int(stream["input_ids"][mask == 0][0])
    return "padded", is_right_padded, pad_id


def require_all_read(
    model: Any,
    batch: Batch,
    inputs: Mapping[str, Any],
    also_read: Collection[str],
    custom_fields: Collection[str],
    loss_values: Collection[str] = (),
) -> None:
    """Refuse a second stream, a custom field's dict or a value such as `weight` that the model's loss would ignore.

    `loss_values` names the values that lie at the labels' places, which can only be meant for a loss.
    """
    named = inspect.signature(model.forward).parameters
    read = {key for key in inputs if key in named or key in MODEL_INPUTS or not is_stock(model)}.union(also_read)
    for name, value in batch.items():
        if name in read:
            continue
        is_input = isinstance(value, dict) and (name in custom_fields or any(streams_in(value)))
        if (
            is_input
            or name in loss_values
            or "advantage" in name.lower()
            or is_weight(name)
            or (seems_to_matter(name, frozenset()) and not name.endswith("_mask"))
        ):
            rename = " The model takes its targets as 'labels'." if name == "label" and "labels" not in batch else ""
            raise Error(
                f"The model's own loss would pass over the batch's {name!r}.{rename} Pass a loss_fn that reads it, or "
                "leave it out of the spec. If it is only for the metrics, add it to label_names."
            )


def require_next_tokens(head: Any, inputs: Mapping[str, Any], shifts: Mapping[str, int]) -> None:
    """Refuse labels from which a causal model would not learn the next token. `shifts` is from `measure_shifts`."""
    labels, ids = inputs.get("labels"), inputs.get("input_ids")
    if not predicts_next(head) or labels is None or ids is None:
        return
    name = type(head).__name__
    if "shift_labels" in inputs:
        if shifts.get("shift_labels"):
            raise Error(f"{name} takes no shift_labels, and would shift them a second time. Leave out shift=True.")
        return
    labels_are_inputs = labels.shape == ids.shape and not ((labels != IGNORED) & (labels != ids)).any()
    if shifts.get("labels") == 0:
        if labels_are_inputs and (labels != IGNORED).any():
            raise Error(f"{name} does not shift its labels, so it would learn to copy its input. Pass shift=True.")
    elif not labels_are_inputs:
        raise Error(
            f"{name} learns each label from the position before it, but these labels are not the input's own tokens. "
            "They may be for a masked model or a decoder. Name labels that are shifted already shift_labels. "
            "If you mean it, pass a loss_fn."
        )


def require_fitting_labels(head: Any, labels: Tensor) -> None:
    """Refuse labels of another type, shape or range than a classifier's own loss takes."""
    count, problem = head.config.num_labels, _problem_type(head, labels)
    if problem == "single_label_classification":
        takes = f"class numbers from 0 to {count - 1}"
        fits = not labels.is_floating_point() and bool(((labels >= 0) & (labels < count) | (labels == IGNORED)).all())
    else:
        takes = "1 float for each record" if count == 1 else f"{count} floats for each record"
        fits = labels.is_floating_point() and labels.numel() == len(labels) * count
        if problem != "regression":
            takes += ", from 0 to 1"
            fits = fits and bool(((labels >= 0) & (labels <= 1)).all())
    if not fits:
        raise Error(
            f"The model's loss is for {problem.replace('_', ' ')} and takes {takes}, but the labels are {labels.dtype} "
            f"of shape {list(labels.shape)}, from {labels.min().item():g} to {labels.max().item():g}. Load the model "
            "with the num_labels and problem_type that fit them, or declare them with another dtype or with classes=."
        )


def _problem_type(head: Any, labels: Tensor) -> str:
    """Return the loss that a classifier of transformers would choose for these labels."""
    if any("TokenClassification" in kind.__name__ for kind in type(head).__mro__):
        return "single_label_classification"
    if head.config.problem_type is not None:
        return head.config.problem_type
    if head.config.num_labels == 1:
        return "regression"
    return "multi_label_classification" if labels.is_floating_point() else "single_label_classification"
