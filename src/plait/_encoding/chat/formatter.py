"""Hands a chat to a template in the shapes that the template takes: `Message`s and tools go in, and text comes out.

Templates disagree on those shapes, so each question is settled once, by rendering a probe chat. A record is changed
only where the template would otherwise fail or lose text.
"""

from __future__ import annotations

import datetime
import json
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from plait._core.errors import Fault, show
from plait._core.strings import common_start
from plait._encoding.chat.template import ChatTemplate
from plait._input.messages.images import IMAGE, NEXT_PART, parts_of
from plait._input.messages.messages import Message
from plait._input.messages.schemas import Path, parameter_paths
from plait._input.messages.tools import Call, arguments_of, function_of, wrapped

# The texts of probe chats. They are digits, which no template changes.
SYSTEM, QUESTION, ANSWER, THOUGHT, ARGUMENT, RESULT, FOLLOW_UP, _PURPOSE, _DETAIL = (f"91827364{n}" for n in range(9))
_TOOL_NAME, _PARAMETER, _CALL_ID = "probe", "place", "abcdefghi"
_SCHEMA = {
    "name": _TOOL_NAME,
    "description": _PURPOSE,
    "parameters": {
        "type": "object",
        "properties": {_PARAMETER: {"type": "string", "description": _DETAIL}},
        "required": [_PARAMETER],
    },
}
_OTHER_NAME = "5829173640"
_ABSENT = object()


class _CallFormat(NamedTuple):
    """How a template takes tool calls.

    Attributes:
        empty_content: The `content` of a message that has calls and no text: "", None, or `_ABSENT` for no such key.
        takes_dict, takes_json: Whether a call's arguments may be a dict, and whether they may be JSON text.
    """

    empty_content: object = ""
    takes_dict: bool = True
    takes_json: bool = True


