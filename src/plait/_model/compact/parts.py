"""The route by parts: the stack is called on a few tightly padded groups of sequences."""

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
from plait._model.buckets.joining import join_results
from plait._model.buckets.repeats import keeping_projections, repeat_rows
from plait._model.buckets.running import lengths_and_side
from plait._model.compact.calls import Backbone, Call, Unserved
from plait._model.compact.gathering import on_device, selected
from plait._model.compact.positions import rope_reach
from plait._model.compact.spreading import spread
from plait._model.compact.symbols import distinct_tokens


@dataclass(frozen=True)
class Parts:
    """What the proof found."""

    trims_left: bool = False
    reads_source: bool = False
    feeds_decoder: bool = False


class _Sequences(NamedTuple):
    """By their first cell, with the cells numbered row by row. If `left`, they are padded there."""

    starts: Array
    lengths: Array
    left: bool


class _PartCells(NamedTuple):
    members: Array
    cells: Array  # [members, width]
    is_own: Array  # false for the cells that a part adds to a sequence


def run_in_parts(
    backbone: Backbone, call: Call, route: Parts, *, share: bool, cuts_all: bool = False
) -> tuple[Any, int]:
    """The stack's output, and the number of tokens computed. `cuts_all` lengths apart, also where that does not pay."""
    if _reach_needed(call) > rope_reach(backbone.config):
        raise Unserved("the model scales its positions by the last one")
    if call.shape[1] > getattr(backbone.config, "keep_window_size", np.inf):  # Doge
        raise Unserved("its attention chooses its keys among all the columns")
    if call.bounds is not None and call.source:
        raise Unserved("a pack came with an encoder's states")
    sequences = _sequences(call, route)
    twins = _twins(call, sequences) if share and not call.source else np.arange(len(sequences.starts))
    parts = _parts(call, sequences, np.unique(twins), 0 if cuts_all else call_cost(call.tokens.device.type))
    count = sum(part.cells.size for part in parts)
    if call.bounds is None and count == call.shape[0] * call.shape[1]:
        return backbone.plain(call), count

    # Every part is cut before the first call, because copying row numbers to a GPU waits for the work queued on it.
    # A checkpoint's second pass must do what its first did, so neither may find a projection ready.
    is_checkpointed = backbone.module.training and any(map(_is_checkpointed, backbone.module.modules()))
    with nullcontext() if is_checkpointed else keeping_projections(call.source.get("encoder_hidden_states")):
        inputs = [_inputs(call, part) for part in parts]
        outputs = [backbone.forward(**each, **call.options, return_dict=True) for each in inputs]
    output = spread(_joined(outputs, call, sequences, parts, twins), call, _back(call, sequences, parts, twins), count)
    if route.feeds_decoder and call.bounds is None and (twins != np.arange(len(twins))).any():
        output["last_hidden_state"] = repeat_rows(output[0], torch.from_numpy(twins).to(output[0].device))
    return output, count


def _reach_needed(call: Call) -> int:
    return int(call.by_token["position_ids"].max()) + 1 if "position_ids" in call.by_token else call.shape[1]


def _is_checkpointed(module: Any) -> bool:
    return getattr(module, "gradient_checkpointing", False) or type(module).__name__ == "CheckpointWrapper"


def _sequences(call: Call, route: Parts) -> _Sequences:
    if call.bounds is not None:
        bounds = np.unique(call.bounds.numpy())
        return _Sequences(bounds[:-1], np.diff(bounds), left=False)
    lengths, left = lengths_and_side(call.real, may_be_left=route.trims_left)
    lengths, row_starts = np.maximum(lengths, 1), np.arange(call.shape[0]) * call.shape[1]
    return _Sequences(row_starts + call.shape[1] - lengths if left else row_starts, lengths, left)


def _twins(call: Call, sequences: _Sequences) -> Array:
    """For each sequence, the equal one that is computed in its place."""
    cells = Ragged.from_lengths(ranges(sequences.starts, sequences.lengths), sequences.lengths)
    trie = distinct_tokens(cells, call.by_token, "rows", call.real.cpu().numpy().ravel()[cells.values])
    return owners(sequences.lengths)[trie.firsts[trie.index[cells.starts]]]


def _parts(call: Call, sequences: _Sequences, computed: Array, part_cost: int) -> list[_PartCells]:
    widths = cheapest_widths(sequences.lengths[computed], part_cost)
    part_of = np.searchsorted(widths, sequences.lengths[computed])
    parts = []
    for number, width in reversed(list(enumerate(widths))):
        members = computed[part_of == number]
        starts, lengths = sequences.starts[members, None], sequences.lengths[members, None]
        steps = np.arange(width) - (width - lengths) * sequences.left
        is_own = (steps >= 0) & (steps < lengths)
        if call.bounds is not None:  # a sequence's last token is also its padding
            steps = np.minimum(steps, lengths - 1)
        parts.append(_PartCells(members, starts + steps, is_own))
    return parts


def _inputs(call: Call, part: _PartCells) -> dict[str, Tensor]:
    members, cells, is_own = on_device(part, call.tokens.device)
    inputs = {name: selected(values.flatten(0, 1), cells) for name, values in call.by_token.items()}
    if call.bounds is not None:
        inputs["attention_mask"] = is_own
    elif call.mask is not None:
        inputs["attention_mask"] = selected(call.mask.flatten(), cells)
    return inputs | {name: values.index_select(0, members.to(values.device)) for name, values in call.source.items()}


def _joined(outputs: list[Any], call: Call, sequences: _Sequences, parts: list[_PartCells], twins: Array) -> Any:
    """The outputs for all tokens as one row, and those for each of the call's rows."""

    def join(pieces: Sequence[Tensor], name: str) -> Tensor:
        if "pooler_output" in name:
            firsts = np.searchsorted(sequences.starts, np.arange(call.shape[0]) * call.shape[1])
            order = np.zeros_like(twins)
            order[np.concatenate([part.members for part in parts])] = np.arange(sum(map(len, pieces)))
            return selected(torch.cat(list(pieces)), torch.from_numpy(order[twins[firsts]]))
        if "router_logits" in name and pieces[0].ndim == 2:
            return torch.cat(list(pieces))
        if any(piece.shape[:2] != part.cells.shape for piece, part in zip(pieces, parts, strict=True)):
            raise Unserved("an output does not have one entry for each token")
        return torch.cat([piece.flatten(0, 1) for piece in pieces])[None]

    return join_results(outputs, join)


def _back(call: Call, sequences: _Sequences, parts: list[_PartCells], twins: Array) -> Array:
    """The computed token of each cell."""
    firsts, count = np.zeros_like(twins), 0
    for members, cells, is_own in parts:
        firsts[members] = count + np.arange(len(members)) * cells.shape[1] + is_own.argmax(1)
        count += cells.size
    back = np.full(call.shape[0] * call.shape[1], count)
    back[ranges(sequences.starts, sequences.lengths)] = ranges(firsts[twins], sequences.lengths)
    return back
