"""The options that a user gives one column of a template: how it is cut, supervised or sent to a second encoder."""

from __future__ import annotations

import copy
import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

import numpy as np

from plait._core.arguments import require_count, require_one_of, suggests_options
from plait._core.errors import SpecError, show
from plait._core.ragged import Array, Ragged, owners, ranges
from plait._encoding.text.tokenizer import Tokenizer, TokenizerLike

Escape = bool | Literal["always"]


@suggests_options
@dataclass(frozen=True)
class Chunks:
    """Send a slot's text to a second encoder in chunks, and leave a placeholder for each selected position.

    A chunk has up to `size` tokens, special tokens included. With `ratio` k, positions k - 1, 2k - 1, ... and the
    last are selected: size 8 and ratio 4 turn 10 tokens into chunks of 8 and 6, which select [3, 7] and [3, 5].
    From a list of ratios each record draws one, by its prompt and `seed`. `select` names the positions instead,
    such as [0] or [-1]. A placeholder's id is `placeholder_id`, or else the stream's pad id.
    """

    tokenizer: TokenizerLike
    _: KW_ONLY
    size: int = 512
    ratio: int | Sequence[int] = 8
    select: Sequence[int] | None = None
    placeholder_id: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokenizer", Tokenizer.of(self.tokenizer))
        for name in ("ratio", "select"):
            object.__setattr__(self, name, copy.copy(getattr(self, name)))
        require_count("size", self.size, least=self.tokenizer.special_tokens["single"].size + 1)
        require_count("placeholder_id", self.placeholder_id, least=0, optional=True)
        ratios = self.ratio if isinstance(self.ratio, Sequence) else [self.ratio]
        for ratio in ratios or [0]:  # an empty list is refused too
            require_count("ratio", ratio)
        if self.select is not None and not (self.select and all(isinstance(index, int) for index in self.select)):
            raise SpecError(f"select must list positions in a chunk, such as [0], not {show(self.select)}.")
        limit = self.tokenizer.max_length
        if limit and self.size > limit:
            raise SpecError(f"A chunk of {self.size} tokens is over its encoder's limit of {limit}. Lower its size.")


@suggests_options
@dataclass(frozen=True, kw_only=True)
class Slot:
    """The options of one column of a template.

    Args:
        cut: Where the text loses tokens when the stream is too long. By default "end", or "start" in a `Text` whose
            tokenizer truncates on the left, and "never" for an answer. With "window" it loses none: the record becomes
            several rows, each with the rest of the template. With "random" it keeps a run of tokens that each stream
            draws afresh each epoch. Inference draws nothing, and cuts where the tokenizer does.
        order: Lower orders are cut first; within one order the longest goes first. By default 0, or 1 for an answer.
        supervise: The text is an answer: it and an end token right after it go into `labels`.
        choices: The only answers allowed. Implies `supervise`, and adds `choices` to the batch.
        chunks: The text goes to a second encoder, which adds `placeholders` and `chunks` to the batch.
        optional: A missing column counts as empty text.
        escape: Whether the name of a control token in the text stays text. A text that looks templated already is a
            bad record, unless this is False, which makes the names tokens, or "always", which spells them out.
        overlap: The tokens that a window shares with the one before. Supervised windows share one more, since a row's
            first token is no target.
        suffix: What follows the text unless that is empty, such as a line break after an optional title.
        continues: The answer continues the text before it, however that ends. The template's space between the two is
            left out if that text is empty, or if either has white space there. An answer at the very start of a row
            gets a start token before it.
        fraction: The least and the most of its tokens that a random crop keeps, such as Contriever's (0.1, 0.5), as far
            as the stream has room. By default it keeps all that fit.
    """

    cut: Literal["end", "start", "middle", "never", "window", "random"] | None = None
    order: int | None = None
    supervise: bool = False
    choices: Sequence[str] | None = None
    chunks: Chunks | None = None
    optional: bool = False
    escape: Escape = True
    overlap: int = 0
    suffix: str = ""
    continues: bool = False
    fraction: float | Sequence[float] | None = None

    def __post_init__(self) -> None:
        if self.choices is not None:
            are_texts = isinstance(self.choices, list | tuple) and all(isinstance(c, str) and c for c in self.choices)
            if not are_texts or not self.choices:
                raise SpecError(f"choices must be a list of answers, such as ['no', 'yes'], not {show(self.choices)}.")
            object.__setattr__(self, "choices", self.choices[:])
            object.__setattr__(self, "supervise", True)
        # No field of the dataclass, since those are saved with a spec.
        vars(self)["_has_default_cut"] = self.cut is None and not self.supervise
        if self.cut is None:
            object.__setattr__(self, "cut", "never" if self.supervise else "end")
        if self.order is None:
            object.__setattr__(self, "order", int(self.supervise))
        require_one_of("cut", self.cut, ("end", "start", "middle", "never", "window", "random"))
        require_one_of("escape", self.escape, (True, False, "always"))
        require_count("overlap", self.overlap, least=0)
        if self.overlap and self.cut != "window":
            raise SpecError("overlap is what windows share, so it needs cut='window'.")
        if self.fraction is not None:
            if self.cut != "random":
                raise SpecError("fraction is how much a random crop keeps, so it needs cut='random'.")
            object.__setattr__(self, "fraction", _checked_fraction(self.fraction))
        if not isinstance(self.suffix, str) or (self.suffix and (self.supervise or self.chunks)):
            raise SpecError(
                f"suffix is text after a slot that is no answer and has no chunks, not {show(self.suffix)}."
            )
        if self.choices is not None and self.cut != "never":
            raise SpecError("A slot with choices cannot be cut. Leave out cut=.")
        if self.continues and (self.choices is not None or not self.supervise):
            raise SpecError("continues is for an answer without choices. Pass supervise=True, or leave it out.")
        if self.chunks is not None and self.supervise:
            raise SpecError("A slot with chunks holds only placeholders, so it cannot be supervised.")


