"""Rendering and tokenizing the rows of a chunk. Each different row is done once, however often it recurs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import xxhash

from plait._core.errors import Fault
from plait._core.notes import Note
from plait._core.ragged import Array
from plait._encoding.fields.deduplicator import Deduplicator
from plait._encoding.fields.items import Items
from plait._encoding.fields.streams.renderer import Unrendered
from plait._encoding.text.encoding import EncodeOptions, encode_texts
from plait._encoding.text.rendered import RenderedText
from plait._encoding.text.token_row import TokenRow


@dataclass
class NewRows:
    """The rows of a chunk that have not been stored before. Each ends up with either its tokens or a fault.

    Attributes:
        refs: The stored row for each row of the chunk. The rows "a", "b" and "a" give [0, 1, 0].
        firsts: For each new row, its first index in the chunk: here [0, 1]. The other attributes follow this list.
        rendered, faults, notes: By a new row's index in `firsts`. A row that could not be rendered has only a fault.
    """

    refs: Array
    firsts: list[int]
    rendered: dict[int, RenderedText] = field(default_factory=dict)
    token_rows: list[TokenRow | None] = field(default_factory=list)
    faults: dict[int, Fault] = field(default_factory=dict)
    notes: dict[int, list[Note]] = field(default_factory=dict)

    @classmethod
    def render(cls, unrendered: Unrendered, seen: Deduplicator, *, merge: bool) -> NewRows:
        """Render the rows that are new. Without `merge`, all count as new."""
        identities = list(map(digest_of_text, unrendered.identities))
        new = cls(*seen.assign(identities if merge else None, len(identities)))
        for number, row in enumerate(new.firsts):
            try:
                if identities[row] is None:
                    raise Fault("bad text", None, "its text holds half of a surrogate pair", "Remove that escape")
                new.rendered[number] = unrendered.render(row)
            except Fault as fault:
                new.faults[number] = fault
        return new

    def tokenize(
        self,
        options: EncodeOptions,
        check: Callable[[int, TokenRow], Fault | None],
        *,
        reserved: list[int] | None,
        siblings: list[int] | None,
        fast: bool,
    ) -> None:
        """Tokenize and `check` them. `reserved` and `siblings` are as for `encode_texts`, one for each rendered row."""
        texts = list(self.rendered.values())
        token_rows, faults = encode_texts(texts, options, reserved=reserved, siblings=siblings, fast=fast)
        self.token_rows = [None] * len(self.firsts)
        for index, (number, token_row) in enumerate(zip(self.rendered, token_rows, strict=True)):
            if fault := faults.get(index) or check(number, token_row):
                self.faults[number] = fault
            else:
                self.token_rows[number] = token_row
            if token_row.notes:
                self.notes[number] = token_row.notes

    def report(self, seen: Deduplicator, rows: Items) -> None:
        """Report each fault and note to every row with that text, even if an earlier chunk had the text first."""
        if not (seen.faults or seen.notes):
            return
        for row, ref in enumerate(self.refs.tolist()):
            if ref in seen.faults:
                rows.fail(row, seen.faults[ref])
            for note in seen.notes.get(ref, ()):
                rows.note(row, note)


def identities_of(columns: list[list[str]], count: int) -> list[str]:
    """Join some columns into one text for each row, such that different values never give the same text."""
    if len(columns) < 2:
        return columns[0] if columns else [""] * count
    return [f"{[*map(len, texts)]}{''.join(texts)}" for texts in zip(*columns, strict=True)]


def short_identity(identity: str) -> str:
    """Hash an identity that many rows will share. One that is not valid Unicode stays, and is refused later."""
    digest = digest_of_text(identity)
    return identity if digest is None else digest.hex()


def digest_of_text(text: str) -> bytes | None:
    """Hash a text, so that a part does not hold on to its texts. Return None if it is not valid Unicode."""
    try:
        return xxhash.xxh3_128_digest(text.encode())
    except UnicodeEncodeError:
        return None
