import multiprocessing
import subprocess
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

import pytest
import stores
from stores import contents, finish, prepare_job, retrieval_job, stamps, start

import plait

pytestmark = pytest.mark.newest


def manifest(store):
    return (store / "manifest.json").read_bytes()


def test_a_kill_at_any_step_leaves_the_old_store_or_the_new_and_the_next_run_ends_as_a_clean_one(tmp_path):
    old = prepare_job(retrieval_job(tmp_path / "old job", queries=9, seed=1), tmp_path / "old").path
    job = retrieval_job(tmp_path / "job", queries=30)
    clean = prepare_job(job, tmp_path / "clean").path
    finish(start(stores.die_at_every_step, job, old, tmp_path / "killed"))

    states = []
    for out in (tmp_path / "killed").iterdir():
        states.append((len(plait.load(out, verify=True)), bool(stamps(out, "*.part"))))
        assert manifest(out) in (manifest(old), manifest(clean))
        prepare_job(job, out)
        assert contents(out) == contents(clean)
    assert set(states) == {(9, False), (9, True), (30, True), (30, False)}


def test_a_full_disk_leaves_the_earlier_store_and_the_next_run_tokenizes_nothing_again(tmp_path):
    out = prepare_job(retrieval_job(tmp_path / "old job", queries=9, seed=1), tmp_path / "out").path
    job = retrieval_job(tmp_path / "job", queries=10_000)
    clean = prepare_job(job, tmp_path / "clean", part_records=500).path
    sizes = {suffix: max(path.stat().st_size for path in clean.rglob(f"*.{suffix}")) for suffix in ("json", "npy")}
    assert sizes["json"] < sizes["npy"]

    for largest_file in (100, sizes["npy"] - 1):  # full at once, and full only in the join
        assert "Free some space" in finish(start(stores.prepare_on_a_small_disk, job, out, largest_file))
        assert len(plait.load(out, verify=True)) == 9
    assert len(stamps(out, "*.part")) == 21
    assert finish(start(stores.prepare_and_print_parts, job, out, 500)) == ""
    assert contents(out) == contents(clean)


def test_a_dead_worker_is_an_error_and_leaves_nothing_that_opens(tmp_path):
    job, out = retrieval_job(tmp_path / "job"), tmp_path / "out"
    workers = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), stores.die_before_a_part_is_named)
    with workers, pytest.raises(plait.StoreError, match="A worker died"):
        prepare_job(job, out, executor=workers)
    with pytest.raises(plait.StoreError, match="Run prepare again"):
        plait.load(out)
    assert contents(prepare_job(job, out).path) == contents(prepare_job(job, tmp_path / "clean").path)


@pytest.mark.parametrize("cached", [False, True])
def test_ranks_that_prepare_at_once_do_the_work_once(tmp_path, monkeypatch, cached):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))
    job, out = retrieval_job(tmp_path / "job", queries=400), [] if cached else [tmp_path / "out"]
    ranks = [start(stores.prepare_on_cue, job, *out, stdin=subprocess.PIPE) for _ in range(3)]
    assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 3
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    outputs = sorted((finish(rank).split() for rank in ranks), key=len)
    assert [lines.pop() for lines in outputs] == ["400"] * 3
    assert [len(lines) for lines in outputs] == [0, 0, 20 + 3]


def test_memory_does_not_grow_with_the_number_of_parts(tmp_path):
    spec = stores.text_spec()

    def peak(count):
        records = [{"text": f"{number} " + "owls hunt at night " * 20} for number in range(count)]
        path = stores.save(tmp_path / "in.jsonl", records)
        tracemalloc.start()
        data = plait.prepare(path, spec, part_records=250)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most, sum(path.stat().st_size for path in data.path.rglob("*.npy"))

    (small, _), (large, stored) = peak(2_000), peak(20_000)
    assert large < small + stored / 2
