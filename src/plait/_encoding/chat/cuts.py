"""Says what a cut may take from a chat: a `RenderedChat` and its turns go in, and ranges of characters come out.

An *exchange* is a user's turn, which may be several messages, and all that answers it. System messages are in none.

    system | user, assistant | user, assistant, tool, assistant | user, assistant | user
    stays  | dropped second  | dropped third                    | then shortened  | dropped first

`MessageBounds` finds what is dropped whole. `ChatSlots` gives each text the slot that says how it may be shortened.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from plait._encoding.chat.delimiters import TurnDelimiters
from plait._encoding.chat.markers import TextSource
from plait._encoding.chat.rendering import RenderedChat
from plait._encoding.chat.turns import Turn, TurnFinder
from plait._encoding.text.backend import backend_of
from plait._encoding.text.rendered import CharRange, Span
from plait._encoding.text.slot import Slot
from plait._encoding.text.tokenizer import Tokenizer
from plait._input.messages.messages import INLINE_CALL, INLINE_RESULT, Message

_ROLE_LINE = re.compile(r"\w*\n+")


class Exchanges(NamedTuple):
    """A chat's exchanges, up to the last that a row keeps. Every number is the index of a message.

    In the example above, `starts` is [1, 3, 7] and both answers are 8.

    Attributes:
        starts: The first message of each exchange.
        last_answer: The last answer that is learnt, or the number of messages if there is none.
        first_answer: The same, except in rows that share a prompt, where it is the first answer after that prompt.
    """

    starts: list[int]
    first_answer: int
    last_answer: int


def exchange_starts(messages: Sequence[Message]) -> list[int]:
    """Return the first message of each exchange. What comes before any user's turn is an exchange too."""
    starts: list[int] = []
    previous = None
    for index, message in enumerate(messages):
        if message.is_instruction:
            continue
        if previous is None or (message.role == "user" and not _continues_exchange(previous, message)):
            starts.append(index)
        previous = message
    return starts


def _continues_exchange(previous: Message, question: Message) -> bool:
    # A user's message after a call comes before the result or, in some data, is the result.
    return previous.role == "user" or bool(previous.calls) or question.text.lstrip().startswith(INLINE_RESULT)


class MessageBounds:
    """Finds the ranges whose deletion leaves a well-formed chat.

    Such a range runs from a point in one message to the same point in a later message. From text to text works even if
    the first message shares its header with a system message. From header to header works around other roles.
    """

    def __init__(
        self, delimiters: TurnDelimiters, messages: Sequence[Message], chat: RenderedChat, finder: TurnFinder
    ) -> None:
        self._delimiters, self._messages, self._text = delimiters, messages, chat.text
        self._column_starts = [text.start for text in chat.located if text.source.column]
        # These go by the message's index. A dict that is built in reverse keeps each message's first entry.
        own_texts = [text for text in chat.located if text.source.column is None]
        self._text_starts = {text.source.message: text.start for text in reversed(own_texts)}
        self._ranges = {each.message: each for each in reversed(finder.ranges)}
        self._first_turns = {turn.message: turn for turn in reversed(finder.turns)}
        self._last_turns = {turn.message: turn for turn in finder.turns}

    def earlier_exchanges(self, starts: Sequence[int]) -> list[list[CharRange]]:
        """Return the ranges of each exchange but the last, oldest first. An exchange with a column's text stays."""
        chosen = [self._text_to_text(first, following) for first, following in pairwise(starts)]
        is_indented = any(self._messages[start].text[:1].isspace() for start in starts)
        has_images = any(self._messages[start].images for start in starts)  # a header may differ before an image
        if is_indented or has_images or not all(chosen):
            by_header = [self._header_to_header(first, following) for first, following in pairwise(starts)]
            if by_header[0] or not chosen[0]:
                chosen = by_header
        return [ranges for ranges in chosen if ranges and not self._holds_a_column(ranges)]

    def after_answer(self, answer: int) -> list[CharRange]:
        """Return all that follows the message `answer`, or [] if that holds a system message or a column's text."""
        later = range(answer + 1, len(self._messages))
        turn = self._last_turns[answer]
        ranges = [(max(turn.end, self._header_after(turn)), len(self._text))]
        must_stay = any(map(self._is_unmoved_instruction, later)) or self._holds_a_column(ranges)
        return [] if must_stay else ranges

    def _text_to_text(self, first: int, following: int) -> list[CharRange]:
        if self._messages[first].role != "user" or any(map(self._is_unmoved_instruction, range(first, following))):
            return []
        if first not in self._text_starts or following not in self._text_starts:
            return []
        header = self._header_before_text(following)
        if header is None or header != self._header(following):  # the template put something there, such as the tools
            return []
        return [(self._text_starts[first], self._text_starts[following])]

    def _header_to_header(self, first: int, following: int) -> list[CharRange]:
        """Return a range for each run of messages between the system messages, which stay."""
        ranges = []
        for staying in [*filter(self._is_unmoved_instruction, range(first, following)), following]:
            if first < staying:
                start, end = self._header(first), self._header(staying)
                if start is None or end is None:
                    return []
                ranges.append((start, end))
            first = staying + 1
        return ranges

    def _header(self, index: int) -> int | None:
        """Return where a message's header starts, if that can be told."""
        previous = index - 1
        while previous >= 0 and self._messages[previous].is_instruction and previous not in self._ranges:
            previous -= 1
        if previous in self._last_turns:
            return self._with_leading_space(index, self._header_after(self._last_turns[previous]))
        if index in self._first_turns:
            return self._first_turns[index].header
        position = self._header_before_text(index)
        return None if position is None else self._with_leading_space(index, position)

    def _header_after(self, turn: Turn) -> int:
        rest = self._text[turn.next_start : turn.next_start + 8]
        return turn.next_start + len(rest) - len(rest.lstrip())

    def _with_leading_space(self, index: int, position: int) -> int:
        """Move back over a header of white space alone, since that may share a token with the text's own indent."""
        if position == self._text_starts.get(index):
            while position and self._text[position - 1].isspace():
                position -= 1
        return position

    def _header_before_text(self, index: int) -> int | None:
        """Return where the role's usual header starts, or None unless the message's text follows it at once."""
        message, texts = self._messages[index], self._ranges.get(index)
        header = self._delimiters.header(message.role)
        if texts is None or texts.start is None or header is None:
            return None
        indent = len(message.text) - len(message.text.lstrip())
        if message.images:  # the processor may have written white space
            indent = texts.start - len(self._text[: texts.start].rstrip())
        earliest = max(texts.start - indent - len(header), 0)
        found = self._text.rfind(header.rstrip(), earliest, texts.start)
        return found if found >= 0 and not self._text[found + len(header) : texts.start].strip() else None

    def _is_unmoved_instruction(self, index: int) -> bool:
        """Return whether this is a system message that the template shows where the record has it."""
        return self._messages[index].is_instruction and index in self._ranges

    def _holds_a_column(self, ranges: Sequence[CharRange]) -> bool:
        return any(start <= position < end for start, end in ranges for position in self._column_starts)


