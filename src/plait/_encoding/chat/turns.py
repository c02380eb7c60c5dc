"""Find the assistant's turns: all that a model would have to generate, from the generation prompt through its stop.

The record's texts are landmarks. Between them stand only the template's words, so a turn starts at the first header
after the text before it, and ends at the first stop after its own last text. One pass over the landmarks finds all.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from plait._core.errors import Fault
from plait._encoding.chat.grammar import Closing, Grammar, Opening
from plait._encoding.chat.rendering import Rendering, Shown
from plait._input.messages.messages import Message

_SPACE = re.compile(r"\s*")


class Extent(NamedTuple):
    """From the first to the last text of one message, where no other's comes between. Both are None if it has none."""

    message: int
    role: str
    start: int | None = None
    end: int | None = None


class Turn(NamedTuple):
    """A message has one, or two where the template sets a tool's result down in the middle of it.

    Attributes:
        header: Where the generation prompt before it starts, if it has one.
        sequel: Where the next message starts. That is before `end` if the stop is borrowed.
        agrees: Whether the text before it is the prompt that inference gives.
        stops: Whether it ends on a stop token.
    """

    message: int
    start: int
    end: int
    header: int | None
    sequel: int
    agrees: bool
    stops: bool


class TurnFinder:
    """`turns` are the turns, and `missing_stop` must follow the text for the last of them to have one."""

    def __init__(
        self, grammar: Grammar, messages: Sequence[Message], rendering: Rendering, keywords: re.Pattern[str]
    ) -> None:
        self._grammar, self._messages, self._tags, self._keywords = grammar, messages, rendering.tags, keywords
        self._text = _without_guarded_names(rendering)
        instructions = [message.text for message in messages if message.is_instruction]
        self._system_keywords = self._keywords_in(" ".join(instructions)) if instructions else None
        self.extents = list(_extents(messages, rendering.shown))
        self.turns: list[Turn] = []
        self.missing_stop = ""

        limits, limit = [], len(self._text)
        for extent in reversed(self.extents):
            limits.append(limit)
            limit = limit if extent.start is None else extent.start
        previous, cursor = None, 0
        for number, (extent, limit) in enumerate(zip(self.extents, reversed(limits), strict=True)):
            if extent.role == "assistant":
                self.turns.append(self._turn(extent, previous, cursor, limit, self.extents[number + 1 : number + 2]))
            previous, cursor = extent, self.turns[-1].sequel if extent.role == "assistant" else extent.end or cursor

    def _turn(self, extent: Extent, previous: Extent | None, cursor: int, limit: int, next_: Sequence[Extent]) -> Turn:
        is_second = bool(self.turns) and self.turns[-1].message == extent.message
        opening = self._opening_after(previous, extent.message)
        latest = limit if extent.start is None else extent.start
        header, start, agrees = self._start(opening, previous, cursor, latest, limit)
        start = max(start, self.turns[-1].end if self.turns else 0)
        calls = 0 if is_second else min(len(self._messages[extent.message].calls), 2)
        next_role = next_[0].role if next_ else None
        end, sequel, stops = self._end(calls, next_role, max(start, extent.end or 0), limit, extent.message)
        return Turn(extent.message, start, end, header, sequel, agrees, stops)

    def _start(
        self, opening: Opening, previous: Extent | None, cursor: int, latest: int, limit: int
    ) -> tuple[int | None, int, bool]:
        """The places of the header and of the turn, and whether the whole generation prompt is there."""
        text = self._text
        follows_text = previous is not None and previous.role != "assistant"
        for words in opening.sought if follows_text or opening.header.strip() else ():
            found = text.find(words, cursor, min(latest + len(words), limit))
            if found >= 0:
                header, start, whole = found, found + len(words), words is opening.sought[0]
                break
        else:
            header, whole = None, follows_text and not opening.cue
            if follows_text:  # the turn starts where prompt and text part
                start = cursor + len(self._grammar.common_start(opening.cue, text[cursor:latest]))
            else:
                start = _after_space(text, cursor) if previous else latest
        tag = self._tag_from(start)
        if tag and start < tag[0] <= latest and not self._grammar.opening("user").header.strip():
            start, whole = tag[0], False  # with no generation prompt, only a tag can tell a header from its turn
        return header if opening.header.strip() else None, start, whole and opening.agrees

    def _end(self, calls: int, next_role: str | None, cursor: int, limit: int, message: int) -> tuple[int, int, bool]:
        """The places of the turn's end and of the next message, and whether the turn has a stop."""
        text, grammar = self._text, self._grammar
        expected = grammar.closing(calls, next_role)
        for closing in self._closings(expected, calls, next_role):
            found = text.find(closing.stop, cursor, limit) if closing.stop else -1
            if found >= 0:
                end = found + len(closing.stop)
                if closing.borrowed:
                    return end, found, True
                end = end if closing.stop == grammar.end_token else self._through_later_stop(closing, end, limit)
                return end, end, grammar.is_token(closing.stop)

        if next_role is None:
            self.missing_stop = expected.stop if expected.borrowed else grammar.end_token
            return len(text) + len(self.missing_stop), len(text), bool(self.missing_stop)
        tag = self._tag_from(cursor - 1)
        if tag and tag[0] <= cursor <= tag[1] <= limit:
            return tag[1], tag[1], False
        if next_role == "assistant" or not (expected.stop or calls):
            found = text.find(expected.space, cursor, limit)
            end = found + len(expected.space) if found >= 0 else cursor
            return end, end, next_role == "assistant"
        problem = "there is no telling where the chat template ends this turn"
        cure = "Pass a chat_template= that marks it with {% generation %} and {% endgeneration %}"
        raise Fault("chat template", f"[{message}]", problem, cure)

    def _closings(self, expected: Closing, calls: int, next_role: str | None) -> Iterator[Closing]:
        """A turn may end otherwise than the made-up one did, so the template's other stops come next."""
        yield expected
        yield self._grammar.closing(0, next_role)
        yield self._grammar.closing(calls, "user" if next_role is None else None)
        yield Closing(self._grammar.end_token)

    def _through_later_stop(self, closing: Closing, end: int, limit: int) -> int:
        """Tokens right after a stop are the turn's too, if its tag holds them or they lead to the usual stop."""
        grammar, tag = self._grammar, self._tag_from(end)
        usual = grammar.closing(0, "user").stop
        if tag and tag[0] < end:
            before, end_token, _ = self._text[end : min(tag[1], limit)].partition(grammar.end_token or "\0")
            rest = (before + end_token).rstrip()
        elif usual and usual != closing.stop:
            before, found, _ = self._text[end:limit].partition(usual)
            rest = before + found if found else ""
        else:
            return end
        return end + len(rest) if grammar.has_only_tokens(rest) else end

    def _tag_from(self, place: int) -> tuple[int, int] | None:
        """The first tag that ends after this place."""
        number = bisect_right(self._tags, place, key=lambda tag: tag[1])
        return self._tags[number] if number < len(self._tags) else None

    def _opening_after(self, previous: Extent | None, message: int) -> Opening:
        if previous is None or previous.role == "assistant":
            follows_result = message > 0 and self._messages[message - 1].role == "tool"
            return self._grammar.opening("tool" if follows_result else "user", "", self._system_keywords)
        keywords = self._keywords_in(self._messages[previous.message].text) if previous.role == "user" else ""
        return self._grammar.opening(previous.role, keywords, self._system_keywords)

    def _keywords_in(self, text: str) -> str:
        found = self._keywords.findall(text)
        return " ".join(list(dict.fromkeys(found[::-1]))[::-1]) if found else ""  # the last stays last


