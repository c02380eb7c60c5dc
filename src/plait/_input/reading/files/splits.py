"""Training and held-out files, told apart by their names, so that a folder or a glob never joins them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache

from plait._core.errors import Error

# The words of the Hugging Face Hub's rules, and those of well-known corpora.
_SPELLINGS = {
    "train": "train|training|trn",
    "validation": "validation|validate|valid|val|dev|devel|development",
    "test": "test|testing|tst|test[ab]|testmini|devtest|newstest|eval|evaluation|heldout|holdout",
}
_SPLITS = {split: re.compile(f"({words})(set|data|split)?") for split, words in _SPELLINGS.items()}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_HELD_OUT = re.compile(r"(h[eo]ld)[-_ ](out)", re.IGNORECASE)


def split_words(path: str) -> frozenset[str]:
    """Return the words in a path that name a split: `en/Dev-00001.parquet` gives {"dev"}, `latest.jsonl` none."""
    words = map(str.lower, _WORD.findall(_HELD_OUT.sub(lambda found: f"{found[1]}{found[2]}".lower(), path)))
    return frozenset(word for word in words if split_of(word))


def is_held_out(path: str) -> bool:
    splits = set(map(split_of, split_words(path)))
    return bool(splits) and "train" not in splits


def refuse_mixed_splits(name: str, paths: Sequence[str]) -> None:
    """Refuse files of different splits. `paths` are relative to the folder or the glob `name`.

    A word that is in all the paths names no split.
    """
    words = [split_words(path) for path in paths]
    shared = frozenset.intersection(*words) if words else frozenset()
    examples: dict[frozenset[str | None], str] = {}
    for path, own in zip(paths, words, strict=True):
        examples.setdefault(frozenset(map(split_of, own - shared)), path)
    held_out = next((path for splits, path in examples.items() if splits - {"train"}), None)
    if held_out is not None and len(examples) > 1:
        other = examples.get(frozenset({"train"})) or next(path for path in examples.values() if path != held_out)
        raise Error(
            f"{name} holds files of different splits, such as {other} and {held_out}, so held-out records could be "
            "trained on. Name one split's file, folder or glob. If they are meant as one set, pass a list of their "
            "paths or globs, or a .txt file with one path a line."
        )


@lru_cache(maxsize=1024)
def split_of(word: str) -> str | None:
    """Return the split that a word names, such as "validation" for "dev", or None."""
    return next((split for split, spellings in _SPLITS.items() if spellings.fullmatch(word)), None)
