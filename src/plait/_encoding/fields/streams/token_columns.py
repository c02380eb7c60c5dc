"""Reading the columns of a `Tokens` field, each into one flat array with an entry for each token as it was given.

A faulty item is reported. It keeps its place, so that the columns still line up.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any

import numpy as np

from plait._core.errors import Fault, show
from plait._core.ragged import Array, Ragged
from plait._encoding.fields.items import Items
from plait._encoding.fields.labels.value import Value
from plait._encoding.fields.reading import as_python, converter, exact_array
from plait._input.token_lists import array_or_list, as_ids, as_mask, as_numbers


def read_ids(items: Items, column: str) -> Ragged:
    rows = items.column(column)
    with suppress(TypeError, OverflowError):  # arrays, tuples or a fault: go row by row
        return Ragged.from_lists(rows)
    for item, ids in enumerate(rows):
        rows[item] = np.zeros(0, np.uint32)
        if ids is None:
            items.fail_missing(item, column)
            continue
        try:
            rows[item] = as_ids(ids, column)
        except Fault as fault:
            items.fail(item, fault)
    return Ragged.from_lengths(np.concatenate(rows, dtype=np.uint32, casting="unsafe"), list(map(len, rows)))


def real_tokens(items: Items, lengths: Array, mask_column: str | None = None) -> tuple[Array, Array]:
    """Return how much padding stands before each item's real tokens, and how many those are."""
    padding, counts = np.zeros_like(lengths), lengths.copy()
    for item, given in enumerate(items.column(mask_column, inherit=False) if mask_column else ()):
        mask = None if given is None else _searchable(given)
        if mask is None or (ones := mask.count(1)) == len(mask) == lengths[item]:
            continue
        first = mask.index(1) if ones else 0
        if ones + mask.count(0) == len(mask) == lengths[item] and 0 not in mask[first : first + ones]:
            padding[item], counts[item] = first, ones
        else:
            problem = f"it must mark one run of the {lengths[item]} tokens with 1 and the rest with 0: {show([*mask])}"
            cure = "Split or mend the row with map=, or leave the mask out with Source(drop=)"
            items.fail(item, Fault("wrong mask", mask_column, problem, cure))
    return padding, counts


def _searchable(mask: Any) -> list[Any] | bytes | None:
    """Return a mask as a list or, from an array, as bytes, which can be searched as a list can and are made at once."""
    mask = array_or_list(mask)
    if not isinstance(mask, np.ndarray):
        return mask if isinstance(mask, list) else None
    try:
        return as_mask(mask, "").tobytes()
    except Fault:
        return list(mask.tolist())


def read_loss_mask(items: Items, column: str, ids: Ragged, *, optional: bool) -> Array:
    """Say for each token whether the column marks it."""
    marked = np.zeros(len(ids.values), np.bool_)
    for item, given, tokens in _rows(items, column, ids):
        if given is None:
            if not optional:
                items.fail_missing(item, column)
            continue
        try:
            mask, length = as_mask(given, column), tokens.stop - tokens.start
            if len(mask) != length:
                problem = f"its {len(mask)} entries do not line up with the {length} tokens"
                raise Fault("unequal lists", column, problem, "Give it a 0 or a 1 for each token")
            marked[tokens] = mask
        except Fault as fault:
            items.fail(item, fault)
    return marked


def read_aligned(items: Items, value: Value, ids: Ragged, *, fill: int) -> Array:
    """Read a column that has a number, or a vector, for each token. `fill` stands in for an item that lacks it."""
    rows, shape = list(map(array_or_list, items.column(value.column))), _shape_of_entry(value)
    what = f"a vector of {value.size} numbers" if value.size else "one number"
    cure = f"Give it {what} for each token" + ("" if value.size else ", or declare vectors with Value(size=)")

    def filled(length: int) -> list[Any]:
        return [[fill] * value.size if value.size else fill] * length

    for item, (entries, length) in enumerate(zip(rows, ids.lengths.tolist(), strict=True)):
        if entries is None:
            if not value.optional:
                items.fail_missing(item, value.column)
            rows[item] = filled(length)
        elif not isinstance(entries, list | np.ndarray) or len(entries) != length:
            problem = f"{show(as_python(entries))} does not line up with the {length} tokens"
            items.fail(item, Fault("unequal lists", value.column, problem, cure))
            rows[item] = filled(length)
    flat = _exact(_joined(rows), value)
    if flat is not None and flat.shape[1:] == shape:
        return np.ascontiguousarray(flat)

    flat = np.full((len(ids.values), *shape), fill).astype(value.dtype)
    for item, (start, stop) in enumerate(pairwise(ids.offsets.tolist())):
        entries = as_python(rows[item])
        try:
            if entries:
                flat[start:stop] = _converted(entries, value)
        except ValueError as error:
            problem = f"each entry must be {error}, unlike one in {show(entries)}"
            items.fail(item, Fault("wrong number", value.column, problem, cure))
    return flat


def _joined(rows: list[Any]) -> Any:
    """Put the rows end to end: as a list if all are lists, and else as an array. None if their shapes differ."""
    if all(type(row) is list for row in rows):
        return list(chain.from_iterable(rows))
    try:
        return np.concatenate([row for row in rows if len(row)])
    except (TypeError, ValueError):
        return None


