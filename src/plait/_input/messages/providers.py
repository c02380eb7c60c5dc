"""The messages of Anthropic, OpenAI's Responses, Gemini, Bedrock and ms-swift, in the form that templates take.

That is OpenAI's chat form: one message for each turn of the assistant, and one for each result of a tool. What is not
understood stays as it is, for `messages` to refuse.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from plait._input.messages.blocks import IMAGES, UNREAD_BLOCK, Content, as_call, as_result, without_nulls
from plait._input.messages.metadata import ROLES, is_switched_off, role_of, spelling_of, switches
from plait._input.messages.tools import Call, answered_call

BLOCK_REASONING = "plait: reasoning in blocks"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", BLOCK_REASONING)
_ITEM_KEYS = frozenset({"type", "id", "call_id", "name", "arguments", "summary", "content", "encrypted_content"})


class _Entry(NamedTuple):
    """A message on its way to OpenAI's form.

    Attributes:
        fragment: Whether it is only a call or reasoning, which forms one assistant's turn with its neighbours.
        names_its_call: Whether it is a tool's result that says which call it answers.
    """

    turn: Any
    fragment: bool = False
    names_its_call: bool = False


def standard_turns(turns: Sequence[Any]) -> list[Any]:
    """Return the messages in OpenAI's chat form. Those that are in that form already stay as they are."""
    entries: list[_Entry] = []
    for turn in turns:
        for entry in _entries_of(turn):
            if entries and _is_one_turn(entries[-1], entry):
                entries[-1] = _Entry(_merged(entries[-1], entry.turn), entry.fragment)
            else:
                entries.append(entry)
    if not any(entry.fragment or entry.names_its_call for entry in entries):
        return [entry.turn for entry in entries]
    return [_marked_if_broken_off(entry) for entry in _with_results_named(entries)]


def _entries_of(given: Any) -> list[_Entry]:
    """Convert one of the file's messages, which may hold several turns or only a fragment of one."""
    if not isinstance(given, dict) or (len(given) == 2 and given.get("role") != "tool_call" and _has_text(given)):
        return [_Entry(given)]
    turn = without_nulls(given)
    if "parts" in turn and "content" not in turn:  # Gemini's, whose role is optional
        blocks = turn.pop("parts")
        return _from_blocks({"role": "user"} | turn, blocks if isinstance(blocks, list | tuple) else [blocks])
    if "role" not in turn and "from" not in turn:
        return _from_pair(turn) or _from_item(turn) or [_Entry(given)]
    if spelling_of(turn) == "tool_call":  # ms-swift's
        call = turn.pop("content", None) or turn.pop("value", None)
        calls = call if isinstance(call, list) else [call]
        nulls = {key: None for key, value in given.items() if value is None}
        return [_Entry(nulls | turn | {"role": "assistant", "content": "", "tool_calls": calls}, fragment=True)]

    entries = [_Entry(given)]
    content_key = "content" if "content" in turn else "value"
    if isinstance(turn.get(content_key), list | tuple) and role_of(turn) != "tool" and not _is_call_role(turn):
        entries = _from_blocks({key: given[key] for key in given if key != content_key}, turn[content_key])
    return [_by_channel(entry) if role_of(entry.turn) == "assistant" else entry for entry in entries]


def _has_text(turn: dict[str, Any]) -> bool:
    return type(turn.get("content")) is str or type(turn.get("value")) is str


def _is_call_role(turn: dict[str, Any]) -> bool:
    return spelling_of(turn) == "function_call"


def _from_blocks(turn: dict[str, Any], blocks: Sequence[Any]) -> list[_Entry]:
    """Convert a message whose content is blocks. Each tool result becomes a message, before what the user says."""
    content = Content.of(blocks)
    own = turn | {"content": content.text} | content.keys
    if any(content.thoughts):
        own[BLOCK_REASONING] = "".join(content.thoughts)
    if content.calls:
        own |= {"tool_calls": content.calls} if not own.get("tool_calls") else {UNREAD_BLOCK: content.calls}
    if content.results and role_of(turn) == "assistant":
        return [_Entry(own | {UNREAD_BLOCK: [{"type": "tool result"}]})]
    marks = {key: value for key, value in turn.items() if str(key).startswith("plait: ")}
    results = [_Entry(result | marks, names_its_call=True) for result in content.results]
    if results and not (content.texts or content.thoughts or content.calls or content.keys):
        return results
    return [*results, _Entry(own)]


def _from_pair(turn: dict[str, Any]) -> list[_Entry]:
    """Convert ms-swift's `{"human": question, "assistant": answer}`. Anything else gives an empty list."""
    spoken = {ROLES[key]: text for key, text in turn.items() if key in ROLES}
    if "user" not in spoken or not spoken.keys() <= {"system", "user", "assistant"}:
        return []
    rest = {key: value for key, value in turn.items() if key not in ROLES}
    messages = [{"role": role, "content": spoken[role]} for role in ("system", "user", "assistant") if role in spoken]
    return [_Entry(message) for message in [*messages[:-1], rest | messages[-1]]]


