import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
from itertools import islice

import pytest
from lengths import SPECS, cost, flat, loader, numbers, on_ranks, prepared
from support import plain

import plait


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("data"), 50)


@pytest.fixture(scope="module")
def bulky(tmp_path_factory):
    """Batches too large for a pipe's buffer, so that a worker is still busy when the loop is left."""
    rows = [{"a": [number] * 20_000} for number in range(40)]
    return plait.prepare(rows, SPECS["one stream"](), out=tmp_path_factory.mktemp("bulky") / "store")


def contents(batches):
    return [(plain(batch), batch.info.records.tolist(), batch.info.filler) for batch in batches]


def running():
    return [each for each in (*threading.enumerate(), *multiprocessing.active_children()) if "plait-" in each.name]


def test_without_shuffling_the_order_is_the_sources(data):
    assert numbers(loader(data, batch_size=20, shuffle=False)) == [[*range(20)], [*range(20, 40)], [*range(40, 50)]]


def test_a_finished_pass_moves_to_the_next_epoch_which_set_epoch_finds_again(data):
    batching = loader(data, batch_size=8)
    first, second = contents(batching), contents(batching)
    assert batching.epoch == 2
    assert first != second != contents(loader(data, batch_size=8, seed=1))
    batching.set_epoch(1)
    assert contents(batching) == second


def test_a_pass_that_stops_at_len_counts_as_finished(data):
    stopping, finishing = loader(data, max_tokens=300), loader(data, max_tokens=300)
    assert contents(islice(stopping, len(stopping))) == contents(finishing)
    assert contents(stopping) == contents(finishing)


def test_a_look_at_the_first_batch_loses_nothing(data):
    batching = loader(data, batch_size=8)
    looking = iter(batching)
    next(looking)
    assert contents(batching) == contents(loader(data, batch_size=8))
    list(looking)
    assert (batching.epoch, batching.state_dict()["delivered"]) == (1, 0)


def test_five_records_on_two_ranks_need_no_filler(tmp_path):
    ranks = [numbers(each) for each in on_ranks(prepared(tmp_path, 5), 2, batch_size=2, shuffle=False)]
    assert ranks == [[[0, 1], [3]], [[2], [4]]]


