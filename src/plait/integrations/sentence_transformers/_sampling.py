"""The trainer's dataset and its batch sampler."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from plait._core.arguments import require_count
from plait._core.errors import Error, SpecError, show
from plait._core.hashing import fingerprint
from plait._core.ragged import Ragged
from plait._data.dataset import Dataset, require_dataset
from plait._data.dataset.record_set import RecordSet
from plait._data.mix import Mix, Mixture
from plait._encoding.spec.batch import Batch
from plait._loading.loader import Loader
from plait._loading.loader.delivery import Delivery
from plait._loading.loader.world import find_rank
from plait._loading.planner import split_batches
from plait.integrations.sentence_transformers._checks import calling_trainer, check_group_sizes, check_trainer

_Key = tuple[int, int, int]  # seed, epoch, index: a DataLoader's worker learns nothing but what comes with the index


class Records(datasets.Dataset):  # type: ignore[misc]
    """A prepared dataset or a mix, in the type that the trainer insists on. `Sampler` and `Collator` read it."""

    def __init__(self, data: Dataset | Mix) -> None:
        source: RecordSet | Mixture = data._records if isinstance(data, Mix) else require_dataset(data)._records
        if isinstance(source, Mixture):
            rows, identity = np.arange(len(data)), fingerprint([each.fingerprints for each in source.datasets])
        else:
            rows, identity = source.row_records, "".join(source.fingerprints.values())[:64]
        super().__init__(pa.table({"record": rows}), fingerprint=identity)
        self._prepared, self._source, self._epoch = data, source, 0

    def set_epoch(self, epoch: int) -> None:
        """The epoch is kept here, as on resuming with several ranks accelerate tells the dataset, not the sampler."""
        self._epoch = epoch

    def __getitems__(self, keys: Sequence[_Key]) -> Batch:
        if not isinstance(keys[0], tuple):
            raise Error(
                "Records are read through plait's Sampler. Pass batch_sampler=Sampler in the training arguments."
            )
        seed, epoch, _ = keys[0]
        rows = Ragged.from_lengths(np.array([key[2] for key in keys]), [len(keys)])
        return next(Delivery(self._source, seed).build(rows, epoch))


class Sampler:
    """The training arguments' `batch_sampler`. Bind options of `plait.Loader` to it with `functools.partial`.

    The trainer reads the number of batches once, but it varies under `max_tokens` or `distinct`, and for a mix whose
    weights count tokens or change. Then pass the run's `epochs`: all of them get as many batches as the longest, by
    splitting a few, or under `drop_last` as the shortest.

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
        if not isinstance(dataset, Records):
            raise SpecError(
                f"Sampler reads a prepared dataset, not {show(dataset)}. Pass Records(data) to the trainer."
            )
        require_count("epochs", epochs, optional=True)
        data, source, trainer = dataset._prepared, dataset._source, calling_trainer()  # noqa: SLF001
        if trainer is not None:
            check_trainer(trainer, source)
        size: Any = batch_size if options.get("max_tokens") is None else None
        if batch_sizes and (trainer is None or dataset is trainer.train_dataset):
            size = dict.fromkeys(source.names if isinstance(source, Mixture) else (), batch_size) | dict(batch_sizes)

        # accelerate deals the batches out in turn. Only where all ranks need one dataset must the plan know of them.
        ranks = find_rank(None, None)[1] if isinstance(source, Mixture) and source.separate else 1
        if ranks > 1:
            options["drop_last"] = True  # as the library has it on several ranks
        self._schedule = Loader(data, batch_size=size, rank=0, world_size=ranks, **options)._source
        self._records, self.drop_last = dataset, self._schedule.options.settings.drop_last
        for number, plans in enumerate(self._schedule.plans):
            if plans.settings.batch_size != 1:
                where = f" of {show(source.names[number])}" if isinstance(source, Mixture) and source.separate else ""
                check_group_sizes(plans.records, where)
        if epochs is None and not all(plans.has_even_epochs for plans in self._schedule.plans):
            raise SpecError(
                "With max_tokens, distinct, or a mix whose weights count tokens or change, epochs differ in length. "
                "Pass Sampler the run's epochs=."
            )
        self._count = ranks * (min if self.drop_last else max)(map(self._schedule.count_steps, range(epochs or 1)))

    def set_epoch(self, epoch: int) -> None:
        self._records.set_epoch(epoch)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[list[_Key]]:
        seed, epoch = self._schedule.options.settings.seed, self._records._epoch  # noqa: SLF001
        plan = self._plan(epoch)
        if len(plan) < self._count and not self.drop_last and len(plan.values) >= self._count:
            plan = Ragged(plan.values, np.append(0, split_batches(plan.offsets, self._count)))
        elif len(plan) < self._count or (len(plan) > self._count and not self.drop_last):
            raise Error(f"Epoch {epoch} has {len(plan)} batches, and the trainer expects {self._count}. Raise epochs=.")
        for number in range(self._count):
            yield [(seed, epoch, index) for index in plan[number].tolist()]

    def _plan(self, epoch: int) -> Ragged:
        """Step by step, a batch for each rank."""
        schedule, ranks = self._schedule, self._schedule.options.world_size
        shares = [schedule.steps(epoch, schedule.start, rank).batches for rank in range(ranks)]
        plan = Ragged.concatenate(shares)
        return plan.take(np.arange(len(plan)).reshape(ranks, -1).T.ravel())
