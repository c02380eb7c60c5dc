"""A private, frozen copy of the user's tokenizer."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import xxhash

from plait._core.errors import SpecError, show
from plait._core.ragged import Array
from plait._encoding.text.remembering import key_of, recall, remember

TokenizerLike: TypeAlias = Any
"""A hub name, a folder or a transformers tokenizer."""

# These models number their positions from the pad id plus one.
_ROBERTA_FAMILY = ("Roberta", "XLMRoberta", "Camembert", "MPNet", "Longformer")

OWN_SETTINGS = "plait"
"""Among the settings of a tokenizer that plait wrote: what the class of the original one told."""


@dataclass(frozen=True)
class Frame:
    """The special tokens around a text's segments: one list before each segment, and one after the last.

    `types` alternates likewise between the type ids of those tokens and the one type id of a segment.
    """

    ids: Sequence[Sequence[int]]
    types: Sequence[Sequence[int]]

    @cached_property
    def arrays(self) -> list[Array]:
        return [np.array(ids, np.uint32) for ids in self.ids]

    @cached_property
    def size(self) -> int:
        return sum(map(len, self.ids))

    @property
    def has_plain_types(self) -> bool:
        """Whether the type ids are zeros and then ones, with the step just before the second segment."""
        return all(kind == (place > 2) for place, kinds in enumerate(self.types) for kind in kinds)


BARE = {1: Frame([[], []], [[], [0], []]), 2: Frame([[], [], []], [[], [0], [], [1], []])}


@dataclass(frozen=True)
class Traits:
    """What plait needs to know of a tokenizer without running it. `digest` is that of its `tokenizers` definition."""

    digest: str
    size: int
    pad_id: int
    bos_id: int | None
    eos_id: int | None
    controls: Mapping[str, int]
    frames: Mapping[str, Any]
    takes_types: bool
    padding_side: str
    first_position: int
    max_length: int | None
    chat_template: str | Mapping[str, str] | None
    named_tokens: Mapping[str, str]
    truncation_side: str = "right"
    lacks_target_language: bool = False


@dataclass(eq=False)
class Tokenizer:
    """`source` is the `tokenizers` definition, or the file that holds it until it is first needed."""

    traits: Traits
    source: str | Path = field(repr=False)

    @classmethod
    def of(cls, tokenizer: TokenizerLike) -> Tokenizer:
        if isinstance(tokenizer, Tokenizer):
            return tokenizer
        return _named(os.fspath(tokenizer)) if isinstance(tokenizer, str | os.PathLike) else _capture(tokenizer)

    def __repr__(self) -> str:
        return f"<tokenizer of {self.traits.size:,} tokens>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.traits, self.definition)

    @property
    def definition(self) -> str:
        if isinstance(self.source, Path):
            try:
                text = self.source.read_text(encoding="utf-8", errors="replace")
            except OSError as error:
                raise SpecError(f"{self.source} cannot be read ({error.strerror}). Save the spec again.") from error
            if digest_of(text) != self.traits.digest:
                raise SpecError(f"{self.source} has changed since it was saved. Save the spec again.")
            self.source = text
        return self.source

    @cached_property
    def frames(self) -> dict[str, Frame]:
        """For a "single" text, a "pair" and a seq2seq "target"."""
        return {name: Frame(**frame) for name, frame in self.traits.frames.items()}

    @property
    def dtype(self) -> Any:
        return np.uint16 if self.traits.size <= 1 << 16 else np.uint32


def _named(name: str) -> Tokenizer:
    key = key_of(name)
    if found := key and recall(key):
        return Tokenizer(Traits(**found[0]), found[1])
    tokenizer = _capture(_load(name))
    if key and key == key_of(name):  # or it has changed meanwhile
        remember(key, asdict(tokenizer.traits), tokenizer.definition)
    return tokenizer


def _load(name: str) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise SpecError(f"The tokenizer {name!r} did not load. Give a hub name or a folder. ({cause})") from error


def _capture(tokenizer: Any) -> Tokenizer:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise SpecError(
            f"A tokenizer is a hub name, a folder or a fast transformers tokenizer, not {show(tokenizer)}. "
            "Load it with AutoTokenizer.from_pretrained(name, use_fast=True)."
        )
    definition, size, (single, pair), added, unknown = _dissect(tokenizer.backend_tokenizer.to_str())
    own = tokenizer.init_kwargs.get(OWN_SETTINGS, {})
    target = Frame(**own["target"]) if "target" in own else single
    has_source_language, has_target_language = (bool(getattr(tokenizer, key, None)) for key in ("src_lang", "tgt_lang"))
    if has_target_language:  # translation models mark the target's language
        encoding = copy.deepcopy(tokenizer)(text_target="a").encodings[0]
        target = _frame_of(encoding)

    # A word or a mark that was borrowed as the pad token is still ordinary text.
    named = set(tokenizer.all_special_tokens)
    controls = {text: id for text, id, special in added if (special or text in named) and len(text) > 1}
    controls.pop(unknown, None)  # ordinary text gives that token too
    pad_id = next(
        id for id in (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id, 0) if id is not None
    )
    is_roberta = type(tokenizer).__name__.startswith(_ROBERTA_FAMILY)
    traits = Traits(
        digest=digest_of(definition),
        size=size,
        pad_id=pad_id,
        bos_id=tokenizer.bos_token_id,
        eos_id=tokenizer.eos_token_id,
        controls=dict(sorted(controls.items())),
        frames={"single": asdict(single), "pair": asdict(pair), "target": asdict(target)},
        takes_types="token_type_ids" in tokenizer.model_input_names,
        padding_side=tokenizer.padding_side,
        first_position=pad_id + 1 if is_roberta else own.get("first_position", 0),
        max_length=int(tokenizer.model_max_length) if tokenizer.model_max_length < 1e9 else None,
        chat_template=copy.copy(tokenizer.chat_template),
        named_tokens={name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
        truncation_side=tokenizer.truncation_side,
        lacks_target_language=own.get("lacks_target_language", has_source_language and not has_target_language),
    )
    return Tokenizer(traits, definition)


class _Dissected(NamedTuple):
    """`added` has each added token's text, id and whether it is special. `unknown` is "" if no text is unknown."""

    definition: str
    size: int
    frames: tuple[Frame, Frame]
    added: tuple[tuple[str, int, bool], ...]
    unknown: str