def _converted(entries: list[Any], value: Value) -> list[Any]:
    """Check and convert one item's entries, number by number. A ValueError says what an entry must be."""
    convert = converter(value.dtype)
    if not value.size:
        return list(map(convert, entries))
    vectors = list(map(as_python, entries))
    if not all(isinstance(vector, list | tuple) and len(vector) == value.size for vector in vectors):
        raise ValueError(f"a list of {value.size} numbers")
    may_be_infinite = _allows_minus_infinity(value)
    return [[x if may_be_infinite and x == -np.inf else convert(x) for x in vector] for vector in vectors]


def read_values(items: Items, value: Value, ids: Ragged, marked: Array, labels: Array) -> Array:
    """Read a column that has a number for the item, or an entry for each token or for each `marked` token.

    `labels` is `marked` without each row's first token. An item's own number goes to each of its labels.
    """
    flat = np.zeros((len(ids.values), *_shape_of_entry(value)), value.dtype)
    for item, given, tokens in _rows(items, value.column, ids):
        if given is None:
            if not value.optional and labels[tokens].any():
                items.fail_missing(item, value.column)
            continue
        try:
            _place(as_numbers(given, value.column), value, flat[tokens], marked[tokens], labels[tokens])
        except Fault as fault:
            items.fail(item, fault)
    return flat


def _place(numbers: Array, value: Value, row: Array, marked: Array, labels: Array) -> None:
    """Write one item's numbers into its `row`, each at its token's place."""
    if numbers.shape == (0,) and not labels.any():
        return
    if numbers.shape[1:] != row.shape[1:]:
        raise _wrong_shape(numbers, value)

    # Shifted numbers lack the first token's. If that token is marked, they must not pass for the marked tokens' own.
    may_be_shifted = numbers.shape[:1] == (len(row) - 1,)
    places: Array | slice
    if not numbers.ndim:
        places = labels
    elif len(numbers) == len(row):
        places = slice(None)
    elif len(numbers) == np.count_nonzero(marked) and not (may_be_shifted and marked[0]):
        places = marked
    else:
        problem = (
            f"its {len(numbers)} entries do not line up with the {len(row)} tokens, or the {labels.sum()} to learn"
        )
        cure = "Give one number, or an entry for each token, or for each token that the mask marks"
        if may_be_shifted:
            cure += ". If they are shifted, so that the first is for the second token, put a 0 in front"
        raise Fault("unequal lists", value.column, problem, cure)

    exact = exact_array(numbers, value.dtype)
    if exact is None:
        exact = _without_gaps(numbers, value, labels[places] if numbers.ndim else labels.any())
    row[places] = exact


def _wrong_shape(numbers: Array, value: Value) -> Fault:
    expected = f"a vector of {value.size}" if value.size else "one number"
    problem = f"it has the shape {list(numbers.shape)}, but is declared to have {expected} for each token"
    dtype = "int64" if numbers.dtype.kind in "iu" else "float32"
    size = f", size={numbers.shape[1]}" if numbers.ndim > 1 else ""
    cure = f"Correct it, or map its name in values= to Value({value.column!r}, {dtype!r}{size})"
    return Fault("wrong number", value.column, problem, cure)


def _without_gaps(numbers: Array, value: Value, is_label: Any) -> Array:
    """Put 0 in place of NaN and infinity where nothing is learnt, and refuse what then still does not fit the dtype."""
    if value.size:
        is_label = is_label[:, None]
    numbers = np.where(is_label | np.isfinite(numbers), numbers, np.zeros((), numbers.dtype))
    if np.isnan(numbers).any():
        cure = "Fill it in, or mark the token with 0 in the mask, so that it is not learnt"
        raise Fault("wrong number", value.column, "it is NaN or None for a token to learn", cure)
    if (exact := _exact(numbers, value)) is not None:
        return exact
    try:
        entries = _converted(np.atleast_1d(numbers).tolist(), value)  # whole numbers may have come as floats
    except ValueError as error:
        problem = f"each number must be {error}, unlike one in {show(numbers.tolist())}"
        raise Fault("wrong number", value.column, problem, "Correct it, or declare a Value that fits") from None
    return np.array(entries, value.dtype).reshape(numbers.shape)


def _exact(numbers: Any, value: Value) -> Array | None:
    return exact_array(numbers, value.dtype, minus_infinity=_allows_minus_infinity(value))


def _allows_minus_infinity(value: Value) -> bool:
    """Servers pad a token's top log-probabilities with it, and there it rightly stands for a probability of 0."""
    return bool(value.size) and value.dtype.startswith("float")


def _shape_of_entry(value: Value) -> tuple[int, ...]:
    return (value.size,) if value.size else ()


def _rows(items: Items, column: str, ids: Ragged) -> Iterator[tuple[int, Any, slice]]:
    """Yield each item with its value in the column, and the range of its tokens among all."""
    bounds = pairwise(ids.offsets.tolist())
    for item, (given, (start, stop)) in enumerate(zip(items.column(column), bounds, strict=True)):
        yield item, given, slice(start, stop)
