"""Streaming from raw JSON Lines shards, shuffled and packed: tokens a second against `datasets` and Zephon.

    python benchmarks/streaming_files.py --documents bbc_news.jsonl --column article

It needs zephon. The shards' documents are made of the given ones' sentences in random order, so that no two are equal.
Each way runs in a fresh process, and is timed from making its dataset to the end of one pass. That includes loading the
library for `fast=True`, and starting workers. All give int64 tensors of one shape. The peers cut their rows from the
documents end to end and drop the last, short batch. plait packs whole documents, and adds labels, positions and bounds.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import torch
import transformers
from timing import print_table

import plait

ROWS, WIDTH, SHARDS = 8, 1024, 8
SHUFFLE_BUFFER = 1000  # documents, which is the default of `datasets`


def with_datasets(folder, tokenizer, workers):
    import datasets

    def pack(batch):
        ids = tokenizer(batch["text"], return_attention_mask=False)["input_ids"]
        joined = np.fromiter(chain.from_iterable([*each, tokenizer.eos_token_id] for each in ids), np.int64)
        return {"input_ids": list(joined[: len(joined) // WIDTH * WIDTH].reshape(-1, WIDTH))}

    files = sorted(map(str, folder.glob("*.jsonl")))
    data = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
    data = data.shuffle(seed=0, buffer_size=SHUFFLE_BUFFER).map(pack, batched=True, remove_columns=["text"])
    return (batch["input_ids"] for batch in torch.utils.data.DataLoader(data, ROWS, num_workers=workers))


def with_zephon(folder, tokenizer):
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    work = StaticMixtureWorkSource(
        [Dataset.from_path("text", str(folder))], MixtureSpec({"text": 1.0}), chunk_size=256, shuffle_within_shard=True
    )
    pipeline = Pipeline(work).tokenize(
        tokenizer, field="text", add_attention_mask=False, special_tokens="eos", parallelism=2
    )
    pipeline = pipeline.pack_flat(WIDTH, algorithm="wrap", emit_positions=False).batch(ROWS)
    pipeline = pipeline.options(runner="threads")  # its processes are slower on two cores
    return (batch.to_training()["input_ids"] for batch in pipeline)


def with_plait(folder, tokenizer, fast, workers):
    spec = plait.recipes.pretraining(tokenizer, max_length=WIDTH, layout=plait.Packed(rows=ROWS))
    data = plait.prepare(folder, spec, streaming=True, fast=fast)
    return (batch["labels"] for batch in plait.Loader(data, max_tokens=ROWS * WIDTH, num_workers=workers))


WAYS = {
    "`datasets`": partial(with_datasets, workers=0),
    "`datasets`, 2 workers": partial(with_datasets, workers=2),
    "Zephon, 2 threads": with_zephon,
    "plait": partial(with_plait, fast=False, workers=0),
    "plait, 2 workers": partial(with_plait, fast=False, workers=2),
    "plait, `fast=True`": partial(with_plait, fast=True, workers=0),
    "plait, `fast=True`, 2 workers": partial(with_plait, fast=True, workers=2),
}


def load_tokenizer():
    return transformers.AutoTokenizer.from_pretrained("openai-community/gpt2", model_max_length=10**9)


def write_shards(folder, args):
    """Return how often each token is in the documents, and how often it is a document's first."""
    lines = [line for path in args.documents for line in path.read_text("utf-8").split("\n") if line]
    texts = [json.loads(line)[args.column] for line in lines]
    rng, sentences = random.Random(0), [text.split(". ") for text in texts]
    pool, tokenizer = list(chain.from_iterable(sentences)), load_tokenizer()
    counts = np.zeros((2, len(tokenizer)), np.int64)
    for shard in range(SHARDS):
        documents, size = [], 0
        while size < args.megabytes * 1e6 / SHARDS:
            documents.append(". ".join(rng.sample(pool, len(rng.choice(sentences)))))
            size += len(documents[-1])
        (folder / f"{shard}.jsonl").write_text("".join(json.dumps({"text": each}) + "\n" for each in documents))
        ids = [[*each, tokenizer.eos_token_id] for each in tokenizer(documents)["input_ids"]]
        counts[0] += np.bincount(np.concatenate(ids), minlength=len(tokenizer))
        counts[1] += np.bincount([each[0] for each in ids], minlength=len(tokenizer))
    return counts


def one_pass(name, folder, result):
    tokenizer, kept, first = load_tokenizer(), [], None
    if "datasets" in name:
        import datasets  # noqa: F401
    elif "Zephon" in name:
        import zephon  # noqa: F401
    start = time.perf_counter()
    for batch in WAYS[name](folder, tokenizer):
        first = first or time.perf_counter() - start
        kept.append(batch.numpy().astype(np.int32))
    seconds = time.perf_counter() - start
    ids = np.concatenate(kept, axis=None)
    np.savez(result, seconds=seconds, first=first, counts=np.bincount(ids[ids >= 0], minlength=len(tokenizer)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--documents", type=Path, nargs="+", required=True)
    parser.add_argument("--column", default="text")
    parser.add_argument("--megabytes", type=int, default=150)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", default="", help="a part of the names of the ways to run")
    args = parser.parse_args()
    runs = {name: [] for name in WAYS if args.only in name}
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "shards")).mkdir()
        (every, firsts), result = write_shards(folder, args), Path(scratch, "result.npz")
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": scratch, "PLAIT_CACHE": scratch}
        for name in [*runs] * args.rounds:
            subprocess.run([sys.executable, __file__, "--pass", name, folder, result], env=environment, check=True)
            run = dict(np.load(result))
            counts = run["counts"] + firsts if "plait" in name else run["counts"]  # a first token is no label
            assert (counts <= every).all(), name
            assert counts.sum() >= every.sum() * (1 if "plait" in name else 0.9), name
            runs[name].append((float(run["first"]), counts.sum() / run["seconds"] / 1e6))
    medians = {name: [statistics.median(each) for each in zip(*own, strict=True)] for name, own in runs.items()}
    best = max((rate for name, (_, rate) in medians.items() if "plait" not in name), default=np.nan)
    print_table(
        [f"{every.sum() / 1e6:.1f} million tokens", "First batch, s", "Million tokens a second", "Of the fastest peer"],
        [[name, f"{first:.2f}", f"{rate:.2f}", f"{rate / best:.1f}"] for name, (first, rate) in medians.items()],
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--pass"]:
        one_pass(sys.argv[2], Path(sys.argv[3]), sys.argv[4])
    else:
        main()
