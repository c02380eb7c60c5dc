"""Following masks that a multimodal backbone has made for the batch's shape, as Gemma 3 does.

Such a mask is causal, except that the tokens of an image see each other. Two rows then share a token only if they also
share all that it sees ahead. So those tokens follow it directly in the flat row.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from plait._core.ragged import Array, Ragged
from plait._model.compact.calls import Unsupported
from plait._model.compact.selecting import on_device
from plait._model.compact.tokens import FlatRow


def last_seen(masks: Iterable[Tensor], sequences: Ragged) -> Array:
    """Return for each of the sequences' tokens the last one of its sequence that it sees, by its place among them."""
    cells = sequences.values
    last = np.arange(len(cells))
    for mask in masks:
        allowed = _allowed(mask)
        width = allowed.shape[1]
        columns = width - 1 - allowed.flip(1).to(torch.uint8).argmax(1).cpu().numpy()
        last_cells = cells - cells % width + columns[cells]
        last = np.maximum(last, np.searchsorted(cells, last_cells, side="right") - 1)
    last = np.minimum(last, (sequences.offsets[1:] - 1).repeat(sequences.lengths))
    if (last[last] != last).any():
        raise Unsupported("its mask looks ahead, and not within blocks")
    return last


def _allowed(mask: Tensor) -> Tensor:
    """Return whether each cell sees each column of its row."""
    if mask.dtype == torch.bool:
        return mask.flatten(0, 2)
    if not ((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all():
        raise Unsupported("its mask holds a bias")
    return mask.flatten(0, 2) == 0


class ReadyMadeMask:
    """One such mask, read for the tokens of the flat row.

    Args:
        cells: For each token, one of the cells that it stands for.
        ahead: For each token, how many of the tokens after it may be visible to it.
    """

    def __init__(self, mask: Tensor, row: FlatRow, cells: Array, ahead: Array) -> None:
        self.most_ahead = int(ahead.max())
        self._allowed = _allowed(mask).to(row.device)
        self._cells, self._ahead, self._depths = on_device([cells, ahead, row.depths], row.device)

    def allows(self, queries: Tensor, keys: Tensor, leads_to: Tensor) -> Tensor:
        """Tell whether each query sees each key. `leads_to` says whether a causal mask would let it."""
        is_in_block = (keys > queries) & (keys <= queries + self._ahead[queries])
        cells, width = self._cells[queries], self._allowed.shape[1]
        columns = (cells % width + self._depths[keys] - self._depths[queries]).clamp(0, width - 1)
        return (leads_to | is_in_block) & self._allowed[cells, columns]
