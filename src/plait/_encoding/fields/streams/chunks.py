"""A slot with chunks: its placeholders in the stream, and the group of chunks that a second encoder reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from plait._core.arrays import Arrays, ragged_arrays
from plait._core.footprint import Footprint
from plait._core.hashing import row_keys
from plait._core.ragged import Array, Ragged, owners, ranges, starts_and_lengths
from plait._core.randomness import hash_with
from plait._encoding.fields.node import BatchContext, EncodeState
from plait._encoding.fields.streams.names import StreamArrayNames
from plait._encoding.layouts import Layout, LayoutSettings
from plait._encoding.text.slot import Chunks, selected_positions, wrap_chunks
from plait._encoding.text.token_row import NO_IDS, TokenRow


class ChunkedContext:
    """Stores each different context once, as its chunks end to end. Their bounds follow from its length."""

    def __init__(self, chunks: Chunks, stream: str, multiple: int | None) -> None:
        self.chunks, self.path, self.layout = chunks, f"{stream}/chunks", LayoutSettings(multiple=multiple)
        self.names, self._ratio, self._at = StreamArrayNames(self.path), f"{self.path}.ratio", f"{self.path}.at"

    def encode(self, token_rows: Sequence[TokenRow | None], state: EncodeState) -> tuple[dict[str, Array], Array]:
        """Return the arrays to store for the stream's new rows, and a hash of each row's context and ratio."""
        chunked = [token_row.context if token_row else None for token_row in token_rows]
        contexts = [context.ids if context else NO_IDS for context in chunked]
        seen = state.deduplicator(self.path)
        refs, new = seen.assign([xxhash.xxh3_128_digest(ids.data) for ids in contexts], len(token_rows))
        wrapped = [wrap_chunks(self.chunks, contexts[number]) for number in new]
        ids = Ragged.from_lengths(np.concatenate([NO_IDS, *wrapped]), [len(chunks) for chunks in wrapped])
        keys = row_keys(ids)
        seen.extend(keys, np.zeros(len(new), np.bool_), {}, {})
        ratios = np.array([context.ratio if context else 1 for context in chunked], np.int32)
        positions = [each.moved(each.context.position) if each and each.context else 0 for each in token_rows]
        arrays = {
            **ragged_arrays(self.names.ids, Ragged(ids.values.astype(self.chunks.tokenizer.dtype), ids.offsets)),
            self.names.key: keys,
            self.names.ref: refs,
            self._ratio: ratios,
            self._at: np.array(positions, np.int32),
        }
        return arrays, hash_with(seen.keys[refs], ratios)

    def footprint(self, arrays: Arrays, stored: Array) -> Footprint:
        tokens, size = self._contexts(arrays, stored)[1], self.chunks.size
        return self.layout.footprint(-(-tokens // size), np.minimum(tokens, size), tokens)

    def lengths(self, arrays: Arrays, stored: Array) -> Array:
        """Return the length of every chunk of some rows."""
        tokens, size = self._contexts(arrays, stored)[1], self.chunks.size
        counts = -(-tokens // size)
        return np.minimum(tokens.repeat(counts) - ranges(0, counts) * size, size)

    def lost_placeholders(self, arrays: Arrays, stored: Array, cuts: Ragged) -> Array:
        """Return the tokens that each cut lost. A cut of the context stores no ids, and counts in placeholders."""
        lost, ratios = cuts.values[:, 1], arrays[self._ratio][stored].repeat(cuts.lengths)
        return np.where(cuts.values[:, 2] < 0, -(-lost // ratios), lost)

    def split(self, arrays: Arrays, stored: Array) -> tuple[Array, Array, Array, Ragged]:
        """Return how many chunks each row has, and each chunk's start, length and selected positions."""
        starts, tokens = self._contexts(arrays, stored)
        sizes = -(-tokens // self.chunks.size)
        owner, skipped = owners(sizes), ranges(0, sizes) * self.chunks.size
        lengths = np.minimum(tokens[owner] - skipped, self.chunks.size)
        ratios = arrays[self._ratio][stored][owner].astype(np.int64)
        return sizes, starts[owner] + skipped, lengths, selected_positions(self.chunks, lengths, ratios)

    def lay_out(self, stored: Array, stream: Layout, batch: BatchContext, out: dict[str, Any]) -> None:
        arrays, traits = batch.arrays, self.chunks.tokenizer.traits
        sizes, starts, lengths, selected = self.split(arrays, stored)
        layout, owner = self.layout.for_lengths(lengths), owners(sizes)
        text = {"input_ids": layout.fill(arrays[self.names.ids], starts, traits.pad_id), **layout.structure()}
        if traits.takes_types:
            text["token_type_ids"] = layout.ones_from(None)
        counts = Ragged.from_lengths(selected.lengths, sizes).reduce(np.add)
        row, col = stream.locate(owners(counts), ranges(arrays[self._at][stored], counts))
        contexts = arrays[self.names.key][arrays[self.names.ref][stored]]
        out["placeholders"] = {"row": row, "col": col, "sizes": counts}
        out["chunks"] = {
            "sizes": sizes,
            "owner": owner,
            "role": np.zeros_like(owner),
            "key": hash_with(contexts[owner], ranges(0, sizes)).view(np.int64),
            "text": text,
            "selected": {"row": owners(selected.lengths), "col": selected.values, "sizes": selected.lengths},
        }

    def _contexts(self, arrays: Arrays, stored: Array) -> tuple[Array, Array]:
        return starts_and_lengths(arrays[self.names.offsets], arrays[self.names.ref][stored])
