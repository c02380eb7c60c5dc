"""Streaming from stores: tokens a second against litdata, and the start on a billion records. The tokens are generated.

    python benchmarks/streaming_stores.py

It needs litdata, which imports without torchvision.

Speed: both read the same documents from the page cache, shuffled, as int64 tensors of one shape. litdata cuts its rows
from the documents end to end, and drops what is left of a chunk. plait packs whole documents, adds their positions and
bounds, and checks what it reads against checksums. Padding is not counted.

Start: the stores are links to one store, each of which is opened and read as a store of its own. Each figure is from
a fresh process. Memory is that process's peak, with the interpreter and the imports. Nobody reads a billion records
for the state near the end: the counts in a real state are edited to leave 200 slices undealt, a loader goes on from
there through two thirds of the remaining batches, and its state is the one that is resumed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from timing import print_table, race

import plait
from plait._loading.loader.streaming.state import read_ledger, save_ledger

VOCABULARY = 50_000
SLICES_LEFT = 200
CHUNK_TOKENS = 1 << 25  # 64 MB, as litdata advises

FIRST_BATCH = """
import json, sys, time, plait
start = time.perf_counter()
loader = plait.Loader(plait.load(sys.argv[1], streaming=True), max_tokens=int(sys.argv[2]), return_tensors="np")
if len(sys.argv) > 3:
    loader.load_state_dict(json.load(open(sys.argv[3])))
assert next(iter(loader))["input_ids"].any()
seconds = time.perf_counter() - start
peak = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(seconds, int(peak) * 1024 / 1e6)
"""


def documents(count, mean, longest):
    """Lengths are skewed, as on the web. No token is 0, which is padding."""
    rng = np.random.default_rng(0)
    lengths = rng.exponential(mean, count).astype(np.int64).clip(2, longest)
    return plait.Ragged.from_lengths(rng.integers(1, VOCABULARY, lengths.sum(), np.uint16), lengths)


def write_store(folder, rows, args):
    file = folder.with_suffix(".parquet")
    pq.write_table(pa.table({"input_ids": pa.LargeListArray.from_arrays(rows.offsets, rows.values)}), file, 10_000)
    stream = plait.Tokens(max_length=args.width, layout=plait.Packed(rows=args.rows))
    plait.prepare(file, plait.Spec({"text": stream}, main="text"), out=folder)
    return folder


def litdata_loaders(folder, rows, args):
    """Write litdata's chunks, and return a function that makes its loader with so many workers."""
    os.environ |= {"LITDATA_DISABLE_VERSION_CHECK": "1", "LITDATA_CACHE_DIR": str(folder.with_name("litdata-cache"))}
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming import Cache

    folder.mkdir()
    chunks = Cache(str(folder), chunk_size=CHUNK_TOKENS, item_loader=TokensLoader())
    for number, row in enumerate(rows):
        chunks[number] = row
    chunks.done()
    chunks.merge()

    def loader(workers):
        data = StreamingDataset(str(folder), item_loader=TokensLoader(args.width), shuffle=True)
        return (batch.long() for batch in StreamingDataLoader(data, batch_size=args.rows, num_workers=workers))

    return loader


def plait_loader(store, args, **options):
    loader = plait.Loader(plait.load(store, **options), max_tokens=args.rows * args.width)
    return (batch["input_ids"] for batch in loader)


def token_counts(batches):
    return sum(np.bincount(batch.numpy().ravel(), minlength=VOCABULARY) for batch in batches)[1:]


def drain(make):
    for _ in make():
        pass


