"""Gather weighted means and predictions over batches and ranks, and generate for `predict_with_generate`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers.trainer_utils import EvalPrediction, denumpify_detensorize

from plait._core.errors import Error
from plait._core.padding import IGNORED
from plait._core.ragged import Ragged
from plait._core.trees import map_leaves
from plait._encoding.spec.batch import MODEL_INPUTS, Batch
from plait._loading.loader import Loader, Outputs
from plait._loading.loader.collect import Collector
from plait._model.images import has_images
from plait._model.padding import is_left_padded


class RunningMeans:
    """Named figures to log. Each is weighted by the targets of the batches that had it, which need not be all."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[Any, int]] = {}

    def add(self, figures: Mapping[str, Any], targets: int) -> None:
        if not targets:
            return
        for name, value in figures.items():
            total, count = self._sums.get(name, (0.0, 0))
            mean = value.detach().float().reshape(()) if isinstance(value, Tensor) else value
            self._sums[name] = total + mean * targets, count + targets  # still a tensor, so that no GPU is waited for

    def take(self) -> dict[str, float]:
        """Return the means over all ranks since the last call. Every rank must call this."""
        own = [(name, float(total), count) for name, (total, count) in self._sums.items()]
        self._sums = {}
        sums: dict[str, tuple[float, int]] = {}
        for name, total, count in gather_object(own):
            total_so_far, count_so_far = sums.get(name, (0.0, 0))
            sums[name] = total_so_far + total, count_so_far + count
        return {name: total / count for name, (total, count) in sums.items()}


class Evaluation:
    """What is kept of one pass over a dataset: the mean loss, and predictions in the source's order.

    Args:
        fill: What follows the end of a short prediction. None leaves that to `Outputs.stack`.
    """

    def __init__(self, loader: Loader, fill: float | None) -> None:
        self.means = RunningMeans()
        self._collector = Collector(loader)
        self._fill = fill

    def add_predictions(self, batch: Batch, predictions: Any, labels: Any) -> None:
        self._collector.add(batch, map_leaves(lambda leaf: _by_record(leaf, batch), (predictions, labels)))

    def finish(self, compute_metrics: Callable[[Any], Any] | None) -> tuple[Any, Any, dict[str, Any]]:
        """Return predictions, labels and metrics. A skipped record has a filled row, which the metrics do not get."""
        metrics = self.means.take()
        pairs = self._collector.finish_by_row()
        rows = [row for row, pair in enumerate(pairs) if pair is not None]
        if not rows:
            return None, None, metrics
        [predictions] = Outputs(None if pair is None else pair[:1] for pair in pairs).stack(fill=self._fill)
        [labels] = Outputs(None if pair is None else pair[1:] for pair in pairs).stack()
        if compute_metrics is not None:
            usable = predictions, labels
            if len(rows) < len(pairs):
                usable = map_leaves(lambda leaf: leaf[rows], usable)
            metrics |= denumpify_detensorize(compute_metrics(EvalPrediction(*usable)))
        return predictions, labels, metrics


def _by_record(leaf: Any, batch: Batch) -> Any:
    """Turn a tensor into an array. If it has an entry for each token of a pack, split it into its records."""
    if not isinstance(leaf, Tensor):
        return leaf
    array = (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).detach().cpu().numpy()
    if "cu_seq_lens_q" in batch and array.shape[:2] == tuple(batch["input_ids"].shape):
        numbers = batch["seq_idx"].cpu().numpy()
        lengths = np.bincount(numbers[numbers >= 0], minlength=len(batch.info.records))
        return list(Ragged.from_lengths(array[numbers >= 0], lengths))
    return array


def logits_of(outputs: Any, ignore_keys: list[str] | None) -> Any:
    """Return a model's `logits`, or else all of its tensors but the loss, such as a span's start and end logits."""
    if not isinstance(outputs, Mapping):
        return outputs
    if "logits" in outputs:
        return outputs["logits"]
    ignored = {"loss", *(ignore_keys or ())}
    tensors = tuple(value for key, value in outputs.items() if key not in ignored and torch.is_tensor(value))
    return tensors[0] if len(tensors) == 1 else tensors


