"""A conversation as a draft: what is supervised, what may be cut, and where a context goes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

from plait._core.errors import Fault
from plait._text.backend import HOLE, backend_of
from plait._text.chat_template import ChatTemplate, Place
from plait._text.draft import Context, Draft, Span
from plait._text.messages import Message
from plait._text.slot import Slot
from plait._text.tokenizer import BARE, Tokenizer

_GUARDS = 0x100000  # a private plane of Unicode
_GUARD = re.compile("[\U00100000-\U0010fffd]")
_SEPARATOR = "\n\n"


class _Part(NamedTuple):
    """A piece of a message's content. One with no slot is plait's own text."""

    message: int
    text: str
    name: str
    slot: Slot | None


@dataclass
class Conversation:
    """Renders the column `name`. `slots` go into a user turn; `user` and `answer` rule the last exchange."""

    name: str
    tokenizer: Tokenizer
    sources: Mapping[str, str]
    supervise: str
    slots: Mapping[str, Slot]
    user: Slot
    answer: Slot
    inference: bool

    def __post_init__(self) -> None:
        self._templates = {name: ChatTemplate(source, self.tokenizer) for name, source in self.sources.items()}
        self._fixed = Slot(cut="never", escape=self.user.escape)
        self._earlier_answer = Slot(cut="never", escape=self.answer.escape)

    def render(self, messages: list[Message], tools: list[Any] | None, values: Mapping[str, str]) -> Draft:
        template = self._template_for(messages, tools)
        if self.inference and messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        roles = [message["role"] for message in messages]
        answers = [number for number, role in enumerate(roles) if role == "assistant"]
        learnt = any(messages[number].get("weight") != 0 for number in answers)
        if not messages or not (learnt or self.inference or self.supervise == "all"):
            problem = "the conversation has no " + ("assistant turn to learn from" if messages else "prompt")
            raise Fault("no answer", self.name, problem, "Add one, or use spec.for_inference() for prompts")
        last_answer = answers[-1] if answers and not self.inference else len(roles)
        users = [number for number, role in enumerate(roles[:last_answer]) if role == "user"]
        parts, holes = self._parts(messages, users, last_answer, values)

        # Tools and tool calls come from the record too, so control tokens in them are disguised while it renders.
        extras: list[Any] = [tools, [{k: v for k, v in message.items() if k != "content"} for message in messages]]
        guarded = self._guarded(extras) if self.answer.escape else extras

        def render(texts: Sequence[str]) -> str:
            turns = [{**rest, "content": ""} for rest in guarded[1]]
            for part, text in zip(parts, texts, strict=True):
                turns[part.message]["content"] += text
            return template.render(turns, guarded[0], self.inference)

        text, places = template.locate([part.text for part in parts], render)
        located = [(part, place) for part, place in zip(parts, places, strict=True) if place]
        spans = [Span(0, *place, part.name, part.slot) for part, place in located if part.slot]
        if sum(text.count(HOLE, *place) for part, place in located if part.slot is None) != len(holes):
            raise Fault("chat template", self.name, "the chat template drops the context", "Pass chat_template=")

        draft = Draft([text], spans, BARE[1], holes, exchanges=self._exchanges(located, users))
        if self.inference:
            draft.stop_before_answer()
        elif self.supervise == "all":
            draft.turns = [(0, len(text))]
        else:
            turns = _turns(template, text, located, answers)
            weighted = [
                turn for turn, number in zip(turns, answers, strict=True) if messages[number].get("weight") != 0
            ]
            draft.turns = weighted[-1:] if self.supervise == "last" else weighted
        if guarded != extras:
            spans += [Span(0, *match.span(), self.name, self._earlier_answer) for match in _GUARD.finditer(text)]
            draft.segments[0] = _GUARD.sub(lambda match: chr(ord(match[0]) - _GUARDS), draft.segments[0])
        return draft

    def _template_for(self, messages: list[Message], tools: list[Any] | None) -> ChatTemplate:
        template = (self._templates.get("tool_use") if tools else None) or self._templates.get("default")
        if template is None:
            cure = "Use the tokenizer of a chat model, or pass chat_template="
            raise Fault("chat template", self.name, "the tokenizer has no chat template for messages", cure)
        for used, word in ((tools, "tools"), (any("tool_calls" in message for message in messages), "tool_calls")):
            if used and word not in template.source:
                problem = f"the record has {word}, which the chat template would drop"
                raise Fault("chat template", self.name, problem, "Pass a chat_template= that renders them")
        return template

    def _parts(
        self, messages: list[Message], users: list[int], last_answer: int, values: Mapping[str, str]
    ) -> tuple[list[_Part], list[Context]]:
        """Split the contents around the slots' texts, which go at their `{name}` or before the first user turn."""
        rules = {last_answer: self.answer} | dict.fromkeys(users[-1:], self.user)
        parts = []
        for number, message in enumerate(messages):
            other = self._earlier_answer if message["role"] == "assistant" else self._fixed
            trailing = replace(other, cut="end") if number > last_answer else other
            parts.append(_Part(number, message["content"], f"{self.name}[{number}]", rules.get(number, trailing)))
        holes, marker_turns = [], set(users)
        for name, slot in reversed(list(self.slots.items())):
            value, marker = values[name], f"{{{name}}}"
            own = [n for n, part in enumerate(parts) if part.message in marker_turns and part.name not in self.slots]
            place = next((n for n in own if marker in parts[n].text), None)
            if value and not own:
                raise Fault("no user turn", name, "the conversation has no user turn to hold it", "Add one")
            if not value and place is None:
                continue
            host = parts[own[0] if place is None else place]
            inserted = _Part(host.message, value, name, slot)
            if value and slot.chunks:
                holes.append(Context(value, name, slot))
                inserted = _Part(host.message, HOLE, name, None)
            if place is None:
                first = next(n for n, part in enumerate(parts) if part.message == host.message)
                parts[first:first] = [inserted, _Part(host.message, _SEPARATOR, name, None)]
            else:
                before, _, after = host.text.partition(marker)
                parts[place : place + 1] = [host._replace(text=before), inserted, host._replace(text=after)]
        return parts, holes

    def _exchanges(self, located: list[tuple[_Part, Place]], users: list[int]) -> list[Place]:
        """Each runs from one user's text to the next, which keeps the template's headers in step. Slots stay."""
        starts: dict[int, int] = {}
        held = []
        for part, (start, _) in located:
            if part.name in self.slots:
                held.append(start)
            else:
                starts.setdefault(part.message, start)
        bounds = [starts[user] for user in users if user in starts]
        return [(start, stop) for start, stop in pairwise(bounds) if not any(start <= at < stop for at in held)]

    def _guarded(self, value: Any) -> Any:
        if isinstance(value, str):
            pattern = backend_of(self.tokenizer).control_pattern
            return pattern.sub(lambda match: chr(_GUARDS + ord(match[0][0]) % 0xFFFE) + match[0][1:], value)
        if isinstance(value, dict):
            return {self._guarded(key): self._guarded(inner) for key, inner in value.items()}
        return [self._guarded(inner) for inner in value] if isinstance(value, list | tuple) else value


def _turns(template: ChatTemplate, text: str, located: list[tuple[_Part, Place]], answers: list[int]) -> list[Place]:
    turns, after, cursor = [], 0, 0
    for answer in answers:
        while cursor < len(located) and located[cursor][0].message < answer:
            after, cursor = max(after, located[cursor][1][1]), cursor + 1
        content = None
        if cursor < len(located) and located[cursor][0].message == answer:
            content, cursor = located[cursor][1], cursor + 1
        before = located[cursor][1][0] if cursor < len(located) else len(text)
        turns.append(template.turn(text, after, content, before))
        after = turns[-1][1]
    return turns
