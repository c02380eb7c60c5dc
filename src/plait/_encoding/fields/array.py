"""Numbers of unlike length, such as audio frames. It uses only the methods of `Field`, as a user's own field does."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from plait._core.arguments import require_count, require_one_of, suggests_options
from plait._core.errors import SpecError, show
from plait._core.ragged import Ragged
from plait._encoding.fields.field import Field
from plait._encoding.fields.labels.value import DTYPES
from plait._encoding.fields.reading import as_python, converter, exact_array
from plait._encoding.text.cutting import lost_range
from plait._input.reading.number_arrays import has_masked_entries, may_be_rounded

_NO_RAW_MEDIA = "plait decodes no audio and no video: compute the features first, as with map="
_MEDIA_KEYS = (
    "bytes",
    "base64",
    "path",
    "array",
    "sampling_rate",
)  # of the objects that `datasets` has for audio and video


@suggests_options
@dataclass(frozen=True)
class Array(Field):
    """The numbers in `column`, as `values`, padded at the end with 0, and a `mask` [rows, length] that is 0 there.

        Array("frames", "float32", shape=(None, 80))    # values: [rows, length, 80]
        Array("mel", "float16", shape=(80, None))       # values: [rows, 80, length]

    Args:
        shape: A record's shape, with None for the one axis whose length may differ. A budget counts that length.
        max_length: The most that it may be.
        cut: Where a longer array loses entries. By default it is a bad record, as its labels might no longer fit it.
        optional: A missing array has the length 0.
    """

    column: str
    dtype: str
    shape: Sequence[int | None] = (None,)
    _: KW_ONLY
    max_length: int | None = None
    cut: Literal["never", "end", "start", "middle"] = "never"
    optional: bool = False

    varies: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require_one_of("dtype", self.dtype, DTYPES)
        if not isinstance(self.shape, list | tuple) or self.shape.count(None) != 1:
            raise SpecError(
                f"shape needs one None, for the axis that a budget counts, as in (None, 80), not {show(self.shape)}."
            )
        for size in self.shape:
            require_count("A size in shape", size, optional=True)
        object.__setattr__(self, "shape", tuple(self.shape))
        require_count("max_length", self.max_length, optional=True)
        require_one_of("cut", self.cut, ("never", "end", "start", "middle"))
        if self.cut != "never" and not self.max_length:
            raise SpecError(f"cut={self.cut!r} needs a limit. Pass max_length, or leave it out.")

    def reads(self) -> Mapping[str, str]:
        return {"given": self.column}

    def may_lack(self) -> Collection[str]:
        return ["given"] if self.optional else []

    def reads_arrays(self) -> Collection[str]:
        return ["given"]

    def encode(self, records: Mapping[str, Any]) -> Mapping[str, Any]:
        arrays = list(map(self._read, records["given"]))
        frames = Ragged.of(map(self._within_limit, arrays))
        if self.cut == "never":
            return {"frames": frames}
        return {"frames": frames, "is_cut": frames.lengths < list(map(len, arrays))}

    def lengths(self, stored: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"values": stored["frames"].lengths}

    def are_cut(self, stored: Mapping[str, Any]) -> Any:
        return stored.get("is_cut", False)

    def lay_out(self, stored: Mapping[str, Any], keys: Any) -> Any:
        frames = stored["frames"]
        return {"values": np.moveaxis(frames.pad(0, self.dtype), 1, 1 + self._axis), "mask": frames.mask()}

    @property
    def _axis(self) -> int:
        return self.shape.index(None)

    def _read(self, value: Any) -> NDArray[Any]:
        """Return one record's array, with the axis of unlike length first."""
        is_missing = value is None or (isinstance(value, float) and value != value)  # pandas writes NaN for nothing
        if self.optional and (is_missing or (isinstance(value, str) and not value.strip())):
            value = []
        numbers = _numbers(value, self.dtype)
        if not numbers.size:
            if not self.optional:
                raise ValueError("it is empty. If that is meant, pass optional=True")
            return np.zeros([0, *filter(None, self.shape)], self.dtype)
        if not self._fits(numbers.shape):
            raise ValueError(f"it must have the shape {self.shape}, not {numbers.shape}{self._hint(numbers.shape)}")
        return np.moveaxis(numbers, self._axis, 0)

    def _fits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.shape) and all(
            declared in (None, size) for declared, size in zip(self.shape, shape, strict=True)
        )

    def _hint(self, shape: tuple[int, ...]) -> str:
        if self._fits(shape[::-1]):
            return f". Transpose it, or declare shape={self.shape[::-1]}"
        if shape[:1] == (1,) and self._fits(shape[1:]):
            return ". It looks like a batch of one, so take its first entry"
        return ""

    def _within_limit(self, frames: NDArray[Any]) -> NDArray[Any]:
        if self.max_length is None or len(frames) <= self.max_length:
            return frames
        if self.cut == "never":
            raise ValueError(
                f"its length is {len(frames)}, and the limit is {self.max_length}. Raise max_length, or pass cut='end'"
            )
        return np.delete(frames, slice(*lost_range(len(frames), self.max_length, self.cut)), axis=0)


def _numbers(value: Any, dtype: str) -> NDArray[Any]:
    """Convert nested lists, an array or a tensor by the rules of `Value`. Its ValueError says what is wrong."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        raise ValueError(f"{show(value)} looks like a list written as text. Parse it with map=")
    if not (isinstance(value, list | tuple | range | int | float) or hasattr(value, "__array__")):
        is_object = isinstance(value, Mapping) and value.keys().isdisjoint(_MEDIA_KEYS)
        cure = "Name the key that has them, as in 'column.key'" if is_object else _NO_RAW_MEDIA
        raise ValueError(f"it must be numbers, not {show(value)}. {cure}")
    if has_masked_entries(value):
        raise ValueError("some of its entries are masked. Give them numbers with filled(), or remove them")
    found = _as_numpy(value)
    if found.dtype.kind == "f" and not dtype.startswith("float"):
        with np.errstate(invalid="ignore"):
            whole = found.astype(np.int64)
        found = whole if (whole == found).all() and not may_be_rounded(value, found) else found
    if (exact := exact_array(found, dtype)) is not None:
        return exact

    convert, converted = converter(dtype), []  # for numbers typed as text, and to name the first that is wrong
    for number in np.array(as_python(value), object).flat:
        try:
            converted.append(convert(as_python(number)))
        except ValueError as error:
            index = list(map(int, np.unravel_index(len(converted), found.shape)))
            raise ValueError(f"the entry at {index} must be {error}, not {show(as_python(number))}") from None
    return np.array(converted, dtype).reshape(found.shape)


def _as_numpy(value: Any) -> NDArray[Any]:
    try:
        try:
            found = np.asarray(value)
        except (TypeError, RuntimeError):  # tensors of bfloat16, on a GPU or with a gradient
            found = np.asarray(list(map(as_python, value)))
        return np.asarray(found.tolist()) if found.dtype == object else found  # pandas nests arrays in arrays
    except ValueError:
        raise ValueError("the lists in it differ in length") from None
