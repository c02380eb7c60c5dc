"""How `prepare`, `load` and a loader's workers grow with the data, on generated queries over a corpus joined by id.

    python benchmarks/scale.py

Memory is private memory, Linux's RssAnon: it leaves out the pages of mapped files, which all processes share and the
kernel takes back at will. `prepare` runs in a fresh process, whose imports and tokenizer count towards its peak.
"""

import argparse
import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

import numpy as np
from timing import print_table, race

import plait

BLOCK = 20_000


def generate(folder, queries, args):
    """Half as many passages as queries, in SimLM's layout. Texts are random windows on one long run of real words."""
    from transformers import AutoTokenizer  # here, since spawned workers import this file and have no use for it

    rng, passages = np.random.default_rng(0), queries // 2
    vocabulary = sorted(AutoTokenizer.from_pretrained(args.tokenizer).get_vocab().items(), key=lambda item: item[1])
    words = [word for word, _ in vocabulary if word.isascii() and word.isalpha()][:10_000]
    prose = " ".join(rng.choice(words, 2_000_000).tolist())
    spaces = np.flatnonzero(np.frombuffer(prose.encode(), np.uint8) == ord(" "))

    def texts(count, mean):
        first = rng.integers(len(spaces) - 2 * mean, size=count)
        last = first + rng.integers(mean // 2, mean * 3 // 2 + 1, size=count)
        return [prose[start + 1 : stop] for start, stop in np.stack([spaces[first], spaces[last]], 1).tolist()]

    def members(count):
        return '{"doc_id": [' + ", ".join(['"%d"'] * count) + '], "score": [' + ", ".join(["%d.5"] * count) + "]}"

    passage = '{"id": "%d", "title": "%s", "contents": "%s"}\n'
    query = f'{{"query": "%s", "positives": {members(1)}, "negatives": {members(args.negatives)}}}\n'
    with (folder / "corpus.jsonl").open("w") as corpus, (folder / "train.jsonl").open("w") as train:
        for start in range(0, passages, BLOCK):
            count = min(BLOCK, passages - start)
            rows = zip(range(start, start + count), texts(count, 2), texts(count, args.words), strict=True)
            corpus.writelines(passage % row for row in rows)
        for start in range(0, queries, BLOCK):
            count = min(BLOCK, queries - start)
            ids, scores = (rng.integers(most, size=(count, 1 + args.negatives)) for most in (passages, 30))
            numbers = np.hstack([ids[:, :1], scores[:, :1], ids[:, 1:], scores[:, 1:]]).tolist()
            train.writelines(query % (text, *row) for text, row in zip(texts(count, 6), numbers, strict=True))


def timed_prepare(folder, tokenizer, fast):
    spec = plait.recipes.retrieval(tokenizer)
    start = time.perf_counter()
    tables = {"corpus": folder / "corpus.jsonl"}
    plait.prepare(folder / "train.jsonl", spec, tables=tables, out=folder / "store", fast=fast)
    return time.perf_counter() - start


def private_megabytes(pid):
    return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


def prepare_in_a_fresh_process(folder, args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        pid, peak = process.submit(os.getpid).result(), 0
        seconds = process.submit(timed_prepare, folder, args.tokenizer, args.fast)
        while wait([seconds], timeout=0.02).not_done:
            peak = max(peak, private_megabytes(pid))
        return seconds.result(), peak


def memory_of_four_workers(store):
    """Their total, half-way through an epoch."""
    options = {"num_workers": 4, "start_method": "spawn", "return_tensors": "np"}
    others = set(multiprocessing.active_children())
    loader = plait.Loader(plait.load(store), batch_size=64, **options)
    for step, _ in enumerate(loader):
        if step == len(loader) // 2:
            return sum(private_megabytes(worker.pid) for worker in set(multiprocessing.active_children()) - others)
    raise AssertionError("the epoch was shorter than len(loader)")


def measure(queries, args):
    with tempfile.TemporaryDirectory(dir=args.scratch) as name:
        folder, store = Path(name), Path(name, "store")
        generate(folder, queries, args)
        seconds, peak = prepare_in_a_fresh_process(folder, args)
        assert len(plait.load(store, verify=True)) == queries
        opening = race({"load": lambda: plait.load(store)}, rounds=21)["load"]
        raw, stored = (
            sum(path.stat().st_size for path in paths) / 1e6 for paths in (folder.glob("*.jsonl"), store.rglob("*.npy"))
        )
        figures = [queries, raw, stored, seconds, seconds / queries * 1e6, peak]
        return [*(f"{n:,.0f}" for n in figures), f"{opening * 1e3:.1f}", f"{memory_of_four_workers(store):,.0f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--queries", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--negatives", type=int, default=15)
    parser.add_argument("--words", type=int, default=30, help="in a passage, on average")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    parser.add_argument("--fast", action="store_true")
    parser.add_argument("--scratch", help="a folder on a real disk, for the generated files")
    args = parser.parse_args()
    header = ["Queries", "Input MB", "Store MB", "prepare s", "µs a query", "Peak private MB"]
    print_table([*header, "load ms", "Private MB of 4 workers"], [measure(count, args) for count in args.queries])


if __name__ == "__main__":
    main()
