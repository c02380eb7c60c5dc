"""BRIO's dataset and collator: a source, its reference summary and its candidates, best first."""

from __future__ import annotations

import json
import os
import re
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from plait._core.errors import Error, RecordError, show, suggest
from plait._core.padding import padded_width
from plait._core.ragged import Ragged
from plait.compat._rows import Features, column, pad_to_width, require_features

__all__ = ["BrioDataset", "collate_mp_brio", "to_cuda"]

_NUMBERED = re.compile(r"[0-9]+\.json")


class BrioDataset(torch.utils.data.Dataset[dict[str, Any]]):
    """The files `0.json`, `1.json`, ... of a folder, or those that a text file lists, tokenized as they are read.

    An item has `src_input_ids` [S] and `candidate_ids` [1 + K, T], the reference first; with `is_test`, also `data`.
    The first `max_num` candidates are kept, and then sorted. `max_num=-1` keeps them all, and a length of -1
    means the tokenizer's own limit.
    """

    def __init__(
        self,
        fdir: str | os.PathLike[str],
        model_type: str,
        max_len: int = -1,
        is_test: bool = False,
        total_len: int = 512,
        is_sorted: bool = True,
        max_num: int = -1,
        is_untok: bool = True,
        is_pegasus: bool = False,
        num: int = -1,
    ) -> None:
        self.files = _list_files(Path(fdir))[: _limit(num)]
        # BRIO's own classes, because on transformers 4 their fast versions can give other ids.
        tokenizer_class = transformers.PegasusTokenizer if is_pegasus else transformers.BartTokenizer
        self.tok = tokenizer_class.from_pretrained(model_type)
        self.maxlen, self.total_len, self.maxnum = max_len, total_len, max_num
        self.is_test, self.sorted, self.is_untok, self.is_pegasus = is_test, is_sorted, is_untok, is_pegasus

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, idx: int) -> dict[str, Any]:
        file = self.files[idx]
        suffix = "_untok" if self.is_untok else ""
        keys = [key + suffix for key in ("article", "abstract", "candidates")]
        record = _read(file, keys)
        article, abstract, candidates = itemgetter(*keys)(record)
        try:
            source = _joined(article)
            summaries = [_joined(abstract), *(_joined(candidate[0]) for candidate in self._ranked(candidates))]
            if "candidates" in record:
                record["candidates"] = self._ranked(record["candidates"])
        except (TypeError, LookupError):
            cure = "Give each text as a list of sentences and each candidate as [sentences, score]"
            raise RecordError(file, None, "the record is not in BRIO's layout", cure) from None

        start = [self.tok.pad_token_id] if self.is_pegasus else []  # Pegasus' decoder starts from the pad id
        rows = Ragged.from_lists(start + ids for ids in self._encode(summaries, self.maxlen))
        item = {
            "src_input_ids": torch.tensor(self._encode([source], self.total_len)[0]),
            "candidate_ids": torch.from_numpy(pad_to_width(rows, padded_width(rows.lengths), self.tok.pad_token_id)),
        }
        return {**item, "data": record} if self.is_test else item

    def _ranked(self, candidates: list[Any]) -> list[Any]:
        kept = candidates[: _limit(self.maxnum)]
        return sorted(kept, key=lambda candidate: -candidate[1]) if self.sorted else kept

    def _encode(self, texts: list[str], length: int) -> list[list[int]]:
        return self.tok(texts, truncation=True, max_length=_limit(length), return_attention_mask=False)["input_ids"]


def collate_mp_brio(batch: Features, pad_token_id: int, is_test: bool = False) -> dict[str, Any]:
    """Pad items into `src_input_ids` [B, S] and `candidate_ids` [B, 1 + K, T]. With `is_test`, add `data`."""
    require_features(batch)
    groups = column(batch, "candidate_ids")
    fewest, most = min(map(len, groups)), max(map(len, groups))
    if fewest != most:  # rows of padding would not do: BRIO's score divides by a candidate's length
        raise Error(
            f"Every source needs the same number of candidates, but this batch has {fewest - 1} to {most - 1}. "
            "Lower max_num, batch one source at a time, or use plait.recipes.ranking, whose groups may differ."
        )
    candidates = pad_sequence([row for group in groups for row in group], True, pad_token_id)
    collated = {
        "src_input_ids": pad_sequence(column(batch, "src_input_ids"), True, pad_token_id),
        "candidate_ids": candidates.view(len(batch), most, -1),
    }
    return {**collated, "data": column(batch, "data")} if is_test else collated


def to_cuda(batch: dict[str, Any], gpuid: int | str | torch.device) -> None:
    """Move a batch's tensors to a device, in place."""
    batch.update({key: value.to(gpuid) for key, value in batch.items() if key != "data"})


def _limit(number: int) -> int | None:
    return number if number > 0 else None


def _joined(sentences: list[str] | str) -> str:
    return sentences if isinstance(sentences, str) else " ".join(sentences)


def _list_files(source: Path) -> list[str]:
    if not source.is_dir():
        return [line.strip() for line in source.read_text("utf-8-sig").splitlines() if line.strip()]
    numbered = [file for file in source.iterdir() if _NUMBERED.fullmatch(file.name)]
    if not numbered:
        raise Error(f"fdir must hold the files 0.json, 1.json and so on, but {show(str(source))} has none.")
    return [str(file) for file in sorted(numbered, key=lambda file: int(file.stem))]


def _read(file: str, keys: list[str]) -> dict[str, Any]:
    try:
        record = json.loads(Path(file).read_bytes())
    except ValueError as error:
        raise RecordError(file, None, f"the file is not JSON ({error})", "Mend it or remove it") from None
    if not isinstance(record, dict):
        raise RecordError(file, None, f"the file holds {show(record)}", "Give it one JSON object")
    for key in keys:
        if key not in record:
            raise RecordError(file, key, "the key is missing", f"Add it, or change is_untok. {suggest(key, record)}")
    return record
