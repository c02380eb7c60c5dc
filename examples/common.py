"""What the examples share and plait leaves to you: flags, a held-out split, a training loop and a control."""

import argparse
import itertools
import random
import statistics
import zlib
from importlib.resources import files

import torch

import plait

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def flags(description, *, sample, model, steps, batch_size, learning_rate):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    if sample:
        default = str(files("plait") / "_sample" / sample)
        parser.add_argument("--data", default=default, help="a file, a folder or a glob")
    parser.add_argument("--model", default=model, help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=steps, help="training steps")
    parser.add_argument("--batch-size", type=int, default=batch_size, help="records a step")
    parser.add_argument("--learning-rate", type=float, default=learning_rate, help="AdamW's")
    parser.add_argument("--hold-out", type=int, default=4, metavar="N", help="evaluate on about one record in N")
    return parser


def split(args, spec, *, by=str, unpack=lambda record: [record], **reading):
    """Records to train on, and records to evaluate on. Those that agree in `by(record)` land on the same side."""
    seen, unseen = [], []

    def file_away(raw):
        records = unpack(raw)
        for record in records:
            (seen if zlib.crc32(by(record).encode()) % args.hold_out else unseen).append(record)
        return records

    # A control rewires raw records, and `map` sees them in whatever format the file has.
    plait.prepare(plait.Source(args.data, map=file_away, **reading), spec)
    return seen, unseen


def questions(record):
    """A record for each question of a file in SQuAD's format, or for an article's title. Others pass through."""
    if "article" in record:
        opening = " ".join(record["article"].split()[:80])
        return [{"context": opening, "question": "What is the headline?", "answer": record["title"]}]
    if "data" not in record:
        return [record]
    return [
        {"context": paragraph["context"], "question": asked["question"], "answer": asked["answers"][0]["text"]}
        for article in record["data"]
        for paragraph in article["paragraphs"]
        for asked in paragraph["qas"]
    ]


def with_positives(record):
    """Natural Questions as in nq_open_oracle.jsonl has only positives, under `ctxs`. Other records pass through."""
    return [{"query": record["question"], "pos": record["ctxs"]} if "ctxs" in record else record]


def context_of(record):
    """What questions about the same context have in common."""
    return str(record.get("context") or record)


def train(model, loss_of, data, args, name="step"):
    """Take `args.steps` steps on `loss_of(model, batch)`, and leave the model ready to evaluate."""
    loader = plait.Loader(data, batch_size=args.batch_size, seed=0)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))  # each pass is the next epoch
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate, fused=True)
    losses = []
    model.train()
    for step, batch in enumerate(itertools.islice(batches, args.steps), 1):
        loss = loss_of(model, batch.to(DEVICE))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step % max(args.steps // 4, 1) == 0:
            print(f"{name} {step}: loss {statistics.mean(losses):.4g}", flush=True)
            losses.clear()
    model.eval()


def shuffled(records, *columns):
    """The records in their order, each with the `columns` of another. This is the wrong wiring of a control."""
    ring = random.Random(0).sample(range(len(records)), len(records))
    donors = {own: records[ring[place - 1]] for place, own in enumerate(ring)}  # a ring, so that none draws itself
    return [
        record | {column: donors[own][column] for column in columns if column in donors[own]}
        for own, record in enumerate(records)
    ]


def print_control(how, right, wrong, groups=None):
    """Compare each record's figure under the right and the wrong wiring. A record with NaN is left out.

    Records that are equal in `groups` are not independent, so the standard error takes them together.
    """
    real = ~(right - wrong).isnan()
    differences = (right - wrong)[real]
    deviations = {}
    groups = itertools.compress(groups or range(len(real)), real)
    for group, deviation in zip(groups, (differences - differences.mean()).tolist(), strict=True):
        deviations[group] = deviations.get(group, 0) + deviation
    error = torch.tensor(list(deviations.values())).std() * len(deviations) ** 0.5 / len(differences)
    print(
        f"control: {right[real].mean():.3f} against {wrong[real].mean():.3f} {how}, "
        f"difference {differences.mean():+.4f}, standard error {error:.4f}"
    )
