"""The columns and the batch of a slot with chunks: its placeholders, and the group that a second encoder reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from plait._core.columns import Columns
from plait._core.hashing import mix, row_keys
from plait._core.ragged import Array, Ragged, extents, owners, ranges
from plait._fields.node import Extent, Part, Scene, put_ragged
from plait._layouts import Canvas, Layout
from plait._text.line import NO_IDS, Line
from plait._text.slot import Chunks


class ChunkedContext:
    """Stores each distinct context once, as its chunks end to end. Chunks and selections follow from its length."""

    def __init__(self, chunks: Chunks, stream: str, multiple: int | None) -> None:
        self.chunks, self.path, self.layout = chunks, f"{stream}/chunks", Layout(multiple=multiple)

    def encode(self, lines: Sequence[Line | None], part: Part) -> Array:
        """Add a row for each of the stream's new rows, and return a key of each context and its ratio."""
        squeezed = [line.squeezed if line else None for line in lines]
        contexts = [context.ids if context else NO_IDS for context in squeezed]
        pool = part.pool(self.path)
        refs, new = pool.assign([xxhash.xxh3_128_digest(ids.data) for ids in contexts], len(lines))
        wrapped = [self.chunks._wrap(contexts[number]) for number in new]
        ids = Ragged.from_lengths(np.concatenate([NO_IDS, *wrapped]), [len(chunks) for chunks in wrapped])
        keys = row_keys(ids)
        pool.extend(keys, np.zeros(len(new), np.bool_), {}, {})
        put_ragged(
            part.columns, f"{self.path}.ids", Ragged(ids.values.astype(self.chunks.tokenizer.dtype), ids.offsets)
        )
        ratios = np.array([context.ratio if context else 1 for context in squeezed], np.int32)
        places = [line.moved(line.squeezed.at) if line and line.squeezed else 0 for line in lines]
        part.columns |= {
            f"{self.path}.key": keys,
            f"{self.path}.ref": refs,
            f"{self.path}.ratio": ratios,
            f"{self.path}.at": np.array(places, np.int32),
        }
        return mix(pool.keys[refs], ratios)

    def extent(self, columns: Columns, stored: Array) -> Extent:
        tokens, size = self._extents(columns, stored)[1], self.chunks.size
        return Extent(self.layout, -(-tokens // size), np.minimum(tokens, size), tokens)

    def split(self, columns: Columns, stored: Array) -> tuple[Array, Array, Array, Ragged]:
        """The chunks of some rows: how many each row has, and each chunk's start, length and selected positions."""
        starts, tokens = self._extents(columns, stored)
        sizes = -(-tokens // self.chunks.size)
        owner, skipped = owners(sizes), ranges(0, sizes) * self.chunks.size
        lengths = np.minimum(tokens[owner] - skipped, self.chunks.size)
        ratios = columns[f"{self.path}.ratio"][stored][owner].astype(np.int64)
        return sizes, starts[owner] + skipped, lengths, self.chunks._selected(lengths, ratios)

    def lay_out(self, stored: Array, stream: Canvas, scene: Scene, out: dict[str, Any]) -> None:
        columns, traits = scene.columns, self.chunks.tokenizer.traits
        sizes, starts, lengths, selected = self.split(columns, stored)
        canvas, owner = self.layout.canvas(lengths), owners(sizes)
        text = {"input_ids": canvas.fill(columns[f"{self.path}.ids"], starts, traits.pad_id), **canvas.structure()}
        if traits.takes_types:
            text["token_type_ids"] = canvas.ones_from(None)
        counts = Ragged.from_lengths(selected.lengths, sizes).reduce(np.add)
        row, col = stream.locate(owners(counts), ranges(columns[f"{self.path}.at"][stored], counts))
        contexts = columns[f"{self.path}.key"][columns[f"{self.path}.ref"][stored]]
        out["placeholders"] = {"row": row, "col": col, "sizes": counts}
        out["chunks"] = {
            "sizes": sizes,
            "owner": owner,
            "role": np.zeros_like(owner),
            "key": mix(contexts[owner], ranges(0, sizes)).view(np.int64),
            "text": text,
            "selected": {"row": owners(selected.lengths), "col": selected.values, "sizes": selected.lengths},
        }

    def _extents(self, columns: Columns, stored: Array) -> tuple[Array, Array]:
        return extents(columns[f"{self.path}.ids.offsets"], columns[f"{self.path}.ref"][stored])
