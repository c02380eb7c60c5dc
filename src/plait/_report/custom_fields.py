"""Showing what a user's own field lays out. Only the field's code knows that, so a real batch is made."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from plait._core.padding import IGNORED
from plait._core.ragged import Array, Ragged
from plait._data.dataset import RecordSet
from plait._encoding.fields.custom import CustomNode
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.text.backend import backend_of
from plait._encoding.text.rendered import Kind
from plait._encoding.text.tokenizer import Tokenizer
from plait._report.contents import EntryView, Line, Run, StreamView
from plait._report.scopes import Scope, batch_scopes, name_of
from plait._report.tokens import IGNORED_LABEL, PADDING, as_runs, spell

_FIRST_VALUES = 8


def custom_views(
    data: RecordSet, rows: Array, *, epoch: int, seed: int, most_rows: int | None
) -> tuple[list[StreamView], list[EntryView]]:
    """Lay out a batch of these rows. Return the custom fields' entries that are tokens, and all their entries."""
    if not data.compiled.custom_nodes:
        return [], []
    batch = _batch_by_field(data, rows, epoch, seed)
    streams: list[StreamView] = []
    entries: list[EntryView] = []
    for scope in batch_scopes(data, rows, epoch, seed):
        for node in scope.custom_nodes:
            laid_out = batch[scope.group.name][node.name] if scope.group else batch[node.name]
            entries += _entry_views(name_of(node), laid_out)
            if isinstance(laid_out, Mapping):
                streams += _token_views(node, scope, laid_out, most_rows)
    return streams, entries


def _batch_by_field(data: RecordSet, rows: Array, epoch: int, seed: int) -> Mapping[str, Any]:
    """Make the loader's batch, but with each custom field under its name, whatever `main` and `outputs` say."""
    main = None if data.compiled.has_custom_main else data.compiled.main
    compiled = CompiledSpec(data.compiled.declaration._replace(main=main, outputs=None))
    assembler = replace(data.assembler(), compiled=compiled, added={})
    return next(assembler.batches(Ragged.from_lengths(rows, [len(rows)]), epoch=epoch, seed=seed, return_tensors="np"))


def _entry_views(name: str, entry: Any) -> Iterator[EntryView]:
    if isinstance(entry, Mapping):
        for key, inner in entry.items():
            yield from _entry_views(f"{name}.{key}", inner)
        return
    array = np.asarray(entry)
    values = [value if math.isfinite(value) else str(value) for value in array.flat[:_FIRST_VALUES].tolist()]
    yield EntryView(name, str(array.dtype), list(array.shape), values)


def _token_views(
    node: CustomNode, scope: Scope, entries: Mapping[str, Any], most_rows: int | None
) -> Iterator[StreamView]:
    """Decode `input_ids` and `labels`, if they are whole numbers with a row for each of the scope's rows."""
    for key in ("input_ids", "labels"):
        ids, tokenizer = np.asarray(entries.get(key)), _tokenizer_for(node, key)
        if tokenizer is None or ids.dtype.kind not in "iu" or ids.ndim != 2 or len(ids) != len(scope.rows):
            continue
        name = f"{name_of(node)}.{key}"
        is_real = _real_tokens(key, entries, scope.custom_lengths().get(name))
        lines = []
        for index, row in enumerate(ids[:most_rows]):
            runs = _runs(tokenizer, row, is_real[index], are_labels=key == "labels")
            values = scope.row_values(index) if scope.group else {}
            lines.append(Line(int(scope.records[index]), name, scope.row_label(index), runs, values))
        yield StreamView(name, list(ids.shape), len(ids), 1 - float(is_real.mean()) if ids.size else 0.0, lines)


def _tokenizer_for(node: CustomNode, key: str) -> Tokenizer | None:
    """Return the tokenizer of the stream that the field reads as `key`, or else the one that all its streams have."""
    streams = [node.streams[key]] if key in node.streams else node.streams.values()
    tokenizers = {each.tokenizer.traits.digest: each.tokenizer for each in streams if each.tokenizer}
    return next(iter(tokenizers.values())) if len(tokenizers) == 1 else None


def _real_tokens(key: str, entries: Mapping[str, Any], lengths: Array | None) -> Array:
    """Return where an entry is no padding: up to its last label, or else by the field's mask or its `lengths`."""
    ids = entries[key]
    if key == "labels":
        return np.logical_or.accumulate(ids[:, ::-1] != IGNORED, axis=1)[:, ::-1]
    if np.shape(entries.get("attention_mask", ())) == ids.shape:
        return entries["attention_mask"] != 0
    if lengths is not None:
        return np.arange(ids.shape[1]) < lengths[:, None]
    return np.ones(ids.shape, np.bool_)


def _runs(tokenizer: Tokenizer, ids: Array, is_real: Array, *, are_labels: bool) -> list[Run]:
    """Spell a row. An id outside the vocabulary, such as a sentinel that the field made up, shows as "<32100>"."""
    is_known = is_real & (ids >= 0) & (ids < tokenizer.traits.size)
    spelt = iter(spell(tokenizer, ids[is_known].tolist()))
    texts = [next(spelt) if known else f"<{id}>" for id, known in zip(ids.tolist(), is_known, strict=True)]
    if are_labels:
        kinds = np.where(ids == IGNORED, IGNORED_LABEL, Kind.SUPERVISED)
    else:
        is_text = is_known & ~backend_of(tokenizer).is_control[np.where(is_known, ids, 0)]
        kinds = np.where(is_text, Kind.CONTENT, Kind.TEMPLATE)
    return as_runs(texts, np.where(is_real, kinds, PADDING))
