"""Renders a chat: messages go in, and the template's text comes out, with the positions of the record's texts."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from plait._core.errors import Fault
from plait._encoding.chat.formatter import ChatFormatter
from plait._encoding.chat.markers import TextKind, TextMarker, TextSource, align, map_strings, remove_markers
from plait._encoding.chat.template import THINK_END
from plait._encoding.text.rendered import CharRange
from plait._input.messages.images import IMAGE, NEXT_PART, parts_of
from plait._input.messages.messages import Message

_RESULT_KEY = re.compile("tool_(response|result|output)s?")  # some templates take results in the message that calls
_SEPARATOR = "\n\n"


class Fragment(NamedTuple):
    """Some of a user's message, and the `column` that it came from, as in `TextSource`."""

    text: str
    column: str | None = None


class LocatedText(NamedTuple):
    """The characters of a rendered chat that hold one of the record's texts, or a run of it between two keywords."""

    start: int
    end: int
    source: TextSource


class RenderedChat(NamedTuple):
    r"""A template's text, and where the record's texts are in it. A user's "Hi" under ChatML gives

        text     "<|im_start|>user\nHi<|im_end|>\n"
        located  [LocatedText(start=17, end=19, source=TextSource(message=0))]

    Attributes:
        located: The record's texts, in the order of `text`.
        dropped: The source of each text that the template left out.
        escaped: The first character of each control token's name that came from the record and must stay text.
        generation_blocks: The characters in each `{% generation %}` block, if the template has any.
        prompt_before: Renders the prompt that inference would give for the message with this index.
    """

    text: str
    located: list[LocatedText]
    dropped: list[TextSource]
    escaped: list[int]
    generation_blocks: list[CharRange]
    prompt_before: Callable[[int], str]


def insert_columns(messages: Sequence[Message], texts: Mapping[str, str]) -> dict[int, list[Fragment]]:
    """Put each column's text where a user's message says `{column}`, or else before the first user's message.

    Return the fragments of the messages that change, by index. "Read {doc}." with {"doc": "Owls"} gives
    [Fragment("Read "), Fragment("Owls", "doc"), Fragment(".")].
    """
    users = {index: [Fragment(message.text)] for index, message in enumerate(messages) if message.role == "user"}
    for column, text in reversed(list(texts.items())):
        if any(_fill_in(fragments, column, text) for fragments in users.values()) or not text:
            continue
        if not users:
            raise Fault("no user turn", column, "the conversation has no user turn to hold it", "Add one")
        users[min(users)][:0] = [Fragment(text, column), Fragment(_SEPARATOR, "")]
    return {index: fragments for index, fragments in users.items() if len(fragments) > 1}


def _fill_in(fragments: list[Fragment], column: str, text: str) -> bool:
    """Replace the first `{column}` in the message's own text, and return whether there was one."""
    for index, fragment in enumerate(fragments):
        before, found, after = fragment.text.partition(f"{{{column}}}")
        if found and fragment.column is None:
            fragments[index : index + 1] = [Fragment(before), Fragment(text, column), Fragment(after)]
            return True
    return False


def render_chat(
    formatter: ChatFormatter,
    messages: Sequence[Message],
    tools: Sequence[Any] | None,
    fragments: Mapping[int, Sequence[Fragment]],
    *,
    prompt: bool,
) -> RenderedChat:
    """Render the chat as it is, and again with markers. If both give the same text, the markers' positions hold.

    The texts already have their escape markers. `fragments` is what `insert_columns` returned.
    """
    unmarked = remove_markers(formatter.render(messages, tools, prompt=prompt))
    # Markers on blank texts and on generation blocks help, but are more likely to change what the template does.
    for mark_all in (True, False):
        marker = TextMarker(formatter.template.keywords)
        with_markers = [
            _mark_message(marker, index, message, fragments.get(index), mark_blank=mark_all)
            for index, message in enumerate(messages)
        ]
        marked = remove_markers(formatter.render(with_markers, tools, prompt=prompt, mark_generation=mark_all))
        if marked.text == unmarked.text:
            break
    else:
        marked = align(marked, unmarked.text)

    def prompt_before(index: int) -> str:
        with suppress(Fault):
            return remove_markers(formatter.render(messages[:index], tools, prompt=True)).text
        return ""

    located = [LocatedText(start, end, marker.sources[number]) for start, end, number in marked.pairs]
    found = {number for _, _, number in marked.pairs}
    dropped = [source for number, source in enumerate(marker.sources) if number not in found]
    return RenderedChat(unmarked.text, located, dropped, unmarked.escaped, marked.generation_blocks, prompt_before)


def _mark_parts(marker: TextMarker, text: str, source: TextSource) -> str:
    """Mark each of a message's parts by itself, so that no span holds an image."""
    parts = enumerate(parts_of(text))
    return NEXT_PART.join(part if part == IMAGE else marker.mark(part, source._replace(part=n)) for n, part in parts)


def _mark_message(
    marker: TextMarker, index: int, message: Message, fragments: Sequence[Fragment] | None, *, mark_blank: bool
) -> Message:
    if fragments:
        texts = [
            _mark_parts(marker, text, TextSource(index, "text", column, number))
            if message.is_split and column is None
            else marker.mark(text, TextSource(index, "text", column, number))
            for number, (text, column) in enumerate(fragments)
        ]
        return message._replace(text="".join(texts))
    if message.is_split:
        text = _mark_parts(marker, message.text, TextSource(index))
    elif message.role == "assistant":
        thought, think_end, answer = message.text.rpartition(THINK_END)
        if thought:
            thought = marker.mark(thought, TextSource(index, "reasoning", fragment=1))
        text = thought + think_end + marker.mark(answer, TextSource(index))
    else:
        text = marker.mark(message.text, TextSource(index), even_if_blank=mark_blank and not message.is_instruction)
    reasoning = message.reasoning
    if reasoning:
        reasoning = marker.mark(reasoning, TextSource(index, "reasoning"))
    marked = message._replace(text=text, reasoning=reasoning)
    if message.role != "assistant" or not (message.calls or message.extras):
        return marked

    def mark_json(value: Any, kind: TextKind) -> Any:
        return map_strings(value, partial(marker.mark, source=TextSource(index, kind)), keys=False)

    calls = [
        call | {"function": call["function"] | {"arguments": mark_json(call["function"]["arguments"], "argument")}}
        for call in message.calls
    ]
    results = {key: mark_json(value, "result") for key, value in message.extras.items() if _RESULT_KEY.fullmatch(key)}
    return marked._replace(calls=calls, extras={**message.extras, **results})
