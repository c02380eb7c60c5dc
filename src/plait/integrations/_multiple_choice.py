"""transformers' multiple-choice heads, which take [records, options, width] and would misread a flat stream."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from plait._encoding.spec.batch import Batch
from plait.ops import regroup


def is_head(model: Any) -> bool:
    return any(kind.__name__.endswith("ForMultipleChoice") for kind in type(model).__mro__)


def takes_options(model: Any, batch: Batch) -> bool:
    return "options" in batch and is_head(model)


def run(model: Any, batch: Batch) -> tuple[Any, Tensor]:
    """The outputs, in which an option that a record lacks has the logit -inf, and the mask of those that it has."""
    inputs, is_real = regroup(batch["options"]["text"], batch["options"])
    outputs = model(**{key: value for key, value in inputs.items() if key != "labels"}, return_dict=True)
    outputs["logits"] = outputs["logits"].masked_fill(~is_real, -torch.inf)
    return outputs, is_real


def loss_of(logits: Tensor, is_real: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    log_probs = logits.float().log_softmax(-1).masked_fill(~is_real, 0)
    # Only a filler has the label -100, and its loss gets no weight.
    right, even = log_probs.gather(1, labels.clamp(min=0)[:, None])[:, 0], log_probs.sum(1) / is_real.sum(1)
    return -((1 - smoothing) * right + smoothing * even).mean()
