"""Rows that share prefixes, and the slow, obvious way to count their distinct tokens."""

import random
from itertools import pairwise

from support import unpadded

import plait


def grown(rng, count, vocabulary=3, longest=12):
    """Return rows of which each goes on from some place in an earlier one. Few ids make chance agreements common."""
    rows = []
    for _ in range(count):
        parent = rng.choice(rows) if rows and rng.random() < 0.85 else []
        stem = parent[: rng.choice([len(parent), rng.randint(0, len(parent))])]
        rows.append(stem + [5 + rng.randrange(vocabulary) for _ in range(rng.randint(max(2 - len(stem), 0), longest))])
    return rows


def distinct(rows):
    return len({tuple(row[:stop]) for row in rows for stop in range(1, len(row) + 1)})


def rows_in(stream):
    if "attention_mask" in stream:
        return unpadded(stream)
    ids, bounds = stream["input_ids"][0].tolist(), stream["cu_seq_lens_q"].tolist()
    return [ids[start:stop] for start, stop in pairwise(bounds)]


def rollouts(seed, count, **options):
    """Return records for `recipes.rollouts(values=["advantage"])`. Some learn nothing."""
    rng = random.Random(seed)
    return [
        {
            "input_ids": row,
            "loss_mask": [0] + [int(rng.random() < 0.5) for _ in row[1:]],
            "advantage": rng.uniform(-1, 1),
        }
        for row in grown(rng, count, **options)
    ]


def policy_loss(model, batch):
    """Return a sum over the labels."""
    return -(batch["advantage"] * plait.ops.label_log_probs(model, batch.main)).sum()


def gradient(model):
    import torch

    found = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
    model.zero_grad()
    return found


def gradient_row_by_row(model, records):
    """Return the gradient of the mean loss, without plait."""
    import torch

    targets = sum(sum(record["loss_mask"]) for record in records)
    for record in records:
        ids, mask = torch.tensor([record["input_ids"]]), torch.tensor(record["loss_mask"][1:])
        log_probs = model(input_ids=ids).logits[0, :-1].log_softmax(-1).gather(-1, ids[0, 1:, None])[:, 0]
        (-(record["advantage"] * log_probs * mask).sum() / targets).backward()
    return gradient(model)
