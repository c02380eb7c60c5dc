"""A real Dask cluster: a scheduler and worker processes, each of which exits rather than leave 127.0.0.1."""

import shutil
import signal

import pytest
import stores
from stores import contents, finish, prepare_job, retrieval_job, start

distributed = pytest.importorskip("distributed")


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.setenv("DASK_TEMPORARY_DIRECTORY", str(tmp_path))
    processes = []

    def serve(*arguments):
        processes.append(process := start(stores.serve_dask, *arguments))
        address = process.stdout.readline().strip()
        assert address.startswith("tcp://127.0.0.1:")
        return process, address

    yield serve
    for process in processes:
        process.kill()
        process.communicate()


def test_a_cluster_that_loses_a_worker_builds_the_same_bytes_as_one_machine(tmp_path, serve):
    job, out = retrieval_job(tmp_path / "job"), tmp_path / "out"
    clean = contents(prepare_job(job, tmp_path / "clean").path)
    scheduler, address = serve()
    (survivor, _), (doomed, _) = serve(address), serve(address, "doomed")

    with distributed.Client(address, set_as_default=False) as client:
        executor = client.get_executor()
        assert contents(prepare_job(job, out, executor=executor).path) == clean
        assert doomed.wait(timeout=60) == -signal.SIGKILL
        shutil.rmtree(out)  # Dask must not answer from what it remembers of the first run
        assert contents(prepare_job(job, out, executor=executor).path) == clean

    options = ["--spec", job / "spec", "--table", f"corpus={job / 'corpus.jsonl'}", "--scheduler", address]
    finish(start(stores.command_line, "prepare", job / "train.jsonl", *options, "--out", tmp_path / "command"))
    assert contents(tmp_path / "command") == contents(prepare_job(job, tmp_path / "whole", part_records=32_768).path)
    assert (scheduler.poll(), survivor.poll()) == (None, None)
