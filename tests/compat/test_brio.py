import json
import random

import pytest
from support import BART, plain, sentence, tokenizer

import plait

torch = pytest.importorskip("torch")

from plait.compat.brio import BrioDataset, collate_mp_brio, to_cuda


def write_records(folder, candidate_counts):
    rng, records = random.Random(0), []
    for number, count in enumerate(candidate_counts):
        scores = rng.choices([0.1, 0.2, 0.3], k=count)
        record = {}
        for suffix in ("", "_untok"):
            record[f"article{suffix}"] = [sentence(rng) for _ in range(4)]
            record[f"abstract{suffix}"] = [sentence(rng), sentence(rng)]
            record[f"candidates{suffix}"] = [[[sentence(rng), sentence(rng)], score] for score in scores]
        (folder / f"{number}.json").write_text(json.dumps(record))
        records.append(record)
    return records


def slow_collate(records, *, max_len=None, total_len=512, max_num=None, is_sorted=True, is_untok=True):
    def encode(sentences, limit):
        return tokenizer(BART)(" ".join(sentences), truncation=True, max_length=limit)["input_ids"]

    suffix, sources, groups = "_untok" if is_untok else "", [], []
    for record in records:
        candidates = record[f"candidates{suffix}"][:max_num]
        if is_sorted:
            candidates = [one for score in (0.3, 0.2, 0.1) for one in candidates if one[1] == score]
        sources.append(encode(record[f"article{suffix}"], total_len))
        groups.append([encode(text, max_len) for text in [record[f"abstract{suffix}"], *(c[0] for c in candidates)]])
    source_width, width = max(map(len, sources)), max(len(row) for group in groups for row in group)
    return {
        "src_input_ids": [row + [1] * (source_width - len(row)) for row in sources],
        "candidate_ids": [[row + [1] * (width - len(row)) for row in group] for group in groups],
    }


@pytest.mark.parametrize(
    "options", [{}, {"max_len": 12, "total_len": 20, "max_num": 3}, {"is_sorted": False, "is_untok": False}]
)
def test_the_batch_equals_a_slow_collators(tmp_path, options):
    records = write_records(tmp_path, [5] * 11)
    (tmp_path / "notes.txt").write_text("a stray file")
    data = BrioDataset(tmp_path, BART, **options)
    assert len(data) == 11
    assert plain(collate_mp_brio(list(data), 1)) == slow_collate(records, **options)


def test_a_list_of_paths_is_read_and_test_mode_keeps_the_records(tmp_path):
    records = write_records(tmp_path, [4, 4, 4])
    (tmp_path / "list.txt").write_text("".join(f"{tmp_path / name}\n\n" for name in ("2.json", "0.json", "1.json")))
    batch = collate_mp_brio(list(BrioDataset(tmp_path / "list.txt", BART, is_test=True, max_num=3, num=2)), 1, True)
    for kept, record in zip(batch["data"], [records[2], records[0]], strict=True):
        best_first = sorted(record["candidates"][:3], key=lambda candidate: candidate[1], reverse=True)
        assert kept == record | {"candidates": best_first}
    to_cuda(batch, "meta")
    assert batch["candidate_ids"].device.type == batch["src_input_ids"].device.type == "meta"


def test_pegasus_candidates_start_from_the_pad_id(tmp_path):
    write_records(tmp_path, [2])
    data = BrioDataset(tmp_path, BART)
    plain_ids = data[0]["candidate_ids"].tolist()
    data.is_pegasus = True
    assert data[0]["candidate_ids"].tolist() == [[1, *row] for row in plain_ids]


def test_unequal_candidate_counts_are_named(tmp_path):
    write_records(tmp_path, [2, 4])
    with pytest.raises(plait.Error, match=r"same number of candidates.*2 to 4"):
        collate_mp_brio(list(BrioDataset(tmp_path, BART)), 1)


def test_a_bad_file_is_named(tmp_path):
    records = write_records(tmp_path, [2, 2, 2])
    (tmp_path / "0.json").write_text("{")
    (tmp_path / "1.json").write_text(json.dumps({"article": ["a"]}))
    (tmp_path / "2.json").write_text(json.dumps(records[2] | {"candidates_untok": [{"text": "a"}]}))
    data = BrioDataset(tmp_path, BART)
    for number, problem in enumerate(["not JSON", "'article_untok'.*is_untok", "not in BRIO's layout"]):
        with pytest.raises(plait.RecordError, match=rf"{number}\.json.*{problem}"):
            data[number]