def without_left_padding(model: Any, batch: Batch, logits: Any, labels: Any) -> tuple[Any, Any]:
    """Move the logits and labels of left-padded rows to the start, so that no position depends on the batch's width."""
    mask: Any = batch.get("attention_mask")
    if not (isinstance(logits, Tensor) and logits.ndim == 3 and is_left_padded(mask)):
        return logits, labels
    is_encoder_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if is_encoder_decoder or logits.shape[:2] != mask.shape:  # these logits are not for the input's tokens
        return logits, labels
    real = mask.bool()

    def moved(values: Tensor, fill: float) -> Tensor:
        return torch.full_like(values, fill).index_put_((real.flip(1),), values[real])

    if isinstance(labels, Tensor) and labels.shape == mask.shape:
        labels = moved(labels, IGNORED)
    return moved(logits, torch.nan), labels


def generation_options(args: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords for `generate`: those of the training arguments, overridden by the call's own."""
    options = {"num_beams": getattr(args, "generation_num_beams", None)}
    if given.get("max_new_tokens") is None:
        options["max_length"] = getattr(args, "generation_max_length", None)
    return {name: value for each in (options, given) for name, value in each.items() if value is not None}


def generated_padding_id(model: Any, options: Mapping[str, Any]) -> int:
    """Return the id that `generate` puts behind a row that has ended."""
    config = options.get("generation_config") or model.generation_config
    for name in ("pad_token_id", "eos_token_id"):
        if (ids := options.get(name, getattr(config, name))) is not None:
            return int(torch.as_tensor(ids).flatten()[0])
    return 0


def generate(model: Any, inputs: Mapping[str, Any], options: Mapping[str, Any]) -> tuple[Tensor, Tensor | None]:
    """Return the generated ids, and the right ones if the batch has them. A causal model's leave out the prompt."""
    is_padded = "input_ids" in inputs and "attention_mask" in inputs and "cu_seq_lens_q" not in inputs
    if not is_padded or "shift_labels" in inputs:
        raise Error(
            "predict_with_generate needs a main stream that is padded, has an attention_mask and is not shifted. "
            "Evaluate on data.with_spec() with layout='padded', or pass predict_fn."
        )
    ids, mask, labels = inputs["input_ids"], inputs["attention_mask"], inputs.get("labels")
    if model.config.is_encoder_decoder:
        return model.generate(input_ids=ids, attention_mask=mask, **options), labels
    in_prompt = mask.bool()
    if labels is not None:
        in_prompt, labels = _split_off_last_answers(in_prompt, labels)
    others = {}
    if has_images(inputs):  # the images all stand in the prompts, and their tokens' types move with them
        others = {name: each for name, each in inputs.items() if name not in MODEL_INPUTS or "token_type" in name}
        for name in [name for name in others if "token_type" in name]:
            others[name], _ = _repadded(others[name], in_prompt, 0, pad_left=True)
    ids, mask = _repadded(ids, in_prompt, 0, pad_left=True)
    return model.generate(input_ids=ids, attention_mask=mask.long(), **others, **options)[:, ids.shape[1] :], labels


def _split_off_last_answers(real: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return a mask of each row's tokens before its last answer, and that answer. A row with no labels has none."""
    positions = torch.arange(labels.shape[1], device=labels.device)
    is_label = labels != IGNORED
    opens_an_answer = is_label & ~torch.nn.functional.pad(is_label[:, :-1], (1, 0))
    starts = torch.where(is_label.any(1), (opens_an_answer * positions).amax(1), len(positions))[:, None]
    in_prompt = real & (positions < starts)
    if not in_prompt.any(1).all():
        raise Error("A row is all labels, so it has no prompt to generate from. Supervise only its answer.")
    answers, _ = _repadded(labels, is_label & (positions >= starts), IGNORED, pad_left=False)
    return in_prompt, answers


def _repadded(values: Tensor, kept: Tensor, fill: int, *, pad_left: bool) -> tuple[Tensor, Tensor]:
    """Return the kept values of each row, padded anew, and their mask."""
    counts = kept.sum(1, keepdim=True)
    mask = torch.arange(int(counts.max()), device=values.device) < counts
    if pad_left:
        mask = mask.flip(1)
    return torch.full_like(mask, fill, dtype=values.dtype).masked_scatter(mask, values[kept]), mask
