"""The bucketed route, which `savings` calls "parts": the backbone runs on a few tightly padded length buckets."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait._core.buckets import call_cost, cheapest_widths
from plait._core.ragged import Array, Ragged, owners, ranges
from plait._model.buckets import into_buckets, join_results
from plait._model.compact.calls import Backbone, Call, Unsupported
from plait._model.compact.positions import rope_limit
from plait._model.compact.selecting import on_device, selected
from plait._model.compact.tokens import distinct_tokens, spread
from plait._model.padding import lengths_and_side
from plait._model.repeats import keeping_projections, repeat_rows


@dataclass(frozen=True)
class BucketedRoute:
    """How a backbone runs in buckets, as its trial found.

    Attributes:
        trims_left: Whether padding on the left may be left out too.
        reads_encoder: Whether the backbone is an encoder-decoder's decoder.
        feeds_decoder: Whether it is the encoder.
    """

    trims_left: bool = False
    reads_encoder: bool = False
    feeds_decoder: bool = False


class _CallSequences(NamedTuple):
    """The sequences of a call, each by its first cell and its length.

    Attributes:
        left: Whether they are padded on the left.
        representatives: For each sequence, the sequence whose result it gets. That is itself or an equal one.
    """

    starts: Array
    lengths: Array
    left: bool
    representatives: Array


class _BucketCells(NamedTuple):
    sequences: Array
    cells: Array  # [sequences, width]
    is_own: Array  # false for the cells with which the bucket pads a sequence


def run_bucketed(
    backbone: Backbone, call: Call, route: BucketedRoute, *, share: bool, always_splits: bool = False
) -> tuple[Any, int]:
    """Return the backbone's output, and the number of tokens computed.

    Args:
        always_splits: Give each length its own bucket, also where that does not pay. A trial needs this.
    """
    _check_call(backbone.config, call)
    sequences = _sequences(call, route, share=share and not call.encoder_inputs)
    buckets = _buckets(call, sequences, 0 if always_splits else call_cost(call.tokens.device.type))
    count = sum(bucket.cells.size for bucket in buckets)
    if call.bounds is None and count == call.size:
        return backbone.run_plain(call), count

    # A checkpoint's second pass must do what its first did, so neither may find a projection ready.
    is_checkpointed = backbone.module.training and any(map(_is_checkpointed, backbone.module.modules()))
    with nullcontext() if is_checkpointed else keeping_projections(call.encoder_inputs.get("encoder_hidden_states")):
        # All buckets are cut out before the first call, as copying indices to a GPU waits for the work queued on it.
        inputs = [_inputs(call, bucket) for bucket in buckets]
        outputs = [backbone.forward(**each, **call.options, return_dict=True) for each in inputs]
    output = spread(_joined(outputs, call, sequences, buckets), call, _token_of_cell(call, sequences, buckets), count)
    representatives = sequences.representatives
    if route.feeds_decoder and call.bounds is None and (representatives != np.arange(len(representatives))).any():
        # The decoder then projects the states of equal sources only once.
        output["last_hidden_state"] = repeat_rows(output[0], torch.from_numpy(representatives).to(output[0].device))
    return output, count


def _check_call(config: Any, call: Call) -> None:
    """Refuse a call whose result would change if it were narrower."""
    positions = call.by_token.get("position_ids")
    if (call.shape[1] if positions is None else int(positions.max()) + 1) > rope_limit(config):
        raise Unsupported("the model scales its positions by the last one")
    if call.shape[1] > getattr(config, "keep_window_size", np.inf):  # Doge
        raise Unsupported("its attention chooses its keys among all the columns")
    if call.bounds is not None and call.encoder_inputs:
        raise Unsupported("a pack came with an encoder's states")


def _is_checkpointed(module: Any) -> bool:
    return getattr(module, "gradient_checkpointing", False) or type(module).__name__ == "CheckpointWrapper"


def _sequences(call: Call, route: BucketedRoute, *, share: bool) -> _CallSequences:
    if call.bounds is None:
        lengths, left = lengths_and_side(call.real, may_be_left=route.trims_left)
        lengths = np.maximum(lengths, 1)
        starts = np.arange(call.shape[0]) * call.shape[1]
        if left:
            starts += call.shape[1] - lengths
    else:
        bounds = np.unique(call.bounds.numpy())
        starts, lengths, left = bounds[:-1], np.diff(bounds), False
    if not share:
        return _CallSequences(starts, lengths, left, np.arange(len(starts)))
    cells = Ragged.from_lengths(ranges(starts, lengths), lengths)
    trie = distinct_tokens(cells, call.by_token, "rows", call.real.cpu().numpy().ravel()[cells.values])
    return _CallSequences(starts, lengths, left, owners(lengths)[trie.firsts[trie.index[cells.starts]]])


def _buckets(call: Call, sequences: _CallSequences, bucket_cost: int) -> list[_BucketCells]:
    """Return the cells of each bucket, widest first."""
    computed = np.unique(sequences.representatives)
    needed = sequences.lengths[computed]
    buckets = []
    for members, width, _ in reversed(into_buckets(computed, needed, cheapest_widths(needed, bucket_cost))):
        lengths = sequences.lengths[members, None]
        steps = np.arange(width)[None]  # from each sequence's first cell
        if sequences.left:
            steps = steps - (width - lengths)
        is_own = (steps >= 0) & (steps < lengths)
        if call.bounds is not None:  # a pack has no padding, so a sequence's last token stands in for it
            steps = np.minimum(steps, lengths - 1)
        buckets.append(_BucketCells(members, sequences.starts[members, None] + steps, is_own))
    return buckets


def _inputs(call: Call, bucket: _BucketCells) -> dict[str, Tensor]:
    rows, cells, is_own = on_device(bucket, call.tokens.device)
    inputs = {name: selected(values.flatten(0, 1), cells) for name, values in call.by_token.items()}
    if call.bounds is not None:
        inputs["attention_mask"] = is_own
    elif call.mask is not None:
        inputs["attention_mask"] = selected(call.mask.flatten(), cells)
    for name, values in call.encoder_inputs.items():
        inputs[name] = values.index_select(0, rows.to(values.device))
    return inputs


def _joined(outputs: list[Any], call: Call, sequences: _CallSequences, buckets: list[_BucketCells]) -> Any:
    """Join the buckets' outputs: those for tokens into one row, and pooled ones in the order of the call's rows."""

    def join(pieces: Sequence[Tensor], name: str) -> Tensor:
        if "pooler_output" in name:
            first_of_row = np.searchsorted(sequences.starts, np.arange(call.shape[0]) * call.shape[1])
            result_of = np.zeros_like(sequences.representatives)
            result_of[np.concatenate([bucket.sequences for bucket in buckets])] = np.arange(sum(map(len, pieces)))
            order = result_of[sequences.representatives[first_of_row]]
            return selected(torch.cat(list(pieces)), torch.from_numpy(order))
        if "router_logits" in name and pieces[0].ndim == 2:
            return torch.cat(list(pieces))
        if any(piece.shape[:2] != bucket.cells.shape for piece, bucket in zip(pieces, buckets, strict=True)):
            raise Unsupported("an output does not have one entry for each token")
        return torch.cat([piece.flatten(0, 1) for piece in pieces])[None]

    return join_results(outputs, join)


def _token_of_cell(call: Call, sequences: _CallSequences, buckets: list[_BucketCells]) -> Array:
    """Return the index of each cell's token in the joined row, or that row's length if the cell was left out."""
    first_tokens = np.zeros_like(sequences.representatives)
    count = 0
    for members, cells, is_own in buckets:
        first_tokens[members] = count + np.arange(len(members)) * cells.shape[1] + is_own.argmax(1)
        count += cells.size
    tokens = np.full(call.size, count)
    own_cells = ranges(sequences.starts, sequences.lengths)
    tokens[own_cells] = ranges(first_tokens[sequences.representatives], sequences.lengths)
    return tokens
