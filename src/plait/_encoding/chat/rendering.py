"""A conversation as text, with the place of each of the record's own texts."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple

from plait._core.errors import Fault
from plait._encoding.chat.forms import Forms
from plait._encoding.chat.marks import Marker, aligned, unmarked, with_each_text
from plait._encoding.chat.template import THINK_TAGS
from plait._encoding.text.rendered import Place
from plait._input.messages.messages import Message

Kind = Literal["text", "reasoning", "argument", "result"]
_RESULT_KEY = re.compile("tool_(response|result|output)s?")  # some templates take these in the calling message


class Passage(NamedTuple):
    """One text of the message numbered `message`. `column` names a slot whose text was put into it."""

    message: int
    kind: Kind = "text"
    column: str | None = None
    part: int = 0


class Shown(NamedTuple):
    """Where a passage, or a piece of it, stands."""

    start: int
    end: int
    passage: Passage


class Rendering(NamedTuple):
    """`shown` is in the order of the text. `lost` has a passage for each piece that is not shown.

    `guards` are the first characters of control tokens' names that came from the record, and `tags` are the
    `{% generation %}` blocks. `prompt_before` renders what inference gives before the message of that number.
    """

    text: str
    shown: list[Shown]
    lost: list[Passage]
    guards: list[int]
    tags: list[Place]
    prompt_before: Callable[[int], str]


Parts = Sequence[tuple[str, str | None]]
"""A message's text in parts, each with the column that it came from, or None for the message's own."""


def render(
    forms: Forms, messages: Sequence[Message], tools: Sequence[Any] | None, parts: Mapping[int, Parts], *, prompt: bool
) -> Rendering:
    """The texts are guarded already. `parts` are those of the messages that hold a slot's text."""
    plain = unmarked(forms.render(messages, tools, prompt=prompt))
    # Marks on tags and on blank texts help, but are more likely to change what the template does.
    for thorough in (True, False):
        marker: Marker[Passage] = Marker(forms.template.keywords)
        turns = [_marked(marker, number, each, parts.get(number), thorough) for number, each in enumerate(messages)]
        found = unmarked(forms.render(turns, tools, prompt=prompt, tags=thorough and forms.template.has_tags))
        if found.text == plain.text:
            break
    else:
        found = aligned(found, plain.text)

    def prompt_before(number: int) -> str:
        with suppress(Fault):
            return unmarked(forms.render(messages[:number], tools, prompt=True)).text
        return ""

    shown = [Shown(start, end, marker.pieces[number]) for start, end, number in found.pieces]
    numbers = {number for _, _, number in found.pieces}
    lost = [passage for number, passage in enumerate(marker.pieces) if number not in numbers]
    return Rendering(plain.text, shown, lost, plain.guards, found.tags, prompt_before)


def _marked(marker: Marker[Passage], number: int, message: Message, parts: Parts | None, blanks: bool) -> Message:
    if parts:
        passages = (Passage(number, "text", column, part) for part, (_, column) in enumerate(parts))
        return message._replace(text="".join(map(marker.mark, (text for text, _ in parts), passages)))
    if message.role != "assistant":
        blank = blanks and not message.is_instruction
        text = marker.mark(message.text, Passage(number), even_if_blank=blank)
        reasoning = message.reasoning and marker.mark(message.reasoning, Passage(number, "reasoning"))
        return message._replace(text=text, reasoning=reasoning)

    thought, closer, text = message.text.rpartition(THINK_TAGS[1])
    thought = thought and marker.mark(thought, Passage(number, "reasoning", part=1))
    marked = message._replace(text=thought + closer + marker.mark(text, Passage(number)))
    if message.reasoning:
        marked = marked._replace(reasoning=marker.mark(message.reasoning, Passage(number, "reasoning")))
    if not (message.calls or message.extras):
        return marked

    def mark_all(value: Any, kind: Kind) -> Any:
        return with_each_text(value, partial(marker.mark, source=Passage(number, kind)), keys=False)

    calls = [
        call | {"function": call["function"] | {"arguments": mark_all(call["function"]["arguments"], "argument")}}
        for call in message.calls
    ]
    results = {key: mark_all(value, "result") for key, value in message.extras.items() if _RESULT_KEY.fullmatch(key)}
    return marked._replace(calls=calls, extras={**message.extras, **results})
