"""Reading and writing at positions."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from plait._core.errors import Error


def gather_at(values: Tensor, positions: Mapping[str, Tensor]) -> Tensor:
    """The entries [P, ...] of per-token `values` [rows, width, ...] at `positions`, padded or packed."""
    return values[positions["row"], positions["col"]]


def scatter_at(values: Tensor, positions: Mapping[str, Tensor], vectors: Tensor) -> Tensor:
    """A copy of per-token `values` [rows, width, ...] with `vectors` [P, ...] written at `positions`, in order.

        vectors = ops.gather_at(encoder_states, batch["chunks"]["selected"])
        inputs_embeds = ops.scatter_at(embeddings, batch["placeholders"], vectors)

    The counts must agree, since one vector too few would give every later row another record's vectors.
    """
    expected = (len(positions["row"]), *values.shape[2:])
    if vectors.shape != expected:
        raise Error(
            f"vectors must have shape {list(expected)}, one for each position, not {list(vectors.shape)}. "
            "Gather them at the same batch's selected positions, and project them to the size of values."
        )
    return values.index_put((positions["row"], positions["col"]), vectors.to(values.dtype))
