"""Which of a call's tokens are the same."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from plait._core.ragged import Array, Ragged
from plait._core.trie import Sharing, TokenTrie


def distinct_tokens(cells: Ragged, by_token: Mapping[str, Tensor], sharing: Sharing, *features: Array) -> TokenTrie:
    """Of sequences that are given by their `cells`. Tokens are equal if all their inputs and `features` are.

    Embeddings share nothing, since each needs its own gradient.
    """
    if sharing == "nothing" or "input_ids" not in by_token or not len(cells):
        return TokenTrie.of(cells, "nothing")
    inputs = [values.cpu().numpy().ravel()[cells.values] for values in by_token.values()]
    digits = [values.astype(np.int64) - values.min() for values in (*features, *inputs)]
    symbols = np.ravel_multi_index(digits, [values.max() + 1 for values in digits])
    return TokenTrie.of(Ragged(symbols, cells.offsets), sharing)
