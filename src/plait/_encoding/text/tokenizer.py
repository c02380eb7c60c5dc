"""A frozen copy of the user's tokenizer: a name, a folder or a transformers tokenizer goes in, a `Tokenizer` comes out.

The copy is plain data. So it can be hashed, saved and sent to workers, and no later change to the original reaches it.
"""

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
from plait._encoding.text.tokenizer_cache import cache_key, read_cached, write_cached

TokenizerLike: TypeAlias = Any
"""A hub name, a folder or a transformers tokenizer."""

# These models number their positions from the pad id plus one.
_ROBERTA_FAMILY = ("Roberta", "XLMRoberta", "Camembert", "MPNet", "Longformer")

PLAIT_SETTINGS = "plait"
"""The key in an exported `tokenizer_config.json` for what only the original tokenizer's class knew."""

BPE_OPTIONS = ("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")
"""A BPE model that has none of these does nothing but merge."""


@dataclass(frozen=True)
class SpecialTokens:
    """The special tokens that a tokenizer adds around a text or a pair, and the token type ids.

    BERT's pair, `[CLS] A [SEP] B [SEP]`, has

        ids    [[101],      [102],      [102]]      before A, between A and B, and after B
        types  [[0],   [0], [0],   [1], [1]]        the same, with the one type id of A and of B in between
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
        return all(type_id == int(index > 2) for index, entry in enumerate(self.types) for type_id in entry)


NO_SPECIAL_TOKENS = SpecialTokens([[], []], [[], [0], []])
NO_SPECIAL_TOKENS_IN_PAIR = SpecialTokens([[], [], []], [[], [0], [], [1], []])


@dataclass(frozen=True)
class Traits:
    """What plait needs to know about a tokenizer without running it. Saved specs hold these fields by name.

    Attributes:
        digest: The hash of the tokenizer's definition.
        size: The highest id, plus one.
        controls: The id of each control token: a special token that ordinary text must not produce, such as `</s>`.
        frames: The `SpecialTokens` of a "single" text, of a "pair" and of a seq2seq "target", each as a dict.
        takes_types: Whether the model takes `token_type_ids`.
        first_position: The position id of a row's first token.
        named_tokens: The tokens that have a role, such as {"eos_token": "</s>"}.
        lacks_target_language: Whether this is a translation tokenizer whose `tgt_lang` is not set.
        processor: The `ProcessorTraits` of the processor that it came with, as a dict.
    """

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
    processor: Mapping[str, Any] | None = None


@dataclass(eq=False)
class Tokenizer:
    """A tokenizer as data. Its *definition* is the text of its `tokenizer.json`, without the post-processor.

    `source` is the definition, or the file that holds it until it is first needed.
    """

    traits: Traits
    source: str | Path = field(repr=False)

    @classmethod
    def of(cls, tokenizer: TokenizerLike) -> Tokenizer:
        if isinstance(tokenizer, Tokenizer):
            return tokenizer
        return (
            _from_name(os.fspath(tokenizer))
            if isinstance(tokenizer, str | os.PathLike)
            else _from_transformers(tokenizer)
        )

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
    def special_tokens(self) -> dict[str, SpecialTokens]:
        """The special tokens of a "single" text, of a "pair" and of a seq2seq "target"."""
        return {name: SpecialTokens(**special_tokens) for name, special_tokens in self.traits.frames.items()}

    # These three are public, for a recipe that a user has copied.

    @property
    def max_length(self) -> int | None:
        return self.traits.max_length

    @property
    def pad_id(self) -> int:
        return self.traits.pad_id

    @property
    def special_ids(self) -> tuple[list[int], list[int]]:
        """The ids that it puts before a single text, and those that it puts after."""
        before, after = self.special_tokens["single"].ids
        return list(before), list(after)

    @property
    def dtype(self) -> Any:
        return np.uint16 if self.traits.size <= 1 << 16 else np.uint32


def _from_name(name: str) -> Tokenizer:
    """Load a tokenizer by its name or folder, from plait's cache if it is there."""
    key = cache_key(name)
    if key and (cached := read_cached(key)):
        fields, definition = cached
        return Tokenizer(Traits(**fields), definition)
    tokenizer = _from_transformers(_load(name))
    if key and key == cache_key(name):  # its files may have changed while it loaded
        write_cached(key, asdict(tokenizer.traits), tokenizer.definition)
    return tokenizer


def _load(name: str) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise SpecError(f"The tokenizer {name!r} did not load. Give a hub name or a folder. ({cause})") from error


