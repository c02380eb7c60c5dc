"""Run a function over a loader, and put what it returns back in the source's order."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import closing
from itertools import chain, pairwise, starmap
from operator import itemgetter
from typing import Any, Literal

import numpy as np

from plait._core.arguments import suggests_options
from plait._core.errors import Error, show, suggest
from plait._core.ragged import offsets_of
from plait._core.trees import map_leaves
from plait._data.dataset.dataset import require_per
from plait._data.dataset.provenance import Collected, remember
from plait._encoding.spec.batch import Batch
from plait._loading.loader.collect_labels import LabelCollector
from plait._loading.loader.label_outputs import LabelOutputs
from plait._loading.loader.loader import Loader
from plait._loading.loader.outputs import Outputs, concatenated, is_tensor
from plait._loading.loader.per_token import PerTokenCheck
from plait._loading.loader.whole_epoch import WholeEpoch, without_gradients


@suggests_options
def collect(
    loader: Loader,
    fn: Callable[[Batch], Any],
    *,
    group: str | None = None,
    per: Literal["label"] | None = None,
    stream: str | None = None,
) -> Outputs | LabelOutputs:
    """Run `fn` over a loader, and return what it gives for each record in the source's order. A skipped one gets None.

        vectors = plait.collect(loader, lambda batch: embed(**batch.to(device))).stack()

    `fn` takes a batch, and runs without gradients. It returns a tensor, an array or a list with one entry for each
    row, or tuples and mappings of those. With `group`, it returns one entry for each member of that group, and
    each record gets those of its own members. Tensors are moved to the CPU.

    Under a spec with windows or split turns, each record gets its rows' entries along a first dimension, even if it
    has one row. Short ones are filled up as `Outputs.stack` does.

    The whole current epoch is run, whatever the loader's position or `drop_last`, and the loader does not move.
    Under torch.distributed every rank must make the call, and every rank gets all the outputs.

    Args:
        per: With "label", `fn` returns [rows, width, ...] in the shape of the labels, as `ops.at_labels` does, and
            each record gets the entries at its labels, in order. They are kept on disk, for `with_values`.
        stream: The stream whose labels are meant, if several have labels.
    """
    if not isinstance(loader, Loader):
        raise Error(f"loader must be a plait.Loader, not {show(loader)}. Wrap a dataset in one.")
    require_per(per, stream)
    epoch = WholeEpoch(loader, group)
    if per == "label":
        labels = LabelCollector(epoch, stream)
        with closing(epoch.batches()) as batches:
            for batch in batches:
                labels.add(batch, without_gradients(fn, batch))
        return labels.finish()

    collector, check = Collector(loader, group), PerTokenCheck(epoch, fn)
    with closing(epoch.batches()) as batches:
        for batch in batches:
            widths = check.widths_of(batch)  # now, as `fn` may change the batch
            output = without_gradients(fn, batch)  # fillers too, as fn may wait for the other ranks
            collector.add(batch, output)
            check.add(widths, output)
    outputs = collector.finish()
    check.finish()
    remember(outputs, Collected.of(epoch.records, group, epoch.number, epoch.seed)._replace(is_per_token=check))
    return outputs


class Collector:
    """Keeps the outputs for a loader's batches, then sorts those of all ranks."""

    def __init__(self, loader: Loader, group: str | None = None) -> None:
        self._epoch = WholeEpoch(loader, group)
        self._records, self._group = self._epoch.records, group
        self._results: list[tuple[list[tuple[int, int]], list[int] | None, Any]] = []

    def add(self, batch: Batch, output: Any) -> None:
        if not batch.info.filler:
            sizes = None if self._group is None else _sizes(batch, self._group)
            count = len(batch.info.records) if sizes is None else sum(sizes)
            rows = list(zip(batch.info.records.tolist(), batch.info.windows.tolist(), strict=True))
            self._results.append((rows, sizes, _checked(output, count, self._group)))

    def finish(self) -> Outputs:
        """Return an output for each record."""
        if self._records.row_counts is None:
            return self.finish_by_row()
        return Outputs(concatenated(own) if own else None for own in self._entries(as_slices=True))

    def finish_by_row(self) -> Outputs:
        """Return an output for each row, and None for each skipped record."""
        return Outputs(entry for own in self._entries(as_slices=False) for entry in own or [None])

    def _entries(self, *, as_slices: bool) -> list[list[Any]]:
        """Gather all ranks' results, and return the entries of each record's rows, in order."""
        shares = self._epoch.from_all_ranks(self._results)
        counts = np.bincount(self._records.row_records, minlength=self._records.count)
        entries: list[list[Any]] = [[None] * count for count in counts.tolist()]
        for rows, sizes, output in chain.from_iterable(shares):
            sizes = [1] * len(rows) if sizes is None and as_slices else sizes
            indices = range(len(rows)) if sizes is None else starmap(slice, pairwise(offsets_of(sizes)))
            for (record, window), index in zip(rows, indices, strict=True):
                entries[record][window] = map_leaves(itemgetter(index), output)
        return entries


def _sizes(batch: Batch, group: str) -> list[int]:
    groups = [name for name, value in batch.items() if isinstance(value, Mapping) and "sizes" in value]
    if group not in groups:
        cure = suggest(group, groups) if groups else "It has none, so leave group out"
        raise Error(f"The batch has no group {show(group)}. {cure}.")
    return batch[group]["sizes"].tolist()


def _checked(output: Any, count: int, group: str | None) -> Any:
    """Check that every leaf of `output` has `count` entries, and copy it to the CPU."""
    unit = "record" if group is None else f"member of {group!r}"

    def check(leaf: Any) -> Any:
        if not isinstance(leaf, list) and not ((is_tensor(leaf) or isinstance(leaf, np.ndarray)) and leaf.ndim):
            raise Error(f"fn must return a tensor, an array or a list with an entry for each {unit}, not {show(leaf)}.")
        if len(leaf) != count:
            cure = "If they are a group's members, name it with group=" if group is None else "Return one for each"
            cure += ". For a pack's labels, pass per='label'" if len(leaf) == 1 else ""
            raise Error(f"fn must return an entry for each {unit}, here {count}, but it gave {len(leaf)}. {cure}.")
        # A copy, since a slice such as hidden[:, 0] would keep all that it was cut from alive.
        return leaf.detach().to("cpu", copy=True) if is_tensor(leaf) else leaf.copy()

    if output is None:
        raise Error(f"fn returned None. Return a tensor, an array or a list with an entry for each {unit}.")
    return map_leaves(check, output)
