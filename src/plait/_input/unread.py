"""Whether a column or a key that nothing reads looks as if it should have been read."""

from __future__ import annotations

import difflib
import re
from functools import lru_cache
from typing import Any, NamedTuple

from plait._core.errors import show
from plait._core.notes import Note

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_LONGEST_NAME = 100
_MEDIA = frozenset("image img video audio".split())  # noqa: SIM905
_BOOKKEEPING = frozenset(
    "id idx index type source length len count num n has is hash fingerprint name model time tokens".split()  # noqa: SIM905
)
_WEIGHTS = frozenset(
    "weight weights sample_weight loss_weight loss_scale loss_mask completion_mask assistant_masks".split()  # noqa: SIM905
)
JUDGMENTS = frozenset("label score weight mask loss reward rating margin kto".split())  # noqa: SIM905


class Needed(NamedTuple):
    """Words that show by a column's name that a record would be misread without it: `always`, or `in_training`."""

    always: frozenset[str] = frozenset()
    in_training: frozenset[str] = frozenset()

    def words(self, *, training: bool) -> frozenset[str]:
        return self.always | self.in_training if training else self.always


@lru_cache(maxsize=4096)
def seems_to_matter(
    name: str, known: frozenset[str], words: frozenset[str] = frozenset(), training: bool = True
) -> bool:
    """`hard_labels`, `images` and a near miss of a `known` name do; `query_id` does not.

    `words` are more of the kind of "label". Labels and scores matter only in `training`.
    """
    own = _words_of(name)
    return bool(own & _MEDIA or (training and own & JUDGMENTS)) or is_needed(name, known, words)


@lru_cache(maxsize=4096)
def is_needed(name: str, known: frozenset[str], words: frozenset[str]) -> bool:
    """Whether the name has one of the `words`, names media or is a near miss of a `known` one.

    A name that only describes such a column, as `num_images` and `system_id` do, is not needed.
    """
    own = _words_of(name)
    if own & _BOOKKEEPING and not (own & _BOOKKEEPING == {"is"} and own & words):  # but `is_selected` is a label
        return False
    near_misses = difflib.get_close_matches(name[:_LONGEST_NAME].strip().lower(), known, n=1, cutoff=0.8)
    return bool(own & words or own & _MEDIA or near_misses)


def is_weight(name: str) -> bool:
    """Whether trainers know the name as one that says how much of a record to learn."""
    return name.lower() in _WEIGHTS


def _words_of(name: str) -> set[str]:
    """Each as it stands, and without a plural's s."""
    words = map(str.lower, _WORD.findall(name[:_LONGEST_NAME]))
    return {form for word in words for form in (word, word.removesuffix("s"))}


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
    kind = f"unread {what} {show(name)}"
    if not matters:
        return Note(kind)
    cure = "Have the spec read it, or name it in keep=" if can_be_kept else "Give it a name that is read"
    return Note(kind, f"{cure}. If it means nothing, leave it out with Source(drop=)", in_summary=True)
