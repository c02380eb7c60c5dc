"""`fast=True`: strings go in and ids come out, from tokie where it is exact and from `tokenizers` elsewhere.

Where tokie 0.1.4 is exact was found by differential fuzzing. It is wrong on:

- tabs, control characters, blank text, and characters that the two libraries' Unicode tables class differently;
- texts of 10,000 bytes or more, which it cuts at any space, or in mid-word;
- `add_prefix_space`, `strip_accents`, `tokenize_chinese_chars` and the options of added tokens, which it ignores;
- BPE tokens that no merge makes, which it gives all the same, and tokens of 256 bytes or more.

So tokie gets only known pipelines and common characters, each after a probe, and a sample of every call is checked.
"""

from __future__ import annotations

import json
import re
import string
import threading
import unicodedata
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from plait._core.errors import Error, show
from plait._core.folders import scratch_folder
from plait._core.ragged import Array, Ragged, offsets_of
from plait._encoding.text.tokenizer import BPE_OPTIONS, normalizers_of, pre_tokenizers_of

_MOST_BYTES = 10_000
_CHECK_ONE_IN = 256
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
_PROBES = [
    "Owls hunt at night.",
    " I'm sure they'LL say it's 1,234,567.890 (or 42%)...  isn't it?\n\nYes --\r\n  no \n",
    " ".join(string.punctuation) + string.punctuation + string.digits + string.ascii_letters,
    "a" * 100 + " " + "a" * 101,
    "trailing  ",
    "\nleading",
]

_METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
_ONE_SPACE = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
_WORDPIECE = {"type": "WordPiece", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_PLAIN_BPE = {"type": "BPE", **dict.fromkeys(BPE_OPTIONS)}
_UNIGRAM = {"type": "Unigram", "byte_fallback": None}
_PIPELINES: list[tuple[list[dict[str, Any]], ...]] = [  # normalizers, pre-tokenizers, model
    ([{"type": "BertNormalizer", "clean_text": True}], [{"type": "BertPreTokenizer"}], [_WORDPIECE]),
    ([], [_BYTE_LEVEL], [_PLAIN_BPE]),
    ([{"type": "NFC"}], [_BYTE_LEVEL], [_PLAIN_BPE]),
    ([{"type": "Precompiled"}], [{"type": "WhitespaceSplit"}, _METASPACE], [_UNIGRAM]),
    ([{"type": "Precompiled"}, _ONE_SPACE], [_METASPACE], [_UNIGRAM]),
]


class FastEncoder:
    """Gives the same ids as the function `exact`, for the `tokenizer.json` in `definition`. It is thread-safe."""

    def __init__(self, definition: str, exact: Callable[[list[str]], Ragged]) -> None:
        try:
            import tokie
        except ImportError as error:
            raise Error("fast=True needs the tokie package. Install plait's extra `fast`.") from error
        self._exact = exact
        self._lock = threading.Lock()
        self._in_use = True
        config = json.loads(definition)
        if not _is_known(config):
            self._give_up("tokie is not known to be exact on its kind or its options")
            return
        self._added = _AddedTokens(config)
        self._plain = bytes(map(ord, set(_ASCII) - self._added.initials))
        self._ascii_only = _has_ignored_options(config["normalizer"])
        self._trusted, self._distrusted = set(_ASCII), set[str]()
        self._doubtful_ids = _doubtful_ids(config["model"])
        with scratch_folder() as folder:
            path = folder / "tokenizer.json"
            path.write_text(definition, encoding="utf-8")
            try:
                self._tokie: Any = tokie.Tokenizer.from_json(str(path))
            except tokie.TokieError as error:
                self._give_up(f"tokie cannot load it ({error})")
                return
        probes = _PROBES + _sample_words(config["model"])
        if wrong := self._wrongly_encoded([probe for probe in probes if not self._added.may_be_in(probe, probe)]):
            self._give_up(f"tokie gives other ids for {show(wrong[0])}")

    def encode(self, texts: list[str]) -> Ragged:
        if not self._in_use or not texts:
            return self._exact(texts)
        rows, sections, counts = self._eligible(texts)
        if not sections:
            return self._exact(texts)
        ids = self._encode_with_tokie(sections)
        sample = np.arange(len(sections[0]) % min(len(sections), _CHECK_ONE_IN), len(sections), _CHECK_ONE_IN)
        if wrong := self._wrongly_encoded([sections[index] for index in sample.tolist()], ids.take(sample)):
            self._give_up(f"tokie gives other ids for {show(wrong[0])}")
            return self._exact(texts)
        ids = Ragged(ids.values, ids.offsets[offsets_of(counts)])
        order = np.full(len(texts), -1)  # each text's row in `ids`, or -1 if `tokenizers` must encode it
        order[rows] = np.where(self._is_doubtful(ids), -1, np.arange(len(rows)))
        rest = (order < 0).nonzero()[0]
        if not len(rest):
            return ids
        order[rest] = np.arange(len(rest)) + len(rows)
        return Ragged.concatenate([ids, self._exact([texts[row] for row in rest.tolist()])]).take(order)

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

    def _encode_with_tokie(self, texts: list[str]) -> Ragged:
        ids, lengths = self._tokie.encode_batch_flat(texts, add_special_tokens=False)
        return Ragged.from_lengths(ids, lengths.astype(np.int64))

    def _wrongly_encoded(self, texts: list[str], ids: Ragged | None = None) -> list[str]:
        """Return the texts for which tokie gives wrong ids, other than those that a doubtful id gives away."""
        if not texts:
            return []
        ids = ids or self._encode_with_tokie(texts)
        right = self._exact(texts)
        rows = (~self._is_doubtful(ids)).nonzero()[0].tolist()
        return [texts[row] for row in rows if not np.array_equal(ids[row], right[row])]

    def _is_doubtful(self, ids: Ragged) -> Array:
        return Ragged(self._doubtful_ids.take(ids.values, mode="clip"), ids.offsets).reduce(np.logical_or)

    def _give_up(self, reason: str) -> None:
        with self._lock:
            was_in_use, self._in_use = self._in_use, False
        if was_in_use:
            warnings.warn(f"fast=True is off for one tokenizer, because {reason}. The ids are exact.", stacklevel=2)


class _AddedTokens:
    """Finds every text in which `tokenizers` would match an added token, and a few more."""

    def __init__(self, definition: dict[str, Any]) -> None:
        tokens = definition["added_tokens"]
        self.initials = {token["content"][:1] for token in tokens}
        self._by_initial = {  # one pattern would try every token at each position where any of them may start
            initial: _any_of(token["content"] for token in tokens if token["content"][:1] == initial)
            for initial in self.initials
        }
        changes_text = any(step["type"] != "NFC" for step in normalizers_of(definition))
        folded = [_fold(token["content"]) for token in tokens if token["normalized"] and changes_text]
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


def _is_known(definition: dict[str, Any]) -> bool:
    pipeline = normalizers_of(definition), pre_tokenizers_of(definition), [definition["model"]]
    return any(all(map(_match, pipeline, known)) for known in _PIPELINES)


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


def _doubtful_ids(model: dict[str, Any]) -> Array:
    """Return a mask of the ids that tokie may give wrongly. A text that gets such an id goes to `tokenizers`.

    The last entry stands for all higher ids.
    """
    ids = []
    if model["type"] == "BPE":
        merged = {
            merge.replace(" ", "") if isinstance(merge, str) else merge[0] + merge[1] for merge in model["merges"]
        }
        ids = [i for token, i in model["vocab"].items() if len(token) > (255 if token in merged else 1)]
    mask = np.zeros(max(ids, default=0) + 2, np.bool_)
    mask[ids] = True
    return mask


def _sample_words(model: dict[str, Any]) -> list[str]:
    """Return words from all over a BPE vocabulary. If it was extended by hand, its merges may not lead to them."""
    tokens = list(model["vocab"]) if model["type"] == "BPE" else []
    words = (token.replace("Ġ", " ") for token in tokens[:: -(len(tokens) // 512 + 1)])
    return [word for word in words if word.isascii() and word.strip().isalpha()]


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
