"""transformers' Trainer, on plait's datasets."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor

from plait._core.errors import Error
from plait._data.dataset import Dataset, require_dataset
from plait._data.mix import Mix
from plait._encoding.spec import Spec
from plait._encoding.spec.batch import Batch
from plait._loading.loader import Loader
from plait._model.anatomy import is_stock, unwrapped
from plait.integrations import (
    _arguments,
    _classes,
    _generating,
    _hooks,
    _inputs,
    _labels,
    _multiple_choice,
    _tokenizers,
)
from plait.integrations._evaluation import Evaluation, from_first_token
from plait.integrations._figures import Figures
from plait.integrations._saving import save_specs
from plait.integrations._weighted_loss import WeightedLoss


class Trainer(WeightedLoss):
    """A `transformers.Trainer` whose datasets come from `plait.prepare`, or for training from `plait.mix`.

        trainer = Trainer(model, args, train_dataset=data, loader_options={"max_tokens": 8192})
        trainer.train(resume_from_checkpoint=True)

    Each batch's loss is a mean, and is weighted by its share of the update's targets, over accumulation and ranks.
    A run resumes at the very batch where it stopped. Predictions are in the source's order. The spec is saved
    with the model. Data that the model would misread is refused.

    Args:
        loader_options: Keywords for `plait.Loader`, over those that follow from `args`.
        loss_fn: `loss_fn(model, batch)` gives the batch's mean loss, or a mapping with that under "loss" and more
            figures to log. By default the model computes its own.
        predict_fn: `predict_fn(model, batch)` gives one prediction for each record. By default they are the logits.
    """

    eval_dataset: Any

    def __init__(
        self,
        *args: Any,
        loader_options: Mapping[str, Any] | None = None,
        loss_fn: Callable[[Any, Batch], Tensor | Mapping[str, Any]] | None = None,
        predict_fn: Callable[[Any, Batch], Any] | None = None,
        **kwargs: Any,
    ) -> None:
        _hooks.require_hooks()
        super().__init__(*args, loss_fn=loss_fn, **kwargs)
        self._loader_options, self._predict_fn = dict(loader_options or {}), predict_fn
        self._generation: dict[str, Any] = {}
        self._checked_specs: set[Spec] = set()
        _arguments.refuse_unsupported(self)
        given = inspect.signature(transformers.Trainer.__init__).bind(self, *args, **kwargs).arguments
        _arguments.refuse_idle(self.args, given | {"loss_fn": loss_fn, "predict_fn": predict_fn})
        _arguments.warn_of_costs(self.args, self._loader_options)
        if isinstance(self.eval_dataset, Mapping):
            self.eval_dataset = dict(self.eval_dataset)
        _refuse_mix(self.eval_dataset)
        self._evaluated: Mapping[str, Dataset] = self.eval_dataset if isinstance(self.eval_dataset, dict) else {}
        self._evaluated_name: str | None = None
        self._check_data(self.train_dataset, is_trained_on=True)
        for data in self._evaluated.values() or [self.eval_dataset]:
            self._check_data(data, is_trained_on=False)
        if config := getattr(self.args, "generation_config", None):
            self.model.generation_config = transformers.Seq2SeqTrainer.load_generation_config(config)

    def get_train_dataloader(self) -> Loader:
        """The loader. It never goes through `accelerator.prepare`, which would shard it a second time."""
        args, self._figures = self.args, Figures()  # auto_find_batch_size starts again in the middle of an update
        self._check_data(self.train_dataset, is_trained_on=True)  # model_init may have made another model
        defaults = {"batch_size": self._train_batch_size, "drop_last": args.dataloader_drop_last}
        return self._make_loader(
            self.train_dataset, defaults | {"shuffle": args.train_sampling_strategy != "sequential"}
        )

    def get_eval_dataloader(self, eval_dataset: Dataset | str | None = None) -> Loader:
        data = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        return self.get_test_dataloader(self.eval_dataset if data is None else data)

    def get_test_dataloader(self, test_dataset: Dataset) -> Loader:
        _refuse_mix(test_dataset)
        self._check_data(test_dataset, is_trained_on=False)
        if isinstance(self.train_dataset, Mix):
            named = [*self._evaluated.items(), *self.train_dataset.datasets.items()]
            own = (
                name for name, data in named if require_dataset(data)._records is require_dataset(test_dataset)._records
            )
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

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """The spec comes after the processing class, so that it adds a tokenizer only where there is none."""
        super().save_model(output_dir, _internal_call=True)
        if self.args.should_save and isinstance(self.train_dataset, Dataset | Mix):
            save_specs(self.train_dataset, output_dir or self.args.output_dir)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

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
        if self.args.world_size > 1 and self.model_wrapped is self.model and not self._is_sharded:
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
        checking = self._calls.checking(model, batch, f"predicting={self._predicting}, {prediction_loss_only=}")
        with torch.no_grad(), self.compute_loss_context_manager(), checking:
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
                    if self._predict_fn is None:
                        predictions, labels = from_first_token(self._bare_model, batch, predictions, labels)
                if self.preprocess_logits_for_metrics is not None:
                    predictions = self.preprocess_logits_for_metrics(predictions, labels)
                self._evaluation.add_predictions(batch, predictions, labels)
        return None, None, None

    def _check_data(self, data: Any, *, is_trained_on: bool) -> None:
        """Refuse what is prepared for another model. Anything but prepared data is for the loader to refuse."""
        head, trained = unwrapped(self._bare_model), _datasets_in(self.train_dataset)
        has_default_loss = not (self._loss_fn or self.compute_loss_func or self._has_own_compute_loss)
        for each in _datasets_in(data):
            if isinstance(self.train_dataset, Dataset):
                _classes.require_same_classes(self.train_dataset, each)
            has_a_head_each = isinstance(data, Mix) and data.separate and not has_default_loss
            if head is not None and _classes.is_classifier(head) and not has_a_head_each:
                _classes.fit_classes(head.config, each, is_trained_on=is_trained_on, has_default_loss=has_default_loss)
            if each.spec in self._checked_specs:
                continue
            compiled = require_dataset(each)._records.compiled
            # A loss of the user's own may give each dataset of a mix to a model of its own.
            if trained and (has_default_loss or len(trained) == 1):
                _tokenizers.require_trained_tokenizer(require_dataset(trained[0])._records.compiled, compiled)
            if self.processing_class is not None:
                _tokenizers.require_same_tokenizer(compiled, self.processing_class)
            elif head is not None:
                _tokenizers.require_models_vocabulary(compiled, head.config)
            if head is not None and is_stock(head) and has_default_loss:
                _labels.require_hidden_labels(head, compiled)
            self._checked_specs.add(each.spec)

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
            raise Error(f"label_names are {names}, but the batch has {list(batch)}. Name only keys of the batch.")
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

    def _make_loader(self, data: Dataset | Mix, defaults: Mapping[str, Any], **fixed: Any) -> Loader:
        options = {**_arguments.loader_options(self.args), **defaults, **self._loader_options, **fixed}
        if options.get("max_tokens") is not None:
            options["batch_size"] = None
        return Loader(data, **options, rank=self.args.process_index, world_size=self.args.world_size)


def _datasets_in(data: Any) -> list[Dataset]:
    return list(data.datasets.values()) if isinstance(data, Mix) else [data] if isinstance(data, Dataset) else []


def _refuse_mix(data: Any) -> None:
    if any(isinstance(each, Mix) for each in (data.values() if isinstance(data, dict) else [data])):
        raise Error(
            "A mix repeats some records and leaves others out, so it is for training. Evaluate on its datasets."
        )
