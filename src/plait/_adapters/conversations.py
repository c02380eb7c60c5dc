"""Chats, prompts with completions, and preferences between two completions."""

from __future__ import annotations

from typing import Any

from plait._adapters.aliases import find, joined, refuse_misspelt
from plait._fields.rows import Adapted, Record, missing, paths_in

_MESSAGES = ("messages", "conversations", "conversation")
CHAT_COLUMNS = (*_MESSAGES, "prompt", "completion", "system")
PREFERENCE_COLUMNS = ("prompt", "chosen", "rejected", "system")


def adapt_chat(record: Record) -> Adapted:
    """To `messages`, unless the prompt and its completion are plain strings."""
    name, messages = find(record, _MESSAGES)
    if messages is None:
        name, messages = "prompt", _conversation(record.get("prompt"), record.get("completion"))
    if messages is None:
        refuse_misspelt(record, _MESSAGES, CHAT_COLUMNS)
    return Adapted({**record, "messages": _with_system(messages, record)}, {"messages": name}, record)


def adapt_context(record: Record, *, apart: bool = False) -> Record:
    """As `adapt_chat`, with a list of passages as one `context`. One that stays `apart` needs no marker in the chat."""
    adapted = adapt_chat(record)
    if apart and isinstance(adapted["messages"], list):
        adapted["messages"] = list(map(_without_marker, adapted["messages"]))
    adapted["context"] = joined(record.get("context"), "\n\n")
    if "context" not in record:
        refuse_misspelt(record, ("context",), CHAT_COLUMNS)
    return adapted


def adapt_preference(record: Record) -> Record:
    """To the members `chosen` and `rejected`, each with `messages` or with a plain `completion` of the `prompt`."""
    prompt = record.get("prompt")
    columns = {"prompt": prompt, "tools": record.get("tools")}
    names: dict[str, str] = {}
    for side in ("chosen", "rejected"):
        if (completion := record.get(side)) is not None:
            messages = _with_system(_conversation(prompt, completion), record)
            if messages is None and prompt is None:
                raise missing("prompt", paths_in(record))
            columns[side] = [{"completion": completion} if messages is None else {"messages": messages}]
            names |= {f"{side}.completion": side, f"{side}.prompt": "prompt"}
    return Adapted(columns, names, record)


def _conversation(prompt: Any, completion: Any) -> list[Any] | None:
    """None if neither is a list of messages. The prompt's turns get weight 0, so only the completion is supervised."""
    if isinstance(completion, dict):
        completion = [completion]
    if not isinstance(prompt, list) and not isinstance(completion, list):
        return None
    if not isinstance(completion, list):
        completion = [] if completion is None else [{"role": "assistant", "content": completion}]
    if len(completion) > 1 and _role(completion[0]) in ("system", "user", "human"):  # it repeats the prompt
        prompt, completion = completion[:-1], completion[-1:]
    elif not isinstance(prompt, list):
        prompt = [{"role": "user", "content": prompt}]
    return [*({**turn, "weight": 0} if isinstance(turn, dict) else turn for turn in prompt), *completion]


def _with_system(messages: Any, record: Record) -> Any:
    if record.get("system") and isinstance(messages, list) and messages and _role(messages[0]) != "system":
        return [{"role": "system", "content": record["system"]}, *messages]
    return messages


def _without_marker(turn: Any) -> Any:
    if _role(turn) not in ("user", "human"):
        return turn
    return {key: text.replace("{context}", "", 1) if isinstance(text, str) else text for key, text in turn.items()}


def _role(turn: Any) -> Any:
    return (turn.get("role") or turn.get("from")) if isinstance(turn, dict) else None
