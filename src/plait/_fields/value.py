"""A number or a vector with a declared dtype."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from plait._core.columns import Columns
from plait._core.errors import Fault, SpecError, require_count, require_one_of, show
from plait._core.hashing import row_keys
from plait._core.options import suggests_options
from plait._core.ragged import Array, Ragged
from plait._fields.classes import Classes, LabelsSeen, checked_classes, class_name
from plait._fields.node import BatchContext, EncodeState, Field, FieldColumns, FieldPath, Node, Numbers
from plait._fields.rows import Rows, refuse_list_as_text

DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
_WORDS = {"true": 1, "false": 0}


@suggests_options
@dataclass(frozen=True)
class Value(Field):
    """The number in `column`, or with `size` a vector of that many. A number typed as text is read as one.

    An `optional` value is 0 where it is missing, and comes with `<name>_mask`, which is False there. In inference
    every value is optional.

    Args:
        classes: The column holds names, and the value is a name's place in this list.
        multi_label: It holds a list of them, and the value has a 1 for each of those classes and a 0 for the others.
        find_classes: Let `prepare` fill in those two from the data, if it has only names. `data.spec` holds them.
    """

    column: str
    dtype: str
    _: KW_ONLY
    size: int | None = None
    optional: bool = False
    classes: Sequence[str | int] | None = None
    multi_label: bool = False
    find_classes: bool = False

    def __post_init__(self) -> None:
        require_one_of("dtype", self.dtype, DTYPES)
        require_count("size", self.size, optional=True)
        object.__setattr__(self, "classes", checked_classes(self.classes))
        if self.multi_label and not (self.classes or self.find_classes):
            raise SpecError("multi_label needs classes. For a ready vector of zeros and ones, pass size instead.")
        if self.size and (self.classes or self.find_classes):
            raise SpecError("size is for vectors of numbers. For several classes a record, pass multi_label=True.")
        if (
            self.classes
            and not self.multi_label
            and exact_array([len(self.classes) - 1], self.dtype) != len(self.classes) - 1
        ):
            raise SpecError(f"{self.dtype} cannot number {len(self.classes)} classes. Use 'int64'.")

    def _with_classes(self, classes: Sequence[Any] | None, several: bool) -> Value:
        """Losses over several classes take floats."""
        several = several or self.multi_label
        dtype = "float32" if several and not self.dtype.startswith("float") else self.dtype
        return replace(self, dtype=dtype, classes=classes, multi_label=several, find_classes=False)

    def _compile(self, where: FieldPath) -> ValueNode:
        return ValueNode(self, where)


class ValueNode(Node):
    def __init__(self, field: Value, where: FieldPath) -> None:
        super().__init__(where)
        self.field, self.optional = field, field.optional or where.inference
        self.reads = {field.column: self.optional}
        self.keys = (self.name, f"{self.name}_mask") if self.optional else (self.name,)
        self._values, self._mask = f"{self.path}.values", f"{self.path}.mask"
        self.finds_classes = field.find_classes
        if field.find_classes and where.in_group:
            raise SpecError(f"{self.name!r} is in a group, where classes are not sought. Pass classes= instead.")
        if field.classes:
            self.also_reads = (f"{field.column}_name",)

    def survey(self, rows: Rows, survey: LabelsSeen) -> None:
        for label in rows.column(self.field.column):
            survey.add(label)

    def encode(self, rows: Rows, state: EncodeState) -> FieldColumns:
        field = self.field
        if field.classes:
            values, present = self._read_classes(rows, Classes(field.classes))
        else:
            values, present = read_numbers(
                rows, field.column, field.dtype, size=field.size, optional=self.optional, inherit=not field.optional
            )
        return FieldColumns({self._values: values} | ({self._mask: present} if self.optional else {}))

    def _read_classes(self, rows: Rows, classes: Classes) -> tuple[Array, Array]:
        """A name beside a number comes first, since copies of a dataset number their classes differently."""
        field, present = self.field, np.zeros(len(rows), np.bool_)
        values = np.zeros((len(rows), len(classes)) if field.multi_label else len(rows), field.dtype)
        labels, names = (rows.column(name, inherit=not field.optional) for name in (field.column, *self.also_reads))
        for row, (label, name) in enumerate(zip(labels, names, strict=True)):
            label = label.tolist() if hasattr(label, "tolist") else label
            label = name if name in (field.classes or ()) or (name and not isinstance(label, str)) else label
            if (
                not isinstance(label, list | tuple)
                and class_name(label) in ("", "-1")
                and label not in (field.classes or ())
            ):
                if not self.optional:
                    rows.fail_missing(row, field.column)
                continue
            try:
                refuse_list_as_text(label, field.column)
                if field.multi_label:
                    values[row, _several(label, classes, field.column)] = 1
                else:
                    values[row] = classes.number_of(label, field.column)
                present[row] = True
            except Fault as fault:
                rows.fail(row, fault)
        return values, present

    def content_keys(self, columns: Columns, rows: Array) -> Array:
        values = columns[self._values][rows]
        return row_keys(Ragged(values.ravel(), np.arange(len(rows) + 1) * math.prod(values.shape[1:])))

    def lay_out(self, rows: Array, batch: BatchContext, out: dict[str, Any]) -> None:
        out[self.name] = batch.columns[self._values].take(rows, axis=0)
        if self.optional:
            mask = batch.columns[self._mask].take(rows)
            out[self.keys[1]] = np.zeros_like(mask) if batch.filler else mask

    def numbers(self, columns: Columns, rows: Array) -> Numbers:
        present = columns[self._mask][rows] if self.optional else np.ones(len(rows), np.bool_)
        return Numbers(columns[self._values][rows], present)


def _several(label: Any, classes: Classes, column: str) -> list[int]:
    labels = label if isinstance(label, list | tuple) else [label]
    numbers = [classes.number_of(each, column) for each in labels]
    are_places = bool(labels) and not isinstance(labels[0], str)
    if are_places and (len(set(numbers)) < len(numbers) or len(numbers) == len(classes) == 2):
        cure = "List each class once, by its name. For such a vector, declare a Value with size="
        raise Fault("unknown class", column, f"{show(label)} may be a ready vector of zeros and ones", cure)
    return numbers


def read_numbers(
    rows: Rows, column: str, dtype: str, *, size: int | None = None, optional: bool = False, inherit: bool = True
) -> tuple[Array, Array]:
    """A column's values, 0 where one is missing or faulty, and which are present."""
    values = rows.column(column, inherit=inherit)
    shape = (len(values), size) if size else (len(values),)
    if (whole := exact_array(values, dtype)) is not None and whole.shape == shape:
        return whole, np.ones(len(values), np.bool_)
    result, present = np.zeros(shape, dtype), np.zeros(len(values), np.bool_)
    if optional and not size and {*map(type, values)} <= {float, int, type(None)}:
        known = [value for value in values if value is not None]
        if (whole := exact_array(known, dtype)) is not None:
            present[:] = [value is not None for value in values]
            result[present] = whole
            return result, present
    convert = converter(dtype)
    for row, value in enumerate(values):
        value = value.tolist() if hasattr(value, "tolist") else value
        if value is None or (isinstance(value, str) and not value.strip()) or (optional and value != value):
            if not optional:
                rows.fail_missing(row, column)
            continue
        try:
            if isinstance(value, list | tuple) != bool(size) or (size and len(value) != size):
                raise ValueError(f"a list of {size} numbers" if size else "one number, as no size= is declared")
            result[row], present[row] = [*map(convert, value)] if size else convert(value), True
        except ValueError as error:
            problem = f"it must be {error}, not {show(value)}"
            rows.fail(row, Fault("wrong number", column, problem, "Correct it, or declare the field to fit"))
    return result, present


