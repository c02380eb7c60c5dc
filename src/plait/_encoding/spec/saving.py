"""A spec as JSON: `spec.json`, and each tokenizer's definition under `tokenizers/`."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass
from inspect import signature
from itertools import chain
from pathlib import Path
from typing import Any, TypedDict, TypeVar

from plait._core.arguments import require_types
from plait._core.errors import SpecError, show
from plait._encoding.chat.options import templates_of
from plait._encoding.fields import Array, Chat, Group, Image, Masking, Take
from plait._encoding.fields.custom_checks import is_custom, is_users_own, options_of
from plait._encoding.fields.field import FIELD_CLASSES, BuiltInField, Field
from plait._encoding.fields.labels.positions import Answer, Positions
from plait._encoding.fields.labels.tags import Tags
from plait._encoding.fields.labels.value import Value
from plait._encoding.fields.streams.text import Text
from plait._encoding.fields.streams.tokens import Tokens
from plait._encoding.layouts import Packed
from plait._encoding.spec.custom_code import code_digest
from plait._encoding.text import exporting
from plait._encoding.text.slot import Chunks, Slot
from plait._encoding.text.tokenizer import SpecialTokens, Tokenizer, Traits
from plait._input.adapters import Adapter

VERSION = 2
"""Version 2 honours the `size` of a `Value` in `Tokens(aligned=)`. A spec without one is still saved as version 1."""
MODULE = "module of a user's field"
"""A fingerprint is taken without this, since one script is `__main__` in one process and has its name in another."""

T = TypeVar("T")
_BUILT_IN_TYPES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        Adapter,
        Answer,
        Array,
        Chat,
        Chunks,
        Group,
        Image,
        Masking,
        Packed,
        Positions,
        Slot,
        Tags,
        Take,
        Text,
        Tokens,
        Value,
    )
}
_MAIN_MODULES = ("__main__", "__mp_main__")


class _Options(TypedDict):
    keep: Sequence[str]
    new_tokens: int | None


def describe(declaration: Mapping[str, Any], without: Collection[str] = ()) -> tuple[dict[str, Any], list[Tokenizer]]:
    """Return the content of `spec.json`, and the tokenizers that it numbers. `without` names options to leave out."""
    tokenizers: list[Tokenizer] = []
    version = 1

    def as_json(value: Any, *, keeps_tuples: bool = False) -> Any:
        nonlocal version
        if isinstance(value, Tokens) and any(isinstance(each, Value) and each.size for each in value.aligned.values()):
            version = 2
        if isinstance(value, Tokenizer):
            if all(known.traits != value.traits for known in tokenizers):
                tokenizers.append(value)
            return {"tokenizer": [known.traits for known in tokenizers].index(value.traits)}
        if is_users_own(value):
            module = None if MODULE in without else type(value).__module__
            options = as_json(options_of(value), keeps_tuples=True)
            name = type(value).__qualname__
            code = {"code": code_digest(type(value))} if "<locals>" in name else {}  # a function may make many so named
            return {"Field": {"module": module, "class": name, **code, "options": options}}
        if is_dataclass(value):
            kind = _built_in_type(value)
            names = _non_default_options(value, kind, without)
            return {kind.__name__: {name: as_json(getattr(value, name)) for name in names}}
        if isinstance(value, Mapping):
            return {"mapping": {str(key): as_json(inner, keeps_tuples=keeps_tuples) for key, inner in value.items()}}
        if isinstance(value, list | tuple | range):
            items = [as_json(inner, keeps_tuples=keeps_tuples) for inner in value]
            return {"tuple": items} if keeps_tuples and isinstance(value, tuple) else items
        return value

    body = {key: as_json(declaration[key]) for key in ("fields", "main", "outputs", "keep", "adapter", "new_tokens")}
    traits = [plain_options(tokenizer, without) for tokenizer in tokenizers]
    return {"format": "plait spec", "version": version, **body, "tokenizers": traits}, tokenizers


def plain_options(value: Any, without: Collection[str] = ()) -> Any:
    """Return a declaration, or a field, as nested dicts to compare. A tokenizer stands there as its traits."""
    if isinstance(value, Tokenizer):
        return {name: getattr(value.traits, name) for name in _non_default_options(value.traits, Traits, without)}
    if is_users_own(value):
        identity = {"class": type(value).__qualname__, "its code": code_digest(type(value))}
        return identity | plain_options(options_of(value))
    if is_dataclass(value):
        kind = _built_in_type(value)
        names = _non_default_options(value, kind, without)
        options = {name: plain_options(getattr(value, name), without) for name in names}
        return {"type": kind.__name__, **options}
    if isinstance(value, Mapping):
        return {str(key): plain_options(inner, without) for key, inner in value.items()}
    return [plain_options(inner, without) for inner in value] if isinstance(value, list | tuple | range) else value


def save(declaration: Mapping[str, Any], directory: Path) -> None:
    description, tokenizers = describe(declaration)
    (directory / "tokenizers").mkdir(parents=True, exist_ok=True)
    for tokenizer in tokenizers:
        definition = tokenizer.definition
        _definition_path(directory, tokenizer.traits).write_text(definition, encoding="utf-8")
    (directory / "spec.json").write_text(json.dumps(description, indent=1) + "\n", encoding="utf-8")


def add_tokenizer(declaration: Mapping[str, Any], directory: Path) -> None:
    """Give the folder the spec's tokenizer in transformers' own files, if the spec has one and the folder has none."""
    _, tokenizers = describe(declaration)
    if len({each.traits.digest for each in tokenizers}) == 1 and not exporting.has_tokenizer(directory):
        exporting.export(tokenizers[0], directory, next(_own_chat_templates(declaration["fields"]), None))


def _own_chat_templates(declared: Mapping[str, Any]) -> Iterator[str]:
    """Yield the templates that chats have in place of their tokenizer's default."""
    for field in declared.values():
        if isinstance(field, Group):
            yield from _own_chat_templates(field.fields)
        elif is_custom(field) and isinstance(reads := field.reads(), Mapping):
            yield from _own_chat_templates(reads)
        elif isinstance(field, Chat) and field.chat_template:
            yield templates_of(field.tokenizer, field.chat_template)["default"].source


