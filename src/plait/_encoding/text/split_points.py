"""Finds split points: positions in a text where the tokens on each side provably do not depend on the other side.

A long text can be shortened there, or tokenized in sections, and still give the same ids. A split point lies between a
letter or a digit and a space or punctuation, as in "owls| hunt|." It holds if the pre-tokenizer always splits there,
since the model encodes each word alone, or else if no token of the vocabulary has that pair of characters.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import Any

from plait._encoding.text.tokenizer import normalizers_of, pre_tokenizers_of

LOOK_BACK = 4
"""How many characters before a split point a normalizer may merge into one."""

_SEPARATORS = ' \t\n.,;:!?|/)]}"、。，；：！？।،'
_SEPARATOR_AFTER_LETTER = rf"(?<=[^\W_])[{re.escape(_SEPARATORS)}]"
_AFTER_CHINESE = r"(?<=[\u4e00-\u9fff])(?s:.)"
_REACH = 1 << 14  # characters that are searched for a split point
_MOST_TRIES = 256

_WHOLE_WORD_OPTIONS = ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")
_LOCAL_NORMALIZERS = {
    "BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Nmt", "Precompiled", "Strip", "StripAccents"
}  # fmt: skip
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_CASED_CONTRACTIONS = f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"


def _word_pattern(words: str, digits: str, slash: str) -> str:
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{slash}]*|\s*[\r\n]+|\s+(?!\S)|\s+"


FAMILY_PATTERNS = {
    "Llama 3": _word_pattern(_WORDS, "{1,3}", ""),
    "Qwen": _word_pattern(_WORDS, "", ""),
    "gpt-oss": _word_pattern(_CASED_CONTRACTIONS, "{1,3}", "/"),
    "Tekken": _word_pattern(_CASED_WORDS, "", "/"),
}
"""The patterns by which some families of models split a text into words. Tekken is Mistral's."""

# No match of these runs from a letter or a digit into a separator.
_WORD_PATTERNS = {
    *FAMILY_PATTERNS.values(),
    _word_pattern(_CASED_CONTRACTIONS, "", "/"),
    _word_pattern(_CASED_WORDS, "{1,3}", "/"),
}


