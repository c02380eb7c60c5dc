"""A spec as JSON: `spec.json`, and each tokenizer's definition under `tokenizers/`."""

from __future__ import annotations

import json
import re
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass
from inspect import signature
from itertools import chain
from pathlib import Path
from typing import Any, TypedDict, TypeVar

from plait._core.arguments import require_types
from plait._core.errors import SpecError, show
from plait._encoding.chat.options import templates_of
from plait._encoding.fields import Chat, Group, Masking, Take
from plait._encoding.fields.node import FIELD_TYPES
from plait._encoding.layouts import Packed
from plait._encoding.text import exporting
from plait._encoding.text.slot import Chunks, Slot
from plait._encoding.text.tokenizer import Frame, Tokenizer, Traits
from plait._input.adapters import Adapter

VERSION = 1
T = TypeVar("T")
_OPTION_TYPES: dict[str, Any] = {kind.__name__: kind for kind in (Adapter, Chunks, Masking, Packed, Slot, Take)}
_TYPES = ChainMap(_OPTION_TYPES, FIELD_TYPES)


class _Options(TypedDict):
    keep: Sequence[str]
    new_tokens: int | None


def as_json(state: Mapping[str, Any], without: Collection[str] = ()) -> dict[str, Any]:
    """`without` names options to leave out."""
    return _described(state, without)[0]


def plain_options(value: Any, without: Collection[str] = ()) -> Any:
    """A spec's state, or a field, as nested dicts to compare. A tokenizer stands there as its traits."""
    if isinstance(value, Tokenizer):
        return {name: getattr(value.traits, name) for name in _chosen(value.traits, Traits, without)}
    if is_dataclass(value):
        kind = _saved_type(value)
        options = {name: plain_options(getattr(value, name), without) for name in _chosen(value, kind, without)}
        return {"type": kind.__name__, **options}
    if isinstance(value, Mapping):
        return {str(key): plain_options(inner, without) for key, inner in value.items()}
    return [plain_options(inner, without) for inner in value] if isinstance(value, list | tuple | range) else value


def tokenizers_in(state: Mapping[str, Any]) -> list[Tokenizer]:
    return _described(state)[1]


def save(state: Mapping[str, Any], directory: Path) -> None:
    description, tokenizers = _described(state)
    (directory / "tokenizers").mkdir(parents=True, exist_ok=True)
    for tokenizer in tokenizers:
        definition = tokenizer.definition
        _definition_path(directory, tokenizer.traits).write_text(definition, encoding="utf-8")
    (directory / "spec.json").write_text(json.dumps(description, indent=1) + "\n", encoding="utf-8")


def add_tokenizer(state: Mapping[str, Any], directory: Path) -> None:
    """Give the folder the spec's tokenizer in transformers' own files, if the spec has one and the folder has none."""
    tokenizers = tokenizers_in(state)
    if len({each.traits.digest for each in tokenizers}) == 1 and not exporting.has_tokenizer(directory):
        exporting.export(tokenizers[0], directory, next(_own_chat_templates(state["fields"]), None))


def _own_chat_templates(declared: Mapping[str, Any]) -> Iterator[str]:
    """Those that chats have in place of their tokenizer's default."""
    for field in declared.values():
        if isinstance(field, Group):
            yield from _own_chat_templates(field.fields)
        elif isinstance(field, Chat) and field.chat_template:
            yield templates_of(field.tokenizer, field.chat_template)["default"].source


def load(directory: Path, build: Callable[[dict[str, Any]], T]) -> T:
    """`build` makes a spec of the state, and so shows whether its parts fit together."""
    path = directory / "spec.json"
    if not path.is_file():
        raise SpecError(f"{directory} holds no spec.json. Give a folder that spec.save_pretrained() wrote.")
    try:
        saved = json.loads(path.read_text(encoding="utf-8-sig"))
        if saved["version"] > VERSION:
            raise SpecError(
                f"{path} has format version {saved['version']}, and this plait reads {VERSION}. Upgrade plait."
            )
        traits = list(map(_traits, saved["tokenizers"]))
        tokenizers = [Tokenizer(entry, _definition_path(directory, entry).absolute()) for entry in traits]
        if lost := [each.source for each in tokenizers if not Path(each.source).is_file()]:
            raise SpecError(f"{lost[0]} is missing. Save the spec again, or copy it together with tokenizers/.")
        state = {
            key: _revived(saved[key], tokenizers) for key in ("fields", "main", "outputs", "adapter", "new_tokens")
        }
        state["keep"] = tuple(saved["keep"])
        require_types(_Options, {key: state[key] for key in _Options.__annotations__})
        if (adapter := state["adapter"]) is not None:
            require_types(adapter.built_in.record, adapter.options)
            signature(adapter.function(inference=False)).bind({})
        return build(state)
    except SpecError:
        raise
    except Exception as error:  # any part may be missing, or be of any type
        raise SpecError(f"{path} is damaged ({error!r}). Save the spec again.") from error


