"""Finds the assistant's turns: a `RenderedChat` and the template's delimiters go in, and `Turn`s come out.

A turn is all that a model would have to generate, from the end of the generation prompt through the stop. Between two
of the record's texts there is only the template's own text. So a turn starts at the first generation prompt after the
previous message's text, and ends at the first stop after its own last text. One pass over the messages finds them all.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from plait._core.errors import Fault
from plait._encoding.chat.delimiters import GenerationPrompt, TurnDelimiters, TurnEnd
from plait._encoding.chat.rendering import LocatedText, RenderedChat
from plait._encoding.text.rendered import CharRange
from plait._input.messages.messages import Message

_NON_SPACE = re.compile(r"\S|\Z")


class Turn(NamedTuple):
    r"""Where an assistant's message is in the text. It has two turns if the template puts a tool's result inside it.

        ...Hi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n<|im_start|>user...
                         ^ header               ^ start        ^ end, next_start

    Attributes:
        message: The message's index.
        header: Where the generation prompt starts, if there is one.
        next_start: Where the next message starts, but for white space. That is before `end` if the stop opens it.
        matches_inference: Whether the text before the turn is the prompt that inference gives.
        has_stop: Whether the turn ends on a stop token.
    """

    message: int
    start: int
    end: int
    header: int | None
    next_start: int
    matches_inference: bool
    has_stop: bool


class MessageRange(NamedTuple):
    """From the first to the last text of a message, with no other message's between. Both are None if it has none."""

    message: int
    role: str
    start: int | None = None
    end: int | None = None


class TurnFinder:
    """Finds the turns of one chat as it is built.

    Attributes:
        turns: The turns, in order.
        ranges: The range of each message, in the order of the text.
        missing_stop: What must be added to the text, if its last turn has no stop.
    """

    def __init__(
        self, delimiters: TurnDelimiters, messages: Sequence[Message], chat: RenderedChat, keywords: re.Pattern[str]
    ) -> None:
        self._delimiters, self._messages, self._keywords = delimiters, messages, keywords
        self._text = _without_escaped_names(chat)
        self._generation_blocks = chat.generation_blocks
        instructions = [message.text for message in messages if message.is_instruction]
        self._system_keywords = self._keywords_in(" ".join(instructions)) if instructions else None
        self.ranges = list(_message_ranges(messages, chat.located))
        self.turns: list[Turn] = []
        self.missing_stop = ""

        previous, cursor = None, 0
        for index, (current, limit) in enumerate(zip(self.ranges, self._next_text_starts(), strict=True)):
            if current.role == "assistant":
                next_role = self.ranges[index + 1].role if index + 1 < len(self.ranges) else None
                self.turns.append(self._find_turn(current, previous, next_role, cursor, limit))
                cursor = self.turns[-1].next_start
            elif current.end:
                cursor = current.end
            previous = current

    def _next_text_starts(self) -> list[int]:
        """Return, for each message range, where the next of the record's texts starts."""
        starts, start = [], len(self._text)
        for each in reversed(self.ranges):
            starts.append(start)
            if each.start is not None:
                start = each.start
        return starts[::-1]

    def _find_turn(
        self, current: MessageRange, previous: MessageRange | None, next_role: str | None, cursor: int, limit: int
    ) -> Turn:
        """Find a message's turn between `cursor`, where the previous message ends, and `limit`, the next text."""
        prompt = self._generation_prompt(previous, current.message)
        latest = limit if current.start is None else current.start
        header, start, has_whole_prompt = self._find_start(prompt, previous, cursor, latest, limit)
        calls = min(len(self._messages[current.message].calls), 2)
        if self.turns:
            start = max(start, self.turns[-1].end)
            if self.turns[-1].message == current.message:  # its calls were in its first turn
                calls = 0
        end, next_start, has_stop = self._find_end(
            calls, next_role, max(start, current.end or 0), limit, current.message
        )
        matches_inference = has_whole_prompt and prompt.matches_training
        return Turn(current.message, start, end, header, next_start, matches_inference, has_stop)

    def _find_start(
        self, prompt: GenerationPrompt, previous: MessageRange | None, cursor: int, latest: int, limit: int
    ) -> tuple[int | None, int, bool]:
        """Return where the header and the turn start, and whether the whole generation prompt is there.

        `latest` is the turn's first text, so the header cannot start later.
        """
        text, has_header = self._text, bool(prompt.header.strip())
        follows_other_role = previous is not None and previous.role != "assistant"
        prefixes = prompt.prefixes if follows_other_role or has_header else ()
        header = None
        for prefix in prefixes:
            found = text.find(prefix, cursor, min(latest + len(prefix), limit))
            if found >= 0:
                header = found if has_header else None
                start, is_whole = found + len(prefix), prefix == prefixes[0]
                break
        else:
            is_whole = follows_other_role and not prompt.suffix
            if follows_other_role:  # the turn starts where the prompt for inference and this text differ
                start = cursor + len(self._delimiters.common_prefix(prompt.suffix, text[cursor:latest]))
            else:
                start = _after_space(text, cursor) if previous else latest
        block = self._generation_block_from(start)
        if block and start < block[0] <= latest and not self._delimiters.generation_prompt("user").header.strip():
            return header, block[0], False  # with no generation prompt, only a block can tell a header from its turn
        return header, start, is_whole

    def _find_end(
        self, calls: int, next_role: str | None, cursor: int, limit: int, message: int
    ) -> tuple[int, int, bool]:
        """Return where the turn ends, where the next message starts, and whether the turn has a stop token."""
        text, delimiters = self._text, self._delimiters
        expected = delimiters.turn_end(calls, next_role)
        for candidate in self._possible_ends(expected, calls, next_role):
            found = text.find(candidate.stop, cursor, limit) if candidate.stop else -1
            if found < 0:
                continue
            end = found + len(candidate.stop)
            if candidate.opens_next_message:
                return end, found, True
            if candidate.stop != delimiters.eos:
                end = self._extend_to_later_stop(candidate.stop, end, limit)
            return end, end, candidate.stop in delimiters.added_tokens

        if next_role is None:
            self.missing_stop = expected.stop if expected.opens_next_message else delimiters.eos
            return len(text) + len(self.missing_stop), len(text), bool(self.missing_stop)
        block = self._generation_block_from(cursor - 1)
        if block and block[0] <= cursor <= block[1] <= limit:
            return block[1], block[1], False
        if next_role == "assistant" or not (expected.stop or calls):
            found = text.find(expected.space, cursor, limit)
            end = found + len(expected.space) if found >= 0 else cursor
            return end, end, next_role == "assistant"
        problem = "there is no telling where the chat template ends this turn"
        cure = "Pass a chat_template= that marks it with {% generation %} and {% endgeneration %}"
        raise Fault("chat template", f"[{message}]", problem, cure)

    def _possible_ends(self, expected: TurnEnd, calls: int, next_role: str | None) -> Iterator[TurnEnd]:
        """Yield the expected end and then the template's others, since a real turn may end unlike the probe's."""
        yield expected
        yield self._delimiters.turn_end(0, next_role)
        yield self._delimiters.turn_end(calls, "user" if next_role is None else None)
        yield TurnEnd(self._delimiters.eos)

    def _extend_to_later_stop(self, stop: str, end: int, limit: int) -> int:
        """Move `end` past added tokens that are still in the generation block, or that lead to the usual stop."""
        block = self._generation_block_from(end)
        usual = self._delimiters.turn_end(0, "user").stop
        if block and block[0] < end:
            before, eos, _ = self._text[end : min(block[1], limit)].partition(self._delimiters.eos or "\0")
            extra = (before + eos).rstrip()
        elif usual and usual != stop:
            before, found, _ = self._text[end:limit].partition(usual)
            extra = before + found if found else ""
        else:
            return end
        return end + len(extra) if self._delimiters.has_only_added_tokens(extra) else end

    def _generation_block_from(self, position: int) -> CharRange | None:
        """Return the first `{% generation %}` block that ends after this position."""
        index = bisect_right(self._generation_blocks, position, key=lambda block: block[1])
        return self._generation_blocks[index] if index < len(self._generation_blocks) else None

    def _generation_prompt(self, previous: MessageRange | None, message: int) -> GenerationPrompt:
        if previous is None or previous.role == "assistant":  # no other role's text shows, so ask the messages
            follows_result = message > 0 and self._messages[message - 1].role == "tool"
            return self._delimiters.generation_prompt("tool" if follows_result else "user", "", self._system_keywords)
        keywords = self._keywords_in(self._messages[previous.message].text) if previous.role == "user" else ""
        return self._delimiters.generation_prompt(previous.role, keywords, self._system_keywords)

    def _keywords_in(self, text: str) -> str:
        """Join the template's keywords in a text. Each is kept at its last occurrence, since the last may decide."""
        found = self._keywords.findall(text)
        return " ".join(reversed(dict.fromkeys(reversed(found)))) if found else ""


