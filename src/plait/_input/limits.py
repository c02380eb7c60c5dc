"""The limits on a record's size and nesting, which hold for every source."""

from __future__ import annotations

import gc
import json
from collections.abc import Iterable
from typing import Any

from plait._core.errors import Fault

MAX_RECORD_BYTES = 256 << 20
MAX_NESTING = 100

# Most `\u` escapes stand for three bytes of UTF-8. These stand for two: up to U+07FF, or half of a surrogate pair.
_SHORT_ESCAPES = [
    f"\\u{start}".encode() for start in [*(f"0{n}" for n in range(8)), *(f"d{n:x}" for n in range(8, 16))]
]


def is_too_large(text: str | bytes) -> bool:
    r"""Tell whether JSON text is over the size limit, as UTF-8: an escape such as `\u0441` counts as two bytes."""
    if len(text) <= MAX_RECORD_BYTES // 4:
        return False
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    if len(data) <= MAX_RECORD_BYTES:
        return False
    escapes = data.count(b"\\u")
    if len(data) - 4 * escapes > MAX_RECORD_BYTES:
        return True
    return len(data) - 3 * escapes - sum(map(data.count, _SHORT_ESCAPES)) > MAX_RECORD_BYTES


def nest_too_deeply(values: Iterable[object]) -> bool:
    """Tell whether any of the values nests lists and dicts over the limit."""
    for _ in range(MAX_NESTING + 1):
        containers = [value for value in values if isinstance(value, (dict, list))]
        if not containers:
            return False
        values = gc.get_referents(*containers)  # the next level, in one call for all containers
    return True


def parse_cell(text: str, field: str | None = None) -> Any:
    """Parse JSON that a record holds as text. Raise ValueError if it is no JSON, and a Fault if it nests too deeply."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep().in_field(field) from None
    if len(text) > MAX_NESTING and nest_too_deeply([value]):
        raise too_deep().in_field(field)
    return value


def too_large() -> Fault:
    problem = f"the record is over the limit of {MAX_RECORD_BYTES >> 20} MB"
    return Fault("too large", None, problem, "Split it, and save one record a line or an array of records")


def too_deep() -> Fault:
    problem = f"the record nests lists and objects over the limit of {MAX_NESTING} levels"
    return Fault("nested too deeply", None, problem, "Flatten it")
