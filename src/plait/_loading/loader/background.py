"""Make batches ahead of their use, on a thread or in processes. Leaving early stops all that was started."""

from __future__ import annotations

import multiprocessing
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from queue import Empty, Queue
from typing import Any, TypeVar

import numpy as np

from plait._core.ragged import Ragged

T = TypeVar("T")
_END = object()


def prefetched(items: Iterable[T], depth: int) -> Generator[T, None, None]:
    """Yield the same items, made on a thread up to `depth` ahead."""
    ready: Queue[Any] = Queue(depth)
    stopping = threading.Event()

    def produce() -> None:
        try:
            for item in items:
                ready.put(item)
                if stopping.is_set():
                    return
            ready.put(_END)
        except BaseException as error:
            ready.put(error)

    thread = threading.Thread(target=produce, name="plait-prefetch", daemon=True)
    thread.start()
    try:
        while (item := ready.get()) is not _END:
            if isinstance(item, BaseException):
                raise item
            yield item
    finally:
        stopping.set()
        with suppress(Empty):  # makes room for the one item that the thread may still put
            ready.get_nowait()
        if not sys.is_finalizing():  # by then the thread is frozen, and would never end
            thread.join()


@contextmanager
def in_workers(
    build: Callable[[Ragged], Iterable[T]], batches: Ragged, count: int, start_method: str | None
) -> Iterator[Iterator[T]]:
    """Give what `build(batches)` yields, from processes that take the batches in turn."""
    count = min(count, len(batches))
    with _workers(build, count, start_method) as workers:
        for number, (pipe, worker) in enumerate(workers):
            with _watching(worker):
                pipe.send(batches.take(np.arange(number, len(batches), count)))
        yield (_receive(*workers[turn % count]) for turn in range(len(batches)))


@contextmanager
def called_in_workers(
    function: Callable[[Any], T], count: int, start_method: str | None
) -> Iterator[Callable[[Any], T]]:
    """Give a stand-in for `function` that runs it in an idle process. `count` threads may call it at once."""
    idle: Queue[tuple[Connection, BaseProcess]] = Queue()

    def call(argument: Any) -> T:
        pipe, worker = idle.get()
        try:
            with _watching(worker):
                pipe.send(argument)
            return _receive(pipe, worker)
        finally:
            idle.put((pipe, worker))

    with _workers(partial(_yield_result, function), count, start_method) as workers:
        for each in workers:
            idle.put(each)
        yield call


def _yield_result(function: Callable[[Any], T], argument: Any) -> Iterator[T]:
    yield function(argument)


@contextmanager
def _workers(
    task: Callable[[Any], Iterable[Any]], count: int, start_method: str | None
) -> Iterator[list[tuple[Connection, BaseProcess]]]:
    """Start processes that answer each message with all that `task(message)` yields.

    Each has a pipe of its own, which holds it back when it is ahead, and whose end shows at once that it has died.
    """
    context: Any = multiprocessing.get_context(start_method)
    # A spawned worker unpickles this itself, so that an error in doing so comes back like any other.
    given = task if context.get_start_method() == "fork" else pickle.dumps(task)
    pipes: list[Connection] = []
    workers: list[BaseProcess] = []
    try:
        for _ in range(count):
            ours, theirs = context.Pipe()
            pipes.append(ours)
            with theirs:
                worker = context.Process(target=_work, args=(given, theirs, pipes), name="plait-worker", daemon=True)
                worker.start()
            workers.append(worker)
        yield list(zip(pipes, workers, strict=True))
    finally:
        for worker in workers:
            worker.kill()  # it only reads, and may have inherited a handler that ignores gentler signals
            worker.join()
        for pipe in pipes:
            pipe.close()


def _work(task: Callable[[Any], Iterable[Any]] | bytes, pipe: Connection, parents_pipes: Sequence[Connection]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a trainer's handler, inherited by fork, would keep it alive at exit
    for other in parents_pipes:  # while a copy is open here, the parent's death would go unnoticed
        other.close()
    with suppress(EOFError, ConnectionError):
        while True:
            message = pipe.recv()
            try:
                run = task = pickle.loads(task) if isinstance(task, bytes) else task
                for item in run(message):
                    pipe.send(item)
            except Exception as error:
                error.add_note(f"In a loader's worker:\n{traceback.format_exc()}")
                pipe.send(error)


def _receive(pipe: Connection, worker: BaseProcess) -> Any:
    with _watching(worker):
        item = pipe.recv()
    if isinstance(item, Exception):
        raise item
    return item


@contextmanager
def _watching(worker: BaseProcess) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError) as error:
        worker.join(timeout=5)
        raise RuntimeError(
            f"The loader's worker {worker.pid} died with exit code {worker.exitcode}. If that is -9, memory may have "
            "run out: lower num_workers. The loader's state still counts only the batches that were delivered."
        ) from error
