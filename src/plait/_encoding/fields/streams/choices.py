"""The allowed answers of a slot, as a sparse trie over their tokens."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from plait._core.errors import Fault, SpecError, not_among, show
from plait._core.padding import IGNORED, pad_rows, padded_width
from plait._core.ragged import Array, Ragged, owners, ranges, starts_and_lengths
from plait._encoding.fields.items import Items
from plait._encoding.fields.streams.token_rows import for_each
from plait._encoding.layouts import Layout
from plait._encoding.text.rendered import Kind
from plait._encoding.text.token_row import TokenRow


class Choices:
    """Checks each row's answer against the allowed ones, and lays out which tokens are allowed at each step.

    `samples` has a made-up row for each allowed answer, which shows its tokens in context. With `prompt_only`, the
    stream's rows end before their answer, and a record need not have one. A row's *gold* is its answer's number.
    """

    def __init__(self, column: str, answers: Sequence[str], samples: Sequence[TokenRow], *, prompt_only: bool) -> None:
        self.answers, self._column, self._prompt_only = list(answers), column, prompt_only
        self._numbers = {answer: number for number, answer in enumerate(answers)}
        self.samples = samples
        firsts, tokens = zip(*map(answer_of, samples), strict=True)
        if not all(firsts):
            raise SpecError(f"Each choice for {column!r} needs tokens of its own, and a prompt before it.")
        for (ids, answer), (other_ids, other) in pairwise(sorted(zip(tokens, answers, strict=True))):
            if other_ids[: len(ids)] == ids:
                cure = "Keep one of them" if ids == other_ids else "End the answer with a token: add_eos=True"
                raise SpecError(f"The tokens of the choice {show(other)} begin with all of {show(answer)}. {cure}.")
        self._tails = [len(sample) - first for sample, first in zip(samples, firsts, strict=True)]
        self._longest_tail = max(self._tails)
        self._merging = [
            answer for answer, token_row in zip(answers, samples, strict=True) if token_row.answer_overlaps_prompt
        ]
        self.use_tokens(tokens)

    def use_tokens(self, tokens: Sequence[list[int]]) -> None:
        """Set the ids of each answer. A store has its own, which may come from other rules than today's."""
        self.tokens, self._ids = list(tokens), Ragged.from_lists(tokens)
        self._nodes, self._allowed = _trie(tokens)

    def read(self, items: Items, answers: Sequence[str]) -> list[int]:
        """Return each item's gold, or -1 if it has none."""
        golds = [self._numbers.get(answer, -1) for answer in answers]
        for item, (gold, answer) in enumerate(zip(golds, answers, strict=True)):
            if gold < 0 and (answer or not self._prompt_only):
                problem = f"the answer {show(answer)} is not among the choices"
                items.fail(item, not_among("answer not allowed", self._column, problem, answer, self.answers))
        return golds

    def room(self, gold: int) -> int:
        """Return the tokens to keep free: each row is cut as if it had the longest answer, so no length tells."""
        return self._longest_tail - (0 if self._prompt_only else self._tails[gold])

    def check(self, token_row: TokenRow, gold: int) -> Fault | None:
        """Return a fault if the answer has other tokens in this row than it has in its sample."""
        if self._prompt_only and self._merging:  # its tokens would be scored after a prompt that they repeat
            problem = f"the choice {show(self._merging[0])} merges with the end of the prompt into one token"
            return Fault("answer merges", self._column, problem, "Put a space before it")
        if gold < 0 or self._prompt_only:
            return None
        first, ids = answer_of(token_row)
        if first and ids == self.tokens[gold]:
            return None
        problem = "the answer has no prompt before it, or merges with it into other tokens than its choice has"
        return Fault("answer merges", self._column, problem, "End the template's prompt with a mark such as ':'")

    def encode(self, token_rows: Sequence[TokenRow | None], golds: list[int]) -> Array:
        """Return the array to store: each row's gold, and the position of its first answer token."""
        start_of_answer = len if self._prompt_only else lambda token_row: answer_of(token_row)[0]
        return np.array([golds, for_each(token_rows, start_of_answer)], np.int32).T.copy()

    def lay_out(self, golds: Array, layout: Layout, *, filler: bool) -> dict[str, Any]:
        gold, first = golds.T.astype(np.int64, order="C")
        starts, sizes = starts_and_lengths(self._ids.offsets, np.maximum(gold, 0))
        sizes = np.ones_like(sizes) if self._prompt_only else sizes
        sequences, steps = owners(sizes), ranges(starts, sizes)
        row, col = layout.locate(sequences, ranges(first - 1, sizes))  # a token's logits stand one before it
        allowed, lengths = self._allowed.take(self._nodes[steps]), self._ids.lengths
        gold = np.full_like(gold, -1) if filler else gold
        return {
            "row": row,
            "col": col,
            "sizes": sizes,
            "target": np.where(gold[sequences] < 0, IGNORED, self._ids.values[steps].astype(np.int64)),
            "allowed": allowed.values.astype(np.int64),
            "allowed_sizes": allowed.lengths,
            "gold": gold,
            "ids": pad_rows(self._ids.values, self._ids.starts, lengths, padded_width(lengths), IGNORED),
            "lengths": lengths,
        }


def answer_of(token_row: TokenRow) -> tuple[int, list[int]]:
    """Return where a row's supervised tokens start, and their ids."""
    positions = (token_row.edited_kinds() == Kind.SUPERVISED.value).nonzero()[0]
    return int(positions[0]) if len(positions) else 0, token_row.edited_ids()[positions].tolist()


def _trie(choices: Sequence[list[int]]) -> tuple[Array, Ragged]:
    """Build the trie. Return the node that each token of each choice leaves, and the ids that each node allows."""
    children: list[dict[int, int]] = [{}]
    nodes = []
    for ids in choices:
        node = 0
        for id in ids:
            nodes.append(node)
            if id not in children[node]:
                children[node][id] = len(children)
                children.append({})
            node = children[node][id]
    return np.array(nodes), Ragged.from_lists(list(edges) for edges in children)
