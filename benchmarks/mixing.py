"""A mix of 20 datasets: planning an epoch beside one dataset of that size, and batches beside `datasets`.

    python benchmarks/mixing.py --data nq_open_oracle.jsonl

Planning takes 10 million records of generated ids, with the lengths of the file's passages. It is timed from making the
loader to its first batch. The batches are of the passages themselves, and both ways have them tokenized already.
"""

import argparse
import json
import os
import tempfile
from collections import deque
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import torch
import transformers
from pyarrow import parquet
from timing import print_table, race

import plait

COUNT, BATCH_SIZE = 20, 64
TOKENIZER = "sentence-transformers/all-MiniLM-L6-v2"
WEIGHTS = {str(number): (number + 1) ** -0.5 for number in range(COUNT)}


def pieces(data):
    """The n-th has a size in proportion to 1 / n. Under the weights, the large ones go on and the small ones repeat."""
    ends = np.cumsum([0, *(1 / np.arange(1, COUNT + 1))])
    ends = (ends / ends[-1] * len(data)).round().astype(int)
    return {
        name: data.select(np.arange(start, stop)) for name, start, stop in zip(WEIGHTS, ends, ends[1:], strict=False)
    }


def first_batch(data, options):
    return next(iter(plait.Loader(data, return_tensors="np", **options)))


def planning(folder, texts, records):
    rng = np.random.default_rng(0)
    lengths = rng.choice([len(text.split()) for text in texts], records // 100)
    ids = pa.ListArray.from_arrays(
        np.append(0, lengths.cumsum()).astype(np.int32), rng.integers(999, size=lengths.sum())
    )
    parquet.write_table(pa.table({"input_ids": ids}), folder / "ids.parquet")
    whole = plait.concat([plait.prepare(folder / "ids.parquet", plait.Spec({"ids": plait.Tokens()}))] * 100)
    named = pieces(whole)
    mixes = {
        "one dataset": whole,
        "each record once": plait.mix(named),
        "by records": plait.mix(named, weights=WEIGHTS),
        "by tokens": plait.mix(named, weights=WEIGHTS, by="tokens"),
        "by records, separate": plait.mix(named, weights=WEIGHTS, separate=True),
    }
    for options in ({"batch_size": BATCH_SIZE}, {"max_tokens": 8192}):
        seconds = race({name: partial(first_batch, data, options) for name, data in mixes.items()}, rounds=5)
        for name, taken in seconds.items():
            yield next(iter(options)), name, f"{taken:.2f}", f"{taken / seconds['one dataset']:.2f}"


def batches(folder, texts):
    tokenizer, spec = (
        transformers.AutoTokenizer.from_pretrained(TOKENIZER),
        plait.recipes.text(TOKENIZER, max_length=256),
    )
    named = pieces(plait.prepare([{"text": text} for text in texts * 8], spec))
    named = {  # a store each, as users have
        name: plait.prepare([{"text": texts[number % len(texts)]} for number in data.origins], spec, out=folder / name)
        for name, data in named.items()
    }
    tables = [plait.integrations.to_datasets(data) for data in named.values()]
    collator = transformers.DataCollatorWithPadding(tokenizer)

    def theirs(size, **options):
        mixed = datasets.interleave_datasets(tables, **options).select(range(size))
        return torch.utils.data.DataLoader(mixed, BATCH_SIZE, collate_fn=collator)

    # Random draws cannot agree, but equal weights in order do: both then take a record of each dataset in turn.
    in_turn = plait.mix(named, weights=dict.fromkeys(named, 1), size=COUNT * 64)
    ours = plait.Loader(in_turn, batch_size=BATCH_SIZE, shuffle=False)
    for one, other in zip(ours, theirs(COUNT * 64), strict=True):
        assert all(one[key].equal(other[key]) for key in other), "the batches differ"

    size, shares = 12_800, np.array(list(WEIGHTS.values())) / sum(WEIGHTS.values())
    loaders = {
        "interleave_datasets": theirs(size, probabilities=shares, seed=0, stopping_strategy="all_exhausted"),
        "plait.mix": plait.Loader(plait.mix(named, weights=WEIGHTS, size=size), batch_size=BATCH_SIZE),
        "plait.mix, separate": plait.Loader(
            plait.mix(named, weights=WEIGHTS, size=size, separate=True), batch_size=BATCH_SIZE
        ),
    }
    seconds = race({name: partial(deque, loader, 0) for name, loader in loaders.items()}, rounds=5)
    for name, taken in seconds.items():
        yield name, f"{1e6 * taken / len(loaders[name]):,.0f}", f"{seconds['interleave_datasets'] / taken:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--records", type=int, default=10_000_000, help="to plan")
    args = parser.parse_args()
    with args.data.open(encoding="utf-8") as lines:
        texts = [record["ctxs"][0]["text"] for record in map(json.loads, lines)]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PLAIT_CACHE"] = scratch
        print_table(
            ["Batches by", "Data", "Seconds", "Times one dataset"], planning(Path(scratch), texts, args.records)
        )
        print()
        print_table(["Way", "µs a batch", "Times faster"], batches(Path(scratch), texts))


if __name__ == "__main__":
    main()
