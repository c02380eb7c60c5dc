"""Shards whose records say who they are, and random streaming runs that stop and resume."""

import gzip
import json
import random
from collections import Counter
from itertools import islice

import plait

SPEC = plait.Spec({"text": plait.Tokens("ids"), "id": plait.Value("id", "int64")}, main="text")
PACKED = plait.Spec({"text": plait.Tokens("ids", layout="packed"), "id": plait.Value("id", "int64")}, main="text")
SHARD, DATASET = 10_000, 1_000_000  # what one more of each adds to a record's id


def write_shards(folder, sizes, *, first=0, suffixes=(".jsonl",), lengths=(1, 30)):
    """Write a file for each size, and return their paths. A record's id tells its file and its line."""
    folder.mkdir(parents=True, exist_ok=True)
    paths, rng = [], random.Random(first)
    for number, size in enumerate(sizes):
        ids = range(first + number * SHARD, first + number * SHARD + size)
        text = "".join(json.dumps({"id": each, "ids": [7] * rng.randint(*lengths)}) + "\n" for each in ids).encode()
        path = folder / f"part-{number:03}{suffixes[number % len(suffixes)]}"
        path.write_bytes(gzip.compress(text, mtime=0) if path.suffix == ".gz" else text)
        paths.append(path)
    return paths


def all_ids(sizes, first=0):
    return [first + number * SHARD + line for number, size in enumerate(sizes) for line in range(size)]


def streamed(paths, spec=SPEC, slice_bytes=2000, **options):
    return plait.prepare(plait.Source(paths), spec, streaming=True, slice_bytes=slice_bytes, **options)


def loader_of(data, **options):
    return plait.Loader(data, return_tensors="np", **options)


def ids_of(batches):
    return [[] if batch.info.filler else batch["id"].tolist() for batch in batches]


def flat(lists):
    return [each for inner in lists for each in inner]


def through_json(state):
    return json.loads(json.dumps(state))


class RandomRun:
    """One or more datasets in any kind of shards, and a loader's options, all drawn from a seed."""

    def __init__(self, seed, folder, *, write=True):
        rng = self.rng = random.Random(seed)
        self.ids, self._paths = [], {}
        for number in range(rng.choice([1, 1, 2, 3])):
            most = rng.choice([2, 40, 400])
            sizes = [rng.randint(0 if shard else 1, most) for shard in range(rng.choice([1, 2, 7]))]
            suffixes = rng.choice([(".jsonl",), (".jsonl.gz",), (".jsonl", ".jsonl.gz")])
            own = folder / f"{seed}-{number}"
            if write:
                write_shards(own, sizes, first=number * DATASET, suffixes=suffixes)
            self._paths[f"set {number}"] = own
            self.ids += all_ids(sizes, number * DATASET)
        self._slice_bytes, self._spec = rng.choice([300, 2000, 50_000]), rng.choice([SPEC, PACKED])
        self._fixed = {"shuffle": rng.random() < 0.8, "seed": rng.randrange(9)}
        self.redraw()

    def redraw(self):
        """Draw the options that `changed=True` allows to differ."""
        rng = self.rng
        self._mix = {"by": rng.choice(["records", "tokens"]), "separate": rng.random() < 0.3}
        self.options = rng.choice(
            [
                {"batch_size": rng.choice([1, 3, 64]), "group_by_length": rng.random() < 0.3},
                {"max_tokens": rng.choice([30, 100, 2000]), "group_by_length": rng.random() < 0.7},
                {"max_tokens": 60, "count": "distinct"},
            ]
        )

    def loader(self, **options):
        named = {name: streamed(path, self._spec, self._slice_bytes) for name, path in self._paths.items()}
        data = plait.mix(named, **self._mix) if len(named) > 1 else named["set 0"]
        return loader_of(data, **self._fixed, **self.options, **options)

    def check(self, ranks):
        """Stop and resume a few times. `ranks.choose` starts each leg on some of the processes."""
        state, seen, changed = None, Counter(), False
        for stop in (self.rng.choice([1, 2, 30]), self.rng.choice([1, 100, 300]), None):
            options = ranks.choose(self.rng)
            leg = None if options is None else self._leg(state, changed, stop, options)
            legs = [each for each in ranks.gather(leg) if each is not None]
            assert len({len(batches) for batches, _ in legs}) == 1, "the ranks made unlike numbers of steps"
            assert all(own == legs[0][1] for _, own in legs), "the ranks' states differ"
            assert all(map(any, zip(*([bool(ids) for ids in batches] for batches, _ in legs), strict=True)))
            seen.update(flat(flat(batches for batches, _ in legs)))
            state = legs[0][1]
            if state["epoch"]:
                break
            if changed := self.rng.random() < 0.5:
                self.redraw()
        assert seen == Counter(self.ids)

    def _leg(self, state, changed, stop, options):
        loader = self.loader(**options)
        if state:
            loader.load_state_dict(state, changed=changed)
        batches = iter(loader)
        delivered, saved = ids_of(islice(batches, stop)), through_json(loader.state_dict())
        if not saved["epoch"]:
            resumed = self.loader(**options)
            resumed.load_state_dict(saved)
            assert resumed.state_dict() == saved
            assert ids_of(islice(batches, 300)) == ids_of(islice(resumed, 300)), "a resumed run gave other batches"
        return delivered, saved


class OneRank:
    def choose(self, rng):
        return {}

    def gather(self, value):
        return [value]


def pinned_mix(folder):
    """A mix of every way to divide a shard into slices, over the files of `fixtures/streaming`."""
    files = streamed([folder / name for name in ("a.jsonl", "b.jsonl.gz", "c.parquet")], slice_bytes=150)
    return plait.mix({"files": files, "store": plait.load(folder / "store", streaming=True, slice_bytes=150)})
