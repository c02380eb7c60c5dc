"""The flat route: the distinct tokens run through the backbone as one row.

Only attention and recurrent layers learn which sequences the tokens belong to.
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
from plait._model.compact.attention.kernels import FlashKernel, Kernel
from plait._model.compact.attention.ready_made import ReadyMadeMask, last_seen
from plait._model.compact.calls import TOKEN_TYPES, Backbone, Call, Unsupported
from plait._model.compact.fusion import ONE_MASK
from plait._model.compact.positions import Numbering, default_positions, pad_id_of, rope_limit, unscaled_columns
from plait._model.compact.recurrent.layers import SegmentMask
from plait._model.compact.recurrent.segments import cut_into_segments
from plait._model.compact.tokens import FlatRow, distinct_tokens, spread

_LEAST_SAVING = 0.05  # of the tokens: gathering for attention costs about that much


@dataclass(frozen=True)
class FlatRoute:
    """How a backbone runs flat, as its trial found.

    Attributes:
        causal: Whether rows share prefixes. In a bidirectional backbone only whole rows are shared.
        numbering: How the model numbers its tokens, or None if it takes no positions.
        carries_states: Whether the recurrent layers can go on from a state. If not, they get whole sequences.
        takes_masked_within: Whether the mask may hide tokens in the middle of a row.
    """

    kernel: type[Kernel]
    causal: bool
    numbering: Numbering | None
    is_recurrent: bool = False
    carries_states: bool = False
    takes_left_padding: bool = True
    takes_masked_within: bool = True
    takes_token_types: bool = True


def run_flat(
    backbone: Backbone, call: Call, route: FlatRoute, *, share: bool, always_splits: bool = False
) -> tuple[Any, int]:
    """Return the backbone's output, and the number of tokens computed.

    Args:
        always_splits: Have recurrent layers share every prefix, also where that does not pay. A trial needs this.
    """
    from plait._model.compact.attention.dispatch import attending, mask_following  # which needs a recent transformers

    by_token = _inputs_by_token(backbone, call, route)
    real = call.real.cpu().numpy()
    _check_padding(backbone, real, route)
    sequences = _sequences(call, real, route.causal)
    cells = sequences.values
    depths = cells - cells[sequences.starts].repeat(sequences.lengths)
    visible = real.ravel()[cells]
    sharing: Sharing = ("prefixes" if route.causal else "rows") if share else "nothing"
    compared = _compared(call, by_token)
    trie = distinct_tokens(sequences, compared, sharing, depths, visible)
    made_masks = {} if call.fusion is None else call.fusion.masks
    if made_masks:
        if route.is_recurrent or not route.causal or route.kernel is FlashKernel:
            raise Unsupported("a ready-made attention mask was passed")
        last = last_seen(made_masks.values(), sequences)
        trie = distinct_tokens(sequences, compared, sharing, depths, visible, trie.index[last])
    if call.bounds is None and not 0 < len(trie) <= call.size * (1 - _LEAST_SAVING):
        return backbone.run_plain(call), call.size

    device = call.tokens.device
    chosen = torch.from_numpy(cells[trie.firsts]).to(device)
    inputs = {name: values.flatten(0, 1).index_select(0, chosen)[None] for name, values in by_token.items()}
    if "position_ids" in by_token:
        _check_scaling(backbone.config, by_token["position_ids"], inputs["position_ids"])
    row = FlatRow(trie, depths[trie.firsts], visible[trie.firsts], route.causal, call.shape[1], device)
    # With a mask, the model does not take the jumps in the positions for the bounds of a pack.
    mask: Any = torch.ones_like(chosen[None])
    if route.is_recurrent:
        least_saving = 0 if always_splits else call_cost(device.type) / 4
        mask = SegmentMask(cut_into_segments(row, least_saving if route.carries_states else np.inf))
    if call.fusion is not None:
        inputs |= call.fusion.at(chosen[None]).arguments
    ready = {
        name: ReadyMadeMask(each, row, cells[trie.firsts], last[trie.firsts] - trie.firsts)
        for name, each in made_masks.items()
    }
    with attending(row, route.kernel, ready.get(ONE_MASK)) as kernel_masks:
        if ready and ONE_MASK not in ready:
            mask = {name: mask_following(each, row, route.kernel, backbone.config) for name, each in ready.items()}
            kernel_masks.extend(mask.values())
        output = backbone.forward(**inputs, attention_mask=mask, **call.options, return_dict=True)
    if not (kernel_masks or route.is_recurrent):
        raise Unsupported("its attention does not go through transformers' interface")

    token_of_cell = np.full(call.size, len(trie))
    token_of_cell[cells] = trie.index
    output = spread(output, call, token_of_cell, len(trie))
    if "pooler_output" in output:  # the backbone has pooled the flat row as if that were one sequence
        output["pooler_output"] = _pooled(backbone.module, output["last_hidden_state"])
    return output, len(trie)


def _inputs_by_token(backbone: Backbone, call: Call, route: FlatRoute) -> dict[str, Tensor]:
    """Return the call's inputs for each token, with the positions that the model would give the tokens."""
    by_token = dict(call.by_token)
    types = [name for name in TOKEN_TYPES if name in by_token]
    has_images = backbone.is_multimodal and any(by_token[name].any() for name in types)
    if has_images or (types and not route.takes_token_types):
        raise Unsupported(f"{types[0]} was passed")
    if backbone.is_multimodal:  # its types only tell text from images
        by_token = {name: values for name, values in by_token.items() if name not in types}
    if call.fusion is not None and call.fusion.axes is not None:  # the model gets the axes, and scales by the largest
        by_token["position_ids"] = call.fusion.axes[-3:].amax(0)
    elif route.numbering is None:
        by_token.pop("position_ids", None)
    elif "position_ids" not in by_token:
        by_token["position_ids"] = default_positions(call, route.numbering, pad_id_of(backbone.config))
    return by_token


