"""Render a conversation, and find where its texts and its assistant turns stand, whatever the template marks."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from os.path import commonprefix
from typing import Any

from plait._core.errors import Fault
from plait._text.backend import backend_of
from plait._text.messages import Message
from plait._text.tokenizer import Tokenizer

Place = tuple[int, int]
_MARK = re.compile("\ufdd1(\\d{1,9})\ufdd2")
_STAND_IN = "\ufdd1"


class ChatTemplate:
    """transformers renders the template, in Jinja's sandbox."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source, self._tokenizer = source, tokenizer

    def render(self, messages: Sequence[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        from jinja2 import TemplateError

        try:
            return _renderer().apply_chat_template(
                list(messages),
                tools=tools,
                chat_template=self.source,
                add_generation_prompt=prompt,
                tokenize=False,
                **self._tokenizer.traits.named_tokens,
            )
        except (TemplateError, TypeError) as error:
            problem = f"the chat template refuses the conversation: {str(error)[:200]!r}"
            raise Fault("chat template", None, problem, "Correct the record, or pass chat_template=") from None

    def locate(self, parts: Sequence[str], render: Callable[[Sequence[str]], str]) -> tuple[str, list[Place | None]]:
        """The text that `render` makes of `parts`, and where each stands in it, if the template shows it."""
        text = render(parts)
        pieces = _MARK.split(render([_marked(part, number) for number, part in enumerate(parts)]))
        marks, cursor = {}, 0
        for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
            cursor += len(piece)
            marks[int(number)] = cursor
        filled = [number for number, part in enumerate(parts) if part.strip()]
        places: list[Place | None] = [None] * len(parts)
        undisturbed = "".join(pieces[::2]) == text
        for number in filled:
            if undisturbed and 2 * number in marks and 2 * number + 1 in marks:
                places[number] = marks[2 * number], marks[2 * number + 1]
            else:  # the template reads or rewrites the text, so see what changes without it
                places[number] = _difference(text, render([*parts[:number], _STAND_IN, *parts[number + 1 :]]))
        return text, places

    def turn(self, text: str, after: int, content: Place | None, before: int) -> Place:
        """An assistant's turn, from the end of its header through its terminator, between two other texts."""
        header, terminator = self._habits
        if content:
            found = text.rfind(header, after, content[0]) if header else -1
            start = found + len(header) if found >= 0 else content[0]
        else:
            opener = header or self._user_closer
            found = text.find(opener, after, before)
            start = found + len(opener) if found >= 0 else after
        cursor = content[1] if content else start
        closer = text.find(terminator, cursor, before) if terminator else -1
        next_header = text.find(header, cursor, before) if header else -1
        if closer >= 0 and not 0 <= next_header < closer:
            return start, closer + len(terminator)
        # A tool call may have a terminator of its own, after a token that opens it.
        control = backend_of(self._tokenizer).control_pattern.search(text, max(cursor, start + 1), before)
        return start, control.end() if control else cursor

    @cached_property
    def _probe(self) -> tuple[str, str, str]:
        question, answer = {"role": "user", "content": _STAND_IN}, {"role": "assistant", "content": _STAND_IN}
        return self.render([question]), self.render([question], prompt=True), self.render([question, answer])

    @cached_property
    def _user_closer(self) -> str:
        return self._probe[1].rpartition(_STAND_IN)[2]

    @cached_property
    def _habits(self) -> tuple[str, str]:
        """What the template puts before an answer, and after it up to the first control token."""
        asked, prompted, answered = self._probe
        header = commonprefix([prompted, answered])[len(commonprefix([asked, prompted])) :]
        tail = answered.rpartition(_STAND_IN)[2]
        control = backend_of(self._tokenizer).control_pattern.search(tail)
        return header, tail[: control.end()] if control else tail


@cache
def _renderer() -> Any:
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()))


def _marked(part: str, number: int) -> str:
    """The marks go inside the outer white space, which a template may trim."""
    core = part.strip()
    lead = len(part) - len(part.lstrip())
    marked = f"\ufdd1{2 * number}\ufdd2{core}\ufdd1{2 * number + 1}\ufdd2"
    return part[:lead] + marked + part[lead + len(core) :] if core else part


def _difference(text: str, other: str) -> Place | None:
    start = len(commonprefix([text, other]))
    end = len(text) - len(commonprefix([text[start:][::-1], other[start:][::-1]]))
    return (start, end) if start < end else None
