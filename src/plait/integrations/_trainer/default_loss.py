"""Call the model for its own loss: with which inputs, by a cheaper way for language models, and over options."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers.loss.loss_utils import LOSS_MAPPING

from plait._core.errors import Error, show
from plait._core.padding import IGNORED
from plait._encoding.spec.batch import Batch
from plait._model import trials
from plait._model.anatomy import input_device, is_masked_lm, labels_read_padding, predicts_next, unwrapped
from plait._model.guard import unchecked
from plait._model.padding import with_positions
from plait.ops import label_log_probs, regroup


def known_labels(batch: Batch) -> Tensor:
    """Return the batch's `labels`, with -100 or NaN in place of the 0 that stands for a missing optional value."""
    labels, mask = batch["labels"], batch.get("labels_mask")
    if mask is None:
        return labels
    is_missing = ~mask.reshape(-1, *[1] * (labels.ndim - 1))
    return labels.masked_fill(is_missing, torch.nan if labels.is_floating_point() else IGNORED)


def model_inputs(model: Any, batch: Batch, *, needs_loss: bool) -> dict[str, Any]:
    """Return the main stream and whatever else the model's `forward` names. With no main stream, return everything."""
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


def loss_at_labels(model: Any, inputs: Mapping[str, Any]) -> Tensor | None:
    """Return the mean cross-entropy, from logits at the labels alone, or None where the model's loss would differ."""
    head = unwrapped(model)
    labels = inputs.get("shift_labels", inputs.get("labels"))
    if head is None or "input_ids" not in inputs or labels is None or labels.ndim != 2:
        return None
    if labels_read_padding(head, inputs):
        return None
    targets = labels[:, 1:] if predicts_next(head) and "shift_labels" not in inputs else labels
    return -label_log_probs(model, inputs).sum() / (targets != IGNORED).sum().clamp(min=1)


def is_plain_cross_entropy(model: Any) -> bool:
    """Try whether `loss_at_labels` gives the model's own loss. Some models add a term, or do not shift."""
    head = unwrapped(model)
    if head is None or not (head.can_generate() or is_masked_lm(head)):
        return False
    # A user's code may agree on the trial and differ later, as with a term that starts after a warm-up.
    has_users_code = (
        not type(head).forward.__module__.startswith("transformers.")
        or head.loss_function not in LOSS_MAPPING.values()
        or head._forward_hooks  # noqa: SLF001
    )
    if has_users_code or getattr(head.config, "output_router_logits", False):
        return False
    ids = _trial_ids(head)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.flip(1)}
    with unchecked(), trials.evaluating(model):
        try:
            expected = model(**inputs, return_dict=True)["loss"]
            actual = loss_at_labels(model, inputs)
        except Exception:  # the model needs more than tokens, so it keeps its own loss
            return False
    return actual is not None and bool(torch.isclose(expected.float(), actual.float(), rtol=2e-6, atol=0))


def measure_shifts(head: Any) -> dict[str, int]:
    """Try by how many positions a causal model's loss shifts each key: {"labels": 1, "shift_labels": 0} for Llama.

    A key is left out if the trial shows no clear answer.
    """
    if not predicts_next(head):
        return {}
    ids = _trial_ids(head)
    labels = ids.flip(1)
    shifts = {}
    for key in ("labels", "shift_labels"):
        with unchecked(), trials.evaluating(head), suppress(Exception):  # the model may need more than tokens
            output = head(input_ids=ids, **{"labels": labels, key: labels}, return_dict=True)
            logits, loss = output["logits"][0].float(), output["loss"].float()
            error_unshifted = abs(torch.nn.functional.cross_entropy(logits, labels[0]) - loss)
            error_shifted = abs(torch.nn.functional.cross_entropy(logits[:-1], labels[0, 1:]) - loss)
            if 100 * min(error_unshifted, error_shifted) < max(error_unshifted, error_shifted):
                shifts[key] = int(error_shifted < error_unshifted)
    return shifts


def _trial_ids(head: Any) -> Tensor:
    return torch.arange(4, 12, device=input_device(head))[None]


def is_multiple_choice(model: Any) -> bool:
    """Say whether the model is one of transformers' heads that take [records, options, width]."""
    return any(kind.__name__.endswith("ForMultipleChoice") for kind in type(model).__mro__)


def takes_options(model: Any, batch: Batch) -> bool:
    return "options" in batch and is_multiple_choice(model)


def run_on_options(model: Any, batch: Batch) -> tuple[Any, Tensor]:
    """Return a multiple-choice head's outputs, and a mask of each record's options. The others have the logit -inf."""
    inputs, is_real = regroup(batch["options"]["text"], batch["options"])
    outputs = model(**{key: value for key, value in inputs.items() if key != "labels"}, return_dict=True)
    outputs["logits"] = outputs["logits"].masked_fill(~is_real, -torch.inf)
    return outputs, is_real


def loss_over_options(logits: Tensor, is_real: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    log_probs = logits.float().log_softmax(-1).masked_fill(~is_real, 0)
    # Only a filler has the label -100, and its loss gets no weight.
    of_label = log_probs.gather(1, labels.clamp(min=0)[:, None])[:, 0]
    of_all_options = log_probs.sum(1) / is_real.sum(1)
    return -((1 - smoothing) * of_label + smoothing * of_all_options).mean()
