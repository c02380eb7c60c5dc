"""OFA's CoLA dataset, its collator and its trie: a prompt whose answer is one of a few. fairseq is not needed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from plait._core.arguments import require_count, require_one_of
from plait._core.errors import Error, RecordError, show
from plait.compat._rows import Features, column, optional_column

__all__ = ["COLADataset", "Trie", "collate"]

_BEFORE, _AFTER = ' is the text " ', ' " grammatically correct?'
_UNLABELLED = (None, "", -1, "-1")


class Trie:
    """The tokens that may follow a prefix: after `insert([0, 7, 2])`, `get_next_layer([0])` is [7]."""

    def __init__(self, eos: int) -> None:
        self.eos = eos
        self._root: dict[int, Any] = {}

    def insert(self, word: Iterable[int]) -> None:
        node = self._root
        for token in word:
            node = node.setdefault(int(token), {})

    def get_next_layer(self, word: Iterable[int]) -> list[int]:
        """Return the tokens that may follow `word`, in the order of insertion. Only EOS follows an unknown prefix."""
        node = self._root
        for token in map(int, word):
            if token not in node:
                return [self.eos]
            node = node[token]
        return list(node)


class COLADataset(torch.utils.data.Dataset[dict[str, Any]]):
    """Rows of (sentence, label) as OFA's prompt, with the answer as the only target.

    `bpe` needs `encode(text)`, and a dictionary `bos()`, `pad()`, `eos()`, `len()` and `encode_line`, as in fairseq.
    A label is an index into `answers`, as a number or a string; None, "" or -1 leaves the row without a target.
    `max_src_length` counts words. `max_positions` counts the model's tokens, and only the sentence is cut to meet it.
    """

    def __init__(
        self,
        split: str,
        dataset: Any,
        bpe: Any,
        src_dict: Any,
        tgt_dict: Any = None,
        max_src_length: int = 512,
        max_tgt_length: int = 30,
        constraint_trie: Any = None,
        prompt_type: str = "none",
        *,
        answers: Sequence[str] = ("no", "yes"),
        max_positions: int = 1024,
    ) -> None:
        require_one_of("prompt_type", prompt_type, ("none", "src", "prev_output"))
        require_count("max_positions", max_positions)
        self.split, self.dataset, self.bpe = split, dataset, bpe
        self.src_dict, self.tgt_dict = src_dict, src_dict if tgt_dict is None else tgt_dict
        self.max_src_length, self.max_tgt_length = max_src_length, max_tgt_length
        self.constraint_trie, self.prompt_type = constraint_trie, prompt_type
        self.bos, self.pad, self.eos = src_dict.bos(), src_dict.pad(), src_dict.eos()
        self._answers = {str(label): (answer, self._encode(f" {answer}")) for label, answer in enumerate(answers)}
        longest = max(len(ids) for _, ids in self._answers.values())
        if longest > max_tgt_length:
            raise Error(f"An answer has {longest} tokens, but max_tgt_length is {max_tgt_length}. Raise it.")
        # A decoder that repeats the source must still have room for the answer.
        self._room = max_positions - 2 - (0 if prompt_type == "none" else longest - 1)
        self._ending = self._encode(_AFTER)
        if self._room <= len(self._encode(_BEFORE.rstrip())) + len(self._ending):
            raise Error(f"max_positions={max_positions} leaves no room for a sentence in the prompt. Raise it.")

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sentence, label = self.dataset[index]
        answer, answer_ids = self._answer(index, label)
        source = [self.bos, *self._prompt(sentence), self.eos]
        decoder_prefix = {"none": source[:1], "src": source, "prev_output": source[:-1]}[self.prompt_type]
        padding = self.tgt_dict.pad()
        example = {
            "source": torch.tensor(source),
            "target": torch.tensor([padding] * (len(decoder_prefix) - 1) + (answer_ids or [padding])),
            "prev_output_tokens": torch.tensor(decoder_prefix + answer_ids[:-1]),
            "ref_dict": {} if answer is None else {answer: 1.0},
        }
        if self.constraint_trie is not None:
            example["constraint_mask"] = self._constraint_mask(index, len(decoder_prefix) - 1, answer_ids)
        return example

    def collater(self, samples: Features, pad_to_length: int | Mapping[str, int] | None = None) -> dict[str, Any]:
        """Collate items. `pad_to_length` is a least width: a number, or fairseq's {"source": ..., "target": ...}."""
        return collate(samples, self.pad, self.eos, pad_to_length=pad_to_length)

    def _encode(self, text: str) -> list[int]:
        return self.tgt_dict.encode_line(self.bpe.encode(text), add_if_not_exist=False, append_eos=False).tolist()

    def _prompt(self, sentence: str) -> list[int]:
        ids = self._encode(_BEFORE + " ".join(sentence.lower().split()[: self.max_src_length]) + _AFTER)
        return ids if len(ids) <= self._room else ids[: self._room - len(self._ending)] + self._ending

    def _answer(self, index: int, label: object) -> tuple[str | None, list[int]]:
        if label in _UNLABELLED:
            return None, []
        if str(label) not in self._answers:
            cure = f"Choose from {show(list(self._answers))}"
            raise RecordError(f"row {index}", "label", f"{show(label)} is not a label", cure)
        return self._answers[str(label)]

    def _constraint_mask(self, index: int, first: int, answer_ids: list[int]) -> torch.Tensor:
        length = max(len(answer_ids), 1)
        mask = np.zeros((first + length, len(self.tgt_dict)), np.bool_)
        for position in range(length):
            mask[first + position, self.constraint_trie.get_next_layer([self.bos, *answer_ids[:position]])] = True
            if answer_ids and not mask[first + position, answer_ids[position]]:
                problem = f"constraint_trie does not allow the answer, whose ids are {answer_ids}"
                raise RecordError(f"row {index}", "label", problem, "Insert BOS, the answer and EOS into the trie")
        return torch.from_numpy(mask)


