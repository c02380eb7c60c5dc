"""Labels that a model's own loss would misread."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from plait._core.errors import Error
from plait._core.padding import IGNORED
from plait._encoding.fields.streams.rendered import RenderedNode
from plait._encoding.spec.compiled import CompiledSpec
from plait._model.anatomy import is_masked_lm, predicts_next

_OWN_LOSS = "If you mean it, pass a loss_fn."


def require_hidden_labels(head: Any, compiled: CompiledSpec) -> None:
    """A model that sees the whole of its input learns nothing but to copy labels that stand in it."""
    node = compiled.streams.get(compiled.main or "")
    has_own_labels = isinstance(node, RenderedNode) and "labels" in node.inputs and not node.varies
    if not has_own_labels or (compiled.outputs and compiled.outputs.get("labels") != ("labels",)):
        return
    if is_masked_lm(head) or head.config.is_encoder_decoder:
        recipe = "seq2seq" if head.config.is_encoder_decoder else "masked_lm"
        raise Error(
            f"{type(head).__name__} sees all of its input, and the labels are tokens of that input, so it would learn "
            f"to copy them. Use recipes.{recipe}, or a causal model. {_OWN_LOSS}"
        )


def require_next_tokens(head: Any, inputs: Mapping[str, Any], own_shifts: Mapping[str, int]) -> None:
    """`own_shifts` has, for "labels" and "shift_labels", how far the model's loss was seen to shift them."""
    name, labels, ids = type(head).__name__, inputs.get("labels"), inputs.get("input_ids")
    if not predicts_next(head) or labels is None or ids is None:
        return
    if "shift_labels" in inputs:
        if own_shifts.get("shift_labels"):
            raise Error(f"{name} takes no shift_labels, and would shift them a second time. Leave out shift=True.")
        return
    are_inputs = labels.shape == ids.shape and not ((labels != IGNORED) & (labels != ids)).any()
    if own_shifts.get("labels") == 0:
        if are_inputs and (labels != IGNORED).any():
            raise Error(f"{name} does not shift its labels, so it would learn to copy its input. Pass shift=True.")
    elif not are_inputs:
        raise Error(
            f"{name} learns each label from the place before it, but these labels are not the input's own tokens. "
            f"They may be for a masked model or a decoder. Name labels that are shifted already shift_labels. "
            f"{_OWN_LOSS}"
        )


def require_fitting_labels(head: Any, labels: Tensor) -> None:
    """transformers' classifiers choose their loss by the labels' type, unless the config has a `problem_type`."""
    count, kind = head.config.num_labels, head.config.problem_type
    if any("TokenClassification" in each.__name__ for each in type(head).__mro__):
        kind = "single_label_classification"
    elif kind is None:
        by_type = "multi_label_classification" if labels.is_floating_point() else "single_label_classification"
        kind = "regression" if count == 1 else by_type
    if kind == "single_label_classification":
        takes = f"class numbers from 0 to {count - 1}"
        fits = not labels.is_floating_point() and bool(((labels >= 0) & (labels < count) | (labels == IGNORED)).all())
    else:
        takes = f"{count} float{'s' * (count > 1)} for each record"
        fits = labels.is_floating_point() and labels.numel() == len(labels) * count
        if kind != "regression":
            takes, fits = f"{takes}, from 0 to 1", fits and bool(((labels >= 0) & (labels <= 1)).all())
    if not fits:
        raise Error(
            f"The model's loss is for {kind.replace('_', ' ')} and takes {takes}, but the labels are {labels.dtype} of "
            f"shape {list(labels.shape)}, from {labels.min().item():g} to {labels.max().item():g}. Load the model with "
            "the num_labels and problem_type that fit them, or declare them with another dtype or with classes=."
        )