@lru_cache(maxsize=8)
def _dissect(serialized: str) -> _Dissected:
    import tokenizers

    parts = json.loads(serialized) | {"truncation": None, "padding": None}  # the user's last call left these behind
    backend = tokenizers.Tokenizer.from_str(json.dumps(parts))
    _require_words(backend)
    frames = _frame_of(backend.encode("a")), _frame_of(backend.encode("a", "a"))
    vocabulary = parts["model"]["vocab"]
    last = max(vocabulary.values()) if isinstance(vocabulary, dict) else len(vocabulary) - 1
    size = 1 + max([last, *(token["id"] for token in parts["added_tokens"])])
    added = tuple((token["content"], token["id"], token["special"]) for token in parts["added_tokens"])
    model = parts["model"]
    unknown = model.get("unk_token") if model.get("unk_id") is None else vocabulary[model["unk_id"]][0]
    definition = json.dumps(parts | {"post_processor": None}, ensure_ascii=False)
    return _Dissected(definition, size, frames, added, "" if unknown is None or _is_byte_level(parts) else unknown)


def _require_words(backend: Any) -> None:
    """transformers makes up such a vocabulary for a model's folder that has none, and then all texts are alike."""
    special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    tokens = map(backend.id_to_token, range(backend.get_vocab_size()))
    if not any(token and token not in special and any(map(str.isalnum, token)) for token in tokens):
        raise SpecError(
            "The tokenizer knows no word, only special tokens. It may come from a model's folder that has no "
            "tokenizer's files. Give the tokenizer that the model was trained with."
        )


def steps_of(component: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """A normalizer or a pre-tokenizer of a definition, as a flat list."""
    if component is None:
        return []
    if component["type"] == "Sequence":
        return [step for inner in component[key] for step in steps_of(inner, key)]
    return [component]


def _is_byte_level(parts: dict[str, Any]) -> bool:
    kinds = [step["type"] for step in steps_of(parts["pre_tokenizer"], "pretokenizers")]
    return bool(parts["model"].get("byte_fallback")) or "ByteLevel" in kinds


def _frame_of(encoding: Any) -> Frame:
    ids: list[list[int]] = [[]]
    types: list[list[int]] = [[]]
    for id, kind, segment in zip(encoding.ids, encoding.type_ids, encoding.sequence_ids, strict=True):
        if segment is None:
            ids[-1].append(id)
            types[-1].append(kind)
        elif segment == len(ids) - 1:
            ids.append([])
            types += [[kind], []]
    return Frame(ids, types)


def digest_of(definition: str) -> str:
    return xxhash.xxh3_128_hexdigest(definition.encode())
