"""What the rows of a plan cost in distinct tokens, which are those that `compact` computes."""

from __future__ import annotations

import numpy as np

from plait._core.arrays import Arrays
from plait._core.errors import SpecError
from plait._core.footprint import DistinctFootprint
from plait._core.prefixes import Sequences, trie_order
from plait._core.ragged import Array, Ragged
from plait._core.randomness import Epoch
from plait._encoding.fields.node import Node
from plait._encoding.fields.streams.stream import StreamNode
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.spec.rows import PlanRows, footprints


def distinct_footprint(
    compiled: CompiledSpec, arrays: Arrays, rows: PlanRows, *, epoch: Epoch | None, seed: int
) -> DistinctFootprint:
    """Return the rows' cost in that epoch or, with no epoch, a bound for every epoch."""
    alone, leads = np.zeros(len(rows), np.int64), []
    for stream in footprints(compiled, arrays, rows, epoch=epoch, seed=seed).values():
        alone += stream.tokens
    for node in _sharing(list(compiled.streams.values())):
        leads.append(_sequences(node, arrays, rows.of(node, arrays)))
    for group in compiled.groups:
        nodes = _sharing(group.nodes)
        if not nodes or (epoch is None and group.varies):
            continue
        drawn = group.draw(arrays, rows.stored, 0 if epoch is None else epoch, seed, rows.only(group))
        for node in nodes:
            members = _sequences(node, arrays, drawn.rows)
            _, shared = trie_order(members, drawn.offsets)
            alone -= Ragged(shared, drawn.offsets).reduce(np.add)
            leads.append(members.longest_of(drawn.offsets))
    return DistinctFootprint(alone, leads)


def counts_prefixes_once(compiled: CompiledSpec) -> bool:
    """Say whether a budget of distinct tokens for this spec holds only while the model shares prefixes."""
    return bool(_sharing(list(compiled.all_streams.values())))


def fixed_packs(compiled: CompiledSpec) -> list[str]:
    """Name the packed streams whose shape is bounded or rounded, which no count of distinct tokens keeps to."""
    layouts = {name: node.layout for name, node in compiled.all_streams.items()}
    layouts |= {
        name: node.context.layout
        for name, node in compiled.all_streams.items()
        if node.context and node.context.layout.packed
    }
    return [
        name for name, each in layouts.items() if each.packed and (each.width or each.multiple or each.packed.max_rows)
    ]


def require_free_shapes(compiled: CompiledSpec) -> None:
    if names := fixed_packs(compiled):
        raise SpecError(
            f"The packed stream {names[0]!r} has a width, max_rows or pad_to_multiple_of, which a budget of distinct "
            'tokens does not keep to. Leave those out, or pass count="padded".'
        )


def _sharing(nodes: list[Node]) -> list[StreamNode]:
    """Keep the streams in which equal prefixes of the stored ids are equal inputs for the model."""
    return [
        node
        for node in nodes
        if isinstance(node, StreamNode)
        and node.sharing == "prefixes"
        and not node.varies
        and not (node.layout.left and node.layout.first_position is None)  # its positions depend on the padding
        and not node.tells_equal_tokens_apart
    ]


def _sequences(node: StreamNode, arrays: Arrays, rows: Array) -> Sequences:
    return node.sequences(arrays, node.stored_rows(arrays, rows))
