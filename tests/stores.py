"""What the tests of `prepare` share: small inputs, and the processes that they kill.

Run as a script, it calls one of its functions. It leaves transformers alone, so that those processes start quickly.
"""

import asyncio
import itertools
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import plait
from plait import _sample

WORDS = ["owls", "hunt", "at", "night", "while", "rivers", "freeze", "and", "seven", "quiet", "boats", "drift"]
PART = 20


def words(rng, most=12):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))


def text_spec(**options):
    return plait.recipes.text(_sample.path("tokenizer"), **options)


def texts(count, seed=0):
    rng = random.Random(seed)
    return [{"text": f"{words(rng)} {number}"} for number in range(count)]


def save(path, records):
    """Strings are written as they are, to make lines that are not JSON."""
    lines = (record if isinstance(record, str) else json.dumps(record) for record in records)
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return path


def retrieval_job(folder, *, queries=70, seed=0):
    """A folder with queries, the corpus that they name by id, and a saved spec."""
    rng = random.Random(seed)

    def members(count):
        return {"doc_id": [f"d{n}" for n in rng.sample(range(50), count)], "score": rng.sample(range(99), count)}

    folder.mkdir()
    save(folder / "corpus.jsonl", [{"id": f"d{n}", "title": words(rng, 2), "contents": words(rng)} for n in range(50)])
    records = [{"query": words(rng), "positives": members(1), "negatives": members(5)} for _ in range(queries)]
    save(folder / "train.jsonl", records)
    plait.recipes.retrieval(_sample.path("tokenizer"), group_size=3).save_pretrained(folder / "spec")
    return folder


def prepare_job(job, out, **options):
    job = Path(job)
    spec = plait.Spec.from_pretrained(job / "spec")
    tables = {"corpus": job / "corpus.jsonl"}
    return plait.prepare(job / "train.jsonl", spec, out=out, tables=tables, **{"part_records": PART, **options})


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stamps(folder, pattern="*"):
    """Changes whenever a file is written."""
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.rglob(pattern)}


def batches(data, **options):
    def plain(batch):
        return {key: plain(value) for key, value in batch.items()} if isinstance(batch, dict) else batch.tolist()

    return [plain(batch) for batch in plait.Loader(data, batch_size=8, return_tensors="np", **options)]


def start(function, *arguments, **options):
    command = [sys.executable, __file__, function.__name__, *map(str, arguments)]
    return subprocess.Popen(command, text=True, stdout=subprocess.PIPE, **options)


def finish(process):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0
    return output


def die_at_every_step(job, earlier, folder):
    """Rebuild copies of a store in folder/0, folder/1, ..., killing each run a few changes to the disk later."""
    import filelock  # noqa: F401  once here, not in every child

    for step in itertools.count():
        out = shutil.copytree(earlier, Path(folder, str(step)))
        if not os.fork():
            changes = itertools.count()

            def kill(event, arguments, changes=changes, step=step):
                writes = event in ("os.rename", "os.remove") or (event == "open" and "w" in (arguments[1] or ""))
                if writes and next(changes) == 3 * step:
                    os.kill(os.getpid(), signal.SIGKILL)

            sys.addaudithook(kill)
            prepare_job(job, out)
            os._exit(0)
        if os.waitstatus_to_exitcode(os.wait()[1]) != -signal.SIGKILL:
            return


def print_parts_written():
    def report(event, arguments):
        if event == "os.rename" and str(arguments[1]).endswith(".part"):
            os.write(1, f"{Path(arguments[1]).name}\n".encode())

    sys.addaudithook(report)


def prepare_and_print_parts(job, out, part_records):
    print_parts_written()
    prepare_job(job, out, part_records=int(part_records))


def prepare_on_cue(job, out=None):
    print_parts_written()
    print("ready", flush=True)
    sys.stdin.readline()
    print(len(prepare_job(job, out)))


def prepare_on_a_small_disk(job, out, largest_file):
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(largest_file),) * 2)
    try:
        prepare_job(job, out, part_records=500)
    except plait.StoreError as error:
        print(error)


def die_before_a_part_is_named():
    def kill(event, arguments):
        if event == "os.rename" and str(arguments[1]).endswith(".part"):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(kill)


def stay_on_this_machine():
    """End the process before a socket is bound to, or aimed at, any address but the loopback."""

    def check(event, arguments):
        aimed = event in ("socket.bind", "socket.connect", "socket.sendto") and isinstance(arguments[1], tuple)
        if aimed and arguments[1][0] not in ("127.0.0.1", "::1"):
            print(f"refused {event} {arguments[1]}", file=sys.stderr, flush=True)
            os._exit(99)

    sys.addaudithook(check)


def serve_dask(scheduler=None, doomed=False):
    """A scheduler, or one of its workers. Prints its address."""
    stay_on_this_machine()
    from distributed import Scheduler, Worker

    if doomed:
        die_before_a_part_is_named()

    async def serve():
        local = {"host": "127.0.0.1", "port": 0, "dashboard": False, "dashboard_address": "127.0.0.1:0"}
        async with Worker(scheduler, nthreads=1, **local) if scheduler else Scheduler(**local) as server:
            print(server.address, flush=True)
            await server.finished()

    asyncio.run(serve())


def command_line(*arguments):
    from plait._cli import main

    stay_on_this_machine()
    sys.argv = ["plait", *arguments]
    main()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
