"""A stream with `Slot(cut="random")`. It stores that slot's whole text, and each epoch draws a crop of it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from plait._core.arrays import Arrays, ragged_arrays
from plait._core.errors import SpecError
from plait._core.footprint import Footprint
from plait._core.padding import pad_rows
from plait._core.ragged import Array, Ragged, offsets_of, owners, ranges, starts_and_lengths
from plait._core.randomness import Epoch, draw_below, epoch_salt, hash_with
from plait._encoding.fields.node import BatchContext, EncodeState, Placement
from plait._encoding.fields.streams.rendered import RenderedNode
from plait._encoding.fields.streams.renderer import RenderedStream, Renderer
from plait._encoding.fields.streams.token_rows import span_of
from plait._encoding.text.slot import fraction_of
from plait._encoding.text.token_row import TokenRow

_TOKENS_AT_ONCE = 1 << 22  # whose indices are in memory
_ROUNDING = 1e-9  # or 0.29 of 100 tokens would be 28


class Crops(NamedTuple):
    """For each of some rows: its slot has `size` tokens from the position `start`, and keeps `kept` after `skipped`."""

    start: Array
    size: Array
    skipped: Array
    kept: Array

    @property
    def lost(self) -> Array:
        return self.size - self.kept


class CroppedNode(RenderedNode):
    """Makes the arrays that a store of the drawn crops would have, and lays those out as any stream of text does.

    A crop's draw is keyed by the stored row's tokens and the stream's path, so footprints and batches agree on it.
    """

    def __init__(self, field: RenderedStream, where: Placement, renderer: Renderer, column: str) -> None:
        super().__init__(field, where, renderer)
        if where.requests:
            raise SpecError(
                f"{where.requests[0].by!r} follows the tokens of {where.name!r}, which cut='random' changes in each "
                "epoch. Use another cut, or windows."
            )
        self.varies = True
        self._column, self._fraction = column, fraction_of(field.slots[column])
        self._encode_options = replace(self._encode_options, with_kinds=True)  # for the slot's bounds in every row

    def _arrays_of(self, token_rows: list[TokenRow | None], golds: list[int], state: EncodeState) -> dict[str, Array]:
        bounds = np.array(list(map(self._bounds, token_rows)), np.int32).reshape(-1, 3)
        return super()._arrays_of(token_rows, golds, state) | {self.names.crop: bounds}

    def _bounds(self, token_row: TokenRow | None) -> tuple[int, int, int]:
        """Return the position of the slot's first token, their number, and how many of them the limit has room for."""
        span = span_of(token_row, self._column)
        if token_row is None or span is None:
            return 0, 0, 0
        start, stop = token_row.within(span)
        end_of_room = next((position for position, _, _ in token_row.cuts if start < position < stop), stop)
        return token_row.moved(start), stop - start, end_of_room - start

    def _draw(self, arrays: Arrays, stored: Array, epoch: Epoch | None, seed: int) -> Crops:
        """Draw the stored rows' crops. With no epoch, each is as long as it can be."""
        start, size, room = arrays[self.names.crop][stored].astype(np.int64).T
        least, most = ((size * share + _ROUNDING).astype(np.int64) for share in self._fraction)
        salts = epoch_salt(seed, 0 if epoch is None else epoch, "crop", self.path)
        keys = hash_with(arrays[self.names.key].take(stored), salts)
        kept = most if epoch is None else least + draw_below(hash_with(keys, 1), most - least + 1)
        _, lengths = starts_and_lengths(arrays[self.names.offsets], stored)
        fewest = np.where(lengths == size, 1 + self.shift, 1)  # a shifted row of one token would have no input
        kept = np.minimum(np.maximum(kept, fewest), room)
        return Crops(start, size, draw_below(keys, size - kept + 1), kept)

    def footprints(self, arrays: Arrays, rows: Array, epoch: Epoch | None, seed: int) -> dict[str, Footprint]:
        stored = self.stored_rows(arrays, rows)
        lengths = self.starts_and_lengths(arrays, stored)[1] - self._draw(arrays, stored, epoch, seed).lost
        return {self.path: self.layout.footprint(np.ones_like(lengths), lengths, lengths)}

    def lay_out(self, rows: Array, batch: BatchContext, out: dict[str, Any]) -> None:
        stored = self.stored_rows(batch.arrays, rows)
        cropped = self._cropped(batch.arrays, stored, self._draw(batch.arrays, stored, batch.epoch, batch.seed))
        super().lay_out(np.arange(len(rows)), replace(batch, arrays=cropped), out)

    def as_drawn(self, arrays: Arrays, rows: Array, epoch: Epoch, seed: int) -> tuple[Arrays, Array]:
        stored = self.stored_rows(arrays, rows)
        crops = self._draw(arrays, stored, epoch, seed)
        cuts = ragged_arrays(self.names.cuts, self._cuts_with(arrays, stored, crops))
        return self._cropped(arrays, stored, crops) | cuts, np.arange(len(rows))

    def _cropped(self, arrays: Arrays, stored: Array, crops: Crops) -> dict[str, Array]:
        """Return the stream's arrays for these rows alone, without the tokens that the crops leave out."""
        names, stop = self.names, crops.start + crops.size
        firsts, lengths = starts_and_lengths(arrays[names.offsets], stored)
        # A row has three runs: what stands before the slot, the crop, and what stands after the slot.
        starts = np.stack([firsts, firsts + crops.start + crops.skipped, firsts + stop], axis=1).ravel()
        sizes = np.stack([crops.start, crops.kept, lengths - stop], axis=1).ravel()
        cropped = _gathered({name: arrays[name] for name in self.token_arrays if name in arrays}, starts, sizes)
        if names.split in arrays:
            split = arrays[names.split].take(stored)
            cropped[names.split] = np.where(split > crops.start, split - crops.lost, split)
        return cropped | {
            names.offsets: offsets_of(lengths - crops.lost),
            names.key: arrays[names.key].take(stored),
            names.ref: np.arange(len(stored)),
        }

    def _cuts_with(self, arrays: Arrays, stored: Array, crops: Crops) -> Ragged:
        """Return the cropped rows' cuts: those of the other slots, and one on each side of the crop."""
        cuts = self.cuts(arrays, stored)
        table, row = cuts.values.astype(np.int64), owners(cuts.lengths)
        is_before, is_after = table[:, 0] <= crops.start[row], table[:, 0] >= (crops.start + crops.size)[row]
        table[:, 0] -= is_after * crops.lost[row]
        tables, rows = [table[is_before | is_after]], [row[is_before | is_after]]

        slots = arrays[self.names.offsets].take(stored) + crops.start
        preview = table.shape[1] - 2
        for position, first, count in (
            (crops.start, slots, crops.skipped),
            (crops.start + crops.kept, slots + crops.skipped + crops.kept, crops.lost - crops.skipped),
        ):
            ids = pad_rows(arrays[self.names.ids], first, np.minimum(count, preview), preview, -1)
            tables.append(np.column_stack([position, count, ids])[count > 0])
            rows.append(np.flatnonzero(count))
        table, row = np.concatenate(tables), np.concatenate(rows)
        return Ragged.from_lengths(table[np.lexsort((table[:, 0], row))], np.bincount(row, minlength=len(stored)))


def _gathered(arrays: Arrays, starts: Array, sizes: Array) -> dict[str, Array]:
    """Return these runs of each array, end to end."""
    pieces: dict[str, list[Array]] = {name: [] for name in arrays}
    for runs in np.array_split(np.arange(len(starts)), 1 + int(sizes.sum()) // _TOKENS_AT_ONCE):
        indices = ranges(starts[runs], sizes[runs])
        for name, values in arrays.items():
            pieces[name].append(values.take(indices))
    return {name: np.concatenate(own) for name, own in pieces.items()}
