"""From a call's cells to its distinct tokens, and from the outputs for those tokens back to the cells."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait._core.ragged import Array, Ragged
from plait._core.trees import map_leaves
from plait._core.trie import Sharing, TokenTrie
from plait._model.compact.calls import Call, Unsupported


class FlatRow(NamedTuple):
    """A call's distinct tokens as one row, with what attention and recurrent layers need to know of them.

    Attributes:
        depths: For each token, how far it is from the start of its sequence.
        visible: For each token, False if it is padding that is computed all the same. No query sees such a key.
        causal: Whether the model is causal. Only then do sequences share prefixes.
        width: The width of the call's own rows.
    """

    trie: TokenTrie
    depths: Array
    visible: Array
    causal: bool
    width: int
    device: torch.device


def distinct_tokens(cells: Ragged, by_token: Mapping[str, Tensor], sharing: Sharing, *features: Array) -> TokenTrie:
    """Return the trie of the sequences that have these `cells`. Tokens are equal if all inputs and `features` are.

    Embeddings share nothing, since each needs its own gradient, unless `input_ids` beside them say which are the same.
    """
    if sharing == "nothing" or "input_ids" not in by_token or not len(cells):
        return TokenTrie.of(cells, "nothing")
    inputs = [
        values.cpu().numpy().ravel()[cells.values] for name, values in by_token.items() if name != "inputs_embeds"
    ]
    codes = _one_number_each([*features, *inputs])
    return TokenTrie.of(Ragged(codes, cells.offsets), sharing)


def _one_number_each(columns: list[Array]) -> Array:
    """Return a number for each entry, which is equal for two entries only if all the columns are."""
    codes = np.zeros(len(columns[0]), np.int64)
    for values in columns:
        lowest, highest = int(values.min()), int(values.max())
        if lowest == highest:
            continue
        span = highest - lowest + 1
        if (int(codes.max()) + 1) * span >= 2**63:
            codes = np.unique(codes, return_inverse=True)[1].astype(np.int64)
        if (int(codes.max()) + 1) * span >= 2**63:
            raise Unsupported("its inputs are too large to compare")
        codes *= span
        codes += values.astype(np.int64, copy=False)
        codes -= lowest
    return codes


def spread(output: Any, call: Call, token_of_cell: Array, count: int) -> Any:
    """Give a backbone's output for one row of `count` tokens the call's shape, apart from its `pooler_output`.

    Args:
        token_of_cell: The computed token of each cell. A cell that was not computed has `count`, and gets zeros.
    """
    if call.shape == (1, count) and (token_of_cell == np.arange(count)).all():
        return output
    tokens = torch.from_numpy(token_of_cell).to(call.tokens.device)

    @cache  # the last of the hidden states is also an output by itself, and stays the same tensor
    def spread_tensor(name: str, values: Tensor) -> Tensor:
        if values.ndim >= 3 and values.shape[:2] == (1, count):
            return _at(values.squeeze(0), tokens).unflatten(0, call.shape)
        if name == "router_logits" and values.ndim == 2 and len(values) == count:
            return _at(values, tokens)
        raise Unsupported(f"its {name} does not have one entry for each token")

    def spread_leaf(name: str, values: Any) -> Tensor:
        if not isinstance(values, Tensor):
            raise Unsupported(f"its {name} does not have one entry for each token")
        return spread_tensor("states" if "hidden_state" in name else name, values)

    wanted = None if "pooler_output" in output else call.wanted
    for number, (name, values) in enumerate(list(output.items())):
        if number == 0 and wanted is not None:
            output[name] = _with_zeros(values.squeeze(0))
        elif name != "pooler_output":
            output[name] = map_leaves(partial(spread_leaf, name), values, from_model=True)
    if wanted is not None:  # only now, since a call that is unsupported runs again unchanged
        wanted.tokens = tokens[wanted.positions.flat_index(call.shape[1]).to(tokens.device)]
    return output


def _at(values: Tensor, tokens: Tensor) -> Tensor:
    return _with_zeros(values).index_select(0, tokens.to(values.device))


def _with_zeros(values: Tensor) -> Tensor:
    """Add a last row of zeros, for the cells that were not computed."""
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])])