def _checked_fraction(given: object) -> tuple[float, float]:
    match given if isinstance(given, list | tuple) else (given, given):
        case [int() | float() as least, int() | float() as most] if 0 <= least <= most <= 1 and most > 0:
            return float(least), float(most)
    raise SpecError(f"fraction is a share up to 1, or the least and the most, as in (0.1, 0.5), not {show(given)}.")


def fraction_of(slot: Slot) -> Sequence[float]:
    """Return the least and the most of its tokens that a random crop keeps."""
    return slot.fraction if isinstance(slot.fraction, Sequence) else (1.0, 1.0)


def with_default_cut(slot: Slot, tokenizer: Tokenizer) -> Slot:
    """Return the slot, cut on the tokenizer's truncation side unless the user gave it a `cut`."""
    side = (slot.chunks.tokenizer if slot.chunks else tokenizer).traits.truncation_side
    return replace(slot, cut="start") if side == "left" and vars(slot)["_has_default_cut"] else slot


def ratios_of(chunks: Chunks) -> list[int]:
    return list(chunks.ratio) if isinstance(chunks.ratio, Sequence) else [chunks.ratio]


def wrap_chunks(chunks: Chunks, ids: Array) -> Array:
    """Divide the ids into chunks, each with its special tokens, and join those. All but the last have `size` tokens."""
    special_tokens = chunks.tokenizer.special_tokens["single"]
    before, after = special_tokens.arrays
    step = chunks.size - special_tokens.size
    arrays = [array for start in range(0, len(ids), step) for array in (before, ids[start : start + step], after)]
    return np.concatenate([ids[:0], *arrays])


def count_placeholders(chunks: Chunks, tokens: int, ratio: int) -> int:
    special_tokens = chunks.tokenizer.special_tokens["single"].size
    full, rest = divmod(tokens, chunks.size - special_tokens)
    if chunks.select is not None:
        return (full + 1 if rest else full) * len(chunks.select)
    last_chunk = rest + special_tokens if rest else 0
    return full * math.ceil(chunks.size / ratio) + math.ceil(last_chunk / ratio)


def tokens_that_fit(chunks: Chunks, placeholders: int, tokens: int, ratio: int) -> int:
    """Return how many of a context's `tokens` this many placeholders can stand for, but at least one."""
    too_many = bisect_right(range(tokens + 1), placeholders, key=lambda count: count_placeholders(chunks, count, ratio))
    return max(1, too_many - 1)


def selected_positions(chunks: Chunks, lengths: Array, ratios: Array) -> Ragged:
    """Return the selected positions in chunks of these lengths. A position past a chunk's end moves to that end."""
    if chunks.select is not None:
        select, last = np.array(chunks.select), lengths[:, None] - 1
        positions = np.clip(np.where(select < 0, last + 1 + select, select), 0, last)
        return Ragged.from_lengths(positions.ravel(), np.full(len(lengths), len(select)))
    counts = -(-lengths // ratios)
    chunk = owners(counts)
    return Ragged.from_lengths(np.minimum(ranges(1, counts) * ratios[chunk], lengths[chunk]) - 1, counts)
