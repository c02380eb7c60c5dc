"""The base of all fields."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from plait._core.errors import SpecError
from plait._core.ragged import Ragged

FIELD_CLASSES: list[type[Field]] = []
"""Every field class that this process has defined, in order. A saved spec finds its classes here."""


class Field:
    """The base of all fields. Derive a frozen dataclass from it to add a field of your own.

        @dataclass(frozen=True)
        class Frames(plait.Field):
            column: str

            def reads(self):
                return [self.column]

            def encode(self, records):
                return {"frames": [np.array(frames, np.float32) for frames in records[self.column]]}

            def lay_out(self, stored, keys):
                return {"values": stored["frames"].pad(0), "mask": stored["frames"].mask()}

    Its options are saved with the spec, so they must be plain data or plait's own declarations, such as a `Text`.

    Attributes:
        varies: Set it to False in a class whose `lay_out` draws nothing. `collate` then needs no `epoch`.
    """

    varies: ClassVar[bool] = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        FIELD_CLASSES.append(cls)

    def reads(self) -> Sequence[str] | Mapping[str, str | Field]:
        """Name the columns that `encode` is given. A record that lacks one is a bad record.

        In a mapping, each name stands for a column or for a stream, such as `{"ids": plait.Text("{text}", tokenizer)}`.
        plait then tokenizes and cuts the text, and `encode` is given the ids.
        """
        raise NotImplementedError

    def may_lack(self) -> Collection[str]:
        """Name those of `reads` that a record may lack. `encode` is given None in their place."""
        return ()

    def reads_images(self) -> Collection[str]:
        """Name those of `reads` that hold an image. `encode` gets a `StoredImage` for each, and may return it."""
        return ()

    def reads_arrays(self) -> Collection[str]:
        """Name those of `reads` that hold many numbers. `encode` may get NumPy arrays for lists, which is quicker."""
        return ()

    def encode(self, records: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return what to store for some records: by name, a number or an array for each record.

        `records` has a list for each column, and a `Ragged` of ids for each stream. Return one NumPy array where all
        records have one shape, or else a list of arrays or a `Ragged`. Raise ValueError if a record is bad: plait finds
        out which one it is. By default all that was read is stored.
        """
        return records

    def lengths(self, stored: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return how much of a budget each record takes: for each padded entry of the batch, the most tokens it has.

        By default each ragged array that is stored counts with its length.
        """
        return {name: rows.lengths for name, rows in stored.items() if isinstance(rows, Ragged)}

    def are_cut(self, stored: Mapping[str, Any]) -> Any:
        """Say for each record whether `encode` left some of it out. A dataset's `summary` counts those as cut."""
        return False

    def lay_out(self, stored: Mapping[str, Any], keys: Any) -> Any:
        """Return the field's entry in a batch: a NumPy array, or a dict of them.

        `stored` has what `encode` returned for the batch's records, as arrays and `Ragged`s. `keys` has a random uint64
        for each record, which depends only on the record, the seed and the epoch. Take all randomness from it, with
        a generator for each key, so that a record's draw does not depend on its batch. Raise ValueError if a
        record turns out to be bad: plait finds out which one it is.
        """
        raise NotImplementedError

    def for_inference(self) -> Field:
        """Return the field that takes this one's place in `spec.for_inference()`."""
        return self


class BuiltInField(Field):
    """A field that plait brings. It has a node of its own, which does more than the methods of `Field` can say.

    Such a node stores a text that recurs only once, makes several rows of a record, or follows another field's tokens.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for method in (
            "reads",
            "may_lack",
            "reads_images",
            "reads_arrays",
            "encode",
            "lengths",
            "are_cut",
            "lay_out",
            "for_inference",
        ):
            if getattr(cls, method) is not getattr(Field, method):
                raise SpecError(
                    f"{cls.__name__} derives from a built-in field, so its {method}() would never be called. Derive it "
                    "from plait.Field, and name the built-in stream in its reads()."
                )
