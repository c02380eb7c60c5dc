"""One row between the tokenizer and the store: a `Tokenized` text goes in, and ids, kinds and type ids come out."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from plait._core.notes import Note
from plait._core.ragged import Array
from plait._encoding.text.backend import SENTINEL, Backend
from plait._encoding.text.rendered import DUMMY_ANSWER, Context, Kind, Span
from plait._encoding.text.slot import Slot, count_placeholders
from plait._encoding.text.tokenizing import Tokenized

NO_IDS = np.zeros(0, np.uint32)

_LONGEST_SPACE = 32  # characters before an answer that are searched for white space
_PROMPT_CHANGED = Note(
    "the answer's start changes the prompt's last token, so inference will see another prompt",
    "Strip the start of the answer, or put a space between the prompt and the answer",
)


class Edit(NamedTuple):
    """Replaces the tokens from `start` up to `stop` by `ids`. With no ids it is a deletion."""

    start: int
    stop: int
    ids: Array = NO_IDS
    kind: Kind = Kind.TEMPLATE


@dataclass
class TokenizedContext:
    """A `Context` with its ids for the second encoder. Its placeholders will replace the sentinel at `position`."""

    text: str
    name: str
    slot: Slot
    position: int
    ids: Array
    ratio: int = 1

    @property
    def placeholders(self) -> int:
        return count_placeholders(self.slot.chunks, len(self.ids), self.ratio) if self.slot.chunks else 0


class TokenRow:
    """A row's tokens, and a list of the edits that cuts, windows and inserted ids make to them.

    `ids` never changes, so the offsets stay true and all windows can share it. Every position is an index into it:

        position      0      1     2     3   4      5
        ids           [CLS]  owls  hunt  at  night  [SEP]
        edits         [Edit(3, 5)]
        edited_ids()  [CLS]  owls  hunt  [SEP]              and `moved(5)` is 3

    Attributes:
        tokenized: The text that the tokens came from, with its offsets.
        kinds: The `Kind` of each token, once `find_kinds` has run.
        segment_starts: The position of each segment's first token.
        cuts: For each cut, its position, the number of tokens lost, and their ids.
        context: The row's context, if it has a slot with chunks.
        answer_overlaps_prompt: Whether the answer's first token also holds more of the prompt than white space.
        windows: The rows that are stored instead of this row, if it is too long and has a slot with windows.
        owned: In a window, the positions whose targets it learns. Each position is owned by exactly one window.
    """

    __slots__ = (
        "answer_overlaps_prompt", "context", "cuts", "edits", "ids", "kinds", "notes", "owned", "segment_starts",
        "tokenized", "windows",
    )  # fmt: skip

    def __init__(self, tokenized: Tokenized, backend: Backend) -> None:
        rendered, special = tokenized.rendered, tokenized.rendered.special_tokens.arrays
        arrays = [special[0], tokenized.ids[0], special[1]]
        self.segment_starts = [len(special[0])]
        if len(tokenized.ids) == 2:
            self.segment_starts.append(sum(map(len, arrays)))
            arrays += [tokenized.ids[1], special[2]]
        self.tokenized = tokenized
        self.ids = np.concatenate(arrays)
        self.kinds: Array | None = None
        self.context: TokenizedContext | None = None
        self.notes = list(rendered.notes)
        self.answer_overlaps_prompt = False
        self.edits: list[Edit] = []
        self.cuts: list[tuple[int, int, Array]] = []
        self.windows: Sequence[TokenRow] = ()
        self.owned: tuple[int, int] | None = None
        if rendered.inserts:
            sentinels = (self.ids == backend.sentinel_id).nonzero()[0].tolist()
            for position, insert in zip(sentinels, rendered.inserts, strict=True):
                if isinstance(insert, Context):
                    self.context = TokenizedContext(*insert, position, NO_IDS)
                else:
                    kind = Kind.CONTENT if len(insert) > 1 else Kind.TEMPLATE
                    self.edits.append(Edit(position, position + 1, insert, kind))
        if rendered.prompt_end is not None:
            self.ids = self.ids[
                : self.segment_starts[-1] + tokenized.offsets[-1].first_ending_after(rendered.prompt_end)
            ]

    def __len__(self) -> int:
        """Return the length after the edits so far."""
        return self.moved(len(self.ids)) if self.edits else len(self.ids)

    def copy(self) -> TokenRow:
        """Return a row that shares this row's arrays and lists. It is several times quicker than `copy.copy`."""
        twin = object.__new__(TokenRow)
        for name in self.__slots__:
            setattr(twin, name, getattr(self, name))
        return twin

    def touching(self, segment: int, start: int, end: int) -> tuple[int, int]:
        """Return the range of the positions whose tokens hold any of these characters."""
        first, stop = self.tokenized.touching(segment, start, end)
        return first + self.segment_starts[segment], stop + self.segment_starts[segment]

    def within(self, span: Span) -> tuple[int, int]:
        """Return the range of the positions whose tokens hold nothing but the span's text, or the space before it."""
        first, stop = self.tokenized.within(span)
        base, end = self.segment_starts[span.segment], len(self.ids)
        return min(first + base, end), min(stop + base, end)

    def image_tokens(self, start: int, end: int) -> tuple[int, int]:
        """Return the range of the tokens of an image's text. White space at its edges may join a neighbour's token."""
        text = self.tokenized.rendered.segments[0][start:end]
        return self.touching(0, end - len(text.lstrip()), start + len(text.rstrip()))

    def moved(self, position: int) -> int:
        """Return where a position ends up once the edits are made."""
        return position + sum(len(edit.ids) - (edit.stop - edit.start) for edit in self.edits if edit.stop <= position)

    def survives(self, start: int, stop: int) -> bool:
        """Return whether these positions exist and no edit touches them."""
        return start < stop <= len(self.ids) and all(edit.stop <= start or stop <= edit.start for edit in self.edits)

    def delete(self, start: int, stop: int, omitted: int = 0) -> None:
        """Cut these positions. `omitted` estimates how many more tokens are lost that were never tokenized."""
        self.edits.append(Edit(start, stop))
        self.cuts.append((start, stop - start + omitted, self.ids[start:stop]))

    def find_kinds(self, backend: Backend) -> None:
        """Set `kinds` from the offsets. A token that holds both template and answer counts as the answer's."""
        rendered = self.tokenized.rendered
        kinds = self.kinds = np.zeros(len(self.ids), np.uint8)
        turn_starts = [start for start, _ in rendered.turns]
        answers = []
        for span in rendered.spans:
            if span.slot.supervise and not rendered.turns:
                answers.append(span)
            elif (begun := bisect_right(turn_starts, span.start)) and span.end <= rendered.turns[begun - 1][1]:
                continue  # it lies in a supervised turn, which is handled below
            elif span.start < span.end or not self.tokenized.offsets:
                kinds[slice(*self.touching(span.segment, span.start, span.end))] = Kind.CONTENT.value
        for span in answers:
            # An empty answer still has something to learn if an end token follows it.
            has_tokens = span.start < span.end or rendered.segments[span.segment].startswith(SENTINEL, span.end)
            if span is answers[0] and has_tokens:
                first, stop = self._generated_tokens(backend, span.segment, span.start, span.end)
            else:
                first, stop = self.touching(span.segment, span.start, span.end)
            if stop < len(kinds) and backend.is_control[self.ids[stop]]:  # the answer's end token
                stop += 1
            kinds[first:stop] = Kind.SUPERVISED.value
        for start, end in rendered.turns:
            kinds[slice(*self._generated_tokens(backend, 0, start, end))] = Kind.SUPERVISED.value
        for start, end, _ in rendered.images:
            kinds[slice(*self.image_tokens(start, end))] = Kind.PLACEHOLDER.value

    def _generated_tokens(self, backend: Backend, segment: int, start: int, end: int) -> tuple[int, int]:
        """Return the range of an answer's tokens, from where its prompt would end in inference.

        So the answer gets any white space before it that such a prompt would leave out.
        """
        if not self.tokenized.offsets:
            return self.touching(segment, start, end)
        text, offsets = self.tokenized.rendered.segments[segment], self.tokenized.offsets[segment]
        before = text[max(start - _LONGEST_SPACE, 0) : start]
        left_out, in_last_token = _split_trailing_space(backend, before[len(before.rstrip()) :])
        start -= left_out
        first, stop = self.touching(segment, start, end)
        token = first - self.segment_starts[segment]
        if first < stop and offsets.start_of(token) < start:  # the first token reaches back into the prompt
            if backend.is_control[self.ids[first]]:  # a header's last token may swallow the white space after it
                return first + 1, stop
            self.notes.append(_PROMPT_CHANGED)
            self.answer_overlaps_prompt = not text[offsets.start_of(token) : start].isspace()
        elif in_last_token and token > 0:
            last_start = offsets.start_of(token - 1)
            if last_start < start - in_last_token and text[last_start:start].isspace():
                self.notes.append(_PROMPT_CHANGED)
        return first, stop

    def edited_ids(self) -> Array:
        return self._apply_edits(self.ids, [edit.ids for edit in self.edits]) if self.edits else self.ids

    def edited_kinds(self) -> Array:
        kinds = np.zeros(len(self.ids), np.uint8) if self.kinds is None else self.kinds
        if not self.edits:
            return kinds
        return self._apply_edits(kinds, [_kinds_of_insert(edit, kinds) for edit in self.edits])

    def edited_types(self) -> Array:
        """Return the row's `token_type_ids`."""
        type_ids: list[int] = []
        repeats = []
        for index, entry in enumerate(self.tokenized.rendered.special_tokens.types):
            type_ids += entry
            if index % 2 == 0:  # special tokens
                repeats += [1] * len(entry)
            else:
                start, size = self.segment_starts[index // 2], len(self.tokenized.ids[index // 2])
                repeats.append(self.moved(start + size) - self.moved(start))
        return np.repeat(np.array(type_ids, np.uint8), repeats)[: len(self)]

    def edited(self, values: Array, fill: int) -> Array:
        """Apply the edits to a copy of `values`, which has one for each position. Inserted tokens get `fill`."""
        return self._apply_edits(values, [np.full(len(edit.ids), fill, values.dtype) for edit in self.edits])

    def not_owned(self) -> list[slice]:
        """Return the slices of the edited row whose targets another window learns."""
        return [slice(self.moved(self.owned[0])), slice(self.moved(self.owned[1]), None)] if self.owned else []

    def _apply_edits(self, values: Array, inserted: list[Array]) -> Array:
        arrays, cursor = [], 0
        for edit, new in sorted(zip(self.edits, inserted, strict=True), key=lambda pair: pair[0].start):
            arrays += [values[cursor : edit.start], new]
            cursor = edit.stop
        return np.concatenate([*arrays, values[cursor:]])


def _kinds_of_insert(edit: Edit, kinds: Array) -> Array:
    # `find_kinds` supervises a sentinel right after an answer. If that stands for one id, it is the end token.
    ends_answer = len(edit.ids) == 1 and edit.kind == Kind.TEMPLATE and kinds.item(edit.start) == Kind.SUPERVISED
    # NumPy is several times slower on a member of an enum than on a plain number.
    return np.full(len(edit.ids), int(Kind.SUPERVISED if ends_answer else edit.kind), np.uint8)


@lru_cache(maxsize=1024)
def _split_trailing_space(backend: Backend, space: str) -> tuple[int, int]:
    r"""Return how many characters of a prompt's final white space go to the answer, and how many to its last token.

    Under GPT-2, " " gives (1, 0), since " yes" is one token, and "\n" gives (0, 1).
    """
    if not space:
        return 0, 0
    prompt = "a" + space
    ids, [offsets] = backend.encode_with_offsets([prompt + DUMMY_ANSWER])
    first = offsets.first_ending_after(len(prompt))
    if not 0 < first < len(ids[0]):
        return 0, 0
    end = min(max(offsets.start_of(first), 1), len(prompt))
    last_start = offsets.start_of(first - 1)
    return len(prompt) - end, max(end - last_start, 0) if last_start else 0
