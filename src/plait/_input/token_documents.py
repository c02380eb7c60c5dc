"""What the reader of token files and the stream that takes their documents tell each other."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from plait._core.ragged import Array

TOKENS_COLUMN = "text"


@dataclass(frozen=True)
class Vocabulary:
    """What the reader must know of the spec's tokenizer.

    Attributes:
        size: The highest id, plus one.
        separators: The ids that stand between documents: the end token, padding, and those that a text is given.
        other_controls: The names of the other control tokens, by id.
    """

    size: int
    end_id: int | None
    separators: tuple[int, ...]
    other_controls: Mapping[int, str]


@dataclass(slots=True)
class TokenDocument:
    """Stands in a record for a text that is tokenized. Its `ids` are uint32, with no separator at either end."""

    ids: Array
