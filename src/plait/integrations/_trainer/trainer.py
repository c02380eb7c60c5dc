"""The public `Trainer`: its loaders, its checks of the data, evaluation and saving."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from plait._core.errors import Error
from plait._data.dataset import Dataset, require_dataset
from plait._data.dataset.families import family_names
from plait._data.dataset.record_set import NamedDatasets
from plait._data.mix import Mix
from plait._data.streaming import StreamingDataset
from plait._encoding.spec import Spec
from plait._encoding.spec.batch import Batch
from plait._loading.loader import Loader
from plait._model.anatomy import is_stock, unwrapped
from plait.integrations._trainer import arguments, data_checks, default_loss, distinct_budget, evaluation, hooks, images
from plait.integrations._trainer.loss import WeightedLoss
from plait.integrations._trainer.specs import save_specs


class Trainer(WeightedLoss):
    """A `transformers.Trainer` whose datasets come from `plait.prepare`, or for training from `plait.mix`.

        trainer = Trainer(model, args, train_dataset=data, loader_options={"max_tokens": 8192})
        trainer.train(resume_from_checkpoint=True)

    Each batch's loss is a mean, and is weighted by its share of the update's targets, over accumulation and ranks.
    A run resumes at the very batch where it stopped. Predictions are in the source's order. The spec is saved
    with the model. Streaming data needs `max_steps`.
    Data that the model would misread is refused.

    Args:
        loader_options: Keywords for `plait.Loader`, which override those that follow from `args`.
        loss_fn: `loss_fn(model, batch)` returns the batch's mean loss, or a mapping with that under "loss" and
            more figures to log. By default the model computes its own.
        predict_fn: `predict_fn(model, batch)` returns one prediction for each record. The default is the logits.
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
        hooks.require_members()
        super().__init__(*args, loss_fn=loss_fn, **kwargs)
        hooks.require_attributes(self)
        self._loader_options = dict(loader_options or {})
        self._predict_fn = predict_fn
        self._generation_options: dict[str, Any] = {}
        self._checked_specs: set[Spec] = set()

        given = inspect.signature(transformers.Trainer.__init__).bind(self, *args, **kwargs).arguments
        given |= {"loss_fn": loss_fn, "predict_fn": predict_fn}
        arguments.refuse_unsupported(self)
        arguments.refuse_ineffective(self.args, [name for name, value in given.items() if value is not None])
        arguments.warn_of_costs(self.args, self._loader_options)

        self._named_eval_sets: dict[str, Dataset] = {}
        self._eval_set_name: str | None = None  # in a run on a mix, that of the dataset that is being evaluated
        if isinstance(self.eval_dataset, Mapping):
            self.eval_dataset = self._named_eval_sets = dict(self.eval_dataset)
        self._check_data(self.train_dataset, is_trained_on=True)
        for data in self._named_eval_sets.values() or [self.eval_dataset]:
            self._check_data(data, is_trained_on=False)
        if config := getattr(self.args, "generation_config", None):
            self.model.generation_config = transformers.Seq2SeqTrainer.load_generation_config(config)

    def get_train_dataloader(self) -> Loader:
        """Return this rank's loader. It never goes through `accelerator.prepare`, which would shard it again."""
        self._training_means = evaluation.RunningMeans()  # auto_find_batch_size may start again within an update
        self._check_data(self.train_dataset, is_trained_on=True)  # model_init may have made another model
        defaults = {
            "batch_size": self._train_batch_size,
            "drop_last": self.args.dataloader_drop_last,
            "shuffle": self.args.train_sampling_strategy != "sequential",
        }
        if self._counts_distinct:
            distinct_budget.refuse_ineffective(self.args, needs_all_logits=self._needs_all_logits)
        return self._make_loader(self.train_dataset, defaults | self._loader_options, training=True)

    def get_eval_dataloader(self, eval_dataset: Dataset | str | None = None) -> Loader:
        data = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        return self.get_test_dataloader(self.eval_dataset if data is None else data)

    def get_test_dataloader(self, test_dataset: Dataset) -> Loader:
        self._check_data(test_dataset, is_trained_on=False)
        options = self._loader_options | {"batch_size": self.args.eval_batch_size, "shuffle": False, "drop_last": False}
        if isinstance(budgets := options.get("max_tokens"), Mapping):
            options["max_tokens"] = max(budgets.values())
        if self._counts_distinct:
            options |= self._counting_in_evaluation(test_dataset)
        if isinstance(self.train_dataset, Mix):
            # The user's loss_fn may go by a batch's dataset, and `distinct` may name the fields of other datasets.
            records = require_dataset(test_dataset)._records
            named = [*self._named_eval_sets.items(), *self.train_dataset.datasets.items()]
            self._eval_set_name = next((name for name, data in named if _rows_of(data) is records), None)
            if not isinstance(distinct := options.get("distinct", False), bool):
                fields = [distinct] if isinstance(distinct, str) else distinct
                options["distinct"] = [name for name in fields if name in records.spec.fields]
        return self._make_loader(test_dataset, options, training=False)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model with the training set's spec."""
        super().save_model(output_dir, _internal_call=True)  # first, as a spec adds a tokenizer only if there is none
        if self.args.should_save and (trained := _rows_of(self.train_dataset)) is not None:
            directory = Path(output_dir or self.args.output_dir)
            images.save_processor(trained, self.processing_class, directory)
            save_specs(trained, directory)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **generation: Any,
    ) -> dict[str, float]:
        """Return the metrics. Under `predict_with_generate`, further keywords go to `generate`."""
        if isinstance(eval_dataset, Mapping):
            eval_dataset = dict(eval_dataset)
            self._named_eval_sets = self._named_eval_sets | eval_dataset
        with self._evaluating(generation, predicting=False):
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)

    def predict(
        self,
        test_dataset: Dataset,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "test",
        **generation: Any,
    ) -> Any:
        with self._evaluating(generation, predicting=True):
            return super().predict(test_dataset, ignore_keys, metric_key_prefix)

    def evaluation_loop(
        self,
        dataloader: Loader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Run Trainer's loop, which prepares the model, but return what `prediction_step` put into `_evaluation`."""
        self._evaluation = evaluation.Evaluation(dataloader, self._prediction_fill())
        try:
            loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
            output = super().evaluation_loop(dataloader, description, loss_only, ignore_keys, metric_key_prefix)
            predictions, labels, metrics = self._evaluation.finish(self.compute_metrics)
        finally:
            self._evaluation = None
        if self.args.world_size > 1 and self.model_wrapped is self.model and not self._is_sharded:
            hooks.allow_ddp(self.model)
        for name, value in metrics.items():
            output.metrics[f"{metric_key_prefix}_{name.removeprefix(f'{metric_key_prefix}_')}"] = value
        return output._replace(predictions=predictions, label_ids=labels)

    def prediction_step(
        self, model: Any, inputs: Batch, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[None, None, None]:
        assert self._evaluation is not None
        if self._eval_set_name is not None:
            inputs.info.datasets = [self._eval_set_name] * len(inputs.info.records)
        self._batch_weight = self._weight_of(inputs)
        batch = self._prepare_inputs(inputs)
        labels = self._labels_of(batch)
        outputs = None
        purpose = f"predicting={self._predicting}, {prediction_loss_only=}"
        with torch.no_grad(), self.compute_loss_context_manager(), self._call_checker.checking(model, batch, purpose):
            if not self._predicting or (labels is not None and self._loss_fn is None):
                if prediction_loss_only or self._predict_fn or self._generates:
                    loss = self.compute_loss(model, batch)
                else:
                    loss, outputs = self.compute_loss(model, batch, return_outputs=True)
                self._evaluation.means.add({"loss": loss.item()}, self._batch_weight)
            if not prediction_loss_only:
                predictions, labels = self._predict_batch(model, batch, labels, outputs, ignore_keys)
                if self.preprocess_logits_for_metrics is not None:
                    predictions = self.preprocess_logits_for_metrics(predictions, labels)
                self._evaluation.add_predictions(batch, predictions, labels)
        return None, None, None

    def _make_loader(
        self, data: Dataset | StreamingDataset | Mix, options: Mapping[str, Any], *, training: bool
    ) -> Loader:
        options = {**arguments.loader_options(self.args), **options}
        if options.get("max_tokens") is not None:
            options["batch_size"] = None
        loader = Loader(data, **options, rank=self.args.process_index, world_size=self.args.world_size)
        if options.get("count") == "distinct":
            distinct_budget.require_compact(self.model, data._records, training=training)
        return loader

    def _counting_in_evaluation(self, data: Dataset) -> dict[str, Any]:
        """Count padded tokens where all logits are needed, or text is generated. The data may lack `together`."""
        predicts_by_default = (self._predicting or self.compute_metrics is not None) and self._predict_fn is None
        if self._needs_all_logits or (predicts_by_default and self._has_vocabulary_head):
            return {"count": "padded", "together": None}
        together = self._loader_options.get("together")
        return {"together": together if together in family_names(require_dataset(data)._records) else None}

    @property
    def _counts_distinct(self) -> bool:
        return self._loader_options.get("count") == "distinct"

    def _check_data(self, data: Any, *, is_trained_on: bool) -> None:
        """Refuse data that was prepared for another model. The loader refuses anything that is not prepared at all."""
        if isinstance(data, Mix) and not is_trained_on:
            raise Error(
                "A mix repeats some records and leaves others out, so it is for training. Evaluate on its datasets."
            )
        if isinstance(data, StreamingDataset) and not is_trained_on:
            require_dataset(data, "A dataset to evaluate or predict on")
        if (rows := _rows_of(data)) is None:
            return
        if self.args.world_size > 1 and images.reads_chat_images(rows) and (is_trained_on or self._is_sharded):
            self._why_ranks_need_images = images.keep_ranks_in_step(self, rows, is_sharded=self._is_sharded)
        head, trained = unwrapped(self._bare_model), _rows_of(self.train_dataset)
        has_default_loss = not (self._loss_fn or self.compute_loss_func or self._has_own_compute_loss)
        shares_one_head = has_default_loss or not rows.separate  # the user's loss may have a head for each dataset
        for records in rows.named_datasets.values():
            if trained is not None:
                data_checks.require_like_training_set(trained, records, has_default_loss=has_default_loss)
            if head is not None and data_checks.is_classifier(head) and shares_one_head:
                data_checks.match_classes(
                    head.config, records.spec, is_trained_on=is_trained_on, has_default_loss=has_default_loss
                )
            self._loss_values.update(data_checks.values_at_labels(records))
            if records.spec in self._checked_specs:
                continue
            data_checks.require_models_tokenizer(records.compiled, head, self.processing_class)
            images.require_same_processor(records.compiled, self.processing_class)
            if head is not None and is_stock(head) and has_default_loss:
                data_checks.require_hidden_labels(head, records.compiled)
            self._custom_fields.update(node.name for node in records.compiled.custom_nodes)
            self._checked_specs.add(records.spec)

    def _labels_of(self, batch: Batch) -> Any:
        """Return the labels for the metrics: the entries that `label_names` names, or by default the model's."""
        if default_loss.takes_options(self._bare_model, batch):
            return None if "label_mask" in batch else batch["label"]
        names = self.label_names
        if "labels" in batch and names in ([], ["labels"]):
            return default_loss.known_labels(batch)
        if names and all(name in batch for name in names):
            return batch[names[0]] if len(names) == 1 else tuple(batch[name] for name in names)
        if self.args.label_names and not self._predicting and "shift_labels" not in batch:
            raise Error(f"label_names are {names}, but the batch has {list(batch)}. Name only keys of the batch.")
        return batch.get("labels", batch.get("shift_labels"))

    def _predict_batch(
        self, model: Any, batch: Batch, labels: Any, outputs: Any, ignore_keys: list[str] | None
    ) -> tuple[Any, Any]:
        """Return predictions, and the labels that go with them. `outputs` is None unless the loss has run the model."""
        if self._predict_fn is not None:
            return self._predict_fn(model, batch), labels
        if self._generates:
            options = evaluation.generation_options(self.args, self._generation_options)
            return evaluation.generate(self.accelerator.unwrap_model(self.model), batch.main, options)
        if outputs is None:
            outputs = self._run_model(model, batch)
        logits = evaluation.logits_of(outputs, ignore_keys)
        return evaluation.without_left_padding(self._bare_model, batch, logits, labels)

    def _run_model(self, model: Any, batch: Batch) -> Any:
        if default_loss.takes_options(self._bare_model, batch):
            return default_loss.run_on_options(model, batch)[0]
        if self._loss_fn is not None and "input_ids" not in batch:
            raise Error(
                "The batch has no main stream to take logits from. Pass predict_fn(model, batch) to the Trainer."
            )
        return model(**self._model_inputs(batch))

    def _prediction_fill(self) -> float | None:
        """Return what follows the end of a short prediction, or None for the usual NaN or -100."""
        if default_loss.is_multiple_choice(self._bare_model) and self._predict_fn is None:
            return None if self.preprocess_logits_for_metrics else -math.inf  # NaN would win an argmax
        return evaluation.generated_padding_id(self._bare_model, self._generation_options) if self._generates else None

    @property
    def _generates(self) -> bool:
        return getattr(self.args, "predict_with_generate", False) and self._predict_fn is None

    @contextmanager
    def _evaluating(self, options: Mapping[str, Any], *, predicting: bool) -> Iterator[None]:
        """Add options for `generate` to those of an outer call: `evaluate` calls itself for each named dataset."""
        if options and not self._generates:
            raise Error(f"{sorted(options)} would go to generate, which needs predict_with_generate and no predict_fn.")
        outer = self._generation_options, self._predicting
        self._generation_options = {**self._generation_options, **options}
        self._predicting = predicting
        try:
            yield
        finally:
            self._generation_options, self._predicting = outer


def _rows_of(data: object) -> NamedDatasets | None:
    """Return the engine's side of prepared data, or None for anything else that a user may pass."""
    return data._records if isinstance(data, Dataset | StreamingDataset | Mix) else None
