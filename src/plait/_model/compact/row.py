"""The flat row: the distinct tokens of one call, as the layers that mix tokens need to know them."""

from __future__ import annotations

from typing import NamedTuple

import torch

from plait._core.ragged import Array
from plait._core.trie import TokenTrie


class FlatRow(NamedTuple):
    """`places` and `visible` have an entry for each distinct token.

    Attributes:
        places: How far each token is from the start of its sequence.
        visible: False for padding that is computed all the same. It is no token's key.
        causal: Whether the model is. Only then do sequences share prefixes.
        width: That of the call's own rows.
    """

    trie: TokenTrie
    places: Array
    visible: Array
    causal: bool
    width: int
    device: torch.device
