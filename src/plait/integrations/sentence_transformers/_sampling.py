"""The trainer's dataset and its batch sampler."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from sentence_transformers import CrossEncoderTrainer

from plait._core.arguments import require_count
from plait._core.errors import Error, SpecError
from plait._core.hashing import fingerprint
from plait._core.ragged import Ragged
from plait._data.dataset import Dataset, require_dataset
from plait._data.mix import Mix
from plait._encoding.spec.batch import Batch
from plait._loading.loader import Loader
from plait._loading.loader.delivery import Delivery
from plait._loading.loader.loader import whole_source
from plait._loading.loader.world import find_rank
from plait._loading.planner import split_batches
from plait.integrations.sentence_transformers._checks import check_group_sizes, check_trainer
from plait.integrations.sentence_transformers._library import NO_CROSS_ENCODER, calling_trainer, incompatible

_Key = tuple[int, int, int]  # seed, epoch, row: a DataLoader's worker learns nothing but what comes with the index


@dataclass
class _DataAndEpoch:
    """The engine's side of `Records`, which its samplers share. `epoch` is None until someone sets it."""

    data: Dataset | Mix
    epoch: int | None = None


class Records(datasets.Dataset):  # type: ignore[misc]
    """A prepared dataset or a mix, in the type that the trainer insists on. `Sampler` and `Collator` read it."""

    def __init__(self, data: Dataset | Mix) -> None:
        # The trainer takes the table's length for an epoch's, and shows its first rows on the model card.
        numbers = np.arange(len(data)) if isinstance(data, Mix) else require_dataset(data)._records.row_records
        record_sets = data._records.named_datasets.values()
        if own := [node.name for records in record_sets for node in records.compiled.custom_nodes]:
            raise SpecError(
                f"Records cannot take {own[0]!r}, a field of your own, an Image or an Array, since nothing shows that "
                "the model's encode would make the same of it. Train with plait.integrations.Trainer and a loss_fn."
            )
        identity = fingerprint([records.fingerprints for records in record_sets])
        super().__init__(pa.table({"record": numbers}), fingerprint=identity)
        self._source = _DataAndEpoch(data)

    def set_epoch(self, epoch: int) -> None:
        """Keep the epoch for the sampler. On resuming with several ranks, accelerate tells only the dataset."""
        self._source.epoch = epoch

    def __getitems__(self, keys: Sequence[_Key]) -> Batch:
        if not isinstance(keys[0], tuple):
            raise Error(
                "Records are read through plait's Sampler. Pass batch_sampler=Sampler in the training arguments. "
                f"{NO_CROSS_ENCODER}"
            )
        seed, epoch, _ = keys[0]
        rows = Ragged.from_lengths(np.array([row for _, _, row in keys]), [len(keys)])
        return next(Delivery(self._source.data._records, seed).build(rows, epoch))


class Sampler:
    """The training arguments' `batch_sampler`. Bind options of `plait.Loader` to it with `functools.partial`.

    The trainer reads the number of batches once, but it varies under `max_tokens` or `distinct`, and for a mix whose
    weights count tokens or change. Then pass the run's `epochs`. Each epoch gets as many batches as the longest has,
    by splitting a few, or under `drop_last` as many as the shortest has.

    Args:
        batch_sizes: For some datasets of a mix in separate batches, a size in place of the trainer's `batch_size`.
    """

    batch_size = None  # or accelerate would hold back every short batch

    def __init__(
        self,
        dataset: Records,
        *,
        batch_size: int,
        epochs: int | None = None,
        batch_sizes: Mapping[str, int] | None = None,
        valid_label_columns: object = None,
        generator: object = None,
        **options: Any,
    ) -> None:
        trainer = calling_trainer(is_expected=valid_label_columns is not None or generator is not None)
        if isinstance(trainer, CrossEncoderTrainer):
            raise SpecError(NO_CROSS_ENCODER)
        if not isinstance(dataset, Records):
            raise SpecError(
                f"Sampler reads a prepared dataset, not {type(dataset).__module__}.{type(dataset).__name__}. "
                "Pass Records(data) to the trainer."
            )
        require_count("epochs", epochs, optional=True)
        self._shared = dataset._source
        rows = self._shared.data._records
        if trainer is not None:
            check_trainer(trainer, rows)
        self._is_for_training = trainer is not None and dataset is trainer.train_dataset
        if self._is_for_training and isinstance(trainer.loss, dict):
            # The trainer prepared `Losses` as one loss. Preparing each is what gives a SPLADE loss its warm-up.
            trainer.loss.update(
                {name: trainer.prepare_loss(loss, trainer.model) for name, loss in trainer.loss.items()}
            )

        size: Any = batch_size if options.get("max_tokens") is None else None
        if batch_sizes and (trainer is None or self._is_for_training):
            size = dict.fromkeys(rows.named_datasets, batch_size) | dict(batch_sizes)
        # accelerate deals the batches out in turn. Only where all ranks need one dataset must the plan know of them.
        ranks = find_rank(None, None)[1] if rows.separate else 1
        if ranks > 1:
            options["drop_last"] = True  # as the library has it on several ranks
        loader = Loader(self._shared.data, batch_size=size, rank=0, world_size=ranks, **options)
        self._plans = whole_source(loader, "Sampler")
        self.drop_last = self._plans.options.settings.drop_last
        self._check_plans(epochs)
        steps = [self._plans.count_steps(epoch) for epoch in range(epochs or 1)]
        self._count = ranks * (min(steps) if self.drop_last else max(steps))

    def _check_plans(self, epochs: int | None) -> None:
        rows = self._plans.rows
        names = list(rows.named_datasets) if rows.separate else [None]
        for name, plans in zip(names, self._plans.plans, strict=True):
            if plans.settings.batch_size != 1:
                check_group_sizes(plans.records, name)
        if epochs is None and not all(plans.has_even_epochs for plans in self._plans.plans):
            raise SpecError(
                "With max_tokens, distinct, or a mix whose weights count tokens or change, epochs differ in length. "
                "Pass Sampler the run's epochs=."
            )

    def set_epoch(self, epoch: int) -> None:
        self._shared.epoch = epoch

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[list[_Key]]:
        if self._is_for_training and self._shared.epoch is None:
            raise incompatible("neither its trainer nor accelerate told the epoch, so all epochs would be the same")
        seed, epoch = self._plans.options.settings.seed, self._shared.epoch or 0
        plan = self._plan(epoch)
        if len(plan) < self._count and not self.drop_last and len(plan.values) >= self._count:
            plan = Ragged(plan.values, np.append(0, split_batches(plan.offsets, self._count)))
        elif len(plan) < self._count or (len(plan) > self._count and not self.drop_last):
            raise Error(f"Epoch {epoch} has {len(plan)} batches, and the trainer expects {self._count}. Raise epochs=.")
        for number in range(self._count):
            yield [(seed, epoch, row) for row in plan[number].tolist()]

    def _plan(self, epoch: int) -> Ragged:
        """Return all ranks' batches in the order in which accelerate deals them: step by step, one for each rank."""
        ranks = self._plans.options.world_size
        shares = [self._plans.steps(epoch, self._plans.start(epoch), rank).batches for rank in range(ranks)]
        plan = Ragged.concatenate(shares)
        return plan.take(np.arange(len(plan)).reshape(ranks, -1).T.ravel())