def _from_item(item: dict[str, Any]) -> list[_Entry]:
    """Convert a call, a result or reasoning of OpenAI's Responses. Anything else gives an empty list."""
    kind = item.get("type")
    rest = {key: value for key, value in item.items() if key not in _ITEM_KEYS}
    turn = rest | {"role": "assistant", "content": ""}
    if kind == "function_call":
        call = as_call(item.get("call_id"), item.get("name"), item.get("arguments"))
        return [_Entry(turn | {"tool_calls": [call]}, fragment=True)]
    if kind == "function_call_output":
        output = rest.pop("output", None)
        return [_Entry(rest | as_result(item.get("call_id"), output, item.get("name")), names_its_call=True)]
    if kind == "reasoning" and isinstance(blocks := item.get("content") or item.get("summary") or [], list | tuple):
        content = Content.of(blocks)
        thought = "\n\n".join(content.thoughts + content.texts)
        return [_Entry(turn | content.keys | ({BLOCK_REASONING: thought} if thought else {}), fragment=True)]
    return []


def _by_channel(entry: _Entry) -> _Entry:
    """Convert an assistant's text to reasoning or a call, if its `channel` and `recipient` say so, as in Harmony."""
    given = entry.turn
    if given.get("refusal") and not given.get("content"):
        given = {key: value for key, value in given.items() if key != "refusal"} | {"content": given["refusal"]}
    channel, recipient, text = given.get("channel"), given.get("recipient"), given.get("content")
    if channel not in ("analysis", "commentary", "final") or not isinstance(text, str):
        return _Entry(given, fragment=given.get("phase") == "commentary")
    turn = {key: value for key, value in given.items() if key not in ("channel", "recipient", "content_type")}
    if isinstance(recipient, str) and recipient not in ("", "all", "user"):
        turn |= {"content": "", "tool_calls": [as_call(None, recipient.removeprefix("functions."), text)]}
    elif channel == "analysis":
        turn |= {"content": "", BLOCK_REASONING: text}
    return _Entry(turn, fragment=channel != "final")


def _is_one_turn(one: _Entry, other: _Entry) -> bool:
    """Tell whether two neighbours belong to the same turn of the assistant."""
    if not (one.fragment or other.fragment):
        return False
    turns = (one.turn, other.turn)
    are_texts = all(role_of(turn) == "assistant" and isinstance(_text_of(turn), str) for turn in turns)
    are_lists = are_texts and all(isinstance(turn.get("tool_calls") or [], list) for turn in turns)
    return are_lists and not any(map(_is_call_role, turns))


def _text_of(turn: dict[str, Any]) -> Any:
    return turn.get("content") or turn.get("value") or ""


def _merged(earlier: _Entry, later: dict[str, Any]) -> dict[str, Any]:
    """Join the texts, the reasoning and the calls of two neighbours into one message."""
    first = earlier.turn
    turn = first | without_nulls(later)
    turn.pop("value", None)
    turn["content"] = "\n\n".join(filter(None, [_text_of(first), _text_of(later)]))
    for key in REASONING_KEYS:
        if first.get(key) and later.get(key):
            turn[key] = f"{first[key]}\n\n{later[key]}"
    for key in ("tool_calls", IMAGES):
        if first.get(key) and later.get(key):
            turn[key] = [*first[key], *later[key]]
    # Reasoning without flags takes those of its answer, and a call those of the call before it. Otherwise flags that
    # disagree become a list, which is refused as unclear.
    follows = (not switches(first) and not _says_something(first)) or (earlier.fragment and not switches(later))
    if not follows and is_switched_off(first) != is_switched_off(later):
        turn = {key: value for key, value in turn.items() if key not in switches(turn)}
        turn["loss"] = [not is_switched_off(first), not is_switched_off(later)]
    return turn


def _says_something(turn: dict[str, Any]) -> bool:
    return bool(_text_of(turn) or turn.get("tool_calls"))


def _marked_if_broken_off(entry: _Entry) -> Any:
    """Return the message, marked as incomplete if it is reasoning that leads to no answer and no call."""
    is_broken_off = entry.fragment and not _says_something(entry.turn)
    return entry.turn | {"status": "incomplete"} if is_broken_off else entry.turn


def _with_results_named(entries: list[_Entry]) -> Iterator[_Entry]:
    """Give each tool result the name of its tool, since some templates ask for that."""
    calls: list[Call] = []
    for entry in entries:
        if role_of(entry.turn) == "assistant":
            calls = _calls_of(entry.turn)
        if entry.names_its_call and (call := answered_call(calls, entry.turn)):
            calls.remove(call)
            yield entry._replace(turn={"name": call["function"].get("name")} | entry.turn)
        else:
            yield entry


def _calls_of(turn: dict[str, Any]) -> list[Call]:
    calls = turn["tool_calls"] if isinstance(turn.get("tool_calls"), list) else []
    return [call for call in calls if isinstance(call, dict) and isinstance(call.get("function"), dict)]
