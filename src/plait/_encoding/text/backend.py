"""Runs the `tokenizers` library: ids, offsets, and control tokens that a record cannot name."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from plait._core.ragged import Array, Ragged
from plait._encoding.text.gaps import Gaps
from plait._encoding.text.offsets import CharacterCounts, EncodedOffsets, Offsets
from plait._encoding.text.portions import LONG, count_in_portions, ids_in_portions, offsets_in_portions
from plait._encoding.text.tokenizer import Tokenizer

HOLE = "\ufdd0"
"""Stands in a text where ids go that are not its own. Unicode keeps this code point for a program's inner use."""

_BATCH_CHARACTERS = 1 << 20  # an encoding takes about 100 bytes a token
_WORTH_COUNTING = 64  # texts: fewer would not repay reading the vocabulary
_ALIASES = 0xF0000  # a private plane of Unicode
_BPE_OPTIONS = ("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")
_WHOLE_WORD_OPTIONS = ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")


class Backend:
    """Encodes texts without special tokens. `HOLE` is one token, and counts as a control token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        import tokenizers

        self._definition = tokenizer.definition
        self._plain: Any = tokenizers.Tokenizer.from_str(self._definition)
        # Where a vocabulary has gaps, the library would hand out an id that is taken.
        gaps = [f"\ufdd3{n}\ufdd3" for n in range(tokenizer.traits.size - self._plain.get_vocab_size())]
        self._plain.add_special_tokens([*gaps, HOLE])
        self.hole_id: int = self._plain.encode(HOLE).ids[0]
        controls = {**tokenizer.traits.controls, HOLE: self.hole_id}
        self.is_control = np.zeros(max(self.hole_id, tokenizer.traits.size) + 1, np.bool_)
        self.is_control[list(controls.values())] = True
        self.control_pattern = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))))
        self.aliases = {text: chr(_ALIASES + number) + text[1:] for number, text in enumerate(controls)}

    def encode(self, texts: list[str], *, fast: bool = False) -> Ragged:
        if max(map(len, texts), default=0) > LONG:
            short = self.encode([text if len(text) <= LONG else "" for text in texts], fast=fast)
            return _with_long(short, {n: ids_in_portions(self._plain, self.gaps, texts[n]) for n in _long(texts)})
        if fast and texts:
            return self._fast.encode(texts)
        return Ragged.from_lists(
            encoding.ids
            for batch in _batches(texts)
            for encoding in self._plain.encode_batch_fast(batch, add_special_tokens=False)
        )

    def encode_with_offsets(
        self, texts: list[str], *, escaping: bool = False, words: bool = False
    ) -> tuple[Ragged, list[Offsets]]:
        """With `escaping`, control tokens answer only to their `aliases`, and their usual names are plain text.

        Only with `words` are the offsets sure to know each token's word.
        """
        backend = self._escaping if escaping and texts else self._plain
        if max(map(len, texts), default=0) > LONG:
            short = [text if len(text) <= LONG else "" for text in texts]
            ids, offsets = self.encode_with_offsets(short, escaping=escaping, words=words)
            long = {}
            for number in _long(texts):
                long[number], offsets[number] = offsets_in_portions(backend, self.gaps, texts[number])
            return _with_long(ids, long), offsets
        if len(texts) >= _WORTH_COUNTING and not (escaping or words) and self._counts:
            ids = self.encode(texts)
            return ids, [
                counted or EncodedOffsets(backend.encode(text, add_special_tokens=False))
                for text, counted in zip(texts, self._counts.offsets(texts, ids), strict=True)
            ]
        encodings = backend.encode_batch(texts, add_special_tokens=False) if texts else []
        return Ragged.from_lists(encoding.ids for encoding in encodings), list(map(EncodedOffsets, encodings))

    def count(self, text: str, start: int, stop: int, *, escaping: bool) -> Iterator[int]:
        """The tokens between two gaps, some at a time."""
        return count_in_portions(self._escaping if escaping else self._plain, self.gaps, text, start, stop)

    def count_controls(self, ids: Ragged) -> Array:
        return np.diff(self.is_control.take(ids.values).nonzero()[0].searchsorted(ids.offsets))

    def id_of(self, token: str) -> int | None:
        return self._plain.token_to_id(token)

    def decode(self, ids: list[int]) -> str:
        return self._plain.decode(ids, skip_special_tokens=False)

    @cached_property
    def parts(self) -> dict[str, Any]:
        """The definition, less its vocabulary."""
        parts = json.loads(self._definition)
        model = parts["model"]
        is_plain_bpe = model.get("type") == "BPE" and not any(map(model.get, _BPE_OPTIONS))
        joins_pieces = model.get("type") in ("BPE", "Unigram") and not any(map(model.get, _WHOLE_WORD_OPTIONS))
        facts = {"dropout": model.get("dropout"), "is_plain_bpe": is_plain_bpe, "joins_pieces": joins_pieces}
        return parts | {"model": facts}

    @cached_property
    def gaps(self) -> Gaps:
        return Gaps(self._plain, self.parts)

    @cached_property
    def _counts(self) -> CharacterCounts | None:
        if not CharacterCounts.suit(self.parts):
            return None
        added = {token.content: id for id, token in self._plain.get_added_tokens_decoder().items()}
        vocabulary = self._plain.get_vocab(with_added_tokens=False)
        return CharacterCounts(vocabulary, added, composes=self.parts["normalizer"] is not None)

    @cached_property
    def _fast(self) -> Any:
        from plait._encoding.text.fast import FastEncoder

        return FastEncoder(self._definition, self.encode)

    @cached_property
    def _escaping(self) -> Any:
        """Renaming reaches a Unigram model's own pieces, which `split_special_tokens` leaves in play."""
        import tokenizers

        parts, alias = json.loads(self._plain.to_str()), self.aliases.get
        for token in parts["added_tokens"]:
            if token["content"] in self.aliases:
                token |= {"content": alias(token["content"]), "normalized": False}
        model = parts["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {alias(text, text): id for text, id in model["vocab"].items()}
        else:
            model["vocab"] = [[alias(text, text), score] for text, score in model["vocab"]]
        if model.get("unk_token"):
            model["unk_token"] = alias(model["unk_token"], model["unk_token"])
        if "merges" in model:
            merges = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
            model["merges"] = [pair for pair in merges if self.aliases.keys().isdisjoint([*pair, "".join(pair)])]
        return tokenizers.Tokenizer.from_str(json.dumps(parts))


_backends: dict[tuple[Any, ...], Backend] = {}
_lock = threading.Lock()


def backend_of(tokenizer: Tokenizer) -> Backend:
    """One a process, however often its spec is copied or unpickled."""
    key = (tokenizer.traits.digest, *tokenizer.traits.controls)
    with _lock:
        backend = _backends[key] = _backends.pop(key) if key in _backends else Backend(tokenizer)
        if len(_backends) > 16:
            del _backends[next(iter(_backends))]
    return backend


def _long(texts: list[str]) -> list[int]:
    return [number for number, text in enumerate(texts) if len(text) > LONG]


def _with_long(short: Ragged, long: dict[int, Array]) -> Ragged:
    rows = [long.get(number, short[number]) for number in range(len(short))]
    return Ragged.from_lengths(np.concatenate(rows), np.array(list(map(len, rows))))


def _batches(texts: list[str]) -> Iterator[list[str]]:
    start = characters = 0
    for stop, text in enumerate(texts, 1):
        characters += len(text)
        if (characters >= _BATCH_CHARACTERS and stop - start >= 256) or stop == len(texts):
            yield texts[start:stop]
            start, characters = stop, 0
