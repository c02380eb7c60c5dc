"""What a second `prepare`, a split and a view cost, on generated queries over a corpus joined by id.

    python benchmarks/reuse.py

Each round of `prepare` has an empty cache and folders of its own. A reused store must equal a fresh one byte for byte,
and a view's batches a store's.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np
from scale import generate
from timing import print_table, race

import plait

QUERIES = 1000


def mined(source, path, passages, seed):
    """The first queries, with other negatives."""
    rng = np.random.default_rng(seed)
    with source.open() as lines, path.open("w") as file:
        for _, line in zip(range(QUERIES), lines, strict=False):
            record = json.loads(line)
            record["negatives"]["doc_id"] = rng.integers(passages, size=len(record["negatives"]["doc_id"])).tolist()
            print(json.dumps(record), file=file)
    return path


def prepares(folder, args):
    spec, smaller = (plait.recipes.retrieval(args.tokenizer, group_size=size) for size in (16, 4))
    first, second = (mined(folder / "train.jsonl", folder / f"{seed}.jsonl", args.passages, seed) for seed in (0, 1))
    jobs = {
        "The first prepare": (first, spec),
        "New negatives": (second, spec),
        "Another group size": (second, smaller),
    }
    seconds, tables = {name: [] for name in jobs}, {"corpus": folder / "corpus.jsonl"}
    manifests = set()
    for number in range(args.rounds + 1):
        os.environ["PLAIT_CACHE"] = str(folder / f"cache{number}")
        for name in jobs if number else list(jobs)[-1:]:  # round 0 warms up, and builds the last store afresh
            start = time.perf_counter()
            data = plait.prepare(*jobs[name], tables=tables, out=folder / f"{name}{number}")
            seconds[name] += [time.perf_counter() - start] if number else []
        manifests.add((data.path / "manifest.json").read_text())
    assert len(manifests) == 1, "a reused store differs from a fresh one"
    medians = {name: statistics.median(runs) for name, runs in seconds.items()}
    rows = [(name, f"{taken:.2f}", f"{taken / medians['The first prepare']:.1%}") for name, taken in medians.items()]
    print_table(["Job", "Seconds", "Of the first"], rows)


def splits(folder, args):
    import pyarrow as pa
    from pyarrow import parquet

    rng = np.random.default_rng(0)
    offsets = np.arange(args.records // 10 + 1, dtype=np.int32)
    ids = pa.ListArray.from_arrays(offsets, rng.integers(len(offsets), size=len(offsets) - 1))
    parquet.write_table(pa.table({"input_ids": ids}), folder / "ids.parquet")
    data = plait.concat([plait.prepare(folder / "ids.parquet", plait.Spec({"ids": plait.Tokens()}))] * 10)
    numbers = rng.integers(2**63, size=len(data))
    ways = {"np.argsort": numbers.argsort, "split": partial(data.split, 0.1), "by": partial(data.split, 0.1, by="ids")}
    seconds = race(ways, rounds=5)
    rows = [(name, f"{taken:.2f}", f"{taken / seconds['np.argsort']:.2f}") for name, taken in seconds.items()]
    print_table([f"{len(data):,} records", "Seconds", "Times one argsort"], rows)


def batches(folder, args):
    lines = (folder / "train.jsonl").read_text().splitlines(keepends=True)[:16_000]
    corpus = plait.prepare(folder / "corpus.jsonl", plait.recipes.retrieval(args.tokenizer).only("passages.text"))

    def stores(count):
        spec, size = plait.recipes.retrieval(args.tokenizer, group_size=16), len(lines) // count
        for number in range(count):
            (folder / "some.jsonl").write_text("".join(lines[number * size : (number + 1) * size]))
            yield plait.prepare(folder / "some.jsonl", spec, tables={"corpus": corpus})

    [store] = stores(1)
    order = np.random.default_rng(0).permutation(len(store))
    views = {
        "A store": store,
        "A selection of a selection": store.select(order).select(order.argsort()),
        "Added values": store.with_values({"weight": np.ones(len(store))}),
        "Two stores joined": plait.concat(stores(2)),
        "Eight stores joined": plait.concat(stores(8)),
    }
    rows = []
    for layout in ("padded", "packed"):
        spec = plait.recipes.retrieval(args.tokenizer, group_size=16, layout=layout)
        loaders = {name: plait.Loader(view.with_spec(spec), batch_size=16) for name, view in views.items()}
        for own in zip(*loaders.values(), strict=True):
            assert all(
                batch["passages"]["text"]["input_ids"].equal(own[0]["passages"]["text"]["input_ids"]) for batch in own
            )
        seconds = race({name: partial(deque, loader, 0) for name, loader in loaders.items()})
        for name, taken in seconds.items():
            rows.append((layout, name, f"{1e6 * taken / len(loaders[name]):.0f}", f"{seconds['A store'] / taken:.0%}"))
    print_table(["Layout", "Dataset", "µs a batch", "Of a store's speed"], rows)


def main():
    parts = {"prepare": prepares, "split": splits, "batches": batches}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    parser.add_argument("--tokenizer", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--passages", type=int, default=100_000)
    parser.add_argument("--words", type=int, default=100, help="in a passage, on average")
    parser.add_argument("--negatives", type=int, default=30)
    parser.add_argument("--records", type=int, default=10_000_000, help="to split")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PLAIT_CACHE"] = scratch
        generate(Path(scratch), 2 * args.passages, args)
        for name in args.only:
            parts[name](Path(scratch), args)
            print()


if __name__ == "__main__":
    main()
