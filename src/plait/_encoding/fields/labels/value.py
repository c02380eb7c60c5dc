"""A number or a vector with a declared dtype."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from plait._core.arguments import require_count, require_one_of, suggests_options
from plait._core.arrays import Arrays
from plait._core.errors import Fault, SourceFault, SpecError, show
from plait._core.hashing import row_keys
from plait._core.padding import IGNORED
from plait._core.ragged import Array, Ragged
from plait._encoding.fields.field import BuiltInField
from plait._encoding.fields.items import Items
from plait._encoding.fields.labels.classes import (
    Classes,
    ClassNode,
    LabelCounts,
    checked_classes,
    class_name,
    count_classes,
    plain_spelling,
)
from plait._encoding.fields.node import BatchContext, EncodeState, FieldArrays, Placement, compile_field
from plait._encoding.fields.reading import as_python, exact_array, read_numbers
from plait._input.records import refuse_list_as_text

DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
LABEL_NAMES = ("label", "labels")
_MANY = 10  # if the labels are only -1 and 1, and each comes so often, they are two classes


@suggests_options
@dataclass(frozen=True)
class Value(BuiltInField):
    """The number in `column`, or with `size` a vector of that many. A number typed as text is read as one.

    An `optional` value is 0 where it is missing, and comes with `<name>_mask`, which is False there. In inference
    every value is optional.

    A signed whole number that has `classes`, or is named "label" or "labels", is a class's number. For it -1 counts as
    missing, and it is -100, which losses ignore, where it is missing and in a filler.

    Args:
        classes: The column holds names, and the value is a name's index in this list.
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
        if self.classes and not self.multi_label:
            highest = len(self.classes) - 1
            if exact_array([highest], self.dtype) != highest:
                raise SpecError(f"{self.dtype} cannot number {len(self.classes)} classes. Use 'int64'.")


class Numbers(NamedTuple):
    """A number or a vector for each of some rows, and whether the row has it."""

    values: Array
    present: Array


