"""Runs gigatoken, for byte-level BPE: strings go in, and ids come out for those on which it is exact.

Where gigatoken 0.10.0 is exact was found by differential fuzzing. It differs from `tokenizers` on characters that
their Unicode tables class differently and on tokens that are not spelt in bytes, and it refuses a vocabulary that lacks
a byte. It is trusted with no normalizer and no option of an added token: a text on which those would act is left to
`tokenizers`.
"""

from __future__ import annotations

import json
import re
import string
import threading
import unicodedata
from typing import Any

import numpy as np

from plait._core.ragged import Ragged
from plait._encoding.text.split_points import FAMILY_PATTERNS
from plait._encoding.text.tokenizer import BPE_OPTIONS, normalizers_of, pre_tokenizers_of

_ASCII = bytes(range(128))
_RECLASSED = "\u0295"  # a lower-case letter until Unicode 17
_BYTES_A_LOAD = 1 << 26  # gigatoken remembers every word that it meets, so it is loaded afresh after so much text
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_BYTES_ALONE = _BYTE_LEVEL | {"use_regex": False}
_DIGITS = {"type": "Digits", "individual_digits": True}
_PRE_TOKENIZERS = [
    [_BYTE_LEVEL],
    [_DIGITS, _BYTE_LEVEL],
    *(
        [{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}, _BYTES_ALONE]
        for pattern in FAMILY_PATTERNS.values()
    ),
]


class Gigatoken:
    """gigatoken with the parsed `tokenizer.json` in `config`. It is thread-safe."""

    name = "gigatoken"

    def __init__(self, config: dict[str, Any]) -> None:
        import tokenizers

        self._has_nfc = bool(normalizers_of(config))
        self._splits_digits = _DIGITS in pre_tokenizers_of(config)
        self._known_characters = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\p{Cn}"), "removed")
        self._trusted, self._distrusted = set[str](), set[str]()

        alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        added, model = config["added_tokens"], _spelt_in(alphabet, config["model"])
        doubtful = _doubtful_tokens(added)
        self._doubtful = re.compile("|".join(map(re.escape, doubtful))) if doubtful else None
        tokens = {token["content"]: token["id"] for token in added if token["content"] not in doubtful}

        # A byte that the vocabulary lacks gets a made-up id, by which the texts that hold it are found.
        self._first_made_up = 1 + max([*model["vocab"].values(), *(token["id"] for token in added)], default=0)
        lacking = sorted(alphabet.difference(model["vocab"]))
        vocabulary = model["vocab"] | {byte: id for id, byte in enumerate(lacking, self._first_made_up)}

        last_step = pre_tokenizers_of(config)[-1]
        pre_tokenizer = last_step if last_step["use_regex"] else config["pre_tokenizer"]
        if self._splits_digits:  # gigatoken lacks this step, but an added token splits a text in the same way
            tokens = {digit: vocabulary[digit] for digit in string.digits} | tokens
        self._definition = json.dumps(
            {
                "added_tokens": [{"id": id, "content": text, "special": True} for text, id in tokens.items()],
                "pre_tokenizer": pre_tokenizer,
                "model": model | {"vocab": vocabulary},
            }
        )
        self._lock = threading.Lock()
        self._load()

    @staticmethod
    def supports(config: dict[str, Any]) -> bool:
        # A pre-tokenizer's `trim_offsets` has no effect. Only a post-processor's has.
        steps = [{key: step[key] for key in step if key != "trim_offsets"} for step in pre_tokenizers_of(config)]
        normalizers = normalizers_of(config)
        normalized_tokens = [token["content"] for token in config["added_tokens"] if token["normalized"]]
        tokens_are_nfc = all(unicodedata.is_normalized("NFC", text) for text in normalized_tokens)
        return (
            (not normalizers or (normalizers == [{"type": "NFC"}] and tokens_are_nfc))
            and steps in _PRE_TOKENIZERS
            and config["model"]["type"] == "BPE"
            and not any(map(config["model"].get, BPE_OPTIONS))
        )

    def encode(self, texts: list[str]) -> tuple[list[int], Ragged]:
        """Return the indices of the texts on which it is exact, and their ids."""
        encoded = [text.encode() for text in texts]
        rows = [row for row, text in enumerate(texts) if self._may_take(text, encoded[row])]
        if not rows:
            return [], Ragged.from_lists([])
        with self._lock:
            if self._bytes_seen > _BYTES_A_LOAD:
                self._load()
            self._bytes_seen += sum(map(len, encoded))
            # `encode_batch` is no faster, and would import the package awkward.
            arrays = [self._gigatoken.encode(encoded[row]) for row in rows]
        ids = Ragged.from_lengths(np.concatenate(arrays), list(map(len, arrays)))
        if ids.values.max(initial=0) < self._first_made_up:
            return rows, ids
        kept = (ids.reduce(np.maximum) < self._first_made_up).nonzero()[0]
        return [rows[index] for index in kept.tolist()], ids.take(kept)

    def _load(self) -> None:
        import gigatoken

        try:
            self._gigatoken = gigatoken.Tokenizer.from_json(self._definition)
        except RuntimeError as error:
            raise ValueError(f"gigatoken cannot load it ({str(error).splitlines()[0]})") from error
        self._bytes_seen = 0

    def _may_take(self, text: str, encoded: bytes) -> bool:
        if self._doubtful and self._doubtful.search(text):
            return False
        if text.isascii():
            return True
        # Deleting the ASCII bytes is several times quicker than a regular expression, and most texts leave little.
        others = encoded.translate(None, _ASCII).decode()
        if not self._trusted.issuperset(others):
            for character in set(others) - self._trusted - self._distrusted:
                (self._trusted if self._is_settled(character) else self._distrusted).add(character)
            if not self._trusted.issuperset(others):
                return False
        return not self._has_nfc or unicodedata.is_normalized("NFC", text)

    def _is_settled(self, character: str) -> bool:
        """Return whether both libraries class a character alike. They do unless it is new to either's tables."""
        if "\ufdd0" <= character <= "\ufdef":  # Unicode will never assign these, and the sentinel is one of them
            return True
        category = unicodedata.category(character)
        if category == "Cn" or character in _RECLASSED or (self._splits_digits and category.startswith("N")):
            return False
        return bool(self._known_characters.pre_tokenize_str(character))


def _spelt_in(alphabet: set[str], model: dict[str, Any]) -> dict[str, Any]:
    """Remove the tokens that are not spelt in bytes, such as " a" for "Ġa". Only gigatoken would ever give them."""
    if alphabet.issuperset("".join(model["vocab"])):
        return model
    merges = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    return model | {
        "vocab": {token: id for token, id in model["vocab"].items() if alphabet.issuperset(token)},
        "merges": [pair for pair in merges if alphabet.issuperset("".join(pair))],
    }


def _doubtful_tokens(added: list[dict[str, Any]]) -> set[str]:
    """Return the added tokens that a plain search from the left might get wrong.

    Such a token has an option, or is `normalized` and could overlap one that is not, which `tokenizers` finds first.
    """
    found_first = tuple(token["content"] for token in added if not token["normalized"])
    initials = {text[:1] for text in found_first}
    doubtful = set()
    for token in added:
        text = token["content"]
        has_option = token["lstrip"] or token["rstrip"] or token["single_word"]
        may_overlap = text.startswith(found_first) or not initials.isdisjoint(text[1:])
        if has_option or (token["normalized"] and may_overlap):
            doubtful.add(text)
    return doubtful
