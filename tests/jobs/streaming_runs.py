"""Random streaming runs, each leg on another number of these processes, and other checks that need several ranks."""

import sys
from collections import Counter
from datetime import timedelta
from itertools import islice
from pathlib import Path

import pytest
from shards import DATASET, SHARD, SPEC, RandomRun, all_ids, flat, ids_of, loader_of, streamed, write_shards
from torch import distributed

import plait

folder, seeds = Path(sys.argv[1]), range(int(sys.argv[2]), int(sys.argv[3]))
distributed.init_process_group("gloo", timeout=timedelta(seconds=120))
rank, world_size = distributed.get_rank(), distributed.get_world_size()


class SomeRanks:
    def __init__(self):
        self._groups = {size: distributed.new_group(list(range(size))) for size in range(1, world_size + 1)}

    def choose(self, rng):
        size = rng.randint(1, world_size)
        return {"group": self._groups[size]} if rank < size else None

    def gather(self, value):
        values = [None] * world_size
        distributed.all_gather_object(values, value)
        return values


ranks = SomeRanks()


def shared(name, sizes, **options):
    if not rank:
        write_shards(folder / name, sizes, **options)
    distributed.barrier()
    return folder / name


def check_that_one_compressed_file_feeds_all():
    batches = ranks.gather(ids_of(loader_of(streamed(shared("one", [3000], suffixes=[".jsonl.gz"])), batch_size=4)))
    assert sorted(flat(flat(batches))) == all_ids([3000])
    assert len(batches[0]) <= 3000 / 4 / world_size + 2


def check_that_no_rank_encodes_much_of_anothers():
    calls = []
    source = plait.Source(shared("many", [2000] * 4), map=lambda record: calls.append(1) or record)
    list(loader_of(plait.prepare(source, SPEC, streaming=True, slice_bytes=2000), max_tokens=200))
    assert 8000 <= sum(ranks.gather(len(calls))) < 8000 * 1.1


def check_drop_last():
    batches = ranks.gather(ids_of(loader_of(streamed(shared("drop", [700, 333])), batch_size=8, drop_last=True)))
    assert {len(ids) for ids in flat(batches)} == {8}
    assert len(set(flat(flat(batches)))) == 1033 - 1033 % (8 * world_size)


def check_shares_and_separate_batches():
    named = {
        "a": streamed(shared("a", [3000] * 3)),
        "b": streamed(shared("b", [400], first=DATASET), slice_bytes=99_999),
    }
    for separate in (False, True):
        data = plait.mix(named, weights={"a": 9, "b": 1}, separate=separate)
        batches = ranks.gather(ids_of(islice(loader_of(data, batch_size=2), 1000)))
        counts = Counter(flat(flat(batches)))
        small = [counts[each] for each in all_ids([400], DATASET)]
        assert sum(small) / counts.total() == pytest.approx(0.1, rel=0.01)
        assert max(small) - min(small) <= 2
        assert {count for each, count in counts.items() if each < DATASET} == {1}
        if separate:
            assert all(len({each // DATASET for each in flat(step)}) == 1 for step in zip(*batches, strict=True))


def check_that_all_ranks_fail_together():
    path = shared("bad", [500, 500]) / "part-001.jsonl"
    if not rank:
        path.write_text(path.read_text().replace(f'{SHARD + 400}, "ids": [', f'{SHARD + 400}, "ids": ["x", '))
    distributed.barrier()
    with pytest.raises(plait.Error, match=r"part-001.jsonl, line 401"):
        list(loader_of(streamed(path.parent), batch_size=2))
    with pytest.raises(plait.Error, match="The loaders of ranks 0 and 1 differ"):
        list(loader_of(streamed(folder / "one"), batch_size=2, seed=rank))
    with pytest.raises(plait.SpecError, match="pass the ranks that share the data as group="):
        loader_of(streamed(folder / "one"), batch_size=2, rank=0, world_size=world_size + 1)


for seed in seeds:
    if not rank:
        RandomRun(seed, folder)
    distributed.barrier()
    try:
        RandomRun(seed, folder, write=False).check(ranks)
    except Exception as error:
        error.add_note(f"With seed {seed}")
        raise
check_that_one_compressed_file_feeds_all()
check_that_no_rank_encodes_much_of_anothers()
check_drop_last()
check_shares_and_separate_batches()
check_that_all_ranks_fail_together()
distributed.destroy_process_group()