def _traits(entry: dict[str, Any]) -> Traits:
    require_types(Traits, entry)
    traits = Traits(**entry)
    ids = [traits.pad_id, traits.bos_id or 0, traits.eos_id or 0, traits.first_position, *traits.controls.values()]
    for name, segments in {"single": 1, "pair": 2, "target": 1}.items():
        require_types(Frame, traits.frames[name])
        frame = Frame(**traits.frames[name])
        ids += chain(*frame.ids, *frame.types)
        sizes = [size for own in frame.ids for size in (len(own), 1)][:-1]
        if len(frame.ids) != segments + 1 or list(map(len, frame.types)) != sizes:
            raise ValueError(f"the special tokens of a {name} do not fit together")
    if not 0 <= min(ids) <= max(ids) <= traits.size < 1 << 32:
        raise ValueError("an id is outside the vocabulary")
    return traits


def _described(state: Mapping[str, Any], without: Collection[str] = ()) -> tuple[dict[str, Any], list[Tokenizer]]:
    tokenizers: list[Tokenizer] = []

    def describe(value: Any) -> Any:
        if isinstance(value, Tokenizer):
            if all(known.traits != value.traits for known in tokenizers):
                tokenizers.append(value)
            return {"tokenizer": [known.traits for known in tokenizers].index(value.traits)}
        if is_dataclass(value):
            kind = _saved_type(value)
            return {kind.__name__: {name: describe(getattr(value, name)) for name in _chosen(value, kind, without)}}
        if isinstance(value, Mapping):
            return {"mapping": {str(key): describe(inner) for key, inner in value.items()}}
        return [describe(inner) for inner in value] if isinstance(value, list | tuple | range) else value

    body = {key: describe(state[key]) for key in ("fields", "main", "outputs", "keep", "adapter", "new_tokens")}
    traits = [
        {name: getattr(each.traits, name) for name in _chosen(each.traits, Traits, without)} for each in tokenizers
    ]
    return {"format": "plait spec", "version": VERSION, **body, "tokenizers": traits}, tokenizers


def _chosen(value: Any, kind: type, without: Collection[str]) -> list[str]:
    """Options at their defaults are left out, so that a later release can add some and keep every fingerprint."""
    options = [option for option in fields(kind) if option.name not in without]
    return [each.name for each in options if each.default is MISSING or getattr(value, each.name) != each.default]


def _saved_type(value: Any) -> type:
    return next(base for base in type(value).__mro__ if base in _TYPES.values())  # a user's subclass is code


def _revived(value: Any, tokenizers: list[Tokenizer]) -> Any:
    if isinstance(value, list):
        return [_revived(inner, tokenizers) for inner in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tokenizer":
        return tokenizers[content]
    items = {key: _revived(inner, tokenizers) for key, inner in dict(content).items()}
    if kind == "mapping":
        return items
    require_types(_TYPES[kind], {name: item for name, item in items.items() if not _is_loose(name, item)})
    return _TYPES[kind](**items)


def _is_loose(name: str, value: Any) -> bool:
    """What works though its annotation does not say so, and may therefore have been saved."""
    return value is False or (name == "order" and isinstance(value, float))


def _definition_path(directory: Path, traits: Traits) -> Path:
    if not re.fullmatch("[0-9a-f]{32}", traits.digest):
        raise SpecError(f"{show(traits.digest)} is no digest of a tokenizer. Save the spec again.")
    return directory / "tokenizers" / f"{traits.digest}.json"
