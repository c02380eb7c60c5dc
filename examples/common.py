"""What the examples share and plait leaves to you: flags, a held-out split and a training loop."""

import argparse
import itertools
import statistics
import zlib
from importlib.resources import files

import torch

import plait

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def flags(description, *, sample, model, steps, batch_size, learning_rate):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--data", default=str(files("plait") / "_sample" / sample), help="a file, a folder or a glob")
    parser.add_argument("--model", default=model, help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=steps, help="training steps")
    parser.add_argument("--batch-size", type=int, default=batch_size, help="records a step")
    parser.add_argument("--learning-rate", type=float, default=learning_rate, help="AdamW's")
    parser.add_argument("--hold-out", type=int, default=4, metavar="N", help="evaluate on about one record in N")
    return parser


def split(args, *, by=str, unpack=lambda record: [record], **reading):
    """A source to train on and one to evaluate on. Records that agree in `by(record)` land on the same side."""

    def is_held_out(record):
        return zlib.crc32(by(record).encode()) % args.hold_out == 0

    return (
        plait.Source(args.data, map=lambda raw: [one for one in unpack(raw) if not is_held_out(one)], **reading),
        plait.Source(args.data, map=lambda raw: [one for one in unpack(raw) if is_held_out(one)], **reading),
    )


def questions(record):
    """One record for each question of a file in SQuAD's format. Other records pass through."""
    if "data" not in record:
        return [record]
    return [
        {"context": paragraph["context"], "question": asked["question"], "answer": asked["answers"][0]["text"]}
        for article in record["data"]
        for paragraph in article["paragraphs"]
        for asked in paragraph["qas"]
    ]


def train(model, loss_of, data, args):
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
            print(f"step {step}: loss {statistics.mean(losses):.4g}", flush=True)
            losses.clear()
    model.eval()