def collate(
    samples: Features, pad_idx: int, eos_idx: int, *, pad_to_length: int | Mapping[str, int] | None = None
) -> dict[str, Any]:
    """Pad items of `COLADataset` on the right into fairseq's batch. `constraint_masks` is dense: [B, T, V]."""
    if not len(samples):
        return {}
    widths = pad_to_length if isinstance(pad_to_length, Mapping) else dict.fromkeys(("source", "target"), pad_to_length)

    def stack(key: str) -> torch.Tensor | None:
        rows = optional_column(samples, key)
        return None if rows is None else _stack(rows, pad_idx, widths.get("target"))

    source, target = _stack(column(samples, "source"), pad_idx, widths.get("source")), stack("target")
    references = optional_column(samples, "ref_dict")
    return {
        "nsentences": len(samples),
        "ntokens": int(((source if target is None else target) != pad_idx).sum()),
        "net_input": {
            "src_tokens": source,
            "src_lengths": (source != pad_idx).sum(1),
            "prev_output_tokens": None if target is None else stack("prev_output_tokens"),
        },
        "ref_dict": None if references is None else np.array(references),
        "constraint_masks": stack("constraint_mask"),
        "target": target,
    }


def _stack(rows: list[torch.Tensor], fill: int, least_width: int | None) -> torch.Tensor:
    """Pad and stack the rows. Each cell is written only once, which matters for a mask of tens of megabytes."""
    arrays = [row.numpy() for row in rows]
    width = max(least_width or 0, *map(len, arrays))
    stacked = np.empty((len(arrays), width, *arrays[0].shape[1:]), arrays[0].dtype)
    for out, row in zip(stacked, arrays, strict=True):
        out[: len(row)], out[len(row) :] = row, fill
    return torch.from_numpy(stacked)
