"""The messages of Anthropic, OpenAI's Responses, Gemini, Bedrock and ms-swift, in the form that templates take.

That is OpenAI's chat form: one message for each turn of the assistant, and one for each result of a tool. What is not
understood stays as it is, for `messages` to refuse.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from plait._input.messages.flags import is_switched_off, switches
from plait._input.messages.parts import UNREAD_PART, Content, as_call, as_result, without_nulls
from plait._input.messages.roles import ROLES, role_of, spelling_of

PARTS_REASONING = "plait: reasoning in parts"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", PARTS_REASONING)
_ITEM_KEYS = frozenset({"type", "id", "call_id", "name", "arguments", "summary", "content", "encrypted_content"})


class _Piece(NamedTuple):
    """A message, or a `fragment` of an assistant's turn, which goes with its neighbours: a call, or reasoning.

    A result that `names_its_call` may stand in any order among its neighbours.
    """

    turn: Any
    fragment: bool = False
    names_its_call: bool = False


class _Asked(NamedTuple):
    """A call that waits for its result."""

    place: int
    id: object
    name: object


def standard_turns(turns: Sequence[Any]) -> list[Any]:
    """Messages that are in that form already stay as they are."""
    pieces: list[_Piece] = []
    for turn in turns:
        for piece in _pieces(turn):
            if pieces and _is_one_turn(pieces[-1], piece):
                pieces[-1] = _Piece(_merged(pieces[-1], piece.turn), piece.fragment)
            else:
                pieces.append(piece)
    if not any(piece.fragment or piece.names_its_call for piece in pieces):
        return [piece.turn for piece in pieces]
    return [_finished(piece) for piece in _with_results_in_order(pieces)]


def _pieces(given: Any) -> list[_Piece]:
    if not isinstance(given, dict) or (len(given) == 2 and given.get("role") != "tool_call" and _has_text(given)):
        return [_Piece(given)]
    turn = without_nulls(given)
    if "parts" in turn and "content" not in turn:  # Gemini's, whose role is optional
        parts = turn.pop("parts")
        return _from_parts({"role": "user"} | turn, parts if isinstance(parts, list | tuple) else [parts])
    if "role" not in turn and "from" not in turn:
        return _from_pair(turn) or _from_item(turn) or [_Piece(given)]
    if spelling_of(turn) == "tool_call":  # ms-swift's
        call = turn.pop("content", None) or turn.pop("value", None)
        calls = call if isinstance(call, list) else [call]
        nulls = {key: None for key, value in given.items() if value is None}
        return [_Piece(nulls | turn | {"role": "assistant", "content": "", "tool_calls": calls}, fragment=True)]

    pieces = [_Piece(given)]
    content_key = "content" if "content" in turn else "value"
    if isinstance(turn.get(content_key), list | tuple) and role_of(turn) != "tool" and not _is_call_role(turn):
        pieces = _from_parts({key: given[key] for key in given if key != content_key}, turn[content_key])
    return [_on_its_channel(piece) if role_of(piece.turn) == "assistant" else piece for piece in pieces]


def _has_text(turn: dict[str, Any]) -> bool:
    return type(turn.get("content")) is str or type(turn.get("value")) is str


def _is_call_role(turn: dict[str, Any]) -> bool:
    return spelling_of(turn) == "function_call"


def _from_parts(turn: dict[str, Any], parts: Sequence[Any]) -> list[_Piece]:
    """Results come in a user's message, before whatever the user says."""
    content = Content.of(parts)
    own = turn | {"content": "".join(content.texts)} | content.keys
    if any(content.thoughts):
        own[PARTS_REASONING] = "".join(content.thoughts)
    if content.calls:
        own |= {"tool_calls": content.calls} if not own.get("tool_calls") else {UNREAD_PART: content.calls}
    if content.results and role_of(turn) == "assistant":
        return [_Piece(own | {UNREAD_PART: [{"type": "tool result"}]})]
    marks = {key: value for key, value in turn.items() if str(key).startswith("plait: ")}
    results = [_Piece(result | marks, names_its_call=True) for result in content.results]
    is_only_results = results and not (content.texts or content.thoughts or content.calls or content.keys)
    return results if is_only_results else [*results, _Piece(own)]


def _from_pair(turn: dict[str, Any]) -> list[_Piece]:
    """ms-swift's `{"human": question, "assistant": answer}`."""
    spoken = {ROLES[key]: text for key, text in turn.items() if key in ROLES}
    if "user" not in spoken or not spoken.keys() <= {"system", "user", "assistant"}:
        return []
    rest = {key: value for key, value in turn.items() if key not in ROLES}
    messages = [{"role": role, "content": spoken[role]} for role in ("system", "user", "assistant") if role in spoken]
    return [_Piece(message) for message in [*messages[:-1], rest | messages[-1]]]