def _from_transformers(tokenizer: Any) -> Tokenizer:
    """Copy a transformers tokenizer."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise SpecError(
            f"A tokenizer is a hub name, a folder or a fast transformers tokenizer, not {show(tokenizer)}. "
            "Load it with AutoTokenizer.from_pretrained(name, use_fast=True)."
        )
    definition, size, (single, pair), added, unknown = _parse(tokenizer.backend_tokenizer.to_str())
    saved = tokenizer.init_kwargs.get(PLAIT_SETTINGS, {})
    target = SpecialTokens(**saved["target"]) if "target" in saved else single
    has_source_language, has_target_language = (bool(getattr(tokenizer, key, None)) for key in ("src_lang", "tgt_lang"))
    if has_target_language:  # translation models mark the target's language
        encoding = copy.deepcopy(tokenizer)(text_target="a").encodings[0]
        target = _special_tokens_of(encoding)

    # A single character, such as a "!" that serves as the pad token, is still ordinary text.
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
        first_position=pad_id + 1 if is_roberta else saved.get("first_position", 0),
        max_length=int(tokenizer.model_max_length) if tokenizer.model_max_length < 1e9 else None,
        chat_template=copy.copy(tokenizer.chat_template),
        named_tokens={name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
        truncation_side=tokenizer.truncation_side,
        lacks_target_language=saved.get("lacks_target_language", has_source_language and not has_target_language),
    )
    return Tokenizer(traits, definition)


class _ParsedTokenizer(NamedTuple):
    """What a `tokenizer.json` says. `added` has each added token's text, its id and whether it is special.

    `unknown` is the unknown token, or "" if no text can produce that token.
    """

    definition: str
    size: int
    single_and_pair: tuple[SpecialTokens, SpecialTokens]
    added: tuple[tuple[str, int, bool], ...]
    unknown: str


@lru_cache(maxsize=8)
def _parse(serialized: str) -> _ParsedTokenizer:
    import tokenizers

    config = json.loads(serialized) | {"truncation": None, "padding": None}  # the user's last call left these behind
    backend = tokenizers.Tokenizer.from_str(json.dumps(config))
    _require_words(backend)
    single_and_pair = _special_tokens_of(backend.encode("a")), _special_tokens_of(backend.encode("a", "a"))
    vocabulary = config["model"]["vocab"]
    last = max(vocabulary.values()) if isinstance(vocabulary, dict) else len(vocabulary) - 1
    size = 1 + max([last, *(token["id"] for token in config["added_tokens"])])
    added = tuple((token["content"], token["id"], token["special"]) for token in config["added_tokens"])
    model = config["model"]
    unknown = model.get("unk_token") if model.get("unk_id") is None else vocabulary[model["unk_id"]][0]
    is_byte_level = any(step["type"] == "ByteLevel" for step in pre_tokenizers_of(config))
    if unknown is None or is_byte_level or model.get("byte_fallback"):
        unknown = ""
    definition = json.dumps(config | {"post_processor": None}, ensure_ascii=False)
    return _ParsedTokenizer(definition, size, single_and_pair, added, unknown)


def _require_words(backend: Any) -> None:
    """Refuse a vocabulary without words, which transformers makes up for a folder that has no tokenizer's files."""
    special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    tokens = map(backend.id_to_token, range(backend.get_vocab_size()))
    if not any(token and token not in special and any(map(str.isalnum, token)) for token in tokens):
        raise SpecError(
            "The tokenizer knows no word, only special tokens. It may come from a model's folder that has no "
            "tokenizer's files. Give the tokenizer that the model was trained with."
        )


def normalizers_of(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the normalizers of a parsed `tokenizer.json` as a flat list."""
    return _flattened(config["normalizer"], "normalizers")


def pre_tokenizers_of(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the pre-tokenizers of a parsed `tokenizer.json` as a flat list."""
    return _flattened(config["pre_tokenizer"], "pretokenizers")


def _flattened(component: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if component is None:
        return []
    if component["type"] == "Sequence":
        return [step for inner in component[key] for step in _flattened(inner, key)]
    return [component]


def _special_tokens_of(encoding: Any) -> SpecialTokens:
    """Read the special tokens and the type ids off the `Encoding` of a text or a pair."""
    ids: list[list[int]] = [[]]
    types: list[list[int]] = [[]]
    for id, type_id, segment in zip(encoding.ids, encoding.type_ids, encoding.sequence_ids, strict=True):
        if segment is None:
            ids[-1].append(id)
            types[-1].append(type_id)
        elif segment == len(ids) - 1:  # the segment's first token
            ids.append([])
            types += [[type_id], []]
    return SpecialTokens(ids, types)


def digest_of(definition: str) -> str:
    return xxhash.xxh3_128_hexdigest(definition.encode())
