"""A language model's own loss, from logits at its labels alone."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from plait._core.padding import IGNORED
from plait._model import trials
from plait._model.anatomy import input_device, is_masked_lm, labels_read_padding, predicts_next, unwrapped
from plait._model.guard import unchecked
from plait.ops import label_log_probs


def is_cross_entropy(model: Any) -> bool:
    """Whether the model's loss is its labels' mean cross-entropy, and no more. Some add a term, or do not shift."""
    head = unwrapped(model)
    if head is None or not (head.can_generate() or is_masked_lm(head)):
        return False
    is_stock = type(head).forward.__module__.startswith("transformers.") and "_loss_function" not in vars(head)
    has_hooks = bool(head._forward_hooks)  # noqa: SLF001
    if not is_stock or has_hooks or getattr(head.config, "output_router_logits", False):
        return False
    ids = torch.arange(4, 12, device=input_device(head))[None]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.flip(1)}
    with unchecked(), trials.evaluating(model):
        try:
            own, ours = model(**inputs, return_dict=True)["loss"], cross_entropy(model, inputs)
        except Exception:  # it needs more than tokens, and keeps its own loss
            return False
    return ours is not None and bool(torch.isclose(own.float(), ours.float(), rtol=2e-6, atol=0))


def shifts_of(head: Any) -> dict[str, int]:
    """By how many places a causal model's own loss shifts "labels" and "shift_labels", where a trial shows that."""
    if not predicts_next(head):
        return {}
    ids = torch.arange(4, 12, device=input_device(head))[None]
    labels, shifts = ids.flip(1), {}
    for key in ("labels", "shift_labels"):
        with unchecked(), trials.evaluating(head), suppress(Exception):  # it may need more than tokens
            output = head(input_ids=ids, **{"labels": labels, key: labels}, return_dict=True)
            logits, loss = output["logits"][0].float(), output["loss"].float()
            unshifted = abs(torch.nn.functional.cross_entropy(logits, labels[0]) - loss)
            shifted = abs(torch.nn.functional.cross_entropy(logits[:-1], labels[0, 1:]) - loss)
            if 100 * min(unshifted, shifted) < max(unshifted, shifted):
                shifts[key] = int(shifted < unshifted)
    return shifts


def cross_entropy(model: Any, inputs: Mapping[str, Any]) -> Tensor | None:
    """None for inputs on which the model's own loss would differ."""
    head, labels = unwrapped(model), inputs.get("shift_labels", inputs.get("labels"))
    if head is None or "input_ids" not in inputs or labels is None or labels.ndim != 2:
        return None
    if labels_read_padding(head, inputs):
        return None
    targets = labels[:, 1:] if predicts_next(head) and "shift_labels" not in inputs else labels
    return -label_log_probs(model, inputs).sum() / (targets != IGNORED).sum().clamp(min=1)
