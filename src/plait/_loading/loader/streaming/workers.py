"""What a streaming loader's worker processes do: encode slices, and build the batches of fields that are slow."""

from __future__ import annotations

import datetime
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from plait._core.arrays import Arrays
from plait._core.ragged import Ragged, ranges
from plait._core.randomness import Epoch, epochs_of_rows
from plait._data.dataset.record_set import RecordSet
from plait._data.dataset.subsets import RowRanges, find_subset
from plait._data.streaming.shards import EncodedSlice, Shards
from plait._encoding.spec.added import Added
from plait._encoding.spec.assembling import Assembler, BatchRecordError
from plait._encoding.spec.batch import Batch, as_tensors
from plait._encoding.spec.rows import PlanRows
from plait._loading.loader.background import called_in_workers
from plait._loading.loader.delivery import DeliveryOptions


class _Encoding(NamedTuple):
    raw: Any
    today: datetime.date

    def run(self, shards: Shards) -> EncodedSlice:
        return shards.encode(self.raw, self.today)


class _Building(NamedTuple):
    """One batch, with a copy of just its records' arrays. `first` is the place of its first row in the plan."""

    first: int
    arrays: Arrays
    rows: PlanRows
    added: Added
    epoch: Epoch
    seed: int

    @classmethod
    def of(cls, first: int, records: RecordSet, rows: PlanRows, epoch: Epoch, seed: int) -> _Building:
        arrays = {name: array for name, array in records.batch_arrays.items() if name not in records.arrays}
        for name, own in find_subset(records.compiled, records.arrays, rows.stored).items():
            arrays[name] = records.arrays[name][ranges(*own)] if isinstance(own, RowRanges) else own
        return cls(first, arrays, replace(rows, stored=np.arange(len(rows))), records.added, epoch, seed)

    def run(self, shards: Shards) -> Batch:
        assembler = Assembler(shards.compiled, self.arrays, self.rows.__getitem__, self.added)
        plan = Ragged.from_lengths(np.arange(len(self.rows)), [len(self.rows)])
        try:
            return next(assembler.batches(plan, epoch=self.epoch, seed=self.seed, return_tensors="np"))
        except BatchRecordError as error:
            error.plan_index += self.first
            raise


class Workers:
    """Runs in a process what is worth the trip, if there are any, and all else here."""

    def __init__(self, datasets: Sequence[Shards], count: int, call: Callable[[Any], Any]) -> None:
        self._datasets, self.count, self._call = datasets, count, call

    @classmethod
    @contextmanager
    def running(cls, datasets: Sequence[Shards], options: DeliveryOptions) -> Iterator[Workers]:
        run = partial(_run, datasets)
        if not options.num_workers or not any(each.needs_workers or _is_slow(each) for each in datasets):
            yield cls(datasets, 0, run)
            return
        with called_in_workers(run, options.num_workers, options.start_method) as call:
            yield cls(datasets, options.num_workers, call)

    def encode(self, dataset: int, raw: Any, today: datetime.date) -> EncodedSlice:
        task, shards = _Encoding(raw, today), self._datasets[dataset]
        return self._call((dataset, task)) if shards.needs_workers else task.run(shards)

    def batches(
        self, dataset: int, records: RecordSet, plan: Ragged, *, epoch: Epoch, seed: int, return_tensors: str
    ) -> Iterator[Batch]:
        """Do as `records.batches`. Values for each label are too large to send, so their batches are built here."""
        if not self.count or not _is_slow(self._datasets[dataset]) or records.per_label:
            yield from records.batches(plan, epoch=epoch, seed=seed, return_tensors=return_tensors)
            return
        finish = as_tensors if return_tensors == "pt" else Batch.copy
        threads, waiting = ThreadPoolExecutor(self.count, "plait-build"), deque[Future[Batch]]()
        try:
            for start, stop in pairwise(plan.offsets.tolist()):
                rows, own_epoch = records.find(plan.values[start:stop]), epochs_of_rows(epoch, slice(start, stop))
                waiting.append(
                    threads.submit(self._call, (dataset, _Building.of(start, records, rows, own_epoch, seed)))
                )
                if len(waiting) > self.count:
                    yield finish(waiting.popleft().result())
            while waiting:
                yield finish(waiting.popleft().result())
        finally:
            threads.shutdown(wait=False, cancel_futures=True)


def _is_slow(shards: Shards) -> bool:
    compiled = shards.compiled
    return any(node.is_slow_to_lay_out for node in (*compiled.custom_nodes, *compiled.all_streams.values()))


def _run(datasets: Sequence[Shards], task: tuple[int, _Encoding | _Building]) -> Any:
    dataset, job = task
    return job.run(datasets[dataset])
