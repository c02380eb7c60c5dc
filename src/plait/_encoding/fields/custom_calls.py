"""Calling a field's `encode` on many records at once, and finding those that it refuses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from plait._core.errors import Error, Fault
from plait._core.ragged import Array, Ragged
from plait._encoding.fields.custom_arrays import StoredValues, row_shape
from plait._encoding.fields.custom_checks import checked_lengths, checked_rows
from plait._encoding.fields.field import Field
from plait._encoding.fields.items import Items


def method_name(field: Field, method: str) -> str:
    return f"{type(field).__name__}.{method}()"


class FieldCaller:
    """`column` is the one that the field reads, for its faults to name, or None if it reads several."""

    def __init__(self, field: Field, column: str | None) -> None:
        self._field, self._column = field, column
        self._has_images = bool(field.reads_images())

    def encode_good_rows(
        self, records: Mapping[str, Any], chosen: Array, rows: Items
    ) -> tuple[Array, dict[str, StoredValues], dict[str, Array]]:
        """Return the rows that the field did not refuse, with what it stores for them and their lengths."""
        for find_bad_rows in (self._report_refused, self._report_odd_shapes):
            try:
                return chosen, *self._call_encode(records, chosen)
            except Error:
                raise
            except (ValueError, Fault):
                find_bad_rows(records, chosen, rows)
            chosen = np.array([row for row in chosen.tolist() if rows.owner(row) not in rows.faults], np.int64)
        return chosen, *self._call_encode(records, chosen)

    def _report_odd_shapes(self, records: Mapping[str, Any], chosen: Array, rows: Items) -> None:
        """Find the rows that are fine alone, but cannot be stacked with most of the others."""
        alone = (self._call_encode(records, row)[0] for row in chosen[:, None])
        shapes = [str({name: row_shape(values) for name, values in stored.items()}) for stored in alone]
        [(usual, _)] = Counter(shapes).most_common(1)
        for row, shape in zip(chosen.tolist(), shapes, strict=True):
            if shape != usual:
                rows.fail(row, self.refusal(f"it gives the shapes {shape}, and most records give {usual}"))

    def refusal(self, why: object, method: str = "encode") -> Fault:
        """Return the fault for a ValueError or a Fault from the field's code, or for a reason in words."""
        if isinstance(why, Fault):
            return why.in_field(self._column)
        problem = f"{method_name(self._field, method)} refused it: {str(why).rstrip('.')}"
        cure = "Correct it, or skip such records with on_error='skip'" if method == "encode" else "Correct or remove it"
        return Fault(f"refused by {type(self._field).__name__}", self._column, problem, cure)

    def _report_refused(self, records: Mapping[str, Any], chosen: Array, rows: Items) -> None:
        """Halve the rows until those for which `encode` raises ValueError stand alone."""
        try:
            self._call_encode(records, chosen)
        except Error:
            raise
        except (ValueError, Fault) as error:
            if len(chosen) > 1:
                for half in np.array_split(chosen, 2):
                    self._report_refused(records, half, rows)
                return
            rows.fail(int(chosen[0]), self.refusal(error))

    def _call_encode(
        self, records: Mapping[str, Any], chosen: Array
    ) -> tuple[dict[str, StoredValues], dict[str, Array]]:
        if not len(chosen):
            return {}, {}
        given = {
            name: values.take(chosen) if isinstance(values, Ragged) else [values[row] for row in chosen.tolist()]
            for name, values in records.items()
        }
        stored = checked_rows(
            self._field.encode(given),
            len(chosen),
            method_name(self._field, "encode"),
            has_images=self._has_images,
        )
        return stored, checked_lengths(self._field.lengths(stored), len(chosen), method_name(self._field, "lengths"))