def load(directory: Path, build: Callable[[dict[str, Any]], T]) -> T:
    """Read a saved spec. `build` makes a spec of its arguments, and so shows whether they fit together."""
    path = directory / "spec.json"
    if not path.is_file():
        raise SpecError(f"{directory} holds no spec.json. Give a folder that spec.save_pretrained() wrote.")
    try:
        saved = json.loads(path.read_text(encoding="utf-8-sig"))
        if saved["version"] > VERSION:
            raise SpecError(
                f"{path} has format version {saved['version']}, and this plait reads {VERSION}. Upgrade plait."
            )
        if saved["version"] == 1:
            _remove_ignored_options(saved["fields"])
        traits = list(map(_traits, saved["tokenizers"]))
        tokenizers = [Tokenizer(entry, _definition_path(directory, entry).absolute()) for entry in traits]
        if lost := [each.source for each in tokenizers if not Path(each.source).is_file()]:
            raise SpecError(f"{lost[0]} is missing. Save the spec again, or copy it together with tokenizers/.")
        declaration = {
            key: _revived(saved[key], tokenizers) for key in ("fields", "main", "outputs", "adapter", "new_tokens")
        }
        declaration["keep"] = tuple(saved["keep"])
        require_types(_Options, {key: declaration[key] for key in _Options.__annotations__})
        if (adapter := declaration["adapter"]) is not None:
            require_types(adapter.built_in.adapt, adapter.options)
            signature(adapter.function(inference=False)).bind({})
        return build(declaration)
    except SpecError:
        raise
    except Exception as error:  # any part may be missing, or be of any type
        raise SpecError(f"{path} is damaged ({error!r}). Save the spec again.") from error


def _remove_ignored_options(saved: Any) -> None:
    """Take out of each `Value` in `Tokens(aligned=)` the options that had no effect there in version 1."""
    if isinstance(saved, list):
        for inner in saved:
            _remove_ignored_options(inner)
    elif isinstance(saved, dict):
        ((kind, content),) = saved.items()
        if kind == "Tokens":
            for value in content.get("aligned", {"mapping": {}})["mapping"].values():
                if isinstance(value, dict):
                    for option in ("size", "classes", "multi_label", "find_classes"):
                        value["Value"].pop(option, None)
        else:
            _remove_ignored_options(list(content.values()) if isinstance(content, dict) else content)


