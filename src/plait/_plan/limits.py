"""Refuse, before training, a budget or a fixed shape that some batch could not keep to."""

from __future__ import annotations

import numpy as np

from plait._core.errors import SpecError
from plait._core.ragged import Array
from plait._plan.cost import Footprints, caps, record_costs

_UNITS = {"width": "tokens", "max_rows": "sequences"}


def check_limits(
    footprints: Footprints, numbers: Array, *, max_tokens: int | None, batch_size: int | None, in_order: bool
) -> None:
    """`numbers` are the records' numbers in the source. With `in_order`, only neighbours can share a batch."""
    for name, stream in footprints.items():
        for option, (sizes, most) in caps(stream).items():
            bound = f"{option}={most} of the packed stream {name!r}"
            _check_alone(sizes, most, numbers, _UNITS[option], bound, option)
            if batch_size and (largest := _largest_sum(sizes, batch_size, in_order)) > most:
                raise SpecError(
                    f"With batch_size={batch_size}, a batch can hold {largest} {_UNITS[option]}, over {bound}. "
                    f"Pass max_tokens instead, which fills each batch to the bound, or raise {option} to {largest}."
                )
    if max_tokens is not None:
        bound = f"max_tokens={max_tokens}"
        _check_alone(record_costs(footprints), max_tokens, numbers, "tokens, padding included", bound, "max_tokens")


def _check_alone(sizes: Array, most: int, numbers: Array, unit: str, bound: str, option: str) -> None:
    worst = int(sizes.argmax())
    if sizes[worst] > most:
        others = int(np.count_nonzero(sizes > most)) - 1
        raise SpecError(
            f"Record {numbers[worst]} (counting from 0) can take {sizes[worst]} {unit}, which alone is over {bound}"
            f"{f'; so can {others} more' if others else ''}. "
            f"Raise {option} to {sizes[worst]}, or lower the spec's length limits or group sizes."
        )


def _largest_sum(sizes: Array, count: int, in_order: bool) -> int:
    if in_order:
        return int(np.add.reduceat(sizes, np.arange(0, len(sizes), count), dtype=np.int64).max())
    return int(np.sort(sizes)[-count:].sum(dtype=np.int64))
