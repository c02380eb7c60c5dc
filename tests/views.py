"""What the tests of values for each label and of saved datasets share."""

import random

import numpy as np
from lengths import loader

import plait
from plait import Group, Spec, Take, Tokens

LAYOUTS = [{}, {"padding_side": "left"}, {"layout": "packed"}, {"width": 16}, {"layout": "packed", "width": 128}]


def stream(**layout):
    return Tokens("ids", aligned={"labels": "labels"}, max_length=12, **layout)


def flat_spec(**layout):
    return Spec({"a": stream(**layout)}, main="a")


def group_spec(count=None, pick="first", **layout):
    return Spec({"g": Group([Take("members", count, pick=pick)], {"text": stream(**layout)})})


def labelled_rows(count=12, seed=0):
    """No token recurs. Some rows have no label, and some have one at their first token. Record 2 is faulty."""
    rng, ids = random.Random(seed), iter(range(1000 * seed + 1, 10**6))

    def row():
        tokens = [next(ids) for _ in range(rng.randint(1, 9))]
        return {"ids": tokens, "labels": [token if rng.random() < 0.6 else -100 for token in tokens]}

    rows = [{**row(), "members": [row() for _ in range(rng.randint(1, 3))]} for _ in range(count - 1)]
    return [*rows[:2], {}, *rows[2:]]


def labelled(spec, seed=0):
    return plait.prepare(labelled_rows(seed=seed), spec, on_error="skip")


def labels_of(batch):
    own = next((batch[name]["text"] for name in ("g", "pair", "candidates") if name in batch), batch)
    return own["shift_labels" if "shift_labels" in own else "labels"]


def of_labels(batch):
    """A vector that tells which label it is for. It is not 0 away from the labels, as a teacher's need not be."""
    return np.stack([labels_of(batch), -labels_of(batch)], -1).astype(np.int32)


def with_teacher(data, source=None, group=None):
    outputs = plait.collect(loader(source or data, batch_size=3, seed=4), of_labels, per="label", group=group)
    return data.with_values({"teacher": outputs}, per="label", group=group)


def contents(data, epochs=2, **options):
    """All that a loader delivers."""
    batches = loader(data, **{"batch_size": 3, **options})
    return [_described({**batch, "info": _info(batch.info)}) for _ in range(epochs) for batch in batches]


def _info(info):
    return {name: getattr(info, name, None) for name in ("records", "windows", "members", "raw", "ids")}


def _described(value):
    if isinstance(value, dict):
        return {key: _described(inner) for key, inner in value.items()}
    return (value.dtype, value.shape, value.tolist()) if isinstance(value, np.ndarray) else value