def _compared(call: Call, by_token: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the inputs in which two cells must agree. Among images, their identities stand in for the ids."""
    if call.fusion is None or call.fusion.identities is None:
        return by_token
    features = {f"feature {number}": values for number, values in enumerate(call.fusion.features)}
    return by_token | features | {"input_ids": call.fusion.identities}


def _check_padding(backbone: Backbone, real: Array, route: FlatRoute) -> None:
    left_padding = real.argmax(1)
    if left_padding.any() and not route.takes_left_padding:
        raise Unsupported("its outputs depend on the padding on the left")
    if not route.causal and left_padding.max() > (sliding_reach(backbone.config) or np.inf):
        raise Unsupported("the first column is padding, and sees no token within its window")
    if not route.takes_masked_within:
        runs_of_tokens = np.count_nonzero(real[:, 1:] > real[:, :-1], axis=1) + real[:, 0]
        if (runs_of_tokens > 1).any():
            raise Unsupported("its outputs depend on masked tokens within a row")


def _sequences(call: Call, real: Array, causal: bool) -> Ragged:
    """Return the cells to compute, sequence by sequence."""
    computed = real.copy()
    if not causal:  # an encoder's heads read the first column, even where that is padding
        computed[:, 0] |= real.any(1)
    lengths = computed.sum(1) if call.bounds is None else call.bounds.diff().numpy()
    return Ragged.from_lengths(np.flatnonzero(computed), lengths[lengths > 0])


def _check_scaling(config: Any, positions: Tensor, flat_positions: Tensor) -> None:
    """Refuse a call whose tokens the model would scale otherwise in the flat row than in the call's own rows."""
    limit = rope_limit(config)
    if limit < np.inf and max(limit, int(flat_positions.max()) + 1) <= int(positions.max()):
        raise Unsupported("the model scales its positions by the last one, which is padding")
    if max(positions.shape[1], flat_positions.shape[1]) > unscaled_columns(config):
        raise Unsupported("the model scales its queries by their column")


def _pooled(module: Any, states: Tensor) -> Tensor:
    if hasattr(module, "pooler_activation"):  # ALBERT's pooler is a bare linear layer
        return module.pooler_activation(module.pooler(states[:, 0]))
    return module.pooler(states)
