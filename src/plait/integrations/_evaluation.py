"""What a Trainer keeps of one pass of evaluation: a weighted loss, and predictions in the source's order."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers.trainer_utils import EvalPrediction, denumpify_detensorize

from plait._core.padding import IGNORED
from plait._core.trees import map_leaves
from plait._encoding.spec.batch import Batch
from plait._loading.loader import Loader, Outputs
from plait._loading.loader.collect import Collector
from plait._model.padding_side import is_left_padded
from plait.integrations._figures import Figures


class Evaluation:
    """`fill` follows the end of a short prediction. By default it is what `Outputs.stack` puts there."""

    def __init__(self, loader: Loader, fill: float | None) -> None:
        self._collector = Collector(loader)
        self.figures, self._fill = Figures(), fill

    def add_predictions(self, batch: Batch, predictions: Any, labels: Any) -> None:
        self._collector.add(batch, map_leaves(lambda leaf: _by_record(leaf, batch), (predictions, labels)))

    def finish(self, compute_metrics: Callable[[Any], Any] | None) -> tuple[Any, Any, dict[str, Any]]:
        """Predictions and labels for every row and skipped record of the source, and metrics over the rows."""
        metrics, outputs = self.figures.take(), self._collector.finish_by_row()
        if all(output is None for output in outputs):
            return None, None, metrics
        stacked = tuple(
            Outputs(None if pair is None else pair[part : part + 1] for pair in outputs).stack(fill=fill)[0]
            for part, fill in enumerate([self._fill, None])
        )
        if compute_metrics is not None:
            rows = [row for row, output in enumerate(outputs) if output is not None]
            usable = stacked if len(rows) == len(outputs) else map_leaves(lambda leaf: leaf[rows], stacked)
            metrics |= denumpify_detensorize(compute_metrics(EvalPrediction(*usable)))
        return stacked[0], stacked[1], metrics


def from_first_token(model: Any, batch: Batch, logits: Any, labels: Any) -> tuple[Any, Any]:
    """Move the logits and labels of left-padded rows to the start, so that no place depends on the batch's width."""
    mask: Any = batch.get("attention_mask")
    is_by_token = isinstance(logits, Tensor) and logits.ndim == 3 and is_left_padded(mask)
    if (
        not is_by_token
        or logits.shape[:2] != mask.shape
        or getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    ):
        return logits, labels
    real = mask.bool()

    def moved(values: Tensor, fill: float) -> Tensor:
        return torch.full_like(values, fill).index_put_((real.flip(1),), values[real])

    has_labels_by_token = isinstance(labels, Tensor) and labels.shape == mask.shape
    return moved(logits, torch.nan), moved(labels, IGNORED) if has_labels_by_token else labels


def _by_record(leaf: Any, batch: Batch) -> Any:
    """A tensor as an array. One that has an entry for each token of a packed row becomes a list of its records."""
    if not isinstance(leaf, Tensor):
        return leaf
    array = (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).detach().cpu().numpy()
    if "cu_seq_lens_q" in batch and array.shape[:2] == tuple(batch["input_ids"].shape):
        bounds = batch["cu_seq_lens_q"][: len(batch.info.records) + 1].tolist()
        return [array[0, start:stop] for start, stop in pairwise(bounds)]
    return array