def speed(folder, args):
    rows = documents(args.documents, 700, args.width)
    store, litdata = write_store(folder / "documents", rows, args), litdata_loaders(folder / "litdata", rows, args)
    ways = {
        "litdata": partial(litdata, 0),
        "litdata, 2 workers": partial(litdata, 2),
        "plait, streaming": partial(plait_loader, store, args, streaming=True),
        "plait, not streaming": partial(plait_loader, store, args, verify=False),
    }
    stored, tokens = np.bincount(rows.values, minlength=VOCABULARY)[1:], {}
    for name, make in ways.items():
        lost = stored - token_counts(make())
        may_lose = args.width * len(list(folder.glob("litdata/*.bin"))) if name.startswith("litdata") else 0
        assert lost.min() >= 0, name
        assert lost.sum() <= may_lose, name
        tokens[name] = stored.sum() - lost.sum()
    seconds = race({name: partial(drain, make) for name, make in ways.items()}, args.rounds)
    rates = {name: tokens[name] / seconds[name] / 1e6 for name in ways}
    best = max(rate for name, rate in rates.items() if name.startswith("litdata"))
    print_table(
        [f"A pass over {stored.sum() / 1e6:,.0f} million tokens", "Million tokens a second", "Of litdata's best"],
        [[name, f"{rate:,.0f}", f"{rate / best:.2f}"] for name, rate in rates.items()],
    )


def state_near_the_end(stores, args):
    """Mark all but a few slices as dealt in a real state, and go on from that through most of what is left."""

    def resumed(state):
        data = plait.load(stores, streaming=True)
        loader = plait.Loader(data, max_tokens=args.rows * args.width, return_tensors="np")
        if state:
            loader.load_state_dict(state)
        return loader

    def state_after(loader, count):
        batches = iter(loader)
        assert sum(1 for _ in islice(batches, count)) == count
        return loader.state_dict()

    state = state_after(resumed(None), 1)
    ledger, progress = read_ledger(state)
    [account] = ledger.accounts
    left = np.bincount(np.arange(SLICES_LEFT) % len(account.sections), minlength=len(account.sections))
    account = replace(account, taken=np.maximum(account.sections - left, account.taken))
    state |= save_ledger(ledger.with_account(0, account), progress)
    return state_after(resumed(state), sum(1 for _ in resumed(state)) * 2 // 3)


def first_batch(figures, *arguments):
    output = subprocess.check_output([sys.executable, "-c", FIRST_BATCH, *map(str, arguments)])
    figures.append(list(map(float, output.split())))


def start(folder, args):
    store = write_store(folder / "records", documents(args.records, 64, args.width), args)
    calls, figures = {}, {}
    for count in args.links:
        (links := folder / f"{count}-links").mkdir()
        for number in range(count):
            (links / str(number)).symlink_to(store)
        (state := links.with_suffix(".json")).write_text(json.dumps(state_near_the_end(links / "*", args)))
        for name, more in {"The first batch": [], "A resume near the end": [state]}.items():
            own = figures[name, count] = []
            calls[name, count] = partial(first_batch, own, links / "*", args.rows * args.width, *more)
    whole_process = race(calls, args.rounds)
    table = []
    for name, count in sorted(calls, key=lambda key: key[0], reverse=True):
        seconds, peak = map(statistics.median, zip(*figures[name, count], strict=True))
        times = [f"{figure:.2f}" for figure in (whole_process[name, count], seconds)]
        table.append([name, f"{count * args.records:,}", *times, f"{peak:,.0f}"])
    print_table(["", "Stored records", "The whole process, s", "From `load` on, s", "Peak MB"], table)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["speed", "start"])
    parser.add_argument("--documents", type=int, default=400_000, help="for the speed")
    parser.add_argument("--records", type=int, default=1_000_000, help="in the store that is linked")
    parser.add_argument("--links", type=int, nargs="+", default=[10, 1000])
    parser.add_argument("--rows", type=int, default=8, help="in a batch")
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scratch", help="a folder on a real disk, for the generated files")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as name:
        os.environ["PLAIT_CACHE"] = name
        for measure in (speed, start):
            if args.only in (None, measure.__name__):
                measure(Path(name), args)
                print()


if __name__ == "__main__":
    main()
