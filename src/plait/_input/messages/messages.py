"""A conversation as a list of `Message`s, which is the one form that the rest of plait knows."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from plait._core.errors import Fault, not_among, show
from plait._input.messages.blocks import IMAGES, TEXT_TYPES, UNREAD_BLOCK, Content, kind_of
from plait._input.messages.images import NEXT_PART, JoinedParts
from plait._input.messages.metadata import ROLES, WEIGHTS, spelling_of, switches
from plait._input.messages.nulls import without_added_nulls
from plait._input.messages.providers import BLOCK_REASONING, REASONING_KEYS, standard_turns
from plait._input.messages.schemas import Tool
from plait._input.messages.tools import Call, answered_call, from_json_text, read_calls

IN_PROMPT = "plait: in the prompt"
"""An adapter sets this key on the messages that come before a completion."""

# Data in Hermes's format has its calls and results inside the messages' texts, after these tags.
INLINE_CALL = "<tool_call>"
INLINE_RESULT = "<tool_response>"

_VIDEO_OR_AUDIO = ("video", "video_url", "input_video", "audio", "audio_url", "input_audio")
_MEDIA_TYPES = ("image", "image_url", "input_image", "input_audio", "input_file")
_THOUGHT_BEFORE_A_CALL = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


class Message(NamedTuple):
    """One turn of a conversation.

    Attributes:
        extras: The message's other keys, such as `name`, which only a template may know.
        reasoning_keys: The keys under which the file has the reasoning.
        switched_off, switched_on: Whether a flag such as `"loss": false` says not to learn the message, or to learn it.
        in_prompt: Whether the message comes before a record's completion, and so is not learnt.
        images: Its images, in order. Its text has `IMAGE` in the place of each.
        in_parts: Whether a template gets it as a list of parts. Its text has `NEXT_PART` between them.
    """

    role: str
    text: str
    reasoning: str | None = None
    calls: Sequence[Call] = ()
    extras: Mapping[str, Any] = {}
    reasoning_keys: Sequence[str] = ()
    switched_off: bool = False
    in_prompt: bool = False
    switched_on: bool = False
    images: Sequence[Any] = ()
    in_parts: bool = False

    @property
    def joined(self) -> str:
        """Its text, with nothing between the parts."""
        return self.text.replace(NEXT_PART, "")

    @property
    def is_split(self) -> bool:
        """Whether its text is in several parts, or has an image."""
        return bool(self.images) or (self.in_parts and NEXT_PART in self.text)

    @property
    def is_learnt(self) -> bool:
        return self.role == "assistant" and not (self.switched_off or self.in_prompt)

    @property
    def is_instruction(self) -> bool:
        return self.role in ("system", "developer")


def read_messages(conversation: object, field: str, tools: Sequence[Tool] | None, *, keep_parts: bool) -> list[Message]:
    """Read a list of `role`/`content` or `from`/`value` objects, or of a provider's own messages.

    `keep_parts` is for a processor, whose template may write a list of texts otherwise than their joined text.
    """
    if isinstance(conversation, str) and conversation.lstrip().startswith("["):  # as a table's cell holds it
        conversation = from_json_text(conversation, field)
    if not isinstance(conversation, list | tuple) or not conversation:
        problem = f"a conversation is a list of messages, not {show(conversation)}"
        raise Fault("wrong type", field, problem, "Write [{'role': 'user', 'content': ...}, ...]")
    turns = [
        from_json_text(turn, f"{field}[{number}]") if isinstance(turn, str) and turn.lstrip().startswith("{") else turn
        for number, turn in enumerate(conversation)
    ]
    turns = without_added_nulls(standard_turns(turns), tools, field)
    return [_message(turn, f"{field}[{number}]", keep_parts) for number, turn in enumerate(turns)]


def with_results_in_order(messages: list[Message]) -> list[Message]:
    """Sort each run of tool results into the order of their calls, since most templates show no ids.

    A column's images go by the record's own order, so they must be in the messages by now.
    """
    if not any(len(message.calls) > 1 for message in messages):
        return messages
    ordered: list[Message] = []
    calls: list[Call] = []
    for role, run in groupby(messages, lambda message: message.role):
        own = list(run)
        if role == "assistant":
            calls = [call for message in own for call in message.calls]
        ordered += _in_order_of(calls, own) if role == "tool" else own
    return ordered


def _in_order_of(calls: list[Call], results: list[Message]) -> list[Message]:
    """Sort the results, and remove their calls from `calls`. Leave them as they are unless each names its call."""
    numbers, waiting = [], list(range(len(calls)))
    for result in results:
        if (call := answered_call(calls, result.extras)) is None:
            return results
        numbers.append(waiting.pop(calls.index(call)))
        calls.remove(call)
    return [result for _, result in sorted(zip(numbers, results, strict=True))]


def _message(turn: Any, field: str, keep_parts: bool) -> Message:
    spelling = _known_role(turn, field)
    role = ROLES[spelling]
    # Columnar formats give every message each key that any message has.
    rest = {key: value for key, value in turn.items() if value is not None and key not in ("role", "from")}
    content = rest.pop("content") if "content" in rest else rest.pop("value", None)
    if type(content) is str and not rest and spelling != "function_call":
        return Message(role, content)

    if role == "tool":
        content = _result(content, rest)
    if UNREAD_BLOCK in rest:
        raise _unread_part(kind_of(rest[UNREAD_BLOCK][0]), field)
    images = rest.pop(IMAGES, ())
    calls = _pop_calls(rest, field)
    if spelling == "function_call":
        if isinstance(content, str) and (thought := _THOUGHT_BEFORE_A_CALL.match(content)):  # as LLaMA-Factory has it
            rest["reasoning_content"] = thought[1].strip()
            content = content[thought.end() :]
        calls = [*read_calls(content, field), *calls]
        content = ""
    if calls and role != "assistant":
        problem = f"only the assistant calls tools, and this is a {role} message"
        raise Fault("wrong type", field, problem, "Correct its role")
    keys = [key for key in REASONING_KEYS if key in rest and key != BLOCK_REASONING]
    reasoning = _pop_reasoning(rest, field)
    if content is None and (calls or reasoning is not None):
        content = ""
    flags = switches(rest)
    in_prompt = bool(rest.pop(IN_PROMPT, False))
    extras = {key: value for key, value in rest.items() if key not in flags}
    # Files give every message the weight 1, so a weight does not ask for a message to be learnt.
    is_on = any(on for flag, on in flags.items() if flag not in (*WEIGHTS, "label"))
    is_off = not all(flags.values())
    text = _text(content, field)
    message = Message(role, text, reasoning, calls, extras, keys, is_off, in_prompt, is_on and not is_off, images)
    if keep_parts and isinstance(content, JoinedParts) and NEXT_PART not in content:
        return message._replace(text=NEXT_PART.join(content.parts), in_parts=True)
    return message


def _unread_part(kind: object, field: str) -> Fault:
    if kind in _VIDEO_OR_AUDIO:
        problem = f"it has a part of the type {show(kind)}, and plait reads no video or audio"
        return Fault("unread part", field, problem, "Give a video's frames as images, or skip it with on_error='skip'")
    problem = f"it has a part that is no text, image, reasoning, call or result: {show(kind)}"
    return Fault("unread part", field, problem, "Turn it into text with map=, or skip it with on_error='skip'")


def _known_role(turn: object, field: str) -> str:
    """Return the role as the message spells it. Refuse a message without a known role."""
    if isinstance(turn, dict) and not (turn.get("role") or turn.get("from")) and turn.get("type"):
        problem = f"it has no role, and an item of the type {show(turn['type'])} is not read"
        raise Fault("wrong type", field, problem, "Turn it into a message with map=")
    if not isinstance(turn, dict) or not ("role" in turn or "from" in turn):
        problem = f"a message is an object with a role, not {show(turn)}"
        raise Fault("wrong type", field, problem, "Give it 'role' and 'content', or 'from' and 'value'")
    spelling = spelling_of(turn)
    if spelling not in ROLES:
        raise not_among("unknown role", field, f"the role {show(spelling)} is unknown", spelling, ROLES)
    return spelling


def _pop_reasoning(rest: dict[str, Any], field: str) -> str | None:
    """Remove the reasoning from the message's keys in `rest`, and return it."""
    thoughts = [_text(rest.pop(key), f"{field}.{key}") for key in REASONING_KEYS if key in rest]
    if len({thought.strip() for thought in thoughts} - {""}) > 1:
        raise Fault("two reasonings", field, "it has two different reasonings", "Remove one with map=")
    return next(filter(None, thoughts), "") if thoughts else None


def _pop_calls(rest: dict[str, Any], field: str) -> list[Call]:
    """Remove the tool calls from the message's keys in `rest`, and return them."""
    calls = read_calls(rest.pop("tool_calls", None), field)
    older = read_calls(rest.pop("function_call", None), field)
    return calls + [call for call in older if call["function"] not in (other["function"] for other in calls)]


def _result(result: Any, rest: dict[str, Any]) -> Any:
    """Return a tool's result as text. It may be any JSON value, or blocks, whose other keys are added to `rest`."""
    is_list = isinstance(result, list | tuple)
    if is_list and result and all(map(_is_block, result)):
        content = Content.of(result)
        rest |= content.keys
        return content.text
    is_data = is_list or isinstance(result, dict | int | float)
    return json.dumps(result, ensure_ascii=False, default=str) if is_data else result


def _is_block(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    return item.get("type") in (*TEXT_TYPES, *_MEDIA_TYPES) or [key for key in item if item[key]] == ["text"]


def _text(value: object, field: str) -> str:
    if not isinstance(value, str):
        problem = f"a message's content is text, not {show(value)}"
        raise Fault("wrong type", field, problem, "Give it a string under 'content' or 'value'")
    return str(value)
