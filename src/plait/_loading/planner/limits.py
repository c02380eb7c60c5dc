"""Refuse, before training, a budget or a fixed shape that some batch could not keep to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import numpy as np

from plait._core.errors import SpecError
from plait._core.footprint import Footprint
from plait._core.ragged import Array
from plait._loading.planner.cost import Footprints, caps, record_costs
from plait._loading.planner.planner import Settings

Company = Literal["neighbours", "others", "copies"]
"""What a record can share a batch with."""
_UNITS = {"width": "tokens", "max_rows": "sequences"}


def require_lengths(footprints: Footprints, settings: Settings) -> None:
    if settings.needs_lengths and not footprints:
        raise SpecError("The spec has no stream, so there are no lengths to go by. Pass batch_size alone.")


def check_limits(
    footprints: Footprints, records: Array | Callable[[int], str], settings: Settings, company: Company
) -> None:
    """Refuse a row, or a batch of rows, that could be over a bound. `records` numbers or names each row's record."""
    name_of = records if callable(records) else lambda row: f"Record {records[row]} (counting from 0)"
    batch_size, max_tokens = settings.batch_size, settings.max_tokens
    for name, stream in footprints.items():
        for option, (sizes, most) in caps(stream).items():
            if option == "width" and stream.packed_rows > 1:
                _check_rows(name, stream, name_of, batch_size, company)
                continue
            bound = f"{option}={most} of the packed stream {name!r}"
            _check_alone(sizes, most, name_of, _UNITS[option], bound, option)
            if batch_size and (largest := _largest_sum(sizes, batch_size, company)) > most:
                raise SpecError(
                    f"With batch_size={batch_size}, a batch can hold {largest} {_UNITS[option]}, over {bound}. "
                    f"Pass max_tokens instead, which fills each batch to the bound, or raise {option} to {largest}."
                )
    if max_tokens is not None:
        for name, stream in footprints.items():
            if stream.packed_rows > 1 and (cells := stream.packed_rows * (stream.width or 0)) > max_tokens:
                raise SpecError(
                    f"The packed stream {name!r} has {stream.packed_rows} rows of width={stream.width} in every batch, "
                    f"which is over max_tokens={max_tokens}. Raise max_tokens to {cells}, or pack fewer rows."
                )
        bound = f"max_tokens={max_tokens}"
        unit = "distinct tokens" if settings.count == "distinct" else "tokens, padding included"
        _check_alone(record_costs(footprints), max_tokens, name_of, unit, bound, "max_tokens")


def _check_rows(
    name: str, stream: Footprint, name_of: Callable[[int], str], batch_size: int | None, company: Company
) -> None:
    """Check a stream that is packed into several rows. The planner keeps a record's sequences in one of them."""
    width = stream.width or 0
    _check_alone(stream.tokens, width, name_of, "tokens", f"width={width} of the packed stream {name!r}", "width")
    sure_to_fit = stream.packed_rows * (width // max(int(stream.tokens.max()), 1))
    if batch_size and batch_size > sure_to_fit and _largest_sum(stream.tokens, batch_size, company) > width:
        raise SpecError(
            f"With batch_size={batch_size}, a batch may not fit the {stream.packed_rows} rows of width={width} of the "
            f"packed stream {name!r}. Pass max_tokens={stream.packed_rows * width} instead, which fills the rows."
        )


def _check_alone(sizes: Array, most: int, name_of: Callable[[int], str], unit: str, bound: str, option: str) -> None:
    worst = int(sizes.argmax())
    if sizes[worst] > most:
        others = int(np.count_nonzero(sizes > most)) - 1
        raise SpecError(
            f"{name_of(worst)} can take {sizes[worst]} {unit}, which alone is over {bound}"
            f"{f'; so can {others} more' if others else ''}. "
            f"Raise {option} to {sizes[worst]}, or lower the spec's length limits or group sizes."
        )


def _largest_sum(sizes: Array, count: int, company: Company) -> int:
    if company == "copies":
        return int(sizes.max()) * count
    if company == "neighbours":
        return int(np.add.reduceat(sizes, np.arange(0, len(sizes), count), dtype=np.int64).max())
    return int(np.sort(sizes)[-count:].sum(dtype=np.int64))