@dataclass(frozen=True)
class ChatSlots:
    """A chat's slots: `user` and `answer` for the last exchange, and `columns` for texts put into a user's message."""

    tokenizer: Tokenizer
    user: Slot
    answer: Slot
    columns: Mapping[str, Slot]

    def spans(
        self, name: str, messages: Sequence[Message], chat: RenderedChat, exchanges: Exchanges, cuts_after_answer: bool
    ) -> list[Span]:
        """Return a span for each of the record's texts. `cuts_after_answer` lets texts after the answer be cut."""
        spans: list[Span] = []
        previous = None
        for start, end, source in chat.located:
            slot = self._slot_of(source, messages[source.message], exchanges, cuts_after_answer)
            if slot and source == previous and not self.control_pattern.search(chat.text, spans[-1].end, start):
                spans[-1] = spans[-1]._replace(end=end)  # only a keyword lies between these two runs of one text
            elif slot:
                is_part = messages[source.message].is_split and source.kind == "text" and source.column is None
                spans.append(Span(0, start, end, source.column or f"{name}[{source.message}]", slot, is_part))
            previous = source
        return list(self.split_at_controls(spans, chat.text))

    def split_at_controls(self, spans: Sequence[Span], text: str) -> Iterator[Span]:
        """Take each control token, and any role's name after it, out of unescaped spans, so that a cut leaves both."""
        for span in spans:
            start = span.start
            if not span.slot.escape and span.slot.cut != "never":
                for control in self.control_pattern.finditer(text, span.start, span.end):
                    if start < control.start():
                        yield span._replace(start=start, end=control.start())
                    role = _ROLE_LINE.match(text, control.end(), span.end)
                    start = role.end() if role else control.end()
            if start == span.start:
                yield span
            elif start < span.end:
                yield span._replace(start=start)

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        return backend_of(self.tokenizer).control_pattern

    def _slot_of(
        self, source: TextSource, message: Message, exchanges: Exchanges, cuts_after_answer: bool
    ) -> Slot | None:
        """Return a text's slot, or None for what is not the record's own text: a separator, a sentinel or an image."""
        if source.kind == "image":
            return None
        if source.column is not None:
            slot = self.columns.get(source.column)
            return None if slot is None or slot.chunks else slot
        index, is_assistant = source.message, message.role == "assistant"
        uncut = self._uncut_answer if is_assistant else self._uncut_user
        if message.is_instruction or source.kind in ("argument", "result"):
            return uncut
        if exchanges.starts and index < exchanges.starts[-1]:  # an earlier exchange goes whole or not at all
            return uncut
        if index > exchanges.last_answer:
            return replace(uncut, cut="end") if cuts_after_answer else uncut
        if index == exchanges.last_answer and source.kind == "text" and INLINE_CALL in message.text:
            return replace(self.answer, cut="never")
        if is_assistant:
            return self.answer if index == exchanges.last_answer or source.kind == "reasoning" else uncut
        if index > exchanges.first_answer:
            return uncut
        return self.user if message.role == "user" else self._tool_result

    @cached_property
    def _uncut_user(self) -> Slot:
        return Slot(cut="never", escape=self.user.escape)

    @cached_property
    def _uncut_answer(self) -> Slot:
        return Slot(cut="never", escape=self.answer.escape)

    @cached_property
    def _tool_result(self) -> Slot:
        return self.user if self.user.cut == "never" else replace(self.user, cut="end")
