"""Whether a column or a key that nothing reads looks as if it should have been read."""

from __future__ import annotations

import difflib
import re
from functools import lru_cache
from typing import Any

from plait._core.errors import show
from plait._core.notes import Note

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_LONGEST_NAME = 100
_OF_TRAINING = frozenset("label score weight mask loss reward rating margin kto".split())  # noqa: SIM905
_OF_MEDIA = frozenset("image img video audio".split())  # noqa: SIM905
_OF_BOOKKEEPING = frozenset("id idx index type source length len count num n".split())  # noqa: SIM905


@lru_cache(maxsize=4096)
def seems_to_matter(
    name: str, known: frozenset[str], words: frozenset[str] = frozenset(), training: bool = True
) -> bool:
    """`hard_labels`, `images` and a near miss of a `known` name do; `query_id` does not.

    `words` are more of the kind of "label". Labels and scores matter only in `training`.
    """
    name = name[:_LONGEST_NAME]
    own = {form for word in map(str.lower, _WORD.findall(name)) for form in (word, word.removesuffix("s"))}
    if own & _OF_MEDIA or (training and own & _OF_TRAINING):
        return True
    if own & _OF_BOOKKEEPING:
        return False
    return bool(own & words or difflib.get_close_matches(name.strip().lower(), known, n=1, cutoff=0.8))


def is_filled(value: Any) -> bool:
    """Files hold nothing as null, NaN, or an empty text or list."""
    if isinstance(value, float):
        return value == value
    if isinstance(value, str | list | tuple | dict):
        return bool(value)
    return value is not None and getattr(value, "size", None) != 0


@lru_cache(maxsize=4096)
def unread(what: str, name: str, *, matters: bool, can_be_kept: bool = False) -> Note:
    """`what` is such as "column" or "message key"."""
    cure = "Have the spec read it, or name it in keep=" if can_be_kept else "Give it a name that is read"
    return Note(f"unread {what} {show(name)}", f"{cure}. If it means nothing, remove it with map=" * matters, matters)
