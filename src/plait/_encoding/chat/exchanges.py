"""The parts of a chat that a cut may drop whole.

An exchange is a user's turn, which may be several messages, and all that answers it. System messages are in none.
To drop one cleanly, delete from a place in one message to the like place in a later one. From text to text works even
where the first message shares its header with a system message. From header to header works around other roles.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from plait._encoding.chat.grammar import Grammar
from plait._encoding.chat.rendering import Rendering
from plait._encoding.chat.turns import Turn, TurnFinder
from plait._encoding.text.rendered import Place
from plait._input.messages.messages import INLINE_RESULT, Message


def exchange_starts(messages: Sequence[Message]) -> list[int]:
    """The first message of each exchange. What comes before any user's turn is an exchange too."""
    starts: list[int] = []
    previous = None
    for number, message in enumerate(messages):
        if not message.is_instruction:
            if previous is None or (message.role == "user" and not _goes_on(previous, message)):
                starts.append(number)
            previous = message
    return starts


def _goes_on(previous: Message, question: Message) -> bool:
    """A user's message after a call comes before the result or, as some data has it, is the result."""
    return previous.role == "user" or bool(previous.calls) or question.text.lstrip().startswith(INLINE_RESULT)


class Seams:
    """Where each message's header starts, and where its own text does."""

    def __init__(self, grammar: Grammar, messages: Sequence[Message], rendering: Rendering, finder: TurnFinder) -> None:
        extents, turns = finder.extents, finder.turns
        self._grammar, self._messages, self._text = grammar, messages, rendering.text
        self._held = [piece.start for piece in rendering.shown if piece.passage.column]
        own = (piece for piece in reversed(rendering.shown) if piece.passage.column is None)
        self._texts = {piece.passage.message: piece.start for piece in own}
        self._extents = {extent.message: extent for extent in reversed(extents)}
        self._first_turns = {turn.message: turn for turn in reversed(turns)}
        self._last_turns = {turn.message: turn for turn in turns}

    def droppable(self, starts: Sequence[int]) -> list[list[Place]]:
        """All the exchanges that begin at `starts` but the last, less those that hold a slot's text. Oldest first."""
        by_text = [self._between_texts(first, next_) for first, next_ in pairwise(starts)]
        indented = any(self._messages[start].text[:1].isspace() for start in starts)
        chosen = by_text
        if indented or not all(by_text):
            by_header = [self._between_headers(first, next_) for first, next_ in pairwise(starts)]
            chosen = by_header if by_header[0] or not by_text[0] else by_text
        return [places for places in chosen if places and not self._holds_a_slot(places)]

    def ending(self, answer: int) -> list[Place]:
        """All that follows the message `answer`, unless a system message or a slot's text is part of that."""
        later = range(answer + 1, len(self._messages))
        turn = self._last_turns[answer]
        places = [(max(turn.end, self._header_after(turn)), len(self._text))]
        is_needed = any(map(self._is_instruction_in_place, later)) or self._holds_a_slot(places)
        return [] if is_needed or not later else places

    def _between_texts(self, first: int, next_: int) -> list[Place]:
        if self._messages[first].role != "user" or any(map(self._is_instruction_in_place, range(first, next_))):
            return []
        if first not in self._texts or next_ not in self._texts:
            return []
        header = self._header_before_text(next_)
        if header is None or header != self._header(next_):  # the template put something there, such as the tools
            return []
        return [(self._texts[first], self._texts[next_])]

    def _between_headers(self, first: int, next_: int) -> list[Place]:
        """A place for each run of messages between those that stay."""
        stays = [*filter(self._is_instruction_in_place, range(first, next_)), next_]
        places = []
        for begin, stop in zip([first, *(number + 1 for number in stays)], stays, strict=False):
            if begin < stop:
                start, end = self._header(begin), self._header(stop)
                if start is None or end is None:
                    return []
                places.append((start, end))
        return places

    def _header(self, number: int) -> int | None:
        previous = number - 1
        while previous >= 0 and self._messages[previous].is_instruction and previous not in self._extents:
            previous -= 1
        if previous in self._last_turns:
            return self._before_space(number, self._header_after(self._last_turns[previous]))
        if number in self._first_turns:
            return self._first_turns[number].header
        place = self._header_before_text(number)
        return None if place is None else self._before_space(number, place)

    def _header_after(self, turn: Turn) -> int:
        rest = self._text[turn.sequel : turn.sequel + 8]
        return turn.sequel + len(rest) - len(rest.lstrip())

    def _before_space(self, number: int, place: int) -> int:
        """Where a message has no header but white space, that goes with its text, whose indent it may merge with."""
        if place == self._texts.get(number):
            while place and self._text[place - 1].isspace():
                place -= 1
        return place

    def _header_before_text(self, number: int) -> int | None:
        """None unless its text follows a usual header at once."""
        message, extent = self._messages[number], self._extents.get(number)
        header = self._grammar.header(message.role)
        if extent is None or extent.start is None or header is None:
            return None
        lead = len(message.text) - len(message.text.lstrip())
        reach = max(extent.start - lead - len(header), 0)
        found = self._text.rfind(header.rstrip(), reach, extent.start)
        return found if found >= 0 and not self._text[found + len(header) : extent.start].strip() else None

    def _is_instruction_in_place(self, number: int) -> bool:
        return self._messages[number].is_instruction and number in self._extents

    def _holds_a_slot(self, places: Sequence[Place]) -> bool:
        return any(start <= held < end for start, end in places for held in self._held)
