"""From a JSON Lines file to token ids on disk: `plait.prepare` beside `datasets` loading plus a batched `map`.

    python benchmarks/prepare.py --data bbc_news.jsonl --passages nq_open_oracle.jsonl

Both get the same loaded tokenizer and all cores, and start every round with an empty cache. `datasets` keeps only the
ids, with no masks and no text, which is its fastest and smallest form.
"""

import argparse
import json
import random
import tempfile
from functools import partial
from itertools import accumulate, chain, pairwise
from pathlib import Path

import datasets
from timing import print_table, race
from transformers import AutoTokenizer

import plait


def articles(args, scratch):
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)

    def recipe():
        limits = {"source_max_length": 1024, "target_max_length": 256}
        return plait.recipes.seq2seq(tokenizer, source="article", target="summary", **limits)

    def tokenize(rows):
        targets = ids(tokenizer, 256, text_target=rows["summary"])
        return {"source": ids(tokenizer, 1024, text=rows["article"]), "target": targets}

    def rows_of(batch):
        return {"source": unpadded(batch), "target": [row[row != -100].tolist() for row in batch["labels"]]}

    return compare("Articles and summaries", args.data, recipe, tokenize, rows_of, args.rounds, scratch)


def recurring_passages(args, scratch):
    """Each question keeps its own passage, and draws its negatives from those of the others."""
    tokenizer, rng = AutoTokenizer.from_pretrained(args.passage_tokenizer), random.Random(0)
    rows = [json.loads(line) for line in args.passages.read_text("utf-8").splitlines()]
    passages = [row["ctxs"][0]["text"] for row in rows]
    path = scratch / "retrieval.jsonl"
    with path.open("w") as file:
        for row, own in zip(rows, passages, strict=True):
            negatives = rng.sample([other for other in passages if other != own], args.negatives)
            print(json.dumps({"query": row["question"], "pos": [own], "neg": negatives}), file=file)

    def recipe():
        return plait.recipes.retrieval(tokenizer, group_size=1 + args.negatives, pick="first")

    def tokenize(rows):
        groups = [positive + negatives for positive, negatives in zip(rows["pos"], rows["neg"], strict=True)]
        flat = ids(tokenizer, 144, text=list(chain.from_iterable(groups)))
        return {"query": ids(tokenizer, 32, text=rows["query"]), "passages": split(flat, map(len, groups))}

    def rows_of(batch):
        groups = split(unpadded(batch["passages"]["text"]), batch["passages"]["sizes"])
        return {"query": unpadded(batch["query"]), "passages": groups}

    name = f"Queries with {1 + args.negatives} recurring passages"
    return compare(name, path, recipe, tokenize, rows_of, args.rounds, scratch)


def compare(name, path, recipe, tokenize, rows_of, rounds, scratch):
    def with_datasets(folder):
        raw = datasets.Dataset.from_json(str(path), cache_dir=folder)
        return raw.map(tokenize, batched=True, remove_columns=raw.column_names)

    def with_plait(folder, fast=False):
        return plait.prepare(path, recipe(), out=folder, fast=fast)

    ways = {"datasets": with_datasets, "plait": with_plait, "plait, fast=True": partial(with_plait, fast=True)}
    results = {}

    def cold(way):
        folder = tempfile.mkdtemp(dir=scratch)
        results[way] = ways[way](folder), Path(folder)

    seconds = race({way: partial(cold, way) for way in ways}, rounds)
    expected = results["datasets"][0].to_dict()
    for data, _ in list(results.values())[1:]:
        (batch,) = plait.Loader(data, batch_size=len(data), shuffle=False, return_tensors="np")
        assert rows_of(batch) == expected, "the ids differ"

    sizes = {way: f"{megabytes(folder.rglob('*')):.1f}" for way, (_, folder) in results.items()}
    sizes["datasets"] += f" ({megabytes(results['datasets'][1].rglob('cache-*.arrow')):.1f} of it ids)"
    return [
        (name, way, f"{seconds[way]:.2f}", f"{seconds['datasets'] / seconds[way]:.1f}x", sizes[way]) for way in ways
    ]


def ids(tokenizer, limit, **texts):
    options = {"truncation": True, "return_attention_mask": False, "return_token_type_ids": False}
    return tokenizer(**texts, max_length=limit, **options)["input_ids"]


def split(items, sizes):
    return [items[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


def unpadded(stream):
    return [row[mask == 1].tolist() for row, mask in zip(stream["input_ids"], stream["attention_mask"], strict=True)]


def megabytes(paths):
    return sum(path.stat().st_size for path in paths if path.is_file()) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="JSON Lines with `article` and `summary`")
    parser.add_argument("--passages", type=Path, help="JSON Lines with `question` and `ctxs`")
    parser.add_argument("--tokenizer", default="facebook/bart-large-cnn")
    parser.add_argument("--passage-tokenizer", default="google-bert/bert-base-uncased")
    parser.add_argument("--negatives", type=int, default=15)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    cases = [case for case, given in ((articles, args.data), (recurring_passages, args.passages)) if given]
    if not cases:
        parser.error("give --data, --passages or both")

    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as scratch:
        rows = [row for case in cases for row in case(args, Path(scratch))]
    print_table(["Data", "Way", "Seconds", "Speed against datasets", "MB on disk"], rows)


if __name__ == "__main__":
    main()
