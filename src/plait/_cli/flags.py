"""From the flags that follow a file to a recipe's options, by the options' types."""

from __future__ import annotations

import json
import typing
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

from plait._core.arguments import require_one_of
from plait._core.errors import SpecError, show
from plait._input.reading import display_name


def texts_by_flag(flags: Sequence[str], switches: Collection[str]) -> dict[str, list[str | None]]:
    """What follows each use of a flag. `--no-escape` stands for `--escape false`, if that is one of the `switches`."""
    found: dict[str, list[str | None]] = {}
    words = list(flags)
    while words:
        word = words.pop(0)
        if not word.startswith("--"):
            cure = "Give one input, join a list with commas, and quote a pattern such as 'data/*.jsonl'"
            raise SpecError(f"{show(display_name(word))} is no flag. {cure}.")
        flag, equals, text = word.partition("=")
        flag = flag.replace("_", "-")
        if not equals and flag.startswith("--no-") and (switch := f"--{flag.removeprefix('--no-')}") in switches:
            flag, equals, text = switch, "=", "false"
        value = text if equals else words.pop(0) if words and not words[0].startswith("--") else None
        found.setdefault(flag, []).append(value)
    return found


def parsed(flag: str, texts: Sequence[str | None], hint: Any) -> Any:
    """A switch, a number, JSON, a list with commas, a mapping with `=`, or text. A list's flag may be repeated."""
    members = typing.get_args(hint) if "Union" in type(hint).__name__ else (hint,)
    kinds = {typing.get_origin(member) or member: typing.get_args(member) for member in members}
    if bool in kinds:
        word = (texts[-1] or "true").lower()
        require_one_of(flag, word, ("true", "false", *kinds.get(Literal, ())))
        return {"true": True, "false": False}.get(word, word)
    given = [text for text in texts if text is not None]
    if len(given) < len(texts):
        raise SpecError(f"{flag} needs a value.")
    if given[-1] == "None" and type(None) in kinds:
        return None
    if Sequence not in kinds:
        return _single(flag, given[-1], kinds)
    if len(given) == 1 and "," not in given[0] and not given[0].startswith('["') and (str in kinds or int in kinds):
        return _single(flag, given[0], kinds)
    items = [item for text in given for item in _items(flag, text)]
    if kinds[Sequence] in ((int,), (int | None,)):
        allows_none = kinds[Sequence] != (int,)
        return [None if item == "None" and allows_none else _whole_number(flag, item) for item in items]
    if Mapping in kinds and items and all("=" in item for item in items):
        return dict(item.split("=", 1) for item in items)
    return items


def _single(flag: str, text: str, kinds: Collection[Any]) -> Any:
    if Mapping in kinds:
        return _json(flag, text, '{"enable_thinking": false}')
    if float in kinds:
        try:
            return float(text)
        except ValueError:
            raise SpecError(f"{flag} takes a number, such as 0.15, not {show(text)}.") from None
    return _whole_number(flag, text) if int in kinds and str not in kinds else text


def _items(flag: str, text: str) -> list[str]:
    """JSON serves for items that hold commas."""
    if text.startswith('["'):
        return list(map(str, _json(flag, text, '["no, never", "yes"]')))
    return text.split(",") if text else []


def _json(flag: str, text: str, example: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise SpecError(f"{flag} takes JSON, such as '{example}', not {show(text)}.") from None


def _whole_number(flag: str, text: str) -> int:
    if not text.strip().isdecimal():
        raise SpecError(f"{flag} takes a whole number, not {show(text)}.")
    return int(text)