def _extents(messages: Sequence[Message], shown: Sequence[Shown]) -> Iterator[Extent]:
    """In the order of the text, with an extent for every assistant's message, even one that shows no text."""

    def speaker(piece: Shown) -> tuple[int, str]:
        number = piece.passage.message
        return number, "tool" if piece.passage.kind == "result" else messages[number].role

    extents = []
    for (number, role), group in groupby(shown, speaker):
        pieces = list(group)
        extents.append(Extent(number, role, pieces[0].start, pieces[-1].end))
    numbers = [extent.message for extent in extents]
    earliest_from_here = list(accumulate(reversed(numbers), min))[::-1]
    reached = 0  # the messages before this one have had their extents
    for extent, earliest in zip(extents, earliest_from_here, strict=True):
        is_moved = extent.message < reached or earliest < extent.message
        if is_moved and messages[extent.message].is_instruction:  # to the top, or to the last question
            continue
        unseen = range(reached, extent.message + (extent.role != "assistant"))
        yield from (Extent(number, "assistant") for number in unseen if messages[number].role == "assistant")
        yield extent
        reached = max(reached, extent.message + 1)
    unseen = range(reached, len(messages))
    yield from (Extent(number, "assistant") for number in unseen if messages[number].role == "assistant")


def _without_guarded_names(rendering: Rendering) -> str:
    """The text, in which no name of a control token that came from the record can be found."""
    if not rendering.guards:
        return rendering.text
    letters = list(rendering.text)
    for place in rendering.guards:
        letters[place] = "\0"
    return "".join(letters)


def _after_space(text: str, place: int) -> int:
    space = _SPACE.match(text, place)
    return space.end() if space else place
