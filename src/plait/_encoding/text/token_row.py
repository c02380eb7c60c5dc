"""One row's tokens on their way from the tokenizer to the store: labelled, then edited."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from plait._core.notes import Note
from plait._core.ragged import Array
from plait._encoding.text.backend import HOLE, Backend
from plait._encoding.text.chunking import count_placeholders
from plait._encoding.text.rendered import STAND_IN_ANSWER, Context, Kind, Span
from plait._encoding.text.tokenizing import Tokenized

NO_IDS = np.zeros(0, np.uint32)

_LONGEST_SPACE = 32
_MERGED = Note(
    "the answer's start changes the prompt's last token, so inference will see another prompt",
    "Strip the start of the answer, or put a space between the prompt and the answer",
)


class Edit(NamedTuple):
    """The tokens from `start` to `stop` give way to `ids`."""

    start: int
    stop: int
    ids: Array = NO_IDS
    kind: Kind = Kind.TEMPLATE


@dataclass
class Squeezed:
    """A context in its own encoder's ids, and the one token, `at`, that its placeholders will replace."""

    context: Context
    at: int
    ids: Array
    ratio: int

    @property
    def placeholders(self) -> int:
        chunks = self.context.slot.chunks
        return count_placeholders(chunks, len(self.ids), self.ratio) if chunks else 0


