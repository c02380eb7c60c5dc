"""The loss of plait's Trainer: each batch's mean, weighted by its share of the update's targets."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from plait._core.errors import Error, show
from plait._core.padding import IGNORED
from plait._encoding.spec.batch import Batch
from plait._model.anatomy import is_masked_lm, is_stock, predicts_next, unwrapped
from plait.integrations._trainer import batch_checks, default_loss, hooks, images
from plait.integrations._trainer.data_checks import is_classifier
from plait.integrations._trainer.epochs import ExactEpochs
from plait.integrations._trainer.evaluation import Evaluation, RunningMeans

_LOGGED_BY_TRAINER = ("epoch", "step", "grad_norm", "learning_rate", "runtime")


class WeightedLoss(ExactEpochs):
    loss_is_scaled_for_ga = False
    _evaluation: Evaluation | None = None  # while a dataset is evaluated or predicted
    _why_ranks_need_images: str | None = None  # if either all ranks' batches must have images, or none
    _predicting = False  # within `predict`, where a batch may lack labels

    def __init__(
        self, *args: Any, loss_fn: Callable[[Any, Batch], Tensor | Mapping[str, Any]] | None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._loss_fn = loss_fn
        self._training_means = RunningMeans()
        self._call_checker = batch_checks.CallChecker()
        self._batch_weight = 0  # that of the batch in hand
        self._division_is_checked = False
        self._custom_fields: set[str] = set()  # the names of the user's own fields, in all the data seen
        self._loss_values: set[str] = set()  # and those of the values that lie at the labels' places

    def count_targets(self, batch: Batch) -> int:
        """Count what the batch's loss is a mean over: its top-level labels other than -100, or else its records."""
        if "shift_labels" in batch:
            return int((batch["shift_labels"] != IGNORED).sum())
        if not isinstance(batch.get("labels"), Tensor):
            return len(batch.info.records)
        labels = batch["labels"] if self._loss_fn else default_loss.known_labels(batch)
        if labels.is_floating_point():
            return labels.numel()
        if labels.ndim > 1 and self._is_causal:
            labels = labels[:, 1:]
        return int((labels != IGNORED).sum())

    def get_batch_samples(self, epoch_iterator: Iterator[Batch], num_batches: int, device: Any) -> tuple[Any, None]:
        if self.is_in_train and "get_batch_samples" not in self._hooks_called:  # the run's first update
            hooks.require_ddp(self.accelerator, self.model_wrapped)
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        if self._why_ranks_need_images:
            images.require_ranks_alike(batches, self.accelerator, self._why_ranks_need_images)
        counts = torch.tensor([sum(map(self._weight_of, batches))], device=device)
        self._targets_per_rank = self.accelerator.gather(counts).sum().item() / self.args.world_size
        return batches, None

    def training_step(self, model: Any, inputs: Batch, num_items_in_batch: Any = None) -> Tensor:
        if self.is_in_train:
            hooks.require_calls(self._hooks_called)
        self._batch_weight = weight = self._weight_of(inputs)
        if inputs.info.filler:  # a mean over no targets can have NaN gradients, which a weight of 0 would not remove
            inputs.update(self._loader._source.with_labels(inputs, self._loader.epoch))
        # Trainer divides the loss by this. Weighting here holds for any model, and for any subclass's compute_loss.
        self.current_gradient_accumulation_steps = divisor = self._targets_per_rank / weight if weight else math.inf
        inputs = self._prepare_inputs(inputs)  # first, since the checker knows a pack by the identity of its tensor
        with self._call_checker.checking(model, inputs, "training"):
            if self._division_is_checked or abs(divisor - 1) < 0.1:  # a division by about 1 would not show
                loss = super().training_step(model, inputs, None)
            else:
                with hooks.checking_division(self, divisor) as check:
                    loss = super().training_step(model, inputs, None)
                    check(loss)
                self._division_is_checked = True
        return loss if weight else torch.zeros_like(loss)

    def compute_loss(self, model: Any, inputs: Batch, return_outputs: bool = False, **kwargs: Any) -> Any:
        if self._loss_fn is not None:
            loss, figures = _split_result(self._loss_fn(model, inputs))
            means = self._evaluation.means if self._evaluation else self._training_means
            means.add(figures, self._batch_weight)
            return (loss, None) if return_outputs else loss
        if default_loss.takes_options(self._bare_model, inputs):
            loss, outputs = self._loss_over_options(model, inputs)
            return (loss, outputs) if return_outputs else loss
        model_inputs = self._model_inputs(inputs)
        self._check_default_loss(inputs, model_inputs)
        if self.compute_loss_func is not None or (self.label_smoother is not None and "labels" in model_inputs):
            loss, outputs = self._loss_from_outputs(model, inputs, model_inputs)
            return (loss, outputs) if return_outputs else loss
        needs_all_logits = return_outputs or kwargs.get("num_items_in_batch") is not None or not self._has_plain_loss
        if not needs_all_logits and (cheaper := default_loss.loss_at_labels(model, model_inputs)) is not None:
            return cheaper
        return super().compute_loss(model, model_inputs, return_outputs, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        is_training_log = "loss" in logs and "learning_rate" in logs  # all ranks make this call, as `take` needs
        if is_training_log and self._loss_fn is not None:
            logs.update(self._training_means.take())
        super().log(logs, *args, **kwargs)

    def _check_default_loss(self, batch: Batch, inputs: Mapping[str, Any]) -> None:
        # A subclass's compute_loss may read the rest of the batch.
        if self._has_own_compute_loss or self._predicting or batch.info.filler:
            return
        head = self._bare_model
        batch_checks.require_all_read(head, batch, inputs, self.label_names, self._custom_fields, self._loss_values)
        # The user's compute_loss_func or model may take any labels.
        if self.compute_loss_func is not None or unwrapped(head) is None or not is_stock(head):
            return
        if not is_classifier(head):
            batch_checks.require_next_tokens(head, inputs, {} if self.label_smoother else self._model_shifts)
        elif "labels" in inputs:
            batch_checks.require_fitting_labels(head, inputs["labels"])

    def _loss_from_outputs(self, model: Any, batch: Batch, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
        """Return the mean loss by `compute_loss_func` or the label smoother, and the model's outputs."""
        labels = inputs.pop("labels", None)
        is_shifted = inputs.pop("shift_labels", None) is not None
        make_decoder_inputs = getattr(self._bare_model, "prepare_decoder_input_ids_from_labels", None)
        if make_decoder_inputs and labels is not None and "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = make_decoder_inputs(labels=labels)
        outputs = model(**inputs)
        if self.compute_loss_func is None:
            return self.label_smoother(outputs, labels, shift_labels=self._is_causal and not is_shifted), outputs
        # Given this batch's own count, a function that divides its sum by the count gives a mean too.
        targets = torch.tensor(max(self.count_targets(batch), 1), device=self.args.device)
        return self.compute_loss_func(outputs, labels, num_items_in_batch=targets), outputs

    def _loss_over_options(self, model: Any, batch: Batch) -> tuple[Tensor, Any]:
        if not (self._has_own_compute_loss or self._evaluation):
            batch_checks.require_all_read(self._bare_model, batch, {}, ["options", "label"], self._custom_fields)
        outputs, is_real = default_loss.run_on_options(model, batch)
        labels = batch["label"]
        if self.compute_loss_func is not None:
            return self.compute_loss_func(outputs, labels, num_items_in_batch=labels.new_tensor(len(labels))), outputs
        smoothing = self.args.label_smoothing_factor
        return default_loss.loss_over_options(outputs["logits"], is_real, labels, smoothing), outputs

    def _model_inputs(self, batch: Batch) -> dict[str, Any]:
        return default_loss.model_inputs(self._bare_model, batch, needs_loss=not self._predicting)

    def _weight_of(self, batch: Batch) -> int:
        return 0 if batch.info.filler else self.count_targets(batch)

    @property
    def _has_own_compute_loss(self) -> bool:
        return type(self).compute_loss is not WeightedLoss.compute_loss

    @property
    def _has_vocabulary_head(self) -> bool:
        head = unwrapped(self._bare_model)
        return head is not None and (head.can_generate() or is_masked_lm(head))

    @property
    def _needs_all_logits(self) -> bool:
        """Whether the default loss makes logits for every cell of a batch, and not for its labels alone."""
        if self._loss_fn or self._has_own_compute_loss or not self._has_vocabulary_head:
            return False
        return bool(self.compute_loss_func or self.label_smoother or not self._has_plain_loss)

    @property
    def _is_sharded(self) -> bool:
        return bool(self.is_fsdp_enabled or self.is_deepspeed_enabled)

    @property
    def _bare_model(self) -> Any:
        """The model without the wrappers of DDP, `torch.compile` and PEFT, whose `forward` takes any keyword."""
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        return model.get_base_model() if hasattr(model, "get_base_model") else model

    @cached_property
    def _is_causal(self) -> bool:
        """Whether the model shifts labels, so that a row's first is no target. Trainer's own test misses GPT-2."""
        model = self._bare_model
        return self._loss_shifts_labels or (hasattr(model, "can_generate") and predicts_next(model))

    @cached_property
    def _has_plain_loss(self) -> bool:
        """Whether the default loss needs logits only at the labels. A sharded model cannot be tried out on one rank."""
        if self._is_sharded or self.args.torch_compile:
            return False
        return default_loss.is_plain_cross_entropy(self.accelerator.unwrap_model(self.model))

    @cached_property
    def _model_shifts(self) -> dict[str, int]:
        return {} if self._is_sharded else default_loss.measure_shifts(self._bare_model)

    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: Any) -> None:
        return None  # so that every model returns a mean, whether it would have honoured the count or not

    def _prepare_inputs(self, inputs: Batch) -> Batch:
        return inputs.to(self.args.device)

    def _track_num_input_tokens(self, inputs: Batch) -> None:
        """Count the tokens of all streams. Trainer counts only the main one, and tells a pack's padding by its ids."""
        kind = self.args.include_num_input_tokens_seen
        if kind == "no":
            return
        count = 0
        if not inputs.info.filler:
            count = sum(_count_tokens(each, with_padding=kind == "all") for _, each in batch_checks.streams_in(inputs))
        counts = self.accelerator.gather(torch.tensor([count], device=self.args.device))
        self.state.num_input_tokens_seen += counts.sum().item()


def _count_tokens(stream: Mapping[str, Any], *, with_padding: bool) -> int:
    real = stream["seq_idx"] >= 0 if "seq_idx" in stream else stream.get("attention_mask")
    return int(stream["input_ids"].numel() if with_padding or real is None else real.sum())


def _split_result(result: Any) -> tuple[Tensor, dict[str, Any]]:
    """Split what a `loss_fn` returned into the loss and the other figures to log."""
    figures = dict(result) if isinstance(result, Mapping) else {"loss": result}
    loss = figures.pop("loss", None)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise Error(
            f"loss_fn must return the mean loss as a tensor, or a mapping with that under 'loss', not {show(result)}."
        )
    for name, value in figures.items():
        if not (isinstance(value, int | float) or (hasattr(value, "shape") and math.prod(value.shape) == 1)):
            raise Error(f"loss_fn's {show(name)} must be one number to log, not {show(value)}. Take its mean.")
        if name in _LOGGED_BY_TRAINER:
            raise Error(f"The Trainer logs {show(name)} itself. Give loss_fn's figure another name.")
    return loss, figures