def _message_ranges(messages: Sequence[Message], located: Sequence[LocatedText]) -> Iterator[MessageRange]:
    """Yield the ranges in the order of the text. An assistant's message gets a range even if it shows no text."""

    def speaker(text: LocatedText) -> tuple[int, str]:
        index = text.source.message
        return index, "tool" if text.source.kind == "result" else messages[index].role

    def silent_answers(start: int, stop: int) -> list[MessageRange]:
        return [MessageRange(index, "assistant") for index in range(start, stop) if messages[index].role == "assistant"]

    ranges = []
    for (index, role), group in groupby(located, speaker):
        texts = list(group)
        ranges.append(MessageRange(index, role, texts[0].start, texts[-1].end))
    earliest_from_here = list(accumulate((each.message for each in reversed(ranges)), min))[::-1]
    done = 0  # the messages before this index have had their ranges
    for current, earliest in zip(ranges, earliest_from_here, strict=True):
        is_out_of_order = current.message < done or earliest < current.message
        if is_out_of_order and messages[current.message].is_instruction:  # moved to the top, or to the last question
            continue
        # A result may be inside an assistant's message that showed no text before it.
        yield from silent_answers(done, current.message if current.role == "assistant" else current.message + 1)
        yield current
        done = max(done, current.message + 1)
    yield from silent_answers(done, len(messages))


def _without_escaped_names(chat: RenderedChat) -> str:
    """Return the text with the record's own control tokens defaced, so that no search takes one for a delimiter."""
    if not chat.escaped:
        return chat.text
    characters = list(chat.text)
    for position in chat.escaped:
        characters[position] = "\0"
    return "".join(characters)


def _after_space(text: str, position: int) -> int:
    found = _NON_SPACE.search(text, position)
    return found.start() if found else position
