"""Gaps: places in a text at which the tokens on each side provably do not depend on the other side.

A gap lies between a letter or a digit and a space or a mark, as in "owls| hunt|." It holds if the pre-tokenizer always
splits there, since the model encodes each word alone, or else if no token has that pair of characters.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import Any

from plait._encoding.text.tokenizer import steps_of

CONTEXT = 4
"""The characters before a gap that a normalizer may merge into the last one."""

_MARKS = ' \t\n.,;:!?|/)]}"、。，；：！？।،'
_AFTER_LETTER = rf"(?<=[^\W_])[{re.escape(_MARKS)}]"
_REACH = 1 << 14  # characters that are searched for a gap
_MOST_TRIES = 256

_LOCAL_NORMALIZERS = {
    "BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Nmt", "Precompiled", "Strip", "StripAccents"
}  # fmt: skip
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
# Those of Llama 3, Qwen, gpt-oss and Mistral's Tekken. No match runs from a letter or a digit into a mark.
_WORD_PATTERNS = {
    rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{slash}]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for words, slash in [
        (rf"{_CONTRACTION}|{_LEAD}\p{{L}}+", ""),
        (f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*", "/"),
        (f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?", "/"),
    ]
    for digits in ("", "{1,3}")
}


class Gaps:
    """`parts` is the definition of `backend`, a tokenizer of the `tokenizers` library."""

    def __init__(self, backend: Any, parts: Mapping[str, Any]) -> None:
        self._backend, self._added = backend, parts["added_tokens"]
        normalizers = steps_of(parts["normalizer"], "normalizers")
        steps = [step for step in steps_of(parts["pre_tokenizer"], "pretokenizers") if step["type"] != "Digits"]
        first = steps[0] if steps else {"type": None}
        by_pieces = parts["model"]["joins_pieces"] and all(map(_keeps_characters, steps))
        self._splits, self._by_pieces = _splitting(first), by_pieces
        self._space = "▁" if any(map(_marks_spaces, [*normalizers, *steps])) else " "
        self._starts_anew = by_pieces or any(map(_marks_starts, steps))  # after each added token
        is_local = all(_is_local(step) or (by_pieces and _is_for_pieces(step)) for step in normalizers)
        self._exist = is_local and not parts["model"]["dropout"]
        pads_chinese = first["type"] == "BertPreTokenizer"
        self._candidates = re.compile(_AFTER_LETTER + r"|(?<=[\u4e00-\u9fff])(?s:.)" * pads_chinese)

    def first(self, text: str, start: int, stop: int) -> int | None:
        """The first gap from `start` on, if one is near."""
        found = self._near(text, start, min(stop, start + _REACH))
        return next((at for at in islice(found, _MOST_TRIES) if self._is_gap(text, at, at)), None)

    def last(self, text: str, first: int, stop: int) -> int | None:
        """The last gap before `stop` that can follow directly on the gap `first`, if one is near."""
        for reach in (64, _REACH):
            for at in islice(reversed([*self._near(text, max(first, stop - reach), stop)]), _MOST_TRIES):
                if self._is_gap(text, at, at) and self._is_gap(text, first, at):
                    return at
        return None

    def _near(self, text: str, start: int, stop: int) -> Iterator[int]:
        return (match.start() for match in self._candidates.finditer(text, start, stop) if self._exist)

    def _is_gap(self, text: str, end: int, start: int) -> bool:
        """Between `text[:end]` and `text[start:]`."""
        before = "a" + text[max(end - CONTEXT, 0) : end]  # a letter on each side, since a normalizer may strip
        left, both = self._normalized(before), self._normalized(f"{before}{text[start]}a")
        last, following = left[-1:], both[len(left) : len(left) + 1]
        if not both.startswith(left) or any(map(self._in_added_token, [before[-1] + text[start], last + following])):
            return False
        if self._splits(last, following):
            return True
        following = following.replace(" ", self._space)
        return self._by_pieces and last.isalnum() and following in self._pairs and last not in self._pairs[following]

    def _normalized(self, text: str) -> str:
        return self._backend.normalizer.normalize_str(text) if self._backend.normalizer else text

    def _in_added_token(self, pair: str) -> bool:
        inner, ends, starts = self._added_edges
        return pair.lower() in inner or pair[:1] in ends or pair[1:] in starts

    @cached_property
    def _added_edges(self) -> tuple[set[str], set[str], set[str]]:
        """The pairs within added tokens, and the last and first characters of those that change their neighbours."""
        texts = [token["content"].lower() for token in self._added]
        return (
            {text[at : at + 2] for text in texts for at in range(len(text) - 1)},
            {
                token["content"][-1]
                for token in self._added
                if self._starts_anew or token["rstrip"] or token["single_word"]
            },
            {token["content"][0] for token in self._added if token["single_word"]},
        )

    @cached_property
    def _pairs(self) -> dict[str, set[str]]:
        """For each mark that is a token, the characters that stand before it within any token."""
        vocabulary = self._backend.get_vocab(with_added_tokens=False)
        marks = [mark for mark in _MARKS + "▁" if mark in vocabulary]
        return _preceding(marks, "\0".join(vocabulary))


def _preceding(marks: Iterable[str], text: str) -> dict[str, set[str]]:
    return {mark: {before[-1:] for before in text.split(mark)[:-1]} for mark in marks}


def _splitting(step: Mapping[str, Any]) -> Callable[[str, str], bool]:
    """Whether a pre-tokenizer's first step splits between two characters, whatever stands around them."""
    kind = step["type"]
    is_known = kind == "Split" and step["pattern"].get("Regex") in _WORD_PATTERNS and step["behavior"] == "Isolated"
    if is_known or kind == "Whitespace" or (kind == "ByteLevel" and step.get("use_regex")):
        return lambda last, following: last.isalnum() and following in tuple(_MARKS)
    if kind == "BertPreTokenizer":
        return lambda last, following: last == " " or following in tuple(_MARKS)
    splits_at_spaces = kind == "WhitespaceSplit" or (kind == "Metaspace" and step.get("split"))
    return lambda last, following: bool(splits_at_spaces) and last.isalnum() and following == " "


def _is_local(normalizer: Mapping[str, Any]) -> bool:
    squeezes_spaces = normalizer["type"] == "Replace" and normalizer["pattern"] == {"Regex": " {2,}"}
    return normalizer["type"] in _LOCAL_NORMALIZERS or squeezes_spaces


def _is_for_pieces(normalizer: Mapping[str, Any]) -> bool:
    return normalizer["type"] == "Prepend" or _marks_spaces(normalizer)


def _marks_spaces(step: Mapping[str, Any]) -> bool:
    replaces = step["type"] == "Replace" and step["pattern"] == {"String": " "} and step["content"] == "▁"
    return replaces or (step["type"] == "Metaspace" and step["replacement"] == "▁")


def _marks_starts(step: Mapping[str, Any]) -> bool:
    return step["type"] == "Metaspace" or bool(step.get("add_prefix_space"))


def _keeps_characters(step: Mapping[str, Any]) -> bool:
    """Whether a pre-tokenizer's step changes nothing but spaces, as those of SentencePiece's models do."""
    return step["type"] == "WhitespaceSplit" or _marks_spaces(step) or step.get("pattern") == {"String": " "}
