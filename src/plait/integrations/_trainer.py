"""transformers' Trainer, on plait's datasets."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor

from plait._core.errors import Error
from plait._core.padding import IGNORED
from plait._dataset import Dataset
from plait._loader import Loader
from plait._loader.loader import schedule_of
from plait._spec.batch import Batch
from plait.integrations._epochs import ExactEpochs
from plait.integrations._evaluation import Evaluation
from plait.integrations._own_loss import cross_entropy, is_cross_entropy

_HOOKS = ("_run_epoch", "_init_training_state", "get_resumed_dataloader", "loss_is_scaled_for_ga")


class Trainer(ExactEpochs):
    """A `transformers.Trainer` whose datasets come from `plait.prepare`.

        trainer = Trainer(model, args, train_dataset=data, loader_options={"max_tokens": 8192})
        trainer.train(resume_from_checkpoint=True)

    Each batch's loss is a mean, and is weighted by its share of the update's targets, over accumulation and ranks.
    A run resumes at the very batch where it stopped. Predictions are in the source's order.

    Args:
        loader_options: Keywords for `plait.Loader`, over those that follow from `args`.
        loss_fn: `loss_fn(model, batch)` gives the batch's mean loss. By default the model computes its own.
        predict_fn: `predict_fn(model, batch)` gives one prediction for each record. By default they are the logits.
    """

    loss_is_scaled_for_ga = False

    def __init__(
        self,
        *args: Any,
        loader_options: Mapping[str, Any] | None = None,
        loss_fn: Callable[[Any, Batch], Tensor] | None = None,
        predict_fn: Callable[[Any, Batch], Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if not all(hasattr(transformers.Trainer, hook) for hook in _HOOKS):
            raise Error(
                f"plait's Trainer needs hooks that transformers has in 5.27 but not in {transformers.__version__}. "
                "Upgrade transformers, or use plait.Loader in a loop of your own."
            )
        super().__init__(*args, **kwargs)
        self._loader_options, self._loss_fn, self._predict_fn = dict(loader_options or {}), loss_fn, predict_fn
        self._refuse_unsupported()

    def count_targets(self, batch: Batch) -> int:
        """What the batch's loss is a mean over: its top-level labels that count, or without those its records."""
        if "shift_labels" in batch:
            return int((batch["shift_labels"] != IGNORED).sum())
        if "labels" in batch:
            labels = batch["labels"]
            return int(((labels[:, 1:] if labels.ndim > 1 and self._is_causal else labels) != IGNORED).sum())
        return len(batch.info.records)

    def get_train_dataloader(self) -> Loader:
        """The loader. It never goes through `accelerator.prepare`, which would shard it a second time."""
        args = self.args
        defaults = {"batch_size": self._train_batch_size, "drop_last": args.dataloader_drop_last}
        return self._make_loader(
            self.train_dataset, defaults | {"shuffle": args.train_sampling_strategy != "sequential"}
        )

    def get_eval_dataloader(self, eval_dataset: Dataset | str | None = None) -> Loader:
        data = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        return self.get_test_dataloader(self.eval_dataset if data is None else data)

    def get_test_dataloader(self, test_dataset: Dataset) -> Loader:
        fixed = {"batch_size": self.args.eval_batch_size, "shuffle": False, "drop_last": False}
        return self._make_loader(test_dataset, {}, **fixed)

    def get_batch_samples(self, epoch_iterator: Iterator[Batch], num_batches: int, device: Any) -> tuple[Any, None]:
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        counts = torch.tensor([sum(map(self._weight, batches))], device=device)
        self._targets_per_rank = self.accelerator.gather(counts).sum().item() / self.args.world_size
        return batches, None

    def training_step(self, model: Any, inputs: Batch, num_items_in_batch: Any = None) -> Tensor:
        weight = self._weight(inputs)
        if inputs.info.filler:  # a mean over no targets can have NaN gradients, which a weight of 0 would not remove
            inputs.update(schedule_of(self._loader).delivery.first_record(self._loader.epoch, filler=False))
        # Trainer divides the loss by this. Weighting here holds for any model, and for any subclass's compute_loss.
        self.current_gradient_accumulation_steps = self._targets_per_rank / weight if weight else math.inf
        loss = super().training_step(model, inputs, None)
        return loss if weight else torch.zeros_like(loss)

    def compute_loss(self, model: Any, inputs: Batch, return_outputs: bool = False, **kwargs: Any) -> Any:
        if self._loss_fn is not None:
            loss = self._loss_fn(model, inputs)
            return (loss, None) if return_outputs else loss
        model_inputs = self._model_inputs(inputs)
        needs_model = return_outputs or kwargs.get("num_items_in_batch") is not None or not self._has_plain_loss
        if not needs_model and (own_loss := cross_entropy(model, model_inputs)) is not None:
            return own_loss
        return super().compute_loss(model, model_inputs, return_outputs, **kwargs)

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
        self._evaluation, self._predicting = Evaluation(dataloader), description == "Prediction"
        output = super().evaluation_loop(dataloader, description, loss_only, ignore_keys, metric_key_prefix)
        predictions, labels, metrics = self._evaluation.finish(self.accelerator, self.compute_metrics)
        del self._evaluation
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
        weight, batch, outputs = self._weight(inputs), self._prepare_inputs(inputs), None
        labels = batch.get("labels", batch.get("shift_labels"))
        with torch.no_grad(), self.compute_loss_context_manager():
            if not self._predicting or (labels is not None and self._loss_fn is None):
                if prediction_loss_only or self._predict_fn is not None:
                    loss = self.compute_loss(model, batch)
                else:
                    loss, outputs = self.compute_loss(model, batch, return_outputs=True)
                self._evaluation.add_loss(loss, weight)
            if not prediction_loss_only:
                predictions = self._predictions(model, batch, outputs, ignore_keys)
                if self.preprocess_logits_for_metrics is not None:
                    predictions = self.preprocess_logits_for_metrics(predictions, labels)
                self._evaluation.add_predictions(batch, predictions, labels)
        return None, None, None

    def _predictions(self, model: Any, batch: Batch, outputs: Any, ignore_keys: list[str] | None) -> Any:
        if self._predict_fn is not None:
            return self._predict_fn(model, batch)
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
        """The main stream, and whatever else the model's `forward` names; with no main stream, everything."""
        if "input_ids" not in batch:
            return dict(batch)
        named = inspect.signature(self.accelerator.unwrap_model(self.model).forward).parameters
        inputs = {**batch.main, **{key: value for key, value in batch.items() if key in named}}
        if "shift_labels" in inputs:  # transformers prefers them, but computes no loss at all without labels
            inputs.setdefault("labels", inputs["shift_labels"])
        return inputs

    @cached_property
    def _is_causal(self) -> bool:
        """Whether the model shifts labels, so that a row's first is no target. Trainer's own test misses GPT-2."""
        model = self.accelerator.unwrap_model(self.model)
        generates = hasattr(model, "can_generate") and model.can_generate()
        return self._loss_shifts_labels or (generates and not model.config.is_encoder_decoder)

    @cached_property
    def _has_plain_loss(self) -> bool:
        """Whether the default loss needs no logits but the labels'. A sharded model cannot be tried out on one rank."""
        reads_logits = self.label_smoother is not None or self.compute_loss_func is not None
        is_wrapped = self.is_fsdp_enabled or self.is_deepspeed_enabled or self.args.torch_compile
        return not (reads_logits or is_wrapped) and is_cross_entropy(self.accelerator.unwrap_model(self.model))

    def _weight(self, batch: Batch) -> int:
        return 0 if batch.info.filler else self.count_targets(batch)

    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: Any) -> None:
        return None  # so that every model returns a mean, whether it would have honoured the count or not

    def _prepare_inputs(self, inputs: Batch) -> Batch:
        return inputs.to(self.args.device)

    def _make_loader(self, data: Dataset, defaults: Mapping[str, Any], **fixed: Any) -> Loader:
        args = self.args
        options = {
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "group_by_length": args.train_sampling_strategy == "group_by_length" or None,
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory and args.device.type == "cuda",
            **defaults,
            **self._loader_options,
            **fixed,
        }
        if options.get("max_tokens") is not None:
            options["batch_size"] = None
        return Loader(data, **options, rank=args.process_index, world_size=args.world_size)

    def _refuse_unsupported(self) -> None:
        args = self.args
        unsupported = {
            "several GPUs in one process, which would cut a batch apart. Launch it with torchrun": args.n_gpu > 1,
            "tensor, context or sequence parallelism. Use plait.Loader in a loop of your own": (
                self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1
            ),
            "batch_eval_metrics or include_for_metrics. Return what the metrics need from predict_fn": (
                args.batch_eval_metrics or args.include_for_metrics
            ),
            'the strategy "batch_rebalance". Pass loader_options={"max_tokens": ...}': (
                args.train_sampling_strategy == "batch_rebalance"
            ),
        }
        for problem, present in unsupported.items():
            if present:
                raise Error(f"plait's Trainer does not take {problem}.")
