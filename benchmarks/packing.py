"""How full packed batches are, and how long they take to plan, beside TRL's best-fit packer.

    python benchmarks/packing.py --data bbc_news.jsonl --column article

TRL moves the tokens as it packs, where plait only plans. So that only the choosing is timed, TRL's tokens are one
byte each, and it runs without the `datasets.map` around it. It packs 1,000 records at a time by default.
"""

import argparse
from functools import partial

import numpy as np
import pyarrow as pa
from planner import real_lengths
from timing import print_table, race
from trl.data_utils import _pack_bfd

from plait._core.footprint import Footprint
from plait._core.ragged import offsets_of
from plait._loading.planner import Settings, plan_epoch


def plait_fills(lengths, width):
    stream = Footprint(np.ones_like(lengths), lengths, lengths, packed=True)
    plan = plan_epoch(len(lengths), {"text": stream}, Settings(max_tokens=width, group_by_length=True), 0)
    return np.add.reduceat(lengths[plan.values], plan.starts)


def trl_fills(tables, width):
    return np.concatenate([pa.compute.list_value_length(_pack_bfd(table, width)["input_ids"]) for table in tables])


def as_tables(lengths, step):
    for start in range(0, len(lengths), step):
        offsets = offsets_of(lengths[start : start + step]).astype(np.int32)
        yield pa.table({"input_ids": pa.ListArray.from_arrays(offsets, np.zeros(offsets[-1], np.int8))})


def compare(lengths, width, rounds):
    packers = {
        "plait": partial(plait_fills, lengths, width),
        "TRL, 1,000 at a time": partial(trl_fills, list(as_tables(lengths, 1000)), width),
        "TRL, all at once": partial(trl_fills, list(as_tables(lengths, len(lengths))), width),
    }
    seconds = race(packers, rounds)
    fastest_peer = min(value for name, value in seconds.items() if name != "plait")
    for name, packer in packers.items():
        fills = packer()
        assert fills.sum() == lengths.sum(), f"{name} lost tokens"
        assert fills.max() <= width, f"{name} overfilled a batch"
        yield (
            width, name, f"{len(fills):,}", f"{fills.mean() / width:.2%}",
            f"{seconds[name] * 1e3:.0f}", f"{fastest_peer / seconds[name]:.1f}",
        )  # fmt: skip


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="a JSON Lines file")
    parser.add_argument("--column", required=True, help="a dotted path to a text")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--max-length", type=int, default=1024)
    parser.add_argument("--records", type=int, default=100_000, help="drawn from the file's lengths")
    parser.add_argument("--widths", type=int, nargs="+", default=[1024, 2048, 8192])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    real = real_lengths(args.data, args.column, args.tokenizer, min(args.max_length, *args.widths))
    lengths = np.random.default_rng(0).choice(real, args.records)
    print_table(
        ["Budget", "Packer", "Batches", "Full", "ms", "Speed against the faster TRL"],
        [row for width in args.widths for row in compare(lengths, width, args.rounds)],
    )


if __name__ == "__main__":
    main()
