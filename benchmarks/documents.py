"""Long documents: masked batches beside transformers' collator, and windows beside `datasets.map` with overflow.

python benchmarks/documents.py --data bbc_news.jsonl --squad xquad.en.json
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from unittest.mock import patch

import datasets
import numpy as np
import torch
from timing import print_table, race
from transformers import AutoTokenizer, DataCollatorForLanguageModeling

import plait


def rows_of(data):
    loader = plait.Loader(data, batch_size=512, shuffle=False, return_tensors="np")
    rows = []
    for batch in loader:
        labels = batch.get("labels", batch["input_ids"])
        unmasked = np.where(labels == -100, batch["input_ids"], labels)
        rows += [ids[mask == 1].tolist() for ids, mask in zip(unmasked, batch["attention_mask"], strict=True)]
    return rows


def masked_batches(tokenizer, records, width, whole_word, rounds):
    """The collator starts from ready lists, with the special tokens' mask that makes it fastest."""
    data = plait.prepare(records, plait.recipes.masked_lm(tokenizer, max_length=width, whole_word=whole_word))
    options = {
        "return_overflowing_tokens": True,
        "return_special_tokens_mask": True,
        "return_offsets_mapping": whole_word,
    }
    encoded = tokenizer([record["text"] for record in records], truncation=True, max_length=width, **options)
    del encoded["overflow_to_sample_mapping"]
    rows = [dict(zip(encoded, values, strict=True)) for values in zip(*encoded.values(), strict=True)]
    for row in rows if whole_word else ():  # the collator cannot pad these
        row["offset_mapping"] += [(0, 0)] * (width - len(row["input_ids"]))
    collator = DataCollatorForLanguageModeling(tokenizer, whole_word_mask=whole_word)
    loader = plait.Loader(data, batch_size=32, shuffle=False)

    def collated():
        return (collator(rows[start : start + 32]) for start in range(0, len(rows), 32))

    # Random draws cannot agree, so the texts under the masks are compared, and the shares that are masked.
    chosen = torch.zeros(2)
    for pair in zip(loader, collated(), strict=True):
        ours, theirs = (batch["input_ids"].where(batch["labels"] == -100, batch["labels"]) for batch in pair)
        assert torch.equal(ours, theirs)
        chosen += torch.stack([(batch["labels"] != -100).sum() for batch in pair])
    assert 0.95 < chosen[0] / chosen[1] < 1.05, chosen
    seconds = race({"theirs": lambda: sum(1 for _ in collated()), "ours": lambda: sum(1 for _ in loader)}, rounds)
    each = {name: f"{1e6 * value / len(loader):,.0f}" for name, value in seconds.items()}
    return (
        f"32 x {width}{', whole words' * whole_word}",
        each["theirs"],
        each["ours"],
        f"{seconds['theirs'] / seconds['ours']:.1f}",
    )


def windows(job, records, spec, tokenize, rounds):
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "records.jsonl")
        path.write_text("".join(json.dumps(record) + "\n" for record in records))

        def theirs():
            loaded = datasets.Dataset.from_json(str(path), cache_dir=tempfile.mkdtemp(dir=scratch))
            return loaded.map(lambda rows: {"ids": tokenize(rows)}, batched=True, remove_columns=loaded.column_names)

        def ours():
            with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, PLAIT_CACHE=cache):  # nothing to reuse
                return plait.prepare(path, spec, out=tempfile.mkdtemp(dir=scratch))

        rows = rows_of(ours())
        assert rows == list(theirs()["ids"])
        seconds = race({"theirs": theirs, "ours": ours}, rounds)
    return (
        job,
        f"{len(rows):,}",
        f"{seconds['theirs']:.2f}",
        f"{seconds['ours']:.2f}",
        f"{seconds['theirs'] / seconds['ours']:.2f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="JSON Lines with an `article` each")
    parser.add_argument("--squad", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    datasets.disable_progress_bars()
    bert, gpt2 = map(AutoTokenizer.from_pretrained, ["google-bert/bert-base-uncased", "openai-community/gpt2"])
    texts = dict.fromkeys(json.loads(line)["article"] for line in args.data.read_text("utf-8").splitlines())
    articles = [{"text": text} for text in texts]  # without copies, which plait would tokenize once
    paragraphs = [
        each for article in json.loads(args.squad.read_text("utf-8"))["data"] for each in article["paragraphs"]
    ]
    questions = [{"context": each["context"], **own} for each in paragraphs for own in each["qas"]]

    cases = [(128, False), (512, False), (128, True)]
    print_table(
        ["Masked batch", "Collator, µs", "plait, µs", "Times faster"],
        (masked_batches(bert, articles, *case, args.rounds) for case in cases),
    )

    def overflow(tokenizer, stride, *columns, truncation=True):
        options = {"max_length": 128, "stride": stride, "return_overflowing_tokens": True}
        masks = {"return_attention_mask": False, "return_token_type_ids": False}
        return lambda rows: (
            tokenizer(*(rows[name] for name in columns), truncation=truncation, **options, **masks).input_ids
        )

    jobs = [
        (
            "pretraining, GPT-2",
            articles,
            plait.recipes.pretraining(gpt2, max_length=128, add_eos=False),
            overflow(gpt2, 1, "text"),
        ),
        ("masked_lm, BERT", articles, plait.recipes.masked_lm(bert, max_length=128), overflow(bert, 0, "text")),
        (
            "extraction, BERT",
            questions,
            plait.recipes.extraction(bert, max_length=128, overlap=48),
            overflow(bert, 48, "question", "context", truncation="only_second"),
        ),
    ]
    print_table(
        ["Windows of 128", "Rows", "datasets, s", "plait, s", "Times faster"],
        (windows(*job, args.rounds) for job in jobs),
    )


if __name__ == "__main__":
    main()
