"""Which rows `apply` runs together, and at what width."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from plait._core.parts import least_padding_widths
from plait._core.ragged import Array


class Part(NamedTuple):
    """One call. A spare part borrows a row, and its results are dropped."""

    rows: Array
    width: int
    spare: bool = False


def plan_parts(lengths: Array, width: int, parts: int, *, multiple: int, exact: bool) -> list[Part]:
    """At most `parts` calls that cover the rows, or with `exact` that many.

    Unless every call has the stream's own `width`, two differ in width. That shows which axes of a result run over
    tokens, where a single width could equal a hidden size by chance.
    """
    if parts == 1:
        return [Part(np.arange(len(lengths)), width)] if len(lengths) else [_spare(0, max(width, 1))]
    if len(lengths):
        lengths = np.minimum(-(-np.maximum(lengths, 1) // multiple) * multiple, width)
        widths = least_padding_widths(lengths, parts)
        part_of = np.searchsorted(widths, lengths)
        plan = [Part(np.flatnonzero(part_of == part), widths[part]) for part in reversed(range(len(widths)))]
        if len(plan) == 1 and widths[0] < width:
            plan.append(_spare(0, min(widths[0] + multiple, width)))
    else:
        plan = [_spare(0, 3), _spare(0, 2)]
    if exact:
        plan += [_spare(plan[-1].rows[0], plan[-1].width)] * (parts - len(plan))
    return plan


def _spare(row: int, width: int) -> Part:
    return Part(np.array([row]), width, spare=True)
