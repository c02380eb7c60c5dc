"""The shapes of data that a template takes. A record is changed only where the template would fail or lose text."""

from __future__ import annotations

import datetime
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from plait._core.errors import Fault
from plait._encoding.chat.shown_schemas import ShownSchemas
from plait._encoding.chat.template import ChatTemplate
from plait._input.messages.messages import Message
from plait._input.messages.tools import Call, arguments_of, function_of, wrapped

# The texts of made-up chats: digits, for the reason that marks are.
RULES, QUESTION, ANSWER, THOUGHT, ARGUMENT, RESULT, FOLLOW_UP, _PURPOSE, _DETAIL = (f"91827364{n}" for n in range(9))
_NAME, _KEY, _ID = "probe", "place", "abcdefghi"
_SCHEMA = {
    "name": _NAME,
    "description": _PURPOSE,
    "parameters": {
        "type": "object",
        "properties": {_KEY: {"type": "string", "description": _DETAIL}},
        "required": [_KEY],
    },
}
_ABSENT = object()


class _CallForm(NamedTuple):
    """`no_text` is the content of a message that only calls. The others say how arguments may come."""

    no_text: object = ""
    takes_object: bool = True
    takes_text: bool = True


class Forms:
    """A template with its variables and its date."""

    def __init__(self, template: ChatTemplate, variables: Mapping[str, Any], day: datetime.date | None) -> None:
        self.template, self._variables, self._day = template, variables, day
        self.schemas = ShownSchemas(self._with_one_tool)

    def render(
        self, messages: Sequence[Message], tools: Sequence[Any] | None, *, prompt: bool = False, tags: bool = False
    ) -> str:
        turns = [self._as_dict(message) for message in messages]
        return self.template.render(turns, tools, self._variables, self._day, prompt=prompt, tags=tags)

    def probe(self, messages: Sequence[Message], *, tools: bool = False, prompt: bool = False) -> str:
        """A made-up chat as text, or nothing if the template refuses it."""
        try:
            schemas = self.fit_tools([wrapped(_SCHEMA)]) if tools else None
            return self.render(self.fit_messages(messages), schemas, prompt=prompt)
        except Fault:
            return ""

    def fit_messages(self, messages: Sequence[Message]) -> list[Message]:
        fitted = list(messages)
        for number, message in enumerate(messages):
            if message.calls and "tool_calls" not in self.template.source:
                problem = "the record has tool_calls, which the chat template would drop"
                raise Fault("dropped text", f"[{number}]", problem, "Pass a chat_template= that renders them")
            if message.calls:
                calls = list(map(self._fit_call, message.calls))
                fitted[number] = message._replace(calls=calls)
            elif message.role == "developer" and not self._shows_developer:
                fitted[number] = message._replace(role="system")
        return fitted

    @property
    def shows_tools(self) -> bool:
        return any(self._schemas_shown)

    def fit_tools(self, tools: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """Each schema bare or wrapped, as it came unless the template shows more of the other form."""
        shown_bare, shown_wrapped = self._schemas_shown
        fitted = list(tools)
        if shown_bare > shown_wrapped:
            fitted = [function_of(tool) for tool in tools]
        elif shown_wrapped > shown_bare:
            fitted = [wrapped(tool) if "name" in tool and function_of(tool) is tool else tool for tool in tools]
        return fitted

    def _fit_call(self, call: Call) -> Call:
        given, arguments = call["function"]["arguments"], arguments_of(call)
        if not isinstance(arguments, dict):
            return call
        form = self._call_form
        if form.takes_text and isinstance(given, str) and given.strip():
            return call
        if not form.takes_object:
            arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _as_dict(self, message: Message) -> dict[str, Any]:
        turn = {"role": message.role, "content": _in_parts(message.text) if self._wants_parts else message.text}
        if message.reasoning is not None:  # as transformers does, give it each name that templates know it by
            keys = ("reasoning_content", "thinking", *message.reasoning_keys)
            if self.template.keys.isdisjoint(keys):
                keys = (*keys, "reasoning")
            turn |= dict.fromkeys(keys, message.reasoning)
        if message.calls:
            turn["tool_calls"] = message.calls
            if not message.text and self._call_form.no_text != "":
                turn = _with_content(turn, self._call_form.no_text)
        return turn | message.extras if message.extras else turn  # type: ignore[operator]

    def _raw(self, turns: Sequence[Mapping[str, Any]], tools: Sequence[Any] | None = None) -> str:
        try:
            return self.template.render(turns, tools, self._variables, self._day)
        except Fault:
            return ""

    def _with_one_tool(self, tool: dict[str, Any]) -> str:
        """Some templates show tools only in a system message, and some refuse such a message."""
        chat = list(map(self._as_dict, [Message("system", RULES), Message("user", QUESTION)]))
        return max(self._raw(chat, [tool]), self._raw(chat[1:], [tool]), key=len)

    @cached_property
    def _wants_parts(self) -> bool:
        """Templates for images and text may show only content that comes as a list of parts."""

        def shown(in_parts: bool) -> int:
            texts = {"system": RULES, "user": QUESTION, "assistant": ANSWER}
            turns = [{"role": role, "content": _in_parts(text) if in_parts else text} for role, text in texts.items()]
            return sum(text in self._raw(chat) for chat in (turns, turns[1:]) for text in texts.values())

        return shown(True) > shown(False)

    @cached_property
    def _shows_developer(self) -> bool:
        return RULES in self._raw(list(map(self._as_dict, [Message("developer", RULES), Message("user", QUESTION)])))

    @cached_property
    def _schemas_shown(self) -> tuple[int, int]:
        """How many parts of a bare schema show, and of a wrapped one."""
        chat = list(map(self._as_dict, [Message("system", RULES), Message("user", QUESTION)]))

        def shown(schema: dict[str, Any]) -> int:
            renderings = [self._raw(chat, [schema]), self._raw(chat[1:], [schema])]
            return max(sum(part in text for part in (_NAME, _PURPOSE, _DETAIL)) for text in renderings)

        return shown(_SCHEMA), shown(wrapped(_SCHEMA))

    @cached_property
    def _call_form(self) -> _CallForm:
        question, answer = self._as_dict(Message("user", QUESTION)), self._as_dict(Message("assistant", ""))

        def shown(no_text: object, arguments: object) -> str:
            turn = answer if no_text == "" else _with_content(answer, no_text)
            text = self._raw([question, turn | {"tool_calls": [made_up_call(arguments)]}])
            return text if ARGUMENT in text else ""

        for no_text in ("", _ABSENT, None):
            as_object, as_text = shown(no_text, {_KEY: ARGUMENT}), shown(no_text, json.dumps({_KEY: ARGUMENT}))
            if as_text and (not as_object or repr({_KEY: ARGUMENT}) in as_object):  # Python's spelling is not JSON
                return _CallForm(no_text, takes_object=False)
            if as_object:
                return _CallForm(no_text, takes_text=as_text == as_object)
        return _CallForm()


def made_up_call(arguments: object) -> Call:
    return {"id": _ID, **wrapped({"name": _NAME, "arguments": arguments})}


def made_up_answer(calls: int) -> Message:
    """It ends on `ANSWER`, or on `ARGUMENT` if it has calls."""
    return Message("assistant", "" if calls else ANSWER, calls=[made_up_call({_KEY: ARGUMENT})] * calls)


def made_up_message(role: str, text: str) -> Message:
    return Message(role, text, extras={"name": _NAME, "tool_call_id": _ID} if role == "tool" else {})


def after_made_up_call(text: str) -> str:
    """What follows the last mention of the made-up call's id or name, where a record has its own."""
    return text.rpartition(_ID)[2].rpartition(_NAME)[2]


def _in_parts(text: str) -> Any:
    return [{"type": "text", "text": text}]


def _with_content(turn: dict[str, Any], content: object) -> dict[str, Any]:
    return {key: value for key, value in (turn | {"content": content}).items() if value is not _ABSENT}