class TokenRow:
    """A row's tokens, and the edits that cuts and placeholders make to them.

    Positions index the row before any edit, special tokens included: in `[CLS] owls hunt`, "hunt" is at 2.

    Attributes:
        ids, kinds: The tokens before any edit, and what made each.
        bases: The position of each segment's first token.
        cuts: For each cut, its position, the number of tokens lost, and their ids.
        windows: The rows that take this one's place, if it is too long and has a slot with windows.
        owned: For one of those, the positions whose targets it holds. Each position is owned by one window.
    """

    __slots__ = (
        "answer_takes_text", "bases", "cuts", "edits", "ids", "kinds", "notes", "owned", "source", "squeezed", "windows"
    )  # fmt: skip

    def __init__(self, source: Tokenized, backend: Backend) -> None:
        rendered, frame = source.rendered, source.rendered.frame.arrays
        pieces = [frame[0], source.ids[0], frame[1]]
        self.bases = [len(frame[0])]
        if len(source.ids) == 2:
            self.bases.append(sum(map(len, pieces)))
            pieces += [source.ids[1], frame[2]]
        self.source, self.ids = source, np.concatenate(pieces)
        self.kinds: Array | None = None
        self.squeezed: Squeezed | None = None
        self.notes = list(rendered.notes)
        self.answer_takes_text = False  # whether its first token holds more of the prompt than white space
        self.edits: list[Edit] = []
        self.cuts: list[tuple[int, int, Array]] = []
        self.windows: Sequence[TokenRow] = ()
        self.owned: tuple[int, int] | None = None
        if rendered.holes:
            places = (self.ids == backend.hole_id).nonzero()[0].tolist()
            for at, hole in zip(places, rendered.holes, strict=True):
                if isinstance(hole, Context):
                    self.squeezed = Squeezed(hole, at, NO_IDS, 1)
                else:
                    self.edits.append(Edit(at, at + 1, hole, Kind.CONTENT if len(hole) > 1 else Kind.TEMPLATE))
        if rendered.stop is not None:
            self.ids = self.ids[: self.bases[-1] + source.offsets[-1].ending_after(rendered.stop)]

    def __len__(self) -> int:
        """The length after the edits so far."""
        return self.moved(len(self.ids)) if self.edits else len(self.ids)

    def touching(self, segment: int, start: int, end: int) -> tuple[int, int]:
        first, stop = self.source.touching(segment, start, end)
        return first + self.bases[segment], stop + self.bases[segment]

    def within(self, span: Span) -> tuple[int, int]:
        first, stop = self.source.within(span)
        base, end = self.bases[span.segment], len(self.ids)
        return min(first + base, end), min(stop + base, end)

    def moved(self, place: int) -> int:
        """Where a position ends up, once the edits are made."""
        return place + sum(len(edit.ids) - (edit.stop - edit.start) for edit in self.edits if edit.stop <= place)

    def survives(self, start: int, stop: int) -> bool:
        return start < stop <= len(self.ids) and all(edit.stop <= start or stop <= edit.start for edit in self.edits)

    def delete(self, start: int, stop: int, unseen: int = 0) -> None:
        """`unseen` estimates the tokens that were never tokenized."""
        self.edits.append(Edit(start, stop))
        self.cuts.append((start, stop - start + unseen, self.ids[start:stop]))

    def label(self, backend: Backend) -> None:
        """Say what made each token. A token that merges template and answer is the answer's.

        So is white space before an answer that a prompt for inference would leave out.
        """
        rendered = self.source.rendered
        kinds = self.kinds = np.zeros(len(self.ids), np.uint8)
        answers, starts = [], [start for start, _ in rendered.turns]
        for span in rendered.spans:
            if span.slot.supervise and not rendered.turns:
                answers.append(span)
            elif (turn := bisect_right(starts, span.start)) and span.end <= rendered.turns[turn - 1][1]:
                continue  # it is labelled with its turn
            elif span.start < span.end or not self.source.offsets:
                kinds[slice(*self.touching(span.segment, span.start, span.end))] = Kind.CONTENT
        for span in answers:
            is_prompted = span is answers[0] and not self._is_nothing(span)
            first, stop = self._answer(backend, span.segment, span.start, span.end, is_prompted)
            ends = stop < len(kinds) and backend.is_control[self.ids[stop]]
            kinds[first : stop + ends] = Kind.SUPERVISED
        for start, end in rendered.turns:
            kinds[slice(*self._answer(backend, 0, start, end, is_prompted=True))] = Kind.SUPERVISED

    def _is_nothing(self, answer: Span) -> bool:
        """Whether the answer is empty, and no end token follows it either."""
        return answer.start == answer.end and not self.source.rendered.segments[answer.segment].startswith(
            HOLE, answer.end
        )

    def _answer(self, backend: Backend, segment: int, start: int, end: int, is_prompted: bool) -> tuple[int, int]:
        """The tokens of an answer. One that `is_prompted` starts where inference would stop."""
        if not (is_prompted and self.source.offsets):
            return self.touching(segment, start, end)
        before = self.source.rendered.segments[segment][max(start - _LONGEST_SPACE, 0) : start]
        prompt_end = _prompt_end(backend, before[len(before.rstrip()) :])
        start -= prompt_end.left_out
        first, stop = self.touching(segment, start, end)
        offsets, place = self.source.offsets[segment], first - self.bases[segment]
        if first < stop and offsets.start_of(place) < start:
            if backend.is_control[self.ids[first]]:  # a header's last token may swallow the white space after it
                return first + 1, stop
            self.notes.append(_MERGED)
            self.answer_takes_text = not self.source.rendered.segments[segment][
                offsets.start_of(place) : start
            ].isspace()
        elif prompt_end.last_token and place and offsets.start_of(place - 1) < start - prompt_end.last_token:
            is_space = self.source.rendered.segments[segment][offsets.start_of(place - 1) : start].isspace()
            self.notes += [_MERGED] * is_space
        return first, stop

    def edited_ids(self) -> Array:
        return self._edited(self.ids, [edit.ids for edit in self.edits]) if self.edits else self.ids

    def edited_kinds(self) -> Array:
        kinds = np.zeros(len(self.ids), np.uint8) if self.kinds is None else self.kinds
        # A bare id is the answer's end token if it follows the answer, which `label` has seen.
        ends = [len(edit.ids) == 1 and kinds[edit.start] == Kind.SUPERVISED for edit in self.edits]
        inserted = [
            np.full(len(edit.ids), Kind.SUPERVISED if end and edit.kind == Kind.TEMPLATE else edit.kind, np.uint8)
            for edit, end in zip(self.edits, ends, strict=True)
        ]
        return self._edited(kinds, inserted) if inserted else kinds

    def edited(self, values: Array, fill: int) -> Array:
        """A copy of what `values` has for each position, with `fill` for the tokens that an edit brings."""
        return self._edited(values, [np.full(len(edit.ids), fill, values.dtype) for edit in self.edits])

    def not_owned(self) -> list[slice]:
        """The places, after the edits, whose targets another window holds."""
        return [slice(self.moved(self.owned[0])), slice(self.moved(self.owned[1]), None)] if self.owned else []

    def edited_types(self) -> Array:
        frame = self.source.rendered.frame
        types: list[int] = []
        sizes = []
        for place, kinds in enumerate(frame.types):
            types += kinds
            if place % 2:
                start = self.bases[place // 2]
                sizes.append(self.moved(start + len(self.source.ids[place // 2])) - self.moved(start))
            else:
                sizes += [1] * len(kinds)
        return np.repeat(np.array(types, np.uint8), sizes)[: len(self)]

    def _edited(self, values: Array, inserted: list[Array]) -> Array:
        pieces, cursor = [], 0
        for number in sorted(range(len(inserted)), key=lambda number: self.edits[number].start):
            pieces += [values[cursor : self.edits[number].start], inserted[number]]
            cursor = self.edits[number].stop
        return np.concatenate([*pieces, values[cursor:]])


class _PromptEnd(NamedTuple):
    """Of the white space that ends a prompt, the characters that inference leaves out, and those in its last token."""

    left_out: int = 0
    last_token: int = 0


@lru_cache(maxsize=1024)
def _prompt_end(backend: Backend, space: str) -> _PromptEnd:
    if not space:
        return _PromptEnd()
    prompt = "a" + space
    ids, (offsets,) = backend.encode_with_offsets([prompt + STAND_IN_ANSWER])
    first = offsets.ending_after(len(prompt))
    if not 0 < first < len(ids[0]):
        return _PromptEnd()
    end, last = min(max(offsets.start_of(first), 1), len(prompt)), offsets.start_of(first - 1)
    return _PromptEnd(len(prompt) - end, max(end - last, 0) if last else 0)