class ChatFormatter:
    """A template with its variables and its date, and what probe chats show about the shapes that it takes.

    For example, a template that writes `'"arguments": ' + call.function.arguments` fails on a dict. So `fit_messages`
    turns the arguments {"town": "Oslo"} into the text '{"town": "Oslo"}'.
    """

    def __init__(self, template: ChatTemplate, variables: Mapping[str, Any], day: datetime.date | None) -> None:
        self.template, self._variables, self._day = template, variables, day
        self.dropped_from_schema = lru_cache(maxsize=4096)(self._dropped_from_schema)
        self._takes_parts = lru_cache(self._shows_parts)
        self.before_image = lru_cache(self._before_image)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] | None,
        *,
        prompt: bool = False,
        mark_generation: bool = False,
    ) -> str:
        """Render messages and tools that have been through `fit_messages` and `fit_tools`."""
        dicts = [self._as_dict(message) for message in messages]
        return self.template.render(
            dicts, tools, self._variables, self._day, prompt=prompt, mark_generation=mark_generation
        )

    def probe(self, messages: Sequence[Message], *, tools: bool = False, prompt: bool = False) -> str:
        """Render a probe chat, with the probe tool if `tools`. Return "" if the template refuses the chat."""
        try:
            schemas = self.fit_tools([wrapped(_SCHEMA)]) if tools else None
            return self.render(self.fit_messages(messages), schemas, prompt=prompt)
        except Fault:
            return ""

    def fit_messages(self, messages: Sequence[Message]) -> list[Message]:
        """Give calls' arguments the template's format, and do without "developer" or parts if it lacks those."""
        fitted = list(messages)
        for index, message in enumerate(messages):
            if message.calls and not self._has_calls:
                problem = "the record has tool_calls, which the chat template would drop"
                raise Fault("dropped text", f"[{index}]", problem, "Pass a chat_template= that renders them")
            if message.calls:
                fitted[index] = message._replace(calls=list(map(self._fit_call, message.calls)))
            elif message.role == "developer" and not self._shows_developer:
                fitted[index] = message._replace(role="system")
            if message.in_parts and not message.images and not self._takes_parts(fitted[index].role, message.is_split):
                fitted[index] = fitted[index]._replace(text=message.joined, in_parts=False)
        return fitted

    def fit_tools(self, tools: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """Add or remove the {"type": "function", "function": ...} around each schema, if more of it then shows."""
        shown_bare, shown_wrapped = self._schema_texts_shown
        if shown_bare > shown_wrapped:
            return [function_of(tool) for tool in tools]
        if shown_wrapped > shown_bare:
            return [wrapped(tool) if "name" in tool and function_of(tool) is tool else tool for tool in tools]
        return list(tools)

    @property
    def shows_tools(self) -> bool:
        return any(self._schema_texts_shown)

    def _dropped_from_schema(self, tool_json: str) -> str | None:
        """Describe the first thing that the template leaves out of a tool's schema, or return None.

        Each parameter is renamed in turn, to see whether the output loses its name. A search would not do, since a
        name such as "type" is in every output.
        """

        def render(tool: dict[str, Any]) -> str:
            return max(self._probe_tool(tool), key=len)

        tool = json.loads(tool_json)
        output = render(tool)
        if not output:
            return None
        for path in parameter_paths(tool):
            name, after_renaming = path[-1], render(_renamed(tool, path))
            if after_renaming and name and _count_mentions(name, after_renaming) >= _count_mentions(name, output):
                return f"the parameter {show(name)}"
        function = function_of(tool)
        if function.get("description"):
            function["description"] = _OTHER_NAME
            if _OTHER_NAME not in render(tool):
                return "the description"
        return None

    def _before_image(self, image_token: str) -> str:
        """Return what the template writes for an image before its token, such as "<|vision_start|>"."""
        with_image = self.probe([Message("user", IMAGE + QUESTION, images=[None])]).partition(image_token)[0]
        without = self.probe([Message("user", QUESTION)]).partition(QUESTION)[0]
        return with_image.removeprefix(common_start([with_image, without]))

    def _fit_call(self, call: Call) -> Call:
        given, arguments = call["function"]["arguments"], arguments_of(call)
        if not isinstance(arguments, dict):
            return call
        if self._call_format.takes_json and isinstance(given, str) and given.strip():
            return call
        if not self._call_format.takes_dict:
            arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _as_dict(self, message: Message) -> dict[str, Any]:
        content = _as_blocks(message.text) if self._wants_blocks else message.text
        if message.images or message.in_parts:
            parts = parts_of(message.text)
            content = [{"type": "image"} if part == IMAGE else {"type": "text", "text": part} for part in parts]
        result = {"role": message.role, "content": content}
        if message.reasoning is not None:  # as transformers does, give it each name that templates know it by
            keys = ("reasoning_content", "thinking", *message.reasoning_keys)
            if self.template.keys.isdisjoint(keys):
                keys = (*keys, "reasoning")
            result |= dict.fromkeys(keys, message.reasoning)
        if message.calls:
            result["tool_calls"] = message.calls
            if not message.text:
                result = _with_empty_content(result, self._call_format.empty_content)
        if message.extras:
            result.update(message.extras)
        return result

    def _shows_parts(self, role: str, several: bool) -> bool:
        """Whether this role's `content` may be a list, which some templates refuse, cut short or print as it is."""
        text = FOLLOW_UP + NEXT_PART + RESULT if several else RESULT
        question, own = Message("user", QUESTION), probe_message(role, text)._replace(in_parts=True)
        before = {"assistant": [question], "tool": [question, *self.fit_messages([probe_answer(self._has_calls)])]}
        chat = [own, question] if own.is_instruction else [*before.get(role, ()), own]
        output = self._probe_dicts(list(map(self._as_dict, chat)))
        return all(part in output for part in parts_of(text)) and f"'text': '{RESULT}'" not in output.replace('"', "'")

    @property
    def _has_calls(self) -> bool:
        return "tool_calls" in self.template.source

    def _probe_tool(self, tool: dict[str, Any]) -> list[str]:
        """Render one tool with a system message and without, since some templates need one and some refuse one."""
        chat = [self._as_dict(Message("system", SYSTEM)), self._as_dict(Message("user", QUESTION))]
        return [self._probe_dicts(chat, [tool]), self._probe_dicts(chat[1:], [tool])]

    def _probe_dicts(self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Any] | None = None) -> str:
        try:
            return self.template.render(messages, tools, self._variables, self._day)
        except Fault:
            return ""

    @cached_property
    def _wants_blocks(self) -> bool:
        """Whether `content` must be a list of blocks, as in some templates for images and text."""
        texts = {"system": SYSTEM, "user": QUESTION, "assistant": ANSWER}

        def count_shown(as_blocks: bool) -> int:
            chat = [{"role": role, "content": _as_blocks(text) if as_blocks else text} for role, text in texts.items()]
            outputs = [self._probe_dicts(chat), self._probe_dicts(chat[1:])]
            return sum(text in output for output in outputs for text in texts.values())

        return count_shown(as_blocks=True) > count_shown(as_blocks=False)

    @cached_property
    def _shows_developer(self) -> bool:
        chat = [self._as_dict(Message("developer", SYSTEM)), self._as_dict(Message("user", QUESTION))]
        return SYSTEM in self._probe_dicts(chat)

    @cached_property
    def _schema_texts_shown(self) -> tuple[int, int]:
        """How many of the probe tool's three texts the template shows of a bare schema, and of a wrapped schema."""

        def count_shown(schema: dict[str, Any]) -> int:
            texts = (_TOOL_NAME, _PURPOSE, _DETAIL)
            return max(sum(text in output for text in texts) for output in self._probe_tool(schema))

        return count_shown(_SCHEMA), count_shown(wrapped(_SCHEMA))

    @cached_property
    def _call_format(self) -> _CallFormat:
        question, answer = self._as_dict(Message("user", QUESTION)), self._as_dict(Message("assistant", ""))
        arguments = {_PARAMETER: ARGUMENT}

        def render(empty_content: object, given: object) -> str:
            calling = _with_empty_content(answer, empty_content) | {"tool_calls": [_probe_call(given)]}
            output = self._probe_dicts([question, calling])
            return output if ARGUMENT in output else ""

        for empty_content in ("", _ABSENT, None):
            from_dict, from_json = render(empty_content, arguments), render(empty_content, json.dumps(arguments))
            if from_json and (not from_dict or repr(arguments) in from_dict):  # Python's spelling is not JSON
                return _CallFormat(empty_content, takes_dict=False)
            if from_dict:
                return _CallFormat(empty_content, takes_json=from_json == from_dict)
        return _CallFormat()


