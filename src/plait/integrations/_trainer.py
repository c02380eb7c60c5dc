"""transformers' Trainer, on plait's datasets."""

from __future__ import annotations

import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor

from plait._core.errors import Error
from plait._core.padding import IGNORED
from plait._dataset import Dataset, records_of
from plait._loader import Loader
from plait._loader.loader import schedule_of
from plait._mix import Mix
from plait._models.anatomy import predicts_next
from plait._spec.batch import Batch
from plait.integrations import _arguments, _generating, _hooks, _inputs, _multiple_choice
from plait.integrations._epochs import ExactEpochs
from plait.integrations._evaluation import Evaluation
from plait.integrations._figures import Figures, loss_and_figures
from plait.integrations._own_loss import cross_entropy, is_cross_entropy


class Trainer(ExactEpochs):
    """A `transformers.Trainer` whose datasets come from `plait.prepare`, or for training from `plait.mix`.

        trainer = Trainer(model, args, train_dataset=data, loader_options={"max_tokens": 8192})
        trainer.train(resume_from_checkpoint=True)

    Each batch's loss is a mean, and is weighted by its share of the update's targets, over accumulation and ranks.
    A run resumes at the very batch where it stopped. Predictions are in the source's order.

    Args:
        loader_options: Keywords for `plait.Loader`, over those that follow from `args`.
        loss_fn: `loss_fn(model, batch)` gives the batch's mean loss, or a mapping with that under "loss" and more
            figures to log. By default the model computes its own.
        predict_fn: `predict_fn(model, batch)` gives one prediction for each record. By default they are the logits.
    """

    loss_is_scaled_for_ga = False
    eval_dataset: Any
    _evaluation: Evaluation | None = None

    def __init__(
        self,
        *args: Any,
        loader_options: Mapping[str, Any] | None = None,
        loss_fn: Callable[[Any, Batch], Tensor | Mapping[str, Any]] | None = None,
        predict_fn: Callable[[Any, Batch], Any] | None = None,
        **kwargs: Any,
    ) -> None:
        _hooks.require_hooks()
        super().__init__(*args, **kwargs)
        self._loader_options, self._loss_fn, self._predict_fn = dict(loader_options or {}), loss_fn, predict_fn
        self._figures, self._targets, self._scaling_is_checked = Figures(), 0, False
        self._generation: dict[str, Any] = {}
        _arguments.refuse_unsupported(self)
        given = inspect.signature(transformers.Trainer.__init__).bind(self, *args, **kwargs).arguments
        _arguments.warn_of_idle(
            self.args, given | {"loader_options": loader_options, "loss_fn": loss_fn, "predict_fn": predict_fn}
        )
        if isinstance(self.eval_dataset, Mapping):
            self.eval_dataset = dict(self.eval_dataset)
        _refuse_mix(self.eval_dataset)
        self._evaluated: Mapping[str, Dataset] = self.eval_dataset if isinstance(self.eval_dataset, dict) else {}
        self._evaluated_name: str | None = None
        self._inputs_are_checked = False
        if loss_fn is None and not (self.is_fsdp_enabled or self.is_deepspeed_enabled):
            _inputs.warn_of_unsafe_packs(self.model, self.train_dataset)
        if config := getattr(self.args, "generation_config", None):
            self.model.generation_config = transformers.Seq2SeqTrainer.load_generation_config(config)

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

    def get_train_dataloader(self) -> Loader:
        """The loader. It never goes through `accelerator.prepare`, which would shard it a second time."""
        args, self._figures = self.args, Figures()  # auto_find_batch_size starts again in the middle of an update
        defaults = {"batch_size": self._train_batch_size, "drop_last": args.dataloader_drop_last}
        return self._make_loader(
            self.train_dataset, defaults | {"shuffle": args.train_sampling_strategy != "sequential"}
        )

    def get_eval_dataloader(self, eval_dataset: Dataset | str | None = None) -> Loader:
        data = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        return self.get_test_dataloader(self.eval_dataset if data is None else data)

    def get_test_dataloader(self, test_dataset: Dataset) -> Loader:
        _refuse_mix(test_dataset)
        _inputs.require_same_classes(self.train_dataset, test_dataset)
        if isinstance(self.train_dataset, Mix):
            named = [*self._evaluated.items(), *self.train_dataset.datasets.items()]
            own = (name for name, data in named if records_of(data) is records_of(test_dataset))
            self._evaluated_name = next(own, None)
        fixed = {"batch_size": self.args.eval_batch_size, "shuffle": False, "drop_last": False}
        if isinstance(budgets := self._loader_options.get("max_tokens"), Mapping):
            fixed["max_tokens"] = max(budgets.values())
        if isinstance(self.train_dataset, Mix) and not isinstance(
            names := self._loader_options.get("distinct", False), bool
        ):
            fixed["distinct"] = [
                name for name in ([names] if isinstance(names, str) else names) if name in test_dataset.spec.fields
            ]
        return self._make_loader(test_dataset, {}, **fixed)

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
            inputs.update(schedule_of(self._loader).in_place_of(inputs, self._loader.epoch))
        # Trainer divides the loss by this. Weighting here holds for any model, and for any subclass's compute_loss.
        self.current_gradient_accumulation_steps = divisor = self._targets_per_rank / weight if weight else math.inf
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
        if self.is_in_train and not self._inputs_are_checked and type(self).compute_loss is Trainer.compute_loss:
            _inputs.warn_of_unused(inputs, [*model_inputs, *self.label_names])
            self._inputs_are_checked = True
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

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **generation: Any,
    ) -> dict[str, float]:
        """Further keywords go to `generate`, under `predict_with_generate`."""
        if isinstance(eval_dataset, Mapping):
            eval_dataset = dict(eval_dataset)
            self._evaluated = {**self._evaluated, **eval_dataset}
        with self._generating_with(generation):
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)

    def predict(
        self,
        test_dataset: Dataset,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "test",
        **generation: Any,
    ) -> Any:
        with self._generating_with(generation):
            return super().predict(test_dataset, ignore_keys, metric_key_prefix)

    def evaluation_loop(
        self,
        dataloader: Loader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Trainer's loop prepares the model and calls `prediction_step`; what that finds is kept in `_evaluation`."""
        loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        fill: float | None = _generating.padding_id(self._bare_model, self._generation) if self._generates else None
        if _multiple_choice.is_head(self._bare_model) and self._predict_fn is None:
            fill = None if self.preprocess_logits_for_metrics else -math.inf  # NaN would win an argmax
        self._evaluation, self._predicting = Evaluation(dataloader, fill), description == "Prediction"
        try:
            output = super().evaluation_loop(dataloader, description, loss_only, ignore_keys, metric_key_prefix)
            predictions, labels, metrics = self._evaluation.finish(self.compute_metrics)
        finally:
            self._evaluation = None
        sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        if self.args.world_size > 1 and self.model_wrapped is self.model and not sharded:
            # Having prepared the model for evaluation, accelerate would let a later train() run without DDP.
            self.model._is_accelerate_prepared = False  # noqa: SLF001
        for name, value in metrics.items():
            output.metrics[f"{metric_key_prefix}_{name.removeprefix(f'{metric_key_prefix}_')}"] = value
        return output._replace(predictions=predictions, label_ids=labels)

    def prediction_step(
        self, model: Any, inputs: Batch, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[None, None, None]:
        assert self._evaluation is not None
        if self._evaluated_name is not None:
            inputs.info.datasets = [self._evaluated_name] * len(inputs.info.records)
        self._targets, batch, outputs = self._weight(inputs), self._prepare_inputs(inputs), None
        labels, wants_logits = self._labels(batch), not (prediction_loss_only or self._predict_fn or self._generates)
        with torch.no_grad(), self.compute_loss_context_manager():
            if not self._predicting or (labels is not None and self._loss_fn is None):
                if wants_logits:
                    loss, outputs = self.compute_loss(model, batch, return_outputs=True)
                else:
                    loss = self.compute_loss(model, batch)
                self._evaluation.figures.add({"loss": loss.item()}, self._targets)
            if not prediction_loss_only:
                if self._generates:
                    options = _generating.generation_options(self.args, self._generation)
                    predictions, labels = _generating.generate(
                        self.accelerator.unwrap_model(self.model), batch.main, options
                    )
                else:
                    predictions = self._predictions(model, batch, outputs, ignore_keys)
                if self.preprocess_logits_for_metrics is not None:
                    predictions = self.preprocess_logits_for_metrics(predictions, labels)
                self._evaluation.add_predictions(batch, predictions, labels)
        return None, None, None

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
        (outputs, is_real), labels = _multiple_choice.run(model, batch), batch["label"]
        if self.compute_loss_func is not None:
            return self.compute_loss_func(outputs, labels, num_items_in_batch=labels.new_tensor(len(labels))), outputs
        return _multiple_choice.loss_of(outputs["logits"], is_real, labels, self.args.label_smoothing_factor), outputs

    def _labels(self, batch: Batch) -> Any:
        """Those that `label_names` names, or by default the model."""
        if _multiple_choice.takes_options(self._bare_model, batch):
            return None if "label_mask" in batch else batch["label"]
        names = self.label_names
        if "labels" in batch and names in ([], ["labels"]):
            return _inputs.known_labels(batch)
        if names and all(name in batch for name in names):
            return batch[names[0]] if len(names) == 1 else tuple(batch[name] for name in names)
        if self.args.label_names and not self._predicting and "shift_labels" not in batch:
            warnings.warn(f"label_names has no effect: the batch lacks some of {names}.", stacklevel=2)
        return batch.get("labels", batch.get("shift_labels"))

    def _predictions(self, model: Any, batch: Batch, outputs: Any, ignore_keys: list[str] | None) -> Any:
        if self._predict_fn is not None:
            return self._predict_fn(model, batch)
        if _multiple_choice.takes_options(self._bare_model, batch):
            return (outputs or _multiple_choice.run(model, batch)[0])["logits"]
        if self._loss_fn is not None and "input_ids" not in batch:
            raise Error(
                "The batch has no main stream to take logits from. Pass predict_fn(model, batch) to the Trainer."
            )
        outputs = model(**self._model_inputs(batch)) if outputs is None else outputs
        if isinstance(outputs, Mapping):
            ignored = {"loss", *(ignore_keys or ())}
            tensors = tuple(value for key, value in outputs.items() if key not in ignored and torch.is_tensor(value))
            return outputs["logits"] if "logits" in outputs else tensors[0] if len(tensors) == 1 else tensors
        return outputs

    def _model_inputs(self, batch: Batch) -> dict[str, Any]:
        return _inputs.model_inputs(self._bare_model, batch, needs_loss=not (self._evaluation and self._predicting))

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
        is_wrapped = self.is_fsdp_enabled or self.is_deepspeed_enabled or self.args.torch_compile
        return not is_wrapped and is_cross_entropy(self.accelerator.unwrap_model(self.model))

    @property
    def _generates(self) -> bool:
        return getattr(self.args, "predict_with_generate", False) and self._predict_fn is None

    @contextmanager
    def _generating_with(self, options: Mapping[str, Any]) -> Iterator[None]:
        """They add to those of an outer call, since `evaluate` calls itself for each of several datasets."""
        if options and not self._generates:
            raise Error(f"{sorted(options)} would go to generate, which needs predict_with_generate and no predict_fn.")
        outer, self._generation = self._generation, {**self._generation, **options}
        try:
            yield
        finally:
            self._generation = outer

    def _weight(self, batch: Batch) -> int:
        return 0 if batch.info.filler else self.count_targets(batch)

    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: Any) -> None:
        return None  # so that every model returns a mean, whether it would have honoured the count or not

    def _prepare_inputs(self, inputs: Batch) -> Batch:
        return inputs.to(self.args.device)

    def _track_num_input_tokens(self, inputs: Batch) -> None:
        """Trainer's own count would miss all streams but the main one, and tell a pack's padding by its ids."""
        if (kind := self.args.include_num_input_tokens_seen) != "no":
            count = 0 if inputs.info.filler else _count_tokens(inputs, with_padding=kind == "all")
            counts = self.accelerator.gather(torch.tensor([count], device=self.args.device))
            self.state.num_input_tokens_seen += counts.sum().item()

    def _make_loader(self, data: Dataset | Mix, defaults: Mapping[str, Any], **fixed: Any) -> Loader:
        options = {**_arguments.loader_options(self.args), **defaults, **self._loader_options, **fixed}
        if options.get("max_tokens") is not None:
            options["batch_size"] = None
        return Loader(data, **options, rank=self.args.process_index, world_size=self.args.world_size)


def _refuse_mix(data: Any) -> None:
    if any(isinstance(each, Mix) for each in (data.values() if isinstance(data, dict) else [data])):
        raise Error(
            "A mix repeats some records and leaves others out, so it is for training. Evaluate on its datasets."
        )


def _count_tokens(entries: Mapping[str, Any], *, with_padding: bool) -> int:
    count = sum(_count_tokens(each, with_padding=with_padding) for each in entries.values() if isinstance(each, dict))
    if "input_ids" not in entries:
        return count
    real = entries["seq_idx"] >= 0 if "seq_idx" in entries else entries.get("attention_mask")
    return count + int(entries["input_ids"].numel() if with_padding or real is None else real.sum())
