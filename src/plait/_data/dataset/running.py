"""Running a job over all slices, on threads or on the user's executor, and showing its progress."""

from __future__ import annotations

import gc
import os
import pickle
import sys
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from plait._core.errors import StoreError, visible
from plait._data.dataset.encoding import Job
from plait._data.store.parts import PartFile
from plait._input.reading import Slice

# The tokenizer spreads over all cores by itself. These threads only keep it fed, by doing the Python work of some
# parts while it runs on another, and each one costs a part's memory.
THREADS = min(4, (os.cpu_count() or 1) + 1)

# An executor does not tell how many workers it has. Slices that are byte ranges weigh nothing, so enough are sent for
# a large cluster; slices that carry their records are bounded by their weight.
MOST_SENT, MOST_BYTES_SENT = 1024, 256 << 20
_RARELY = 200_000  # new objects between two collections


class _Task(NamedTuple):
    future: Future[PartFile]
    weight: int = 0
    size: int = 0


def run(job: Job, slices: Iterable[Slice], executor: Executor | None, advance: Callable[[int], None]) -> list[PartFile]:
    """Return the parts in source order, or else raise the error that comes first in the source."""
    if executor is None:
        return _on_threads(job, slices, advance)
    try:
        return _in_order(_sent(job, slices, executor), MOST_SENT, advance)
    except BrokenExecutor as error:
        raise StoreError(
            "A worker died, perhaps for lack of memory. Run prepare again on a new executor: finished parts are kept."
        ) from error


def _on_threads(job: Job, slices: Iterable[Slice], advance: Callable[[int], None]) -> list[PartFile]:
    stopped = threading.Event()

    def after_chunk(size: int) -> None:
        if stopped.is_set():
            raise CancelledError
        advance(size)

    with _rare_collections(), ThreadPoolExecutor(THREADS, "plait") as threads:
        try:
            tasks = (
                _Task(threads.submit(job.run, number, slice_, after_chunk)) for number, slice_ in enumerate(slices)
            )
            return _in_order(tasks, THREADS + 1, advance)
        finally:
            stopped.set()


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Collect garbage rarely, or parsed records would have it walk them and torch's objects again and again."""
    youngest, *others = gc.get_threshold()
    with ExitStack() as undo:
        if not gc.get_freeze_count():  # or thawing would undo what the program froze
            gc.freeze()
            undo.callback(gc.unfreeze)
        if 0 < youngest < _RARELY:
            gc.set_threshold(_RARELY, *others)
            undo.callback(gc.set_threshold, youngest, *others)
        yield


def _sent(job: Job, slices: Iterable[Slice], executor: Executor) -> Iterator[_Task]:
    job, attempt = job.for_sending(), uuid.uuid4().hex
    for number, slice_ in enumerate(slices):
        task = pickle.dumps((job, number, slice_), pickle.HIGHEST_PROTOCOL)
        yield _Task(executor.submit(encode_part, task, attempt), len(task), slice_.size)


def encode_part(task: bytes, attempt: str) -> PartFile:
    """Run one task in a worker. Without a new `attempt`, Dask would answer from memory though the file is gone."""
    job, number, slice_ = pickle.loads(task)
    return job.run(number, slice_)


def _in_order(tasks: Iterator[_Task], most: int, advance: Callable[[int], None]) -> list[PartFile]:
    """Collect the tasks' parts in order, with at most `most` of them under way."""
    parts: list[PartFile] = []
    pending: deque[_Task] = deque()

    def collect() -> None:
        parts.append(pending[0].future.result())
        advance(pending.popleft().size)

    try:
        while True:
            try:
                pending.append(next(tasks))
            except StopIteration:
                break
            except Exception:  # the reader met a fault, but a part before it may hold an earlier one
                while pending:
                    collect()
                raise
            while pending and (
                pending[0].future.done()
                or len(pending) >= most
                or sum(task.weight for task in pending) > MOST_BYTES_SENT
            ):
                collect()
        while pending:
            collect()
        return parts
    finally:
        for task in pending:
            task.future.cancel()


PATIENCE = 1.0  # seconds


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show a bar on standard error, if that is a terminal and the work proves long.

    It yields a function by which any thread reports work done. With no `total`, the bar only shows signs of life.
    """
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda size: None
        return

    from rich import progress as rich
    from rich.console import Console

    bar = rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TaskProgressColumn(),
        rich.TimeRemainingColumn() if total else rich.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task(visible(label), total=total)
    timer = threading.Timer(PATIENCE, bar.start)
    timer.start()
    try:
        yield lambda size: bar.advance(task, size)
    finally:
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()
