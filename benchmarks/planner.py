"""The planner's padding beside transformers' samplers, and its time and memory beside one argsort.

    python benchmarks/planner.py --data nq_open_oracle.jsonl --columns question ctxs.0.text

Each column is a stream. Records draw their lengths from the file's, independently in each stream.
"""

import argparse
import json
import tracemalloc
from functools import partial, reduce

import numpy as np
import torch
from timing import print_table, race
from transformers import AutoTokenizer
from transformers.trainer_pt_utils import BatchRebalanceSampler, LengthGroupedSampler

from plait._core.footprint import Footprint
from plait._core.ragged import Ragged
from plait._loading.planner import Settings, batch_costs, plan_epoch

REBALANCED_BATCHES = 8  # batch_rebalance moves records between the batches of one update: ranks times accumulation


def real_lengths(path, column, tokenizer, max_length):
    def step(value, name):
        return value[int(name)] if isinstance(value, list) else value[name]

    with open(path, encoding="utf-8") as lines:  # noqa: PTH123
        texts = [reduce(step, column.split("."), json.loads(line)) for line in lines]
    ids = AutoTokenizer.from_pretrained(tokenizer)(texts, truncation=True, max_length=max_length)["input_ids"]
    return np.array([len(row) for row in ids], np.int32)


def draw(lengths, count):
    rng = np.random.default_rng(0)
    drawn = {name: rng.choice(each, count) for name, each in lengths.items()}
    return {name: Footprint(np.ones(count, np.int32), each, each) for name, each in drawn.items()}


def as_plan(batches):
    return Ragged.from_lengths(np.concatenate(batches), [len(batch) for batch in batches])


def length_grouped(totals, size, epoch):
    order = list(LengthGroupedSampler(size, lengths=totals, generator=torch.Generator().manual_seed(epoch)))
    return as_plan([order[start : start + size] for start in range(0, len(order), size)])


def rebalanced(totals, size, epoch):
    sampler = BatchRebalanceSampler(totals, size * REBALANCED_BATCHES, 1, REBALANCED_BATCHES, drop_last=False)
    sampler.set_epoch(epoch)
    return as_plan(list(sampler))


def quality(streams, count, max_tokens):
    """The peers take one length a record, so they get the sum, and plait's mean batch size."""
    totals = sum(stream.tokens for stream in streams.values()).tolist()
    budgeted = partial(plan_epoch, count, streams, Settings(max_tokens=max_tokens, group_by_length=True))
    size = round(count / len(budgeted(0)))
    planners = {
        f"plait, max_tokens={max_tokens}": budgeted,
        f"plait, batch_size={size} by length": partial(
            plan_epoch, count, streams, Settings(batch_size=size, group_by_length=True)
        ),
        "transformers, group_by_length": partial(length_grouped, totals, size),
        "transformers, batch_rebalance": partial(rebalanced, totals, size),
        "shuffled": partial(plan_epoch, count, streams, Settings(batch_size=size)),
    }
    for name, planner in planners.items():
        plans = [planner(epoch) for epoch in (0, 1)]
        assert len(np.unique(plans[0].values)) == count, f"{name} lost records"
        first, second = ({frozenset(plan[row].tolist()) for row in range(len(plan))} for plan in plans)
        costs = batch_costs(streams, plans[0])
        used = f"{costs.mean() / max_tokens:.1%}" if planner is budgeted else ""
        padding, recurring = 1 - sum(totals) / costs.sum(), len(first & second) / len(first)
        yield f"{count:,}", name, f"{padding:.1%}", f"{costs.max():,}", used, f"{recurring:.1%}"


def speed(streams, count, max_tokens, rounds):
    plan = partial(plan_epoch, count, streams, Settings(max_tokens=max_tokens, group_by_length=True), 0)
    totals = sum(stream.tokens for stream in streams.values())
    seconds = race({"plait": plan, "argsort": partial(np.argsort, totals)}, rounds)
    tracemalloc.start()
    plan()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    ratio = seconds["plait"] / seconds["argsort"]
    return f"{count:,}", f"{seconds['plait']:.2f}", f"{seconds['argsort']:.3f}", f"{ratio:.1f}", f"{peak / count:.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="a JSON Lines file")
    parser.add_argument("--columns", nargs="+", required=True, help="dotted paths to texts")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    parser.add_argument("--max-length", type=int, default=512)
    parser.add_argument("--max-tokens", type=int, default=8192)
    parser.add_argument("--quality-sizes", type=int, nargs="*", default=[20_000, 100_000])
    parser.add_argument("--speed-sizes", type=int, nargs="*", default=[1_000_000, 10_000_000])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    lengths = {name: real_lengths(args.data, name, args.tokenizer, args.max_length) for name in args.columns}
    print_table(
        ["Records", "Planner", "Padding", "Largest batch", "Budget used", "Batches that recur"],
        [row for count in args.quality_sizes for row in quality(draw(lengths, count), count, args.max_tokens)],
    )
    print()
    print_table(
        ["Records", "plait, s", "np.argsort, s", "Times argsort", "Peak bytes a record"],
        [speed(draw(lengths, count), count, args.max_tokens, args.rounds) for count in args.speed_sizes],
    )


if __name__ == "__main__":
    main()