class SplitPoints:
    """The split points under one tokenizer of the `tokenizers` library, whose parsed `tokenizer.json` is `config`."""

    def __init__(self, tokenizer: Any, config: Mapping[str, Any]) -> None:
        self._tokenizer, self._added_tokens = tokenizer, config["added_tokens"]
        model, normalizers = config["model"], normalizers_of(config)
        steps = [step for step in pre_tokenizers_of(config) if step["type"] != "Digits"]
        first_step = steps[0] if steps else {"type": None}
        self._always_splits = _splitting_rule(first_step)
        # Such a model builds its tokens from the text's own characters, so its vocabulary shows which never join.
        self._is_sentencepiece = (
            model.get("type") in ("BPE", "Unigram")
            and not any(map(model.get, _WHOLE_WORD_OPTIONS))
            and all(map(_changes_only_spaces, steps))
        )
        self._space = "▁" if any(map(_replaces_spaces, [*normalizers, *steps])) else " "
        self._restarts_after_added_token = self._is_sentencepiece or any(map(_adds_prefix_space, steps))
        self._has_any = not model.get("dropout") and all(map(self._is_local, normalizers))
        pattern = _SEPARATOR_AFTER_LETTER
        if first_step["type"] == "BertPreTokenizer":  # BERT puts spaces around each Chinese character
            pattern += f"|{_AFTER_CHINESE}"
        self._candidate = re.compile(pattern)

    def first(self, text: str, start: int, stop: int) -> int | None:
        """Return the first split point from `start` on, or None if none is near."""
        candidates = islice(self._candidates(text, start, min(stop, start + _REACH)), _MOST_TRIES)
        return next((point for point in candidates if self._holds(text, point, point)), None)

    def last(self, text: str, first: int, stop: int) -> int | None:
        """Return the last split point before `stop` such that the text from the split point `first` to it can go."""
        for reach in (64, _REACH):
            candidates = list(self._candidates(text, max(first, stop - reach), stop))
            for point in islice(reversed(candidates), _MOST_TRIES):
                if self._holds(text, point, point) and self._holds(text, first, point):
                    return point
        return None

    def sections(self, text: str, start: int, stop: int, size: int) -> Iterator[tuple[int, int]]:
        """Divide `text[start:stop]` at split points into ranges of about `size` characters."""
        for wanted in range(start + size, stop, size):
            if point := self.first(text, wanted, stop):
                yield start, point
                start = point
        yield start, stop

    def _candidates(self, text: str, start: int, stop: int) -> Iterator[int]:
        if self._has_any:
            yield from (match.start() for match in self._candidate.finditer(text, start, stop))

    def _holds(self, text: str, end: int, start: int) -> bool:
        """Return whether there would be a split point between `text[:end]` and `text[start:]`, if they were joined."""
        before = "a" + text[max(end - LOOK_BACK, 0) : end]  # a letter on each side, since a normalizer may strip
        left, both = self._normalized(before), self._normalized(f"{before}{text[start]}a")
        last, following = left[-1:], both[len(left) : len(left) + 1]
        if not both.startswith(left):
            return False
        if self._touches_added_token(before[-1] + text[start]) or self._touches_added_token(last + following):
            return False
        if self._always_splits(last, following):
            return True
        if not (self._is_sentencepiece and last.isalnum()):
            return False
        joined = self._characters_joined_to.get(following.replace(" ", self._space))
        return joined is not None and last not in joined

    def _normalized(self, text: str) -> str:
        return self._tokenizer.normalizer.normalize_str(text) if self._tokenizer.normalizer else text

    def _is_local(self, normalizer: Mapping[str, Any]) -> bool:
        """Return whether a normalizer looks only at a character's near neighbours."""
        collapses_spaces = normalizer["type"] == "Replace" and normalizer["pattern"] == {"Regex": " {2,}"}
        if normalizer["type"] in _LOCAL_NORMALIZERS or collapses_spaces:
            return True
        return self._is_sentencepiece and (normalizer["type"] == "Prepend" or _replaces_spaces(normalizer))

    def _touches_added_token(self, pair: str) -> bool:
        inner_pairs, last_characters, first_characters = self._added_token_characters
        return pair.lower() in inner_pairs or pair[:1] in last_characters or pair[1:] in first_characters

    @cached_property
    def _added_token_characters(self) -> tuple[set[str], set[str], set[str]]:
        """The pairs within added tokens, and the last and first characters of those that change their neighbours."""
        inner_pairs, last_characters, first_characters = set[str](), set(), set()
        for token in self._added_tokens:
            text = token["content"].lower()
            inner_pairs.update(text[index : index + 2] for index in range(len(text) - 1))
            if self._restarts_after_added_token or token["rstrip"] or token["single_word"]:
                last_characters.add(token["content"][-1])
            if token["single_word"]:
                first_characters.add(token["content"][0])
        return inner_pairs, last_characters, first_characters

    @cached_property
    def _characters_joined_to(self) -> dict[str, set[str]]:
        """For each separator that is a token, the characters that come right before it within any token."""
        vocabulary = self._tokenizer.get_vocab(with_added_tokens=False)
        tokens = "\0".join(vocabulary)
        return {
            separator: {before[-1:] for before in tokens.split(separator)[:-1]}
            for separator in _SEPARATORS + "▁"
            if separator in vocabulary
        }


def _splitting_rule(step: Mapping[str, Any]) -> Callable[[str, str], bool]:
    """Return a test of whether this pre-tokenizer splits between two characters, whatever stands around them."""
    kind, separators = step["type"], set(_SEPARATORS)
    is_known = kind == "Split" and step["pattern"].get("Regex") in _WORD_PATTERNS and step["behavior"] == "Isolated"
    if is_known or kind == "Whitespace" or (kind == "ByteLevel" and step.get("use_regex")):
        return lambda last, following: last.isalnum() and following in separators
    if kind == "BertPreTokenizer":
        return lambda last, following: last == " " or following in separators
    if kind == "WhitespaceSplit" or (kind == "Metaspace" and step.get("split")):
        return lambda last, following: last.isalnum() and following == " "
    return lambda last, following: False


def _replaces_spaces(step: Mapping[str, Any]) -> bool:
    replaces = step["type"] == "Replace" and step["pattern"] == {"String": " "} and step["content"] == "▁"
    return replaces or (step["type"] == "Metaspace" and step["replacement"] == "▁")


def _adds_prefix_space(step: Mapping[str, Any]) -> bool:
    return step["type"] == "Metaspace" or bool(step.get("add_prefix_space"))


def _changes_only_spaces(step: Mapping[str, Any]) -> bool:
    return step["type"] == "WhitespaceSplit" or _replaces_spaces(step) or step.get("pattern") == {"String": " "}
