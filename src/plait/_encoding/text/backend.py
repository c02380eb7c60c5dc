"""Runs the `tokenizers` library: strings go in, and ids come out, with offsets if they are asked for."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from plait._core.ragged import Array, Ragged
from plait._encoding.text.offsets import ArrayOffsets, ByteLevelOffsets, EdgeOffsets, EncodingOffsets, Offsets
from plait._encoding.text.split_points import LOOK_BACK, SplitPoints
from plait._encoding.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from plait._encoding.text.fast import FastEncoder

SENTINEL = "\ufdd0"
"""Stands in a text where ready ids will be inserted. Unicode reserves this code point for a program's inner use."""

# An `Encoding` takes 100 bytes or more a token, so a batch is limited, and a long text is encoded in sections.
_BATCH_CHARACTERS = 1 << 20
_LONG_TEXT = 1 << 17  # characters
_SECTION = 1 << 15  # characters
_SECTIONS_AT_ONCE = 4
_FEWEST_FOR_BYTE_LEVEL = 64  # texts: fewer would not repay the reading of the vocabulary
_FIRST_ALIAS = 0xF0000  # a private plane of Unicode


class Backend:
    """Encodes texts without adding special tokens. `SENTINEL` is one token, and counts as a control token.

    Attributes:
        is_control: A mask over the ids.
        control_pattern: Matches the name of any control token.
        aliases: For each control token, the name that it has when `escaping`. Its usual name is then ordinary text.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        import tokenizers

        self._definition = tokenizer.definition
        self._fast_encoder: FastEncoder | None = None
        self._fast_lock = threading.Lock()
        self._plain: Any = tokenizers.Tokenizer.from_str(self._definition)
        # If the vocabulary skips some ids, the library would give the sentinel an id that is taken.
        fillers = [f"\ufdd3{n}\ufdd3" for n in range(tokenizer.traits.size - self._plain.get_vocab_size())]
        self._plain.add_special_tokens([*fillers, SENTINEL])
        self.sentinel_id: int = self._plain.encode(SENTINEL).ids[0]
        controls = {**tokenizer.traits.controls, SENTINEL: self.sentinel_id}
        self.is_control = np.zeros(max(self.sentinel_id, tokenizer.traits.size) + 1, np.bool_)
        self.is_control[list(controls.values())] = True
        self.control_pattern = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))))
        self.aliases = {name: chr(_FIRST_ALIAS + number) + name[1:] for number, name in enumerate(controls)}

    def encode(self, texts: list[str], *, fast: bool = False) -> Ragged:
        if fast and texts:
            rows, ids = self._fast.encode(texts)
            rest = _other_rows(rows, len(texts))
            return _merged(rows, ids, rest, self.encode([texts[row] for row in rest]))
        if max(map(len, texts), default=0) > _LONG_TEXT:
            short, long = _set_long_aside(texts)
            return _with_rows(self.encode(short), {index: self._encode_long(texts[index]) for index in long})
        return Ragged.from_lists(
            encoding.ids
            for batch in _batches(texts)
            for encoding in self._plain.encode_batch_fast(batch, add_special_tokens=False)
        )

    def encode_with_offsets(
        self, texts: list[str], *, escaping: bool = False, words: bool = False
    ) -> tuple[Ragged, list[Offsets]]:
        """Return the ids, and each text's offsets. Those are sure to know each token's word only with `words`."""
        tokenizer = self._escaping if escaping and texts else self._plain
        if max(map(len, texts), default=0) > _LONG_TEXT:
            short, long = _set_long_aside(texts)
            ids, offsets = self.encode_with_offsets(short, escaping=escaping, words=words)
            long_ids = {}
            for index in long:
                long_ids[index], offsets[index] = self._encode_long_with_offsets(tokenizer, texts[index])
            return _with_rows(ids, long_ids), offsets
        if len(texts) >= _FEWEST_FOR_BYTE_LEVEL and not (escaping or words) and self._spells_bytes:
            ids = self.encode(texts)
            return ids, [
                counted or EncodingOffsets(tokenizer.encode(text, add_special_tokens=False))
                for text, counted in zip(texts, self._byte_level.offsets(texts, ids), strict=True)
            ]
        encodings = tokenizer.encode_batch(texts, add_special_tokens=False) if texts else []
        return Ragged.from_lists(encoding.ids for encoding in encodings), list(map(EncodingOffsets, encodings))

    def encode_fast_with_offsets(self, texts: list[str], *, edges_only: bool) -> tuple[Ragged, list[Offsets]]:
        """Give the results of `encode_with_offsets`, with the faster library wherever its ids tell the offsets.

        Args:
            edges_only: Little will be asked but where each text begins and ends, with or without a final `SENTINEL`.
        """
        if not (edges_only or self._fast.spells_bytes):
            return self.encode_with_offsets(texts)
        rows, ids = self._fast.encode(texts)
        taken = [texts[row] for row in rows]
        found = self._edge_offsets(taken, ids) if edges_only else self._byte_level.offsets(taken, ids)
        by_row = {row: offsets or self._offsets_of(texts[row]) for row, offsets in zip(rows, found, strict=True)}
        rest = _other_rows(rows, len(texts))
        rest_ids, rest_offsets = self.encode_with_offsets([texts[row] for row in rest])
        by_row.update(zip(rest, rest_offsets, strict=True))
        return _merged(rows, ids, rest, rest_ids), [by_row[row] for row in range(len(texts))]

    def warn_if_not_fast(self, *, words: bool) -> None:
        """Say once if `fast` cannot serve a stream that needs the offsets within its texts, or their `words`."""
        if not self._fast.is_in_use:  # it has said so itself
            return
        if words:
            self._fast.warn_once("whole-word masks, word tags and offsets", "only `tokenizers` finds a token's word")
        elif not self._fast.spells_bytes:
            reason = "this tokenizer's ids do not tell which characters each token holds"
            self._fast.warn_once("texts whose tokens must be traced to their columns", reason)

    def count_tokens(self, text: str, start: int, stop: int, *, escaping: bool) -> Iterator[int]:
        """Count the tokens between two split points a section at a time, so that the caller can stop early."""
        tokenizer = self._escaping if escaping else self._plain
        for encoding, extra, _ in self._encode_sections(tokenizer.encode_batch_fast, text, start, stop):
            yield len(encoding) - extra

    def count_controls(self, ids: Ragged) -> Array:
        """Return the number of control tokens in each row."""
        return np.diff(self.is_control.take(ids.values).nonzero()[0].searchsorted(ids.offsets))

    def id_of(self, token: str) -> int | None:
        return self._plain.token_to_id(token)

    def decode(self, ids: list[int]) -> str:
        return self._plain.decode(ids, skip_special_tokens=False)

    @cached_property
    def config(self) -> dict[str, Any]:
        """The tokenizer's parsed `tokenizer.json`, without the vocabulary and the merges."""
        config = json.loads(self._definition)
        config["model"] = {key: value for key, value in config["model"].items() if key not in ("vocab", "merges")}
        return config

    @cached_property
    def split_points(self) -> SplitPoints:
        return SplitPoints(self._plain, self.config)

    def _offsets_of(self, text: str) -> Offsets:
        _, [offsets] = self.encode_with_offsets([text])
        return offsets

    def _edge_offsets(self, texts: list[str], ids: Ragged) -> list[Offsets | None]:
        find = self._offsets_of
        return [
            EdgeOffsets(text, len(own), find, ends_with_own_token=text[-1:] == SENTINEL and own[-1] == self.sentinel_id)
            for text, own in zip(texts, ids, strict=True)
        ]

    def _encode_long(self, text: str) -> Array:
        sections = self._encode_sections(self._plain.encode_batch_fast, text, 0, len(text))
        return np.concatenate([np.array(encoding.ids[extra:], np.uint32) for encoding, extra, _ in sections])

    def _encode_long_with_offsets(self, tokenizer: Any, text: str) -> tuple[Array, Offsets]:
        tables: list[Array] = []
        last_word = 0
        for encoding, extra, origin in self._encode_sections(tokenizer.encode_batch, text, 0, len(text)):
            offsets = EncodingOffsets(encoding)
            starts, ends = offsets.as_arrays()
            words = offsets.word_ids()
            if tables:  # go on from the last section's words, since a split point may lie within a word
                words += last_word - (words[extra - 1] if extra else -1)
            tables.append(np.array([encoding.ids, starts + origin, ends + origin, words], np.int32)[:, extra:])
            if len(words):
                last_word = words[-1]
        ids, starts, ends, words = np.concatenate(tables, axis=1)
        return ids.view(np.uint32), ArrayOffsets(starts.data, ends.data, words)

    def _encode_sections(self, encode: Any, text: str, start: int, stop: int) -> Iterator[tuple[Any, int, int]]:
        """Yield each section's `Encoding`, the number of extra tokens at its start, and its first character.

        The extra tokens come from a few characters before the section. Those keep the section from counting as the
        start of a text, which some tokenizers mark with "▁".
        """
        sections = self.split_points.sections(text, start, stop, _SECTION)
        while batch := list(islice(sections, _SECTIONS_AT_ONCE)):
            texts, origins = [], []
            for first, end in batch:
                origins.append(max(first - LOOK_BACK, 0))
                texts += [text[origins[-1] : first], text[origins[-1] : end]]
            encodings = encode(texts, add_special_tokens=False)
            yield from zip(encodings[1::2], map(len, encodings[::2]), origins, strict=True)

    @cached_property
    def _spells_bytes(self) -> bool:
        return ByteLevelOffsets.supports(self.config)

    @cached_property
    def _byte_level(self) -> ByteLevelOffsets:
        added = {token.content: id for id, token in self._plain.get_added_tokens_decoder().items()}
        vocabulary = self._plain.get_vocab(with_added_tokens=False)
        return ByteLevelOffsets(vocabulary, added, has_nfc=self.config["normalizer"] is not None)

    @property
    def _fast(self) -> FastEncoder:
        from plait._encoding.text.fast import FastEncoder

        with self._fast_lock:  # or each thread would build its own, and each of those would warn
            if self._fast_encoder is None:
                self._fast_encoder = FastEncoder(self._plain.to_str(), self.encode)
            return self._fast_encoder

    @cached_property
    def _escaping(self) -> Any:
        """A copy of the tokenizer in which the control tokens go by their aliases.

        `split_special_tokens` would not do, since a Unigram model also has these tokens in its own vocabulary.
        """
        import tokenizers

        def renamed(token: str) -> str:
            return self.aliases.get(token, token)

        config = json.loads(self._plain.to_str())
        for added in config["added_tokens"]:
            if added["content"] in self.aliases:
                added |= {"content": renamed(added["content"]), "normalized": False}
        model = config["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {renamed(token): id for token, id in model["vocab"].items()}
        else:
            model["vocab"] = [[renamed(token), score] for token, score in model["vocab"]]
        if model.get("unk_token"):
            model["unk_token"] = renamed(model["unk_token"])
        if "merges" in model:
            merges = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
            model["merges"] = [pair for pair in merges if self.aliases.keys().isdisjoint([*pair, "".join(pair)])]
        return tokenizers.Tokenizer.from_str(json.dumps(config))


_backends: dict[tuple[Any, ...], Backend] = {}  # the most recently used is last
_lock = threading.Lock()


def backend_of(tokenizer: Tokenizer) -> Backend:
    """Return the tokenizer's backend. A process builds it once, however often the spec is copied or unpickled."""
    key = (tokenizer.traits.digest, *tokenizer.traits.controls)
    with _lock:
        backend = _backends.pop(key, None) or Backend(tokenizer)
        _backends[key] = backend
        if len(_backends) > 16:
            del _backends[next(iter(_backends))]
    return backend


def _set_long_aside(texts: list[str]) -> tuple[list[str], list[int]]:
    """Return the texts with "" for each long text, and the indices of the long texts."""
    short = [text if len(text) <= _LONG_TEXT else "" for text in texts]
    return short, [index for index, text in enumerate(texts) if len(text) > _LONG_TEXT]


def _with_rows(ids: Ragged, replacements: dict[int, Array]) -> Ragged:
    rows = [replacements.get(index, ids[index]) for index in range(len(ids))]
    return Ragged.from_lengths(np.concatenate(rows), list(map(len, rows)))


def _other_rows(rows: list[int], count: int) -> list[int]:
    return sorted(set(range(count)).difference(rows)) if len(rows) < count else []


def _merged(rows: list[int], ids: Ragged, other_rows: list[int], other_ids: Ragged) -> Ragged:
    """Join the ids of some rows and those of all others, in the order of the rows."""
    if not (rows and other_rows):
        return ids if rows else other_ids
    return Ragged.concatenate([ids, other_ids]).take(np.argsort(rows + other_rows))


def _batches(texts: list[str]) -> Iterator[list[str]]:
    start = characters = 0
    for stop, text in enumerate(texts, 1):
        characters += len(text)
        if (characters >= _BATCH_CHARACTERS and stop - start >= 256) or stop == len(texts):
            yield texts[start:stop]
            start, characters = stop, 0
