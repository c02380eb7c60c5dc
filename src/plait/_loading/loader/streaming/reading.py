"""Reading and encoding slices ahead of their use: files on some threads, and the tokenizer on others or in workers."""

from __future__ import annotations

import datetime
import sys
import threading
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from plait._data.streaming.shards import EncodedSlice, Shards
from plait._loading.loader.streaming.workers import Workers

_READING_THREADS = 8
_END = object()


class SectionName(NamedTuple):
    dataset: int
    shard: int
    number: int
    out_of: int


SliceName = tuple[SectionName, int]


class ReadSlice(NamedTuple):
    """`encoded` is None if the section ends before this slice."""

    encoded: EncodedSlice | None
    is_last: bool


class _OpenSection:
    """A section that is being read. It stays one slice ahead, to know which is the last."""

    def __init__(self, shards: Shards, section: SectionName) -> None:
        self._start = partial(shards.read, section.shard, section.number, section.out_of)
        self._slices: Generator[Any, None, None] | None = None
        self._index, self._next = 0, _END
        self.latest: Future[tuple[Any, bool]] | None = None

    def read(self, index: int, before: Future[Any] | None) -> tuple[Any, bool]:
        """Return that raw slice and whether it is the last, once the call that was asked for `before` is done."""
        if before is not None:
            before.result()  # if that failed, so would this, after as many tries
        try:
            if self._slices is None or index < self._index:
                self._slices = self._start()
                self._index, self._next = 0, next(self._slices, _END)
            raw = _END
            while self._index <= index and self._next is not _END:
                raw = self._next if self._index == index else _END
                self._index, self._next = self._index + 1, next(self._slices, _END)
            return raw, self._next is _END
        except BaseException:
            self._slices = None
            raise


class SliceReader:
    """Keeps what it was last asked for from one pass to the next. It has threads only while it is `running`."""

    def __init__(self, datasets: Sequence[Shards], date: str) -> None:
        self.date, self._datasets = date, datasets
        self._slices: dict[SliceName, Future[ReadSlice]] = {}
        self._raw: dict[SliceName, Future[tuple[Any, bool]]] = {}  # of the slices that are not encoded yet
        self._open: dict[SectionName, _OpenSection] = {}

    @contextmanager
    def running(self, workers: Workers) -> Iterator[None]:
        self._workers = workers
        self._reading = ThreadPoolExecutor(_READING_THREADS, "plait-read")
        self._encoding = ThreadPoolExecutor(workers.count or 1, "plait-encode")
        try:
            yield
        finally:
            self._stop()

    def hold(self, slices: Iterable[SliceName], sections: Collection[SectionName]) -> None:
        """Start on these slices, keep those `sections` open, and let go of all else."""
        wanted = list(dict.fromkeys(slices))
        self._slices = {name: self._slices[name] for name in wanted if name in self._slices}
        self._raw = {name: self._raw[name] for name in wanted if name in self._raw and not self._is_encoded(name)}
        missing = [name for name in wanted if name not in self._slices]
        for name in sorted(missing, key=lambda name: name[1]):  # a section can only be read forwards
            self._request(name)
        busy = {section for (section, _), future in self._slices.items() if not future.done()}
        self._open = {name: each for name, each in self._open.items() if name in sections or name in busy}

    def get(self, name: SliceName) -> ReadSlice:
        if name not in self._slices:
            self._request(name)
        return self._slices[name].result()

    def _request(self, name: SliceName) -> None:
        section, index = name
        if name not in self._raw:
            opened = self._open.setdefault(section, _OpenSection(self._datasets[section.dataset], section))
            self._raw[name] = opened.latest = self._reading.submit(opened.read, index, opened.latest)
        self._slices[name] = self._encoding.submit(self._encoded, section.dataset, self._raw[name])

    def _is_encoded(self, name: SliceName) -> bool:
        return name in self._slices and self._slices[name].done()

    def _encoded(self, dataset: int, reading: Future[tuple[Any, bool]]) -> ReadSlice:
        raw, is_last = reading.result()
        today = datetime.date.fromisoformat(self.date)
        return ReadSlice(None if raw is _END else self._workers.encode(dataset, raw, today), is_last)

    def _stop(self) -> None:
        """Drop what has not begun and what has failed, so that the next pass tries those afresh."""
        for pool in (self._encoding, self._reading):
            pool.shutdown(wait=False, cancel_futures=True)
        # At exit the threads are frozen, and the garbage collector may end a pass on one of them.
        if sys.is_finalizing() or threading.current_thread().name.startswith("plait-"):
            self._open = {}
        else:
            self._encoding.shutdown()
            self._reading.shutdown()
        self._raw = {name: each for name, each in self._raw.items() if _has_succeeded(each)}
        self._slices = {name: each for name, each in self._slices.items() if _has_succeeded(each)}
        for opened in self._open.values():
            opened.latest = None


def _has_succeeded(future: Future[Any]) -> bool:
    return future.done() and not future.cancelled() and future.exception() is None
