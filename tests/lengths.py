"""Datasets of chosen lengths, and an obvious count of what a batch costs, for the tests of batching."""

import random
from collections.abc import Mapping

import plait
from plait import Group, Spec, Take, Tokens

SPECS = {
    "one stream": lambda: Spec({"a": Tokens("a")}, main="a"),
    "two streams": lambda: Spec({"a": Tokens("a"), "b": Tokens("b", padding_side="left")}),
    "multiples": lambda: Spec({"a": Tokens("a", pad_to_multiple_of=8), "b": Tokens("b", width=40)}),
    "drawn members": lambda: Spec({"a": Tokens("a"), "g": members(2)}),
    "packed": lambda: Spec({"a": Tokens("a", layout="packed", pad_to_multiple_of=16)}, main="a"),
    "two packed": lambda: Spec({"a": Tokens("a", layout="packed"), "g": members(2, layout="packed")}),
    "packed and padded": lambda: Spec({"a": Tokens("a", layout="packed"), "g": members(2)}),
    "fixed shapes": lambda: Spec(
        {"a": Tokens("a", layout=plait.Packed(max_rows=5), width=96), "b": Tokens("b", width=40)}
    ),
}


def members(count, **layout):
    return Group([Take("members", count, pick="random")], {"text": Tokens("ids", **layout)})


def records(count, seed=0):
    """Some have no members. Every row of tokens is unlike all others."""
    rng = random.Random(seed)
    ids = iter(range(1, 10**9))

    def row():
        return [next(ids)] + [1] * rng.randrange(rng.choice([5, 40]))

    return [
        {"a": row(), "b": row(), "members": [{"ids": row()} for _ in range(rng.randrange(5))]} for _ in range(count)
    ]


def prepared(folder, count, kind="drawn members", seed=0):
    return plait.prepare(records(count, seed), SPECS[kind](), out=folder / f"{kind}-{count}-{seed}")


def cost(batch):
    own = batch["input_ids"].size if "input_ids" in batch else 0
    return own + sum(cost(value) for value in batch.values() if isinstance(value, Mapping))


def loader(data, **options):
    return plait.Loader(data, **{"return_tensors": "np", **options})


def numbers(batches):
    """The records of each batch that is no filler."""
    return [batch.info.records.tolist() for batch in batches if not batch.info.filler]


def flat(batches):
    return [number for batch in numbers(batches) for number in batch]


def on_ranks(data, world_size, **options):
    return [loader(data, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