def _from_item(item: dict[str, Any]) -> list[_Piece]:
    """The items of OpenAI's Responses that are no messages."""
    kind, rest = item.get("type"), {key: value for key, value in item.items() if key not in _ITEM_KEYS}
    turn = rest | {"role": "assistant", "content": ""}
    if kind == "function_call":
        call = as_call(item.get("call_id"), item.get("name"), item.get("arguments"))
        return [_Piece(turn | {"tool_calls": [call]}, fragment=True)]
    if kind == "function_call_output":
        output = rest.pop("output", None)
        return [_Piece(rest | as_result(item.get("call_id"), output, item.get("name")), names_its_call=True)]
    if kind == "reasoning" and isinstance(parts := item.get("content") or item.get("summary") or [], list | tuple):
        content = Content.of(parts)
        thought = "\n\n".join(content.thoughts + content.texts)
        return [_Piece(turn | content.keys | ({PARTS_REASONING: thought} if thought else {}), fragment=True)]
    return []


def _on_its_channel(piece: _Piece) -> _Piece:
    """In OpenAI's Harmony, an assistant's `channel` and `recipient` say whether a text is reasoning or a call."""
    given = piece.turn
    if given.get("refusal") and not given.get("content"):
        given = {key: value for key, value in given.items() if key != "refusal"} | {"content": given["refusal"]}
    channel, recipient, text = given.get("channel"), given.get("recipient"), given.get("content")
    if channel not in ("analysis", "commentary", "final") or not isinstance(text, str):
        return _Piece(given, fragment=given.get("phase") == "commentary")
    turn = {key: value for key, value in given.items() if key not in ("channel", "recipient", "content_type")}
    if isinstance(recipient, str) and recipient not in ("", "all", "user"):
        turn |= {"content": "", "tool_calls": [as_call(None, recipient.removeprefix("functions."), text)]}
    elif channel == "analysis":
        turn |= {"content": "", PARTS_REASONING: text}
    return _Piece(turn, fragment=channel != "final")


def _is_one_turn(one: _Piece, other: _Piece) -> bool:
    if not (one.fragment or other.fragment):
        return False
    turns = (one.turn, other.turn)
    are_texts = all(role_of(turn) == "assistant" and isinstance(_text_of(turn), str) for turn in turns)
    are_lists = are_texts and all(isinstance(turn.get("tool_calls") or [], list) for turn in turns)
    return are_lists and not any(map(_is_call_role, turns))


def _text_of(turn: dict[str, Any]) -> Any:
    return turn.get("content") or turn.get("value") or ""


def _merged(earlier: _Piece, later: dict[str, Any]) -> dict[str, Any]:
    first = earlier.turn
    turn = first | without_nulls(later)
    turn.pop("value", None)
    turn["content"] = "\n\n".join(filter(None, [_text_of(first), _text_of(later)]))
    for key in REASONING_KEYS:
        if first.get(key) and later.get(key):
            turn[key] = f"{first[key]}\n\n{later[key]}"
    if first.get("tool_calls") and later.get("tool_calls"):
        turn["tool_calls"] = [*first["tool_calls"], *later["tool_calls"]]
    # Reasoning follows the flags of its answer, and a call those of the call before it. Others must agree.
    follows = (not switches(first) and not _says_something(first)) or (earlier.fragment and not switches(later))
    if not follows and is_switched_off(first) != is_switched_off(later):
        turn = {key: value for key, value in turn.items() if key not in switches(turn)}
        turn["loss"] = [not is_switched_off(first), not is_switched_off(later)]
    return turn


def _says_something(turn: dict[str, Any]) -> bool:
    return bool(_text_of(turn) or turn.get("tool_calls"))


def _finished(piece: _Piece) -> Any:
    """Reasoning that leads to nothing was broken off."""
    is_broken_off = piece.fragment and not _says_something(piece.turn)
    return piece.turn | {"status": "incomplete"} if is_broken_off else piece.turn


def _with_results_in_order(pieces: list[_Piece]) -> list[_Piece]:
    """Most templates show no ids, so only its place says which call a result answers. Some ask for the tool's name."""
    calls: list[_Asked] = []
    keyed: list[tuple[int, float, _Piece]] = []
    run = 0
    for piece in pieces:
        if not piece.names_its_call:
            run += 1
            calls = _calls_of(piece.turn) if role_of(piece.turn) == "assistant" else calls
            keyed.append((run, -1, piece))
        elif call := _answered(calls, piece.turn):
            calls.remove(call)
            keyed.append((run, call.place, piece._replace(turn={"name": call.name} | piece.turn)))
        else:
            keyed.append((run, math.inf, piece))
    return [piece for *_, piece in sorted(keyed, key=lambda entry: entry[:2])]


def _calls_of(turn: dict[str, Any]) -> list[_Asked]:
    calls = turn["tool_calls"] if isinstance(turn.get("tool_calls"), list) else []
    known = (call for call in calls if isinstance(call, dict) and isinstance(call.get("function"), dict))
    return [_Asked(place, call.get("id"), call["function"].get("name")) for place, call in enumerate(known)]


def _answered(calls: list[_Asked], result: dict[str, Any]) -> _Asked | None:
    """By its id or, as Gemini has none, the first call of that name."""
    by_id = (call for call in calls if call.id and call.id == result.get("tool_call_id"))
    return next(by_id, None) or next((call for call in calls if call.name == result.get("name")), None)
