"""How fast batches of 16 queries with 16 passages each are made, beside a hand-written collator.

python benchmarks/batches.py --data nq_open_oracle.jsonl
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from timing import print_table, race
from torch.nn.utils.rnn import pad_sequence

import plait

BATCH, GROUP = 16, 16


def read_records(path, negatives):
    """Each question with its gold passage, and other questions' passages as negatives."""
    rows = [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]
    passages = [{"title": row["ctxs"][0]["title"], "text": row["ctxs"][0]["text"]} for row in rows]
    rng = random.Random(0)
    return [
        {
            "query": row["question"],
            "positives": [own | {"score": 1.0}],
            "negatives": [other | {"score": rng.random()} for other in rng.sample(passages, negatives)],
        }
        for row, own in zip(rows, passages, strict=True)
    ]


def ready_lists(tokenizer, records, batch):
    """What a hand-written collator starts from: the batch's records, already tokenized and with members chosen."""
    chosen = [records[number] for number in batch.info.records]
    group = batch["passages"]
    members = zip(group["owner"].tolist(), group["role"].tolist(), batch.info.members["passages"], strict=True)
    passages = [chosen[owner][["positives", "negatives"][role]][place] for owner, role, place in members]
    queries = tokenizer([record["query"] for record in chosen], truncation=True, max_length=32)
    texts = tokenizer([p["title"] for p in passages], [p["text"] for p in passages], truncation=True, max_length=144)
    return [as_rows(queries), as_rows(texts)]


def as_rows(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def with_pad_sequence(rows):
    keys = [key for key in rows[0] if key != "attention_mask"]
    batch = {key: pad_sequence([torch.tensor(row[key]) for row in rows], batch_first=True) for key in keys}
    lengths = torch.tensor([len(row["input_ids"]) for row in rows])
    return batch | {"attention_mask": (torch.arange(lengths.max()) < lengths[:, None]).long()}


def require_equal(ours, theirs):
    for own, other in zip(ours, theirs, strict=True):
        if set(own) != set(other) or not all(torch.equal(own[key], other[key]) for key in own):
            raise SystemExit("The batches differ.")


def report(title, calls, batches, rounds):
    seconds = race(calls, rounds)
    rows = [(name, f"{1e6 * s / batches:,.0f}", f"{seconds['`tokenizer.pad`'] / s:.1f}") for name, s in seconds.items()]
    print_table([title, "µs a batch", "Times faster"], rows)
    print()


def from_the_store(tokenizer, loader, lists, rounds):
    def epoch():
        loader.set_epoch(loader.state_dict()["epoch"] + 1)  # so that each round plans and draws anew
        for _ in loader:
            pass

    streams = [(batch["query"], batch["passages"]["text"]) for batch in loader]
    for ours, rows in zip(streams, lists, strict=True):
        require_equal(ours, [tokenizer.pad(side, return_tensors="pt") for side in rows])
        require_equal(ours, map(with_pad_sequence, rows))
    arrays = [tensor.numpy() for stream in streams[0] for tensor in stream.values()]

    def each(collate):
        def run():
            for rows in lists:
                collate(rows)

        return run

    calls = {
        "`tokenizer.pad`": each(lambda rows: [tokenizer.pad(side, return_tensors="pt") for side in rows]),
        "`pad_sequence`": each(lambda rows: list(map(with_pad_sequence, rows))),
        "`plait.Loader`, planning and drawing included": epoch,
        "A bare copy of one batch's arrays": each(lambda _: list(map(np.copy, arrays))),
    }
    report("An epoch", calls, len(lists), rounds)


def from_token_lists(tokenizer, lists, rounds):
    members = plait.Group(plait.Take({"ids": "passages"}), {"text": plait.Tokens("ids")})
    spec = plait.Spec({"query": plait.Tokens("query"), "passages": members})
    lists = [[[{"input_ids": row["input_ids"]} for row in side] for side in rows] for rows in lists]
    batches = [
        [
            {"query": query["input_ids"], "passages": [row["input_ids"] for row in texts[n * GROUP : (n + 1) * GROUP]]}
            for n, query in enumerate(queries)
        ]
        for queries, texts in lists
    ]
    for records, rows in zip(batches, lists, strict=True):
        batch = spec.collate(records)
        require_equal(
            [batch["query"], batch["passages"]["text"]], [tokenizer.pad(s, return_tensors="pt") for s in rows]
        )

    def pad():
        for rows in lists:
            for side in rows:
                tokenizer.pad(side, return_tensors="pt")

    def collate():
        for records in batches:
            spec.collate(records)

    report("Token lists, ids and mask", {"`tokenizer.pad`": pad, "`spec.collate`": collate}, len(lists), rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="JSON Lines with `question` and `ctxs` [{title, text}]")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.tokenizer)
    records = read_records(arguments.data, negatives=50)
    with tempfile.TemporaryDirectory() as folder:
        data = plait.prepare(records, plait.recipes.retrieval(tokenizer, group_size=GROUP), out=Path(folder, "store"))
        loader = plait.Loader(data, batch_size=BATCH, drop_last=True)
        lists = [ready_lists(tokenizer, records, batch) for batch in loader]
        loader.set_epoch(0)
        from_the_store(tokenizer, loader, lists, arguments.rounds)
    from_token_lists(tokenizer, lists, arguments.rounds)


if __name__ == "__main__":
    main()
