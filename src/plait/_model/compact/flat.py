"""The flat route: the distinct tokens run through the stack as one row.

Only attention and recurrent layers know which sequences they belong to.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait._core.buckets import call_cost
from plait._core.ragged import Array, Ragged
from plait._core.trie import Sharing
from plait._model.anatomy import sliding_reach
from plait._model.compact.attention.kernels import Kernel
from plait._model.compact.calls import TYPES, Backbone, Call, Unserved
from plait._model.compact.positions import Counting, column_reach, default_positions, pad_id_of, rope_reach
from plait._model.compact.recurrent.layers import RowMask
from plait._model.compact.recurrent.segments import plan_segments
from plait._model.compact.row import FlatRow
from plait._model.compact.spreading import spread
from plait._model.compact.symbols import distinct_tokens

_LEAST_SAVING = 0.05  # of the tokens: gathering for attention costs about that much


@dataclass(frozen=True)
class Flat:
    """What the proof found.

    Attributes:
        causal: Whether rows share prefixes. In any other stack only whole rows are shared.
        counting: None for a stack that takes no positions.
        carries_states: Whether the recurrent layers can go on from a state. If not, they get whole sequences.
        takes_types: Whether token types may be given.
    """

    kernel: type[Kernel]
    causal: bool
    counting: Counting | None
    is_recurrent: bool = False
    carries_states: bool = False
    takes_left_padding: bool = True
    takes_holes: bool = True
    takes_types: bool = True


def run_flat(backbone: Backbone, call: Call, route: Flat, *, share: bool, cuts_all: bool = False) -> tuple[Any, int]:
    """The backbone's output, and the number of tokens computed. `cuts_all` forks, also where that does not pay."""
    from plait._model.compact.attention.dispatch import attending  # which needs a recent transformers

    by_token, cell_count = _by_token(backbone, call, route), call.shape[0] * call.shape[1]
    real = call.real.cpu().numpy()
    _check_padding(backbone, real, route)
    sequences = _sequences(call, real, route.causal)
    cells = sequences.values
    places, visible = cells - cells[sequences.starts].repeat(sequences.lengths), real.ravel()[cells]
    sharing: Sharing = "nothing" if not share else "prefixes" if route.causal else "rows"
    trie = distinct_tokens(sequences, by_token, sharing, places, visible)
    if call.bounds is None and not 0 < len(trie) <= cell_count * (1 - _LEAST_SAVING):
        return backbone.plain(call), cell_count

    device = call.tokens.device
    chosen = torch.from_numpy(cells[trie.firsts]).to(device)
    inputs = {name: values.flatten(0, 1).index_select(0, chosen)[None] for name, values in by_token.items()}
    if "position_ids" in by_token:
        _check_reach(backbone.config, by_token["position_ids"], inputs["position_ids"])
    row = FlatRow(trie, places[trie.firsts], visible[trie.firsts], route.causal, call.shape[1], device)
    # With a mask, the model does not take the jumps in the positions for the bounds of a pack.
    mask: Any = torch.ones_like(chosen[None])
    if route.is_recurrent:
        least_saving = 0 if cuts_all else call_cost(device.type) / 4
        mask = RowMask(plan_segments(row, least_saving if route.carries_states else np.inf))
    with attending(row, route.kernel) as patterns:
        output = backbone.forward(**inputs, attention_mask=mask, **call.options, return_dict=True)
    if not (patterns or route.is_recurrent):
        raise Unserved("its attention does not go through transformers' interface")

    back = np.full(cell_count, len(trie))
    back[cells] = trie.index
    output = spread(output, call, back, len(trie))
    if "pooler_output" in output:
        output["pooler_output"] = _pooled(backbone.module, output["last_hidden_state"])
    return output, len(trie)


def _by_token(backbone: Backbone, call: Call, route: Flat) -> dict[str, Tensor]:
    by_token = dict(call.by_token)
    types = [name for name in TYPES if name in by_token]
    if types and (not route.takes_types or (backbone.is_fusion and any(by_token[name].any() for name in types))):
        raise Unserved(f"{types[0]} was passed")
    if backbone.is_fusion:  # its types only tell text from images
        by_token = {name: values for name, values in by_token.items() if name not in types}
    if route.counting is None:
        by_token.pop("position_ids", None)
    elif "position_ids" not in by_token:
        by_token["position_ids"] = default_positions(call, route.counting, pad_id_of(backbone.config))
    return by_token


def _check_padding(backbone: Backbone, real: Array, route: Flat) -> None:
    firsts = real.argmax(1)
    if firsts.any() and not route.takes_left_padding:
        raise Unserved("its outputs depend on the padding on the left")
    if not route.causal and firsts.max() > (sliding_reach(backbone.config) or np.inf):
        raise Unserved("the first column is padding, and sees no token within its window")
    if not route.takes_holes and (np.count_nonzero(real[:, 1:] > real[:, :-1], axis=1) + real[:, 0] > 1).any():
        raise Unserved("its outputs depend on masked tokens within a row")


def _sequences(call: Call, real: Array, causal: bool) -> Ragged:
    """The cells to compute, numbered row by row."""
    computed = real.copy()
    if not causal:  # an encoder's heads read the first column, even where that is padding
        computed[:, 0] |= real.any(1)
    lengths = computed.sum(1) if call.bounds is None else call.bounds.diff().numpy()
    return Ragged.from_lengths(np.flatnonzero(computed), lengths[lengths > 0])


def _check_reach(config: Any, given: Tensor, flat: Tensor) -> None:
    reach = rope_reach(config)
    if reach < float("inf") and max(reach, int(flat.max()) + 1) <= int(given.max()):
        raise Unserved("the model scales its positions by the last one, which is padding")
    if max(given.shape[1], flat.shape[1]) > column_reach(config):
        raise Unserved("the model scales its queries by their column")


def _pooled(stack: Any, states: Tensor) -> Tensor:
    """The stack has pooled the flat row as if that were one sequence."""
    if hasattr(stack, "pooler_activation"):  # ALBERT's pooler is a bare linear layer
        return stack.pooler_activation(stack.pooler(states[:, 0]))
    return stack.pooler(states)