def probe_answer(calls: int) -> Message:
    """Return an assistant's message whose last text is `ANSWER`, or `ARGUMENT` if it has any calls."""
    return Message("assistant", "" if calls else ANSWER, calls=[_probe_call({_PARAMETER: ARGUMENT})] * calls)


def probe_message(role: str, text: str) -> Message:
    return Message(role, text, extras={"name": _TOOL_NAME, "tool_call_id": _CALL_ID} if role == "tool" else {})


def after_probe_call(text: str) -> str:
    """Return what follows the last mention of the probe call's id or name, in which a real chat would differ."""
    return text.rpartition(_CALL_ID)[2].rpartition(_TOOL_NAME)[2]


def _probe_call(arguments: object) -> Call:
    return {"id": _CALL_ID, **wrapped({"name": _TOOL_NAME, "arguments": arguments})}


def _as_blocks(text: str) -> Any:
    return [{"type": "text", "text": text}]


def _with_empty_content(message: dict[str, Any], empty_content: object) -> dict[str, Any]:
    if empty_content is _ABSENT:
        return {key: value for key, value in message.items() if key != "content"}
    return message | {"content": None} if empty_content is None else message


def _renamed(value: Any, path: Path) -> Any:
    """Return a copy of a schema in which the last key of the path has another name."""
    step, *rest = path
    if not rest:
        return {_OTHER_NAME if key == step else key: inner for key, inner in value.items()}
    copy = value.copy()
    copy[step] = _renamed(value[step], tuple(rest))
    return copy


def _count_mentions(name: str, text: str) -> int:
    spellings = {name, json.dumps(name)[1:-1], json.dumps(name, ensure_ascii=False)[1:-1]}
    return sum(map(text.replace(_OTHER_NAME, "").count, spellings))
