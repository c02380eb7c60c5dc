"""Runs tokie, for WordPiece and Unigram: strings go in, and ids come out for those on which it is exact.

Where tokie 0.1.4 is exact was found by differential fuzzing. It is wrong on:

- tabs, control characters, blank text, and characters that the two libraries' Unicode tables class differently;
- texts of 10,000 bytes or more, which it cuts at any space, or in mid-word;
- `strip_accents`, `tokenize_chinese_chars` and the options of added tokens, which it ignores.

So tokie gets only known pipelines and common characters, each after a probe.
"""

from __future__ import annotations

import json
import re
import string
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from plait._core.folders import scratch_folder
from plait._core.ragged import Ragged, offsets_of
from plait._encoding.text.tokenizer import normalizers_of, pre_tokenizers_of

_MOST_BYTES = 10_000
_ASCII = string.ascii_letters + string.digits + string.punctuation + " \n\r"
_BLANKS = bytes([*range(33), 127])
_SCRIPTS = re.compile(
    "[\u00a1-\u024f\u1e00-\u1eff"  # Latin
    "\u0370-\u04ff\u05d0-\u05ea\u0620-\u064a"  # Greek, Cyrillic, Hebrew, Arabic
    "\u2010-\u2027\u2030-\u205e\u20a0-\u20bf\u2100-\u22ff\U0001f300-\U0001f64f"  # punctuation, symbols, emoji
    "\u3001-\u30ff\u4e00-\u9fa5\uac00-\ud7a3\uff01-\uff5e]"  # Chinese, Japanese, Korean
)
# Every known pipeline starts a new word at such a space. No character takes over 4 bytes.
_FIRST_WORDS = re.compile(rf"(?s).{{1,{_MOST_BYTES // 4 - 2}}}[A-Za-z](?= [A-Za-z])")

_METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
_ONE_SPACE = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
_WORDPIECE = {"type": "WordPiece", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
_UNIGRAM = {"type": "Unigram", "byte_fallback": None}
_PIPELINES: list[tuple[list[dict[str, Any]], ...]] = [  # normalizers, pre-tokenizers, model
    ([{"type": "BertNormalizer", "clean_text": True}], [{"type": "BertPreTokenizer"}], [_WORDPIECE]),
    ([{"type": "Precompiled"}], [{"type": "WhitespaceSplit"}, _METASPACE], [_UNIGRAM]),
    ([{"type": "Precompiled"}, _ONE_SPACE], [_METASPACE], [_UNIGRAM]),
]


class Tokie:
    """tokie with the parsed `tokenizer.json` in `config`. The function `exact` gives the right ids, for the probes."""

    name = "tokie"

    def __init__(self, config: dict[str, Any], exact: Callable[[list[str]], Ragged]) -> None:
        import tokie

        self._exact = exact
        self._added = _AddedTokens(config)
        self._plain = bytes(map(ord, set(_ASCII) - self._added.initials))
        self._ascii_only = _has_ignored_options(config["normalizer"])
        self._trusted, self._distrusted = set(_ASCII), set[str]()
        with scratch_folder() as folder:
            path = folder / "tokenizer.json"
            path.write_text(json.dumps(config, ensure_ascii=False), encoding="utf-8")
            try:
                self._tokie: Any = tokie.Tokenizer.from_json(str(path))
            except tokie.TokieError as error:
                raise ValueError(f"tokie cannot load it ({error})") from error

    @staticmethod
    def supports(config: dict[str, Any]) -> bool:
        pipeline = normalizers_of(config), pre_tokenizers_of(config), [config["model"]]
        return any(all(map(_match, pipeline, known)) for known in _PIPELINES)

    def encode(self, texts: list[str]) -> tuple[list[int], Ragged]:
        """Return the indices of the texts on which it is exact, and their ids."""
        rows, sections, counts = self._eligible(texts)
        if not rows:
            return [], Ragged.from_lists([])
        ids = self._encode_all(sections)
        return rows, Ragged(ids.values, ids.offsets[offsets_of(counts)])

    def _eligible(self, texts: list[str]) -> tuple[list[int], list[str], list[int]]:
        """Return the indices of the texts that tokie may take, their sections, and each text's number of sections."""
        # Deleting plain bytes is several times quicker than a regular expression, and most texts leave nothing.
        plain = self._plain
        unusual = [
            text.encode(errors="surrogatepass").translate(None, plain).decode(errors="replace") for text in texts
        ]
        self._probe_characters(set("".join(unusual)))
        rows, sections, counts = [], [], []
        for row, (text, characters) in enumerate(zip(texts, unusual, strict=True)):
            if not self._trusted.issuperset(characters) or self._added.may_be_in(text, characters):
                continue
            if text and not text.isspace() and (split := _sections(text)):
                rows.append(row)
                sections += split
                counts.append(len(split))
        return rows, sections, counts

    def _probe_characters(self, characters: set[str]) -> None:
        """Try tokie on each character that is new, and trust the character or distrust it from then on."""
        new = characters - self._trusted - self._distrusted
        common = set() if self._ascii_only else set(filter(_is_common, new))
        wrong = {probe[0] for probe in self._wrongly_encoded([f"{c}a{c}b {c} 1{c}2.{c}{c}'s X{c}" for c in common])}
        self._distrusted |= (new - common) | wrong
        self._trusted |= common - wrong

    def _encode_all(self, texts: list[str]) -> Ragged:
        ids, lengths = self._tokie.encode_batch_flat(texts, add_special_tokens=False)
        return Ragged.from_lengths(ids, lengths.astype(np.int64))

    def _wrongly_encoded(self, texts: list[str]) -> list[str]:
        if not texts:
            return []
        results = zip(texts, self._encode_all(texts), self._exact(texts), strict=True)
        return [text for text, given, right in results if not np.array_equal(given, right)]


class _AddedTokens:
    """Finds every text in which `tokenizers` would match an added token, and a few more."""

    def __init__(self, definition: dict[str, Any]) -> None:
        tokens = definition["added_tokens"]
        self.initials = {token["content"][:1] for token in tokens}
        self._by_initial = {  # one pattern would try every token at each position where any of them may start
            initial: _any_of(token["content"] for token in tokens if token["content"][:1] == initial)
            for initial in self.initials
        }
        folded = [_fold(token["content"]) for token in tokens if token["normalized"]]
        self._folded = _any_of(folded) if folded else None

    def may_be_in(self, text: str, characters: str) -> bool:
        """Return whether the text may hold an added token. `characters` must include all `initials` in the text."""
        if characters and any(self._by_initial[first].search(text) for first in self.initials.intersection(characters)):
            return True
        return self._folded is not None and self._folded.search(_fold(text)) is not None


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)))


def _fold(text: str) -> str:
    """Keep only what no known normalizer changes: "Café au" gives "cafeau"."""
    return unicodedata.normalize("NFKD", text).casefold().encode("ascii", "ignore").translate(None, _BLANKS).decode()


def _match(steps: list[dict[str, Any]], known: list[dict[str, Any]]) -> bool:
    """Return whether the steps have the known options. An option that is off may be None, False or empty."""
    return len(steps) == len(known) and all(
        (step.get(option) or None) == (value or None)
        for step, options in zip(steps, known, strict=True)
        for option, value in options.items()
    )


def _has_ignored_options(normalizer: dict[str, Any] | None) -> bool:
    """Return whether the normalizer has options that tokie ignores. They make no difference to ASCII."""
    if not normalizer or normalizer["type"] != "BertNormalizer":
        return False
    return not normalizer["handle_chinese_chars"] or normalizer["strip_accents"] not in (None, normalizer["lowercase"])


def _is_common(character: str) -> bool:
    """Return whether this is a letter, number, punctuation or symbol that does not combine with its neighbours."""
    return (
        _SCRIPTS.match(character) is not None
        and unicodedata.category(character)[0] in "LNPS"
        and unicodedata.is_normalized("NFC", character)
    )


def _sections(text: str) -> list[str]:
    """Split a text between words into sections that are short enough for tokie. Return [] if that is impossible."""
    if len(text) < _MOST_BYTES // 4 or len(text.encode()) < _MOST_BYTES:
        return [text]
    sections, start = [], 0
    while len(text) - start >= _MOST_BYTES // 4:
        words = _FIRST_WORDS.match(text, start)
        if not words:
            return []
        sections.append(words[0])
        start = words.end()
    return [*sections, text[start:]]
