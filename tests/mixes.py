"""Datasets of unlike sizes and lengths to mix, and plain ways to read what a mix delivered."""

import random
from collections import Counter

from lengths import SPECS

import plait

SIZES = {"large": 400, "long": 90, "tiny": 13}
WEIGHTS = {"large": 1, "long": 2, "tiny": 1}


def datasets(kind="drawn members", sizes=SIZES):
    """Record 2 of each is skipped. A row's first token names its dataset and its record."""
    found = {}
    for place, (name, size) in enumerate(sizes.items()):
        rng, lengths = random.Random(place), (25, 40) if name == "long" else (1, 20)

        def row(first, rng=rng, lengths=lengths):
            return [first] + [1] * rng.randrange(*lengths)

        rows = [
            {"a": row(10_000 * place + number), "b": row(7), "members": [{"ids": row(each)} for each in range(6)]}
            for number in range(size + 1)
        ]
        rows[2]["a"] = "no ids"
        found[name] = plait.prepare(rows, SPECS[kind](), on_error="skip")
    return found


def visits(batches):
    """Each row as (dataset, record)."""
    real = (batch.info for batch in batches if not batch.info.filler)
    return [pair for info in real for pair in zip(info.datasets, info.records.tolist(), strict=True)]


def tokens_by_row(batch):
    """Of a padded batch with drawn members."""
    group = batch["g"]
    members = group["text"]["attention_mask"].sum(1)
    own = batch["a"]["attention_mask"].sum(1)
    return [int(count + members[group["owner"] == row].sum()) for row, count in enumerate(own)]


def tokens_by_dataset(batches):
    totals = Counter()
    for batch in batches:
        for name, count in zip(batch.info.datasets, tokens_by_row(batch), strict=True):
            totals[name] += count
    return totals


def contents(batches):
    """Each row as (dataset, record, its members' places)."""
    rows = []
    for batch in (batch for batch in batches if not batch.info.filler):
        members, owner = batch.info.members["g"], batch["g"]["owner"]
        rows += [(*visit, tuple(members[owner == row].tolist())) for row, visit in enumerate(visits([batch]))]
    return rows