@compile_field.register(Value)
class ValueNode(ClassNode):
    """Stores a number or a vector for each item. A `Value` in `Tokens(aligned=)` gets no node: `TokensNode` runs it."""

    def __init__(self, field: Value, where: Placement) -> None:
        super().__init__(where)
        self.field, self.optional = field, field.optional or where.inference
        self.reads = {field.column: self.optional}
        self.keys = (self.name, f"{self.name}_mask") if self.optional else (self.name,)
        self._values, self._mask = f"{self.path}.values", f"{self.path}.mask"
        self.finds_classes = field.find_classes
        if field.find_classes and where.in_group:
            raise SpecError(f"{self.name!r} is in a group, where classes are not sought. Pass classes= instead.")
        if field.classes or field.find_classes:
            self.also_reads = (f"{field.column}_name",)
        is_label = bool(field.classes) or (self.name in LABEL_NAMES and not where.in_group)
        self._is_class = is_label and field.dtype.startswith("int") and not (field.size or field.multi_label)

    def count_labels(self, items: Items, counts: LabelCounts) -> None:
        for label, name in zip(*map(items.column, (self.field.column, *self.also_reads)), strict=True):
            counts.add(label, name)

    def may_be_classes(self, counts: LabelCounts) -> bool:
        """Under a float dtype a text is a score, such as "0,5" or "50%", unless it is a yes or no, or a list."""
        if not self.field.dtype.startswith("float") or counts.has_lists or self.field.multi_label:
            return True
        names = set(map(plain_spelling, counts.labels))
        return len(names) <= 2 and not any(map(str.isdigit, "".join(names)))

    def field_with(self, classes: Sequence[Any] | None, multi_label: bool) -> Value:
        field, dtype = self.field, self.field.dtype
        multi_label = multi_label or field.multi_label
        if multi_label and not dtype.startswith("float"):
            dtype = "float32"  # which the losses over several classes take
        return replace(field, dtype=dtype, classes=classes, multi_label=multi_label, find_classes=False)

    def encode(self, items: Items, state: EncodeState) -> FieldArrays:
        field = self.field
        if field.classes:
            values, present = self._read_classes(items, Classes(field.classes))
        else:
            values, present = read_numbers(
                items, field.column, field.dtype, size=field.size, optional=self.optional, inherit=not field.optional
            )
            if self._is_class:
                present &= ~self._unlabelled(items, values)
        if self._is_class:
            values[~present] = IGNORED
        return FieldArrays({self._values: values} | ({self._mask: present} if self.optional else {}))

    def _unlabelled(self, items: Items, values: Array) -> Array:
        """Find the labels that are -1, which is how the hub's datasets mark a record without one."""
        column, is_unlabelled = self.field.column, values == -1
        as_class = "If -1 is a class, list it in classes=, and if it is a score, declare a float"
        if (np.abs(values) == 1).all() and _MANY <= is_unlabelled.sum() <= len(values) - _MANY:
            items.fail(
                int(is_unlabelled.argmax()), SourceFault("no label", column, "the labels are -1 and 1", as_class)
            )
        if not self.optional:
            cure = f"Skip such records with on_error='skip'. {as_class}"
            for item in is_unlabelled.nonzero()[0].tolist():
                items.fail(item, Fault("no label", column, "it is -1, which marks a record without a label", cure))
        return np.asarray(is_unlabelled)

    def _read_classes(self, items: Items, classes: Classes) -> tuple[Array, Array]:
        """Number the labels. A name beside a number decides, since copies of a dataset number classes differently."""
        field, present = self.field, np.zeros(len(items), np.bool_)
        values = np.zeros((len(items), len(classes)) if field.multi_label else len(items), field.dtype)
        labels, names = (items.column(name, inherit=not field.optional) for name in (field.column, *self.also_reads))
        no_label = {"", "-1"} - set(map(class_name, field.classes or ()))
        for item, (label, name) in enumerate(zip(labels, names, strict=True)):
            label = as_python(label)
            if name in (field.classes or ()) or (name and not isinstance(label, str)):
                label = name
            if not isinstance(label, list | tuple) and class_name(label) in no_label:
                if not self.optional:
                    items.fail_missing(item, field.column)
                continue
            try:
                refuse_list_as_text(label, field.column)
                if field.multi_label:
                    values[item, _class_numbers(label, classes, field.column)] = 1
                else:
                    values[item] = classes.number_of(label, field.column)
                present[item] = True
            except Fault as fault:
                items.fail(item, fault)
        return values, present

    def content_keys(self, arrays: Arrays, rows: Array) -> Array:
        return row_keys(Ragged(arrays[self._values][rows], np.arange(len(rows) + 1)))

    def lay_out(self, rows: Array, batch: BatchContext, out: dict[str, Any]) -> None:
        out[self.name] = batch.arrays[self._values].take(rows, axis=0)
        if batch.filler and self._is_class:
            out[self.name][:] = IGNORED
        if self.optional:
            mask = batch.arrays[self._mask].take(rows)
            out[self.keys[1]] = np.zeros_like(mask) if batch.filler else mask

    def numbers(self, arrays: Arrays, rows: Array) -> Numbers:
        """Return the values as they are stored, for `inspect`. Batches come from `lay_out`."""
        present = arrays[self._mask][rows] if self.optional else np.ones(len(rows), np.bool_)
        return Numbers(arrays[self._values][rows], present)

    def class_counts(self, arrays: Arrays, rows: Array) -> dict[str, int]:
        if not (classes := self.field.classes):
            return {}
        values, present = self.numbers(arrays, rows)
        numbers = values.nonzero()[1] if self.field.multi_label else values[present]
        return count_classes(classes, numbers)


def _class_numbers(label: Any, classes: Classes, column: str) -> list[int]:
    labels = label if isinstance(label, list | tuple) else [label]
    numbers = [classes.number_of(each, column) for each in labels]
    are_numbers = bool(labels) and not isinstance(labels[0], str)
    if are_numbers and (len(set(numbers)) < len(numbers) or len(numbers) == len(classes) == 2):
        cure = "List each class once, by its name. For such a vector, declare a Value with size="
        raise Fault("unknown class", column, f"{show(label)} may be a ready vector of zeros and ones", cure)
    return numbers
