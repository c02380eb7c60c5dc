"""Turn a prepared dataset into a `datasets.Dataset`, for trainers that pad for themselves."""

from __future__ import annotations

import copy
from collections.abc import Collection
from dataclasses import replace
from typing import cast

import datasets
import numpy as np
import pyarrow as pa

from plait._core.arguments import require_count, suggests_options
from plait._core.errors import SpecError
from plait._core.hashing import fingerprint
from plait._core.padding import IGNORED
from plait._core.ragged import Array, Ragged, offsets_of
from plait._data.dataset import Dataset, RecordSet
from plait._data.mix import Mix
from plait._encoding.fields.labels.tags import TagsNode
from plait._encoding.fields.node import compile_field
from plait._encoding.fields.streams.rendered import RenderedNode
from plait._encoding.fields.streams.stream import StreamNode
from plait._encoding.layouts import LayoutSettings
from plait._encoding.spec.assembling import Assembler
from plait._encoding.spec.batch import Batch
from plait._loading.loader import Loader
from plait._loading.loader.loader import whole_source
from plait.integrations._images import have_images

_TOKENS_AT_ONCE = 2**22  # with their padding


@suggests_options
def to_datasets(data: Dataset | Mix, *, epoch: int = 0, seed: int = 0) -> datasets.Dataset:
    """Return the rows of a spec with one stream, unpadded and in memory: `input_ids`, `labels` and any values.

        trl.SFTTrainer(model, trl.SFTConfig(max_length=None), train_dataset=to_datasets(chats)).train()

    Skipped records are left out. A mix gives the rows of that `epoch`, with their repeats, in a loader's order.
    """
    require_count("epoch", epoch, least=0)
    require_count("seed", seed, least=0)
    # A dataset's rows come in its own order, and a mix's in a loader's.
    loader = Loader(data, batch_size=1, shuffle=isinstance(data, Mix), seed=seed, world_size=1)
    source = whole_source(loader, "to_datasets")
    numbers, rows, epochs = source.rows.origins_of(source.steps(epoch, source.start(epoch)).batches.values, epoch)
    tables = [
        _table(records, rows[numbers == number], epochs[numbers == number], seed)
        for number, records in enumerate(source.rows.named_datasets.values())
        if (numbers == number).any()
    ]
    if any(table.schema != tables[0].schema for table in tables):
        raise SpecError("The mix's datasets have unlike columns. Convert each of them by itself.")
    table = tables[0] if len(tables) == 1 else pa.concat_tables(tables).take(numbers.argsort(kind="stable").argsort())
    # The loader's state identifies the tokens, but not values that were added to the dataset.
    values = [datasets.fingerprint.Hasher.hash(column) for column in table.columns if not _has_tokens(column)]
    return datasets.Dataset(table, fingerprint=fingerprint(loader.state_dict(), epoch, values))


def _has_tokens(column: pa.ChunkedArray) -> bool:
    return pa.types.is_large_list(column.type) and pa.types.is_integer(column.type.value_type)


def _table(records: RecordSet, rows: Array, epochs: Array, seed: int) -> pa.Table:
    assembler, stream = _plainly_padded(records)
    if have_images(records).any():
        raise SpecError(
            "to_datasets cannot give images, and their tokens would be learnt without them. Train with plait's "
            "Trainer or a Loader, or give the other trainer the records themselves and plait.compact(model)."
        )
    longest = records.footprints(rows, epoch=None, seed=seed)[stream.path].longest.max()
    batch_size = max(_TOKENS_AT_ONCE // (int(longest) + 1), 1)
    plan = Ragged(rows, np.append(np.arange(0, len(rows), batch_size), len(rows)))
    batches = assembler.batches(plan, epoch=epochs, seed=seed, return_tensors="np")
    tags = [node.name for node in records.compiled.nodes if isinstance(node, TagsNode)]
    per_token = [*stream.inputs, *stream.extras, *tags, *(name for _, name in records.per_label)]
    return pa.concat_tables(pa.table(_columns(batch, per_token)) for batch in batches)


def _plainly_padded(records: RecordSet) -> tuple[Assembler, StreamNode]:
    """Return an assembler that makes the one stream main, right-padded and unshifted, and that stream's node."""
    compiled = copy.copy(records.compiled)
    if compiled.custom_nodes:
        raise SpecError(
            f"to_datasets cannot take {compiled.custom_nodes[0].name!r}, a field of your own, an Image or an Array, "
            "since it cannot tell that field's padding from its values. Train with plait's Trainer or a Loader."
        )
    own = next(iter(compiled.streams.values()), None)
    if own is None or len(compiled.streams) > 1 or compiled.groups or own.keys != (own.name,):
        raise SpecError(
            "to_datasets needs a spec with one stream, and no groups, chunks or choices. "
            "Train on the others with plait's Trainer or a Loader."
        )
    stream = copy.copy(own)
    if isinstance(own, RenderedNode) and own.shift:  # the store has whole rows, so an unshifted node can read it
        stream = cast(StreamNode, compile_field(replace(own.field, shift=False), own.where))
        if compiled.outputs:
            compiled.outputs = {_unshifted(key): tuple(map(_unshifted, path)) for key, path in compiled.outputs.items()}
    stream.layout = LayoutSettings()
    compiled.nodes = [stream if node is own else node for node in compiled.nodes]
    compiled.main = own.name
    return replace(records.assembler(), compiled=compiled), stream


def _unshifted(key: str) -> str:
    return "labels" if key == "shift_labels" else key


def _columns(batch: Batch, per_token: Collection[str]) -> dict[str, pa.Array]:
    """Turn a batch into Arrow columns, without the padding of the entries that have a value for each token."""
    if "attention_mask" not in batch:
        raise SpecError("to_datasets needs the attention_mask among the spec's outputs. Leave outputs= out.")
    if "shift_labels" in batch:
        raise SpecError("Other trainers would shift the data's shift_labels a second time. Give unshifted labels.")
    real = batch.pop("attention_mask").astype(np.bool_)
    offsets = offsets_of(real.sum(1))
    if "labels_mask" in batch and not batch["labels_mask"].all():
        # Other trainers would learn the 0 that stands for a missing label.
        if batch["labels"].dtype.kind != "i":
            raise SpecError("Some records have no labels, which other trainers would read as 0. select() the others.")
        batch["labels"][~batch["labels_mask"]] = IGNORED
    columns = {}
    for key, values in batch.items():
        if isinstance(values, dict):
            raise SpecError(f"to_datasets cannot give {key!r}, which is no column of numbers. Leave that field out.")
        if values.ndim == 3:
            vectors = pa.FixedSizeListArray.from_arrays(values[real].ravel(), values.shape[2])
            columns[key] = pa.LargeListArray.from_arrays(offsets, vectors)
        elif key in per_token and values.ndim > 1:
            flat = values[real].astype(np.int32) if values.dtype.kind == "i" else values[real]
            columns[key] = pa.LargeListArray.from_arrays(offsets, flat)
        elif values.ndim > 1:
            columns[key] = pa.FixedSizeListArray.from_arrays(values.ravel(), values[0].size)
        else:
            columns[key] = pa.array(values)
    return columns
