"""From a chunk's rows to the tokens of those that are new: each distinct row is rendered and tokenized once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

from plait._core.errors import Fault
from plait._core.notes import Note
from plait._core.ragged import Array
from plait._encoding.fields.deduplicator import Deduplicator
from plait._encoding.fields.rows import Rows
from plait._encoding.text.encoding import Rules, encode_texts
from plait._encoding.text.rendered import RenderedText
from plait._encoding.text.token_row import TokenRow


class Reading(NamedTuple):
    """A chunk's rows, read but not yet rendered.

    Attributes:
        identities: A text for each row. Rows with equal ones render alike.
        render: From a row's number to its text. It may raise a `Fault`.
        answers: For a slot with choices, each row's answer.
        sizes: If a record is read as several rows, how many each has.
    """

    identities: list[str]
    render: Callable[[int], RenderedText]
    answers: Sequence[str] = ()
    sizes: Sequence[int] | None = None


@dataclass
class NewRows:
    """Rows "a", "b" and "a" give `refs` [0, 1, 0] and `firsts` [0, 1]. The rest has an entry for each of those two.

    A new row ends up with either its tokens or a fault.
    """

    refs: Array
    firsts: list[int]
    rendered: dict[int, RenderedText] = field(default_factory=dict)
    token_rows: list[TokenRow | None] = field(default_factory=list)
    faults: dict[int, Fault] = field(default_factory=dict)
    notes: dict[int, list[Note]] = field(default_factory=dict)

    @classmethod
    def find(cls, reading: Reading, seen: Deduplicator, *, merge: bool) -> NewRows:
        identities = list(map(_digest, reading.identities))
        new = cls(*seen.assign(identities if merge else None, len(identities)))
        for number, row in enumerate(new.firsts):
            try:
                if identities[row] is None:
                    raise Fault("bad text", None, "its text holds half of a surrogate pair", "Remove that escape")
                new.rendered[number] = reading.render(row)
            except Fault as fault:
                new.faults[number] = fault
        return new

    def tokenize(
        self,
        rules: Rules,
        check: Callable[[int, TokenRow], Fault | None],
        notes_of: Callable[[TokenRow], list[Note]],
        *,
        reserved: list[int] | None,
        siblings: list[int] | None,
        fast: bool,
    ) -> None:
        """`reserved` and `siblings` have an entry for each of `rendered`, as `encode_texts` takes them."""
        texts = list(self.rendered.values())
        token_rows, faults = encode_texts(texts, rules, reserved=reserved, siblings=siblings, fast=fast)
        self.token_rows = [None] * len(self.firsts)
        for place, (number, token_row) in enumerate(zip(self.rendered, token_rows, strict=True)):
            if fault := faults.get(place) or check(number, token_row):
                self.faults[number] = fault
            else:
                self.token_rows[number] = token_row
            if notes := notes_of(token_row):
                self.notes[number] = notes

    def report(self, seen: Deduplicator, rows: Rows) -> None:
        """A fault or a note goes to every row with that text, also where an earlier chunk had it first."""
        if not (seen.faults or seen.notes):
            return
        for row, ref in enumerate(self.refs.tolist()):
            if ref in seen.faults:
                rows.fail(row, seen.faults[ref])
            for note in seen.notes.get(ref, ()):
                rows.note(row, note)


def identities_of(columns: list[list[str]], count: int) -> list[str]:
    if len(columns) < 2:
        return columns[0] if columns else [""] * count
    return [f"{[*map(len, texts)]}{''.join(texts)}" for texts in zip(*columns, strict=True)]


def short_identity(identity: str) -> str:
    """For the many rows of one long record. A text that is not valid Unicode stays, to be refused."""
    digest = _digest(identity)
    return identity if digest is None else digest.hex()


def _digest(text: str) -> bytes | None:
    """So that a part does not hold on to its texts. None for text that is not valid Unicode."""
    try:
        return xxhash.xxh3_128_digest(text.encode())
    except UnicodeEncodeError:
        return None
