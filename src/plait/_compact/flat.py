"""The flat route: the distinct tokens run through the stack as one row, and only attention knows their sequences."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait._compact.attention import AttentionForward, FlatRow, attending
from plait._compact.calls import Call, Unserved
from plait._compact.plan import plan_attention
from plait._compact.positions import Counting, column_reach, default_positions, pad_id_of, rope_reach
from plait._core.parts import call_cost
from plait._core.ragged import Array, Ragged
from plait._core.trie import Sharing, TokenTrie
from plait._models.forwards import installed

_LEAST_SAVING = 0.05  # of the tokens: gathering for attention costs about that much


@dataclass(frozen=True)
class Flat:
    """What the proof found. In a `causal` stack rows share prefixes, and in any other only whole rows."""

    causal: bool
    counting: Counting


class _Tokens(NamedTuple):
    """The cells to compute, numbered row by row, with their places in their sequences."""

    cells: Array
    places: Array
    visible: Array
    trie: TokenTrie


def run_flat(stack: Any, forward: Callable[..., Any], call: Call, route: Flat, *, share: bool) -> tuple[Any, int]:
    """The stack's output, and the number of tokens computed."""
    by_token, cell_count = dict(call.by_token), call.shape[0] * call.shape[1]
    if "position_ids" not in by_token:
        by_token["position_ids"] = default_positions(call, route.counting, pad_id_of(stack.config))
    sharing: Sharing = "prefixes" if route.causal else "rows"
    tokens = _tokens(call, by_token, route.causal, sharing if share and "input_ids" in by_token else "nothing")
    count = len(tokens.trie)
    if call.bounds is None and not 0 < count <= cell_count * (1 - _LEAST_SAVING):
        mask = {} if call.mask is None else {"attention_mask": call.mask}
        return forward(**call.by_token, **mask, **call.options, return_dict=True), cell_count

    device, firsts = call.tokens.device, tokens.trie.firsts
    chosen = torch.from_numpy(tokens.cells[firsts]).to(device)
    inputs = {name: values.flatten(0, 1).index_select(0, chosen)[None] for name, values in by_token.items()}
    _check_reach(stack.config, by_token["position_ids"], inputs["position_ids"])
    back = np.full(cell_count, count)
    back[tokens.cells] = tokens.trie.index
    row = FlatRow(
        plan_attention(tokens.trie, call_cost(device.type)),
        tokens.places[firsts],
        tokens.visible[firsts],
        causal=route.causal,
        own_attention=stack.config._attn_implementation,
        device=device,
    )
    spread = _Spread(row.tensor(back), count, call.shape)
    with attending(row, stack.config):
        # With a mask, the model does not take the jumps in the positions for the bounds of a pack.
        output = forward(**inputs, attention_mask=torch.ones_like(chosen[None]), **call.options, return_dict=True)
    _prepare_second_pass(row)
    return _at_full_shape(stack, output, spread), count


def _tokens(call: Call, by_token: Mapping[str, Tensor], causal: bool, sharing: Sharing) -> _Tokens:
    real = call.real.cpu().numpy()
    computed = real.copy()
    if not causal:  # an encoder's heads read the first column, even where that is padding
        computed[:, 0] |= real.any(1)
    cells = np.flatnonzero(computed)
    lengths = computed.sum(1) if call.bounds is None else call.bounds.diff().numpy()
    sequences = Ragged.from_lengths(cells, lengths[lengths > 0])
    places, visible = cells - cells[sequences.starts].repeat(sequences.lengths), real.ravel()[cells]
    if sharing != "nothing" and len(cells):
        features = [places, visible, *(values.cpu().numpy().ravel()[cells] for values in by_token.values())]
        sequences = Ragged(_symbols(features), sequences.offsets)
    return _Tokens(cells, places, visible, TokenTrie.of(sequences, sharing))


def _symbols(features: list[Array]) -> Array:
    """One number for each token, which two have in common only if they agree in every feature."""
    digits = [values.astype(np.int64) - values.min() for values in features]
    return np.ravel_multi_index(digits, [values.max() + 1 for values in digits])


def _check_reach(config: Any, given: Tensor, flat: Tensor) -> None:
    reach = rope_reach(config)
    if reach < float("inf") and max(reach, int(flat.max()) + 1) <= int(given.max()):
        raise Unserved("the model scales its positions by the last one, which is padding")
    if max(given.shape[1], flat.shape[1]) > column_reach(config):
        raise Unserved("the model scales its queries by their column")


def _prepare_second_pass(row: FlatRow) -> None:
    if not row.modules:
        raise Unserved("its attention does not go through transformers' interface")
    for module in row.modules:
        if not installed(module):
            AttentionForward(module).install()


class _Spread(NamedTuple):
    """From the flat row back to the call's cells. Those that were not computed get zeros."""

    back: Tensor
    computed: int
    shape: tuple[int, int]

    def __call__(self, values: Any, name: str) -> Any:
        if isinstance(values, tuple | list):
            return type(values)(self(each, name) for each in values)
        if values is None:
            return None
        if isinstance(values, Tensor) and values.ndim == 3 and values.shape[:2] == (1, self.computed):
            return self._of_rows(values.squeeze(0)).unflatten(0, self.shape)
        if name == "router_logits" and values.ndim == 2 and len(values) == self.computed:
            return self._of_rows(values)
        raise Unserved(f"its {name} does not have one entry for each token")

    def _of_rows(self, values: Tensor) -> Tensor:
        return torch.cat([values, values.new_zeros(1, values.shape[1])]).index_select(0, self.back.to(values.device))


def _at_full_shape(stack: Any, output: Any, spread: _Spread) -> Any:
    for name, values in list(output.items()):
        if name != "pooler_output":
            output[name] = spread(values, name)
    if "pooler_output" in output:
        output["pooler_output"] = _pooled(stack, output["last_hidden_state"])
    return output


def _pooled(stack: Any, states: Tensor) -> Tensor:
    """The stack has pooled the flat row as if that were one sequence."""
    if hasattr(stack, "pooler_activation"):  # ALBERT's pooler is a bare linear layer
        return stack.pooler_activation(stack.pooler(states[:, 0]))
    return stack.pooler(states)