def exact_array(values: list[Any], dtype: str) -> Array | None:
    """All values at once, if they are plain finite numbers that the dtype holds; otherwise None."""
    try:
        found = np.array(values)
    except ValueError:
        return None
    if found.dtype.kind not in "biuf" or (found.dtype.kind == "f" and not dtype.startswith("float") and found.size):
        return None
    with np.errstate(all="ignore"):
        result = found.astype(dtype)
    return result if (np.isfinite(result) if dtype.startswith("float") else result == found).all() else None


def converter(dtype: str) -> Callable[[object], float]:
    """Checks one value. Its ValueError says what the value must be."""
    whole = not dtype.startswith("float")
    limits: Any = np.finfo(dtype) if not whole else np.iinfo("uint8" if dtype == "bool" else dtype)
    least, most = (int(limits.min), 1 if dtype == "bool" else int(limits.max))
    expected = "0 or 1" if dtype == "bool" else f"a {'whole' if whole else 'finite'} number that fits {dtype}"

    def convert(value: object) -> float:
        if isinstance(value, str) and "_" not in value:
            text = value.strip().lower()
            try:
                value = _WORDS[text] if text in _WORDS else int(text) if text.lstrip("+-").isdecimal() else float(text)
            except ValueError:
                raise ValueError(expected) from None
        if not isinstance(value, int | float) or not least <= value <= most or (whole and value != math.floor(value)):
            raise ValueError(expected)
        return value

    return convert
