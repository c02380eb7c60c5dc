"""The loss of plait's Trainer: each batch's mean, weighted by its share of the update's targets."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from plait._core.padding import IGNORED
from plait._encoding.spec.batch import Batch
from plait._model.anatomy import is_stock, predicts_next, unwrapped
from plait.integrations import _classes, _hooks, _inputs, _labels, _multiple_choice
from plait.integrations._calls import CallChecker, streams_in
from plait.integrations._epochs import ExactEpochs
from plait.integrations._evaluation import Evaluation
from plait.integrations._figures import Figures, loss_and_figures
from plait.integrations._own_loss import cross_entropy, is_cross_entropy, shifts_of


class WeightedLoss(ExactEpochs):
    loss_is_scaled_for_ga = False
    _evaluation: Evaluation | None = None
    _predicting = False

    def __init__(
        self, *args: Any, loss_fn: Callable[[Any, Batch], Tensor | Mapping[str, Any]] | None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._loss_fn, self._figures, self._calls = loss_fn, Figures(), CallChecker()
        self._targets, self._scaling_is_checked = 0, False

    def count_targets(self, batch: Batch) -> int:
        """What the batch's loss is a mean over: its top-level labels that count, or without those its records."""
        if "shift_labels" in batch:
            return int((batch["shift_labels"] != IGNORED).sum())
        if "labels" in batch:
            labels = batch["labels"] if self._loss_fn else _inputs.known_labels(batch)
            if labels.is_floating_point():
                return labels.numel()
            return int(((labels[:, 1:] if labels.ndim > 1 and self._is_causal else labels) != IGNORED).sum())
        return len(batch.info.records)

    def get_batch_samples(self, epoch_iterator: Iterator[Batch], num_batches: int, device: Any) -> tuple[Any, None]:
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        counts = torch.tensor([sum(map(self._weight, batches))], device=device)
        self._targets_per_rank = self.accelerator.gather(counts).sum().item() / self.args.world_size
        return batches, None

    def training_step(self, model: Any, inputs: Batch, num_items_in_batch: Any = None) -> Tensor:
        if self.is_in_train:
            _hooks.require_calls(self._called)
        self._targets = weight = self._weight(inputs)
        if inputs.info.filler:  # a mean over no targets can have NaN gradients, which a weight of 0 would not remove
            row = self._loader._source.row_of_filler(inputs)
            inputs.update(self._loader._delivery.one_row(row, self._loader.epoch, filler=False))
        # Trainer divides the loss by this. Weighting here holds for any model, and for any subclass's compute_loss.
        self.current_gradient_accumulation_steps = divisor = self._targets_per_rank / weight if weight else math.inf
        inputs = self._prepare_inputs(inputs)  # the checker knows a pack by its very tensor
        with self._calls.checking(model, inputs, "training"):
            if self._scaling_is_checked or abs(divisor - 1) < 0.1:  # then the division would not show
                loss = super().training_step(model, inputs, None)
            else:
                with _hooks.checked_scaling(self, divisor) as check:
                    check(loss := super().training_step(model, inputs, None))
                self._scaling_is_checked = True
        return loss if weight else torch.zeros_like(loss)

    def compute_loss(self, model: Any, inputs: Batch, return_outputs: bool = False, **kwargs: Any) -> Any:
        if self._loss_fn is not None:
            loss, figures = loss_and_figures(self._loss_fn(model, inputs))
            (self._evaluation.figures if self._evaluation else self._figures).add(figures, self._targets)
            return (loss, None) if return_outputs else loss
        if _multiple_choice.takes_options(self._bare_model, inputs):
            loss, outputs = self._loss_over_options(model, inputs)
            return (loss, outputs) if return_outputs else loss
        model_inputs = self._model_inputs(inputs)
        self._check_default_loss(inputs, model_inputs)
        if self.compute_loss_func is not None or (self.label_smoother is not None and "labels" in model_inputs):
            loss, outputs = self._loss_from_outputs(model, inputs, model_inputs)
            return (loss, outputs) if return_outputs else loss
        needs_model = return_outputs or kwargs.get("num_items_in_batch") is not None or not self._has_plain_loss
        if not needs_model and (own_loss := cross_entropy(model, model_inputs)) is not None:
            return own_loss
        return super().compute_loss(model, model_inputs, return_outputs, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and "learning_rate" in logs and self._loss_fn is not None:  # the one that all ranks make
            logs.update(self._figures.take())
        super().log(logs, *args, **kwargs)

    def _check_default_loss(self, batch: Batch, inputs: Mapping[str, Any]) -> None:
        """A subclass's `compute_loss` may read the rest of the batch, and `compute_loss_func` any labels."""
        if self._has_own_compute_loss or (self._evaluation and self._predicting) or batch.info.filler:
            return
        head = self._bare_model
        _inputs.require_all_read(head, batch, inputs, self.label_names)
        if self.compute_loss_func is not None or unwrapped(head) is None or not is_stock(head):
            return
        if not _classes.is_classifier(head):
            _labels.require_next_tokens(head, inputs, {} if self.label_smoother else self._own_shifts)
        elif "labels" in inputs:
            _labels.require_fitting_labels(head, inputs["labels"])

    def _loss_from_outputs(self, model: Any, batch: Batch, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
        """By `compute_loss_func` or the label smoother. Given this batch's own count, either gives a mean."""
        labels, is_shifted = inputs.pop("labels", None), inputs.pop("shift_labels", None) is not None
        start_decoder = getattr(self._bare_model, "prepare_decoder_input_ids_from_labels", None)
        if start_decoder and labels is not None and "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = start_decoder(labels=labels)
        outputs = model(**inputs)
        if self.compute_loss_func is None:
            return self.label_smoother(outputs, labels, shift_labels=self._is_causal and not is_shifted), outputs
        targets = torch.tensor(max(self.count_targets(batch), 1), device=self.args.device)
        return self.compute_loss_func(outputs, labels, num_items_in_batch=targets), outputs

    def _loss_over_options(self, model: Any, batch: Batch) -> tuple[Tensor, Any]:
        if not (self._has_own_compute_loss or self._evaluation):
            _inputs.require_all_read(self._bare_model, batch, {}, ["options", "label"])
        (outputs, is_real), labels = _multiple_choice.run(model, batch), batch["label"]
        if self.compute_loss_func is not None:
            return self.compute_loss_func(outputs, labels, num_items_in_batch=labels.new_tensor(len(labels))), outputs
        return _multiple_choice.loss_of(outputs["logits"], is_real, labels, self.args.label_smoothing_factor), outputs

    def _model_inputs(self, batch: Batch) -> dict[str, Any]:
        return _inputs.model_inputs(self._bare_model, batch, needs_loss=not (self._evaluation and self._predicting))

    @property
    def _has_own_compute_loss(self) -> bool:
        return type(self).compute_loss is not WeightedLoss.compute_loss

    @property
    def _is_sharded(self) -> bool:
        return bool(self.is_fsdp_enabled or self.is_deepspeed_enabled)

    @property
    def _bare_model(self) -> Any:
        """Without the wrappers of DDP, `torch.compile` and PEFT, whose `forward` takes any keyword."""
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        return model.get_base_model() if hasattr(model, "get_base_model") else model

    @cached_property
    def _is_causal(self) -> bool:
        """Whether the model shifts labels, so that a row's first is no target. Trainer's own test misses GPT-2."""
        model = self._bare_model
        return self._loss_shifts_labels or (hasattr(model, "can_generate") and predicts_next(model))

    @cached_property
    def _has_plain_loss(self) -> bool:
        """Whether the default loss needs no logits but the labels'. A sharded model cannot be tried out on one rank."""
        is_wrapped = self._is_sharded or self.args.torch_compile
        return not is_wrapped and is_cross_entropy(self.accelerator.unwrap_model(self.model))

    @cached_property
    def _own_shifts(self) -> dict[str, int]:
        return {} if self._is_sharded else shifts_of(self._bare_model)

    def _weight(self, batch: Batch) -> int:
        return 0 if batch.info.filler else self.count_targets(batch)

    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: Any) -> None:
        return None  # so that every model returns a mean, whether it would have honoured the count or not

    def _prepare_inputs(self, inputs: Batch) -> Batch:
        return inputs.to(self.args.device)

    def _track_num_input_tokens(self, inputs: Batch) -> None:
        """Trainer's own count would miss all streams but the main one, and tell a pack's padding by its ids."""
        if (kind := self.args.include_num_input_tokens_seen) != "no":
            streams = () if inputs.info.filler else streams_in(inputs)
            count = sum(_count_tokens(stream, with_padding=kind == "all") for _, stream in streams)
            counts = self.accelerator.gather(torch.tensor([count], device=self.args.device))
            self.state.num_input_tokens_seen += counts.sum().item()


def _count_tokens(stream: Mapping[str, Any], *, with_padding: bool) -> int:
    real = stream["seq_idx"] >= 0 if "seq_idx" in stream else stream.get("attention_mask")
    return int(stream["input_ids"].numel() if with_padding or real is None else real.sum())
