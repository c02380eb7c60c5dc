"""Whether a column or a key that nothing reads looks as if it should have been read."""

from __future__ import annotations

import difflib
import math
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
    """Words that mark a column as one that must be read: either `always`, or only `in_training`."""

    always: frozenset[str] = frozenset()
    in_training: frozenset[str] = frozenset()

    def words(self, *, training: bool) -> frozenset[str]:
        return self.always | self.in_training if training else self.always


@lru_cache(maxsize=4096)
def seems_to_matter(
    name: str, known: frozenset[str], words: frozenset[str] = frozenset(), training: bool = True
) -> bool:
    """Tell whether an unread column deserves a warning: `hard_labels` and `images` do, and `query_id` does not.

    That holds for media, for labels and scores in `training`, and for every name that `is_needed`.
    """
    own = _words_of(name)
    return bool(own & _MEDIA or (training and own & JUDGMENTS)) or is_needed(name, known, words)


@lru_cache(maxsize=4096)
def is_needed(name: str, known: frozenset[str], words: frozenset[str]) -> bool:
    """Tell whether the name has one of the `words`, names media, or is a near miss of a `known` name.

    A name that only describes such a column, as `num_images` and `system_id` do, is not needed.
    """
    own = _words_of(name)
    is_label = own & _BOOKKEEPING == {"is"} and not own.isdisjoint(words)  # such as `is_selected`
    if own & _BOOKKEEPING and not is_label:
        return False
    near_misses = difflib.get_close_matches(name[:_LONGEST_NAME].strip().lower(), known, n=1, cutoff=0.8)
    return bool(own & words or own & _MEDIA or near_misses)


def is_weight(name: str) -> bool:
    """Tell whether trainers use this name for how much of a record to learn."""
    return name.lower() in _WEIGHTS


def _words_of(name: str) -> set[str]:
    """Split a name into words, each also without a final s: `hardNegs` gives {"hard", "negs", "neg"}."""
    words = map(str.lower, _WORD.findall(name[:_LONGEST_NAME]))
    return {form for word in words for form in (word, word.removesuffix("s"))}


def is_filled(value: Any) -> bool:
    """Tell whether a value is there. Files write a missing value as null, NaN, or an empty text or list."""
    if isinstance(value, float):
        return not math.isnan(value)
    if isinstance(value, str | list | tuple | dict):
        return bool(value)
    return value is not None and getattr(value, "size", None) != 0


@lru_cache(maxsize=4096)
def unread(what: str, name: str, *, matters: bool, can_be_kept: bool = False) -> Note:
    """Return the note on something that nothing reads. `what` is its kind, such as "column" or "message key"."""
    kind = f"unread {what} {show(name)}"
    if not matters:
        return Note(kind)
    cure = "Have the spec read it, or name it in keep=" if can_be_kept else "Give it a name that is read"
    return Note(kind, f"{cure}. If it means nothing, leave it out with Source(drop=)", in_summary=True)