@pytest.mark.parametrize("count", [1, 2, 7, 23])
def test_ranks_make_equal_steps_and_fillers_come_only_when_records_run_out(tmp_path, count):
    data, rng = prepared(tmp_path, count), random.Random(count)
    for _ in range(25):
        size = rng.choice([{"batch_size": rng.randint(1, 6)}, {"max_tokens": rng.randint(120, 500)}])
        world_size, whole = rng.randint(1, 9), numbers(loader(data, **size))
        ranks = on_ranks(data, world_size, **size)
        steps = -(-len(whole) // world_size)
        assert {len(rank) for rank in ranks} == {steps}
        in_turn = [batch for step in zip(*ranks, strict=True) for batch in step]
        assert len(in_turn) == steps * world_size
        assert flat(in_turn) == [number for batch in whole for number in batch]
        assert sum(batch.info.filler for batch in in_turn) == max(steps * world_size - count, 0)
        assert all(any(set(part) <= set(batch) for batch in whole) for part in numbers(in_turn))
        assert max(map(cost, in_turn)) <= size.get("max_tokens", 10**9)


def test_only_the_tail_depends_on_the_world_size(data):
    in_turn = [batch for step in zip(*on_ranks(data, 3, batch_size=4), strict=True) for batch in step]
    assert contents(in_turn[:9]) == contents(loader(data, batch_size=4))[:9]


def test_a_filler_has_no_record_and_no_target(tmp_path):
    spec = plait.Spec({"a": plait.Tokens("a", aligned={"labels": "a"})}, main="a")
    data = plait.prepare([{"a": [5, 6]}], spec, out=tmp_path / "store")
    (filler,) = loader(data, batch_size=1, rank=1, world_size=2)
    assert (filler.info.filler, filler.info.records.tolist(), filler["labels"].tolist()) == (True, [-1], [[-100, -100]])


def test_drop_last_leaves_only_full_batches_on_every_rank(data):
    for rank in on_ranks(data, 4, batch_size=5, drop_last=True):
        assert len(rank) == 2
        assert list(map(len, numbers(rank))) == [5, 5]


@pytest.mark.parametrize("options", [{}, {"group_by_length": True, "largest_first": True, "num_workers": 1}])
def test_drop_last_may_leave_no_batch_at_all(data, options):
    batching = loader(data, batch_size=51, drop_last=True, **options)
    assert (len(batching), list(batching), batching.epoch) == (0, [], 1)


def test_the_launchers_variables_give_the_rank(data, monkeypatch):
    expected = numbers(loader(data, batch_size=4, rank=1, world_size=3))
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(plait.SpecError, match="RANK is not set"):
        loader(data, batch_size=4)
    monkeypatch.setenv("RANK", "1")
    assert numbers(loader(data, batch_size=4)) == expected
    assert len(flat(loader(data, batch_size=4, world_size=1))) == 50


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "exactly one of batch_size and max_tokens"),
        ({"batch_size": 2, "max_tokens": 500}, "exactly one"),
        ({"max_token": 500}, "nearest is 'max_tokens'"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"max_tokens": 1e4}, "max_tokens must be"),
        ({"batch_size": 2, "rank": 2, "world_size": 2}, "rank must be below"),
        ({"batch_size": 2, "world_size": 2}, "needs a rank"),
        ({"batch_size": 2, "return_tensors": "tf"}, "return_tensors"),
        ({"batch_size": 2, "start_method": "spwan"}, "nearest is 'spawn'"),
        ({"batch_size": 2, "pin_memory": True}, "needs torch tensors"),
        ({"batch_size": 2, "distinct": "query"}, "query"),
        ({"batch_size": 2, "distinct": 3}, "distinct must be"),
    ],
)
def test_options_that_cannot_work_are_refused_at_once(data, options, words):
    with pytest.raises(plait.SpecError, match=words):
        loader(data, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"prefetch": 2},
        {"num_workers": 3, "start_method": "fork"},
        {"num_workers": 2, "start_method": "spawn", "prefetch": 1},
    ],
)
def test_prefetching_and_workers_change_no_batch(data, options):
    background, direct = loader(data, max_tokens=300, **options), loader(data, max_tokens=300)
    for _ in range(2):
        assert contents(background) == contents(direct)
    assert not running()


def test_workers_and_pinning_give_the_same_tensors(data):
    torch = pytest.importorskip("torch")
    batches = list(plait.Loader(data, batch_size=1, rank=2, world_size=3, num_workers=2, pin_memory=True))
    assert all(isinstance(batch["g"]["text"]["input_ids"], torch.Tensor) for batch in batches)
    assert batches[0]["a"]["input_ids"].is_pinned() == torch.cuda.is_available()
    assert batches[-1].info.filler
    assert contents(batches) == contents(loader(data, batch_size=1, rank=2, world_size=3))


@pytest.mark.parametrize("options", [{"prefetch": 1}, {"num_workers": 2}, {"num_workers": 2, "prefetch": 3}])
def test_leaving_a_loop_early_leaves_nothing_running(bulky, options):
    batching = loader(bulky, batch_size=2, **options)
    for _ in batching:
        assert running()
        break
    assert not running()
    assert batching.state_dict()["delivered"] == 2


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_dead_worker_is_an_error_and_the_state_still_resumes(bulky, prefetch):
    batching, delivered = loader(bulky, batch_size=2, num_workers=2, prefetch=prefetch), []
    batches = iter(batching)
    delivered.append(next(batches))
    os.kill(next(each.pid for each in running() if hasattr(each, "pid")), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="died with exit code -9"):
        delivered.extend(batches)
    assert not running()
    batching.load_state_dict(batching.state_dict())
    assert sorted(flat([*delivered, *batching])) == list(range(40))


@pytest.mark.parametrize("ending", ["", "os.kill(os.getpid(), 9)"])
def test_workers_do_not_outlive_a_program_that_ends_in_mid_epoch(bulky, ending):
    code = f"""if True:
        import os, sys, plait
        data = plait.load(sys.argv[1])
        batches = iter(plait.Loader(data, batch_size=2, return_tensors="np", num_workers=2, prefetch=1))
        print(len(next(batches).info.records), "torch" in sys.modules, flush=True)
        {ending}
    """
    # The workers hold the program's output open, so this returns only once they are gone.
    done = subprocess.run([sys.executable, "-c", code, bulky.path], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("2 False\n", "")