def _traits(entry: dict[str, Any]) -> Traits:
    require_types(Traits, entry)
    traits = Traits(**entry)
    ids = [traits.pad_id, traits.bos_id or 0, traits.eos_id or 0, traits.first_position, *traits.controls.values()]
    for name, segments in {"single": 1, "pair": 2, "target": 1}.items():
        require_types(SpecialTokens, traits.frames[name])
        around = SpecialTokens(**traits.frames[name])
        ids += chain(*around.ids, *around.types)
        sizes = [size for own in around.ids for size in (len(own), 1)][:-1]
        if len(around.ids) != segments + 1 or list(map(len, around.types)) != sizes:
            raise ValueError(f"the special tokens of a {name} do not fit together")
    if not 0 <= min(ids) <= max(ids) <= traits.size < 1 << 32:
        raise ValueError("an id is outside the vocabulary")
    return traits


def _non_default_options(value: Any, kind: type, without: Collection[str]) -> list[str]:
    """List the options that are not at their defaults. So a later release can add some and keep every fingerprint."""
    options = [option for option in fields(kind) if option.name not in without]
    return [each.name for each in options if each.default is MISSING or getattr(value, each.name) != each.default]


def _built_in_type(value: Any) -> type:
    """Return the built-in class of a declaration. A user's subclass of it can only have chosen its options."""
    return next(base for base in type(value).__mro__ if base in _BUILT_IN_TYPES.values())


def _revived(value: Any, tokenizers: list[Tokenizer]) -> Any:
    """Undo `describe`."""
    if isinstance(value, list):
        return [_revived(inner, tokenizers) for inner in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tokenizer":
        return tokenizers[content]
    if kind == "tuple":
        return tuple(_revived(content, tokenizers))
    if kind == "Field":
        own_class = _custom_class(content["module"], content["class"], content.get("code"))
        return _custom_field(own_class, _revived(content["options"], tokenizers))
    items = {key: _revived(inner, tokenizers) for key, inner in dict(content).items()}
    if kind == "mapping":
        return items
    require_types(_BUILT_IN_TYPES[kind], {name: item for name, item in items.items() if not _is_loose(name, item)})
    return _BUILT_IN_TYPES[kind](**items)


def _custom_class(module: str, name: str, code: str | None) -> type[Field]:
    """Find a user's class among those that the program has defined. A saved spec never causes an import."""
    namesakes = [kind for kind in FIELD_CLASSES if kind.__qualname__ == name and not issubclass(kind, BuiltInField)]
    latest = {kind.__module__: kind for kind in namesakes if code is None or code == code_digest(kind)}
    if module in latest:
        return latest[module]
    # A class in a script is `__main__`'s there, and its module's wherever the script is imported.
    found = [kind for own, kind in latest.items() if module in _MAIN_MODULES or own in _MAIN_MODULES]
    if len(found) != 1:
        origin = "the script that made it" if module in _MAIN_MODULES else f"the module {show(module)}"
        raise SpecError(
            f"The spec has a field of the class {show(name)}, from {origin}. plait imports no code by itself: import "
            f"or define that class first{', with the code that it had' if code else ''}."
        )
    return found[0]


def _custom_field(kind: type[Field], options: dict[str, Any]) -> Field:
    try:
        signature(kind).bind(**options)
    except TypeError as error:
        raise SpecError(
            f"The spec was saved when {kind.__name__} had the options {show(list(options))}, which it no longer takes: "
            f"{error}. Give a new option a default, or prepare the data again."
        ) from None
    return kind(**options)


def _is_loose(name: str, value: Any) -> bool:
    """Say whether a value works though its annotation forbids it, and may therefore have been saved."""
    return value is False or (name == "order" and isinstance(value, float))


def _definition_path(directory: Path, traits: Traits) -> Path:
    if not re.fullmatch("[0-9a-f]{32}", traits.digest):
        raise SpecError(f"{show(traits.digest)} is no digest of a tokenizer. Save the spec again.")
    return directory / "tokenizers" / f"{traits.digest}.json"
