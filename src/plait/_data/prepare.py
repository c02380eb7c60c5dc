"""`prepare`: from a source and a spec to a dataset."""

from __future__ import annotations

import os
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Literal, overload

from plait._core.arguments import require_count, require_one_of, suggests_options
from plait._core.errors import SpecError, StoreError, show
from plait._data.dataset import Dataset, prepare_store
from plait._data.streaming import StreamingDataset
from plait._data.streaming.files import SLICE_BYTES, prepare_files
from plait._encoding.spec import Spec
from plait._input.reading import PART_RECORDS, SourceLike


@overload
def prepare(
    source: SourceLike,
    spec: Spec,
    *,
    out: str | os.PathLike[str] | None = None,
    tables: Mapping[str, SourceLike | Dataset] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    executor: Executor | None = None,
    fast: bool = False,
    part_records: int = PART_RECORDS,
    streaming: Literal[False] = False,
) -> Dataset: ...


@overload
def prepare(
    source: SourceLike,
    spec: Spec,
    *,
    tables: Mapping[str, SourceLike | Dataset] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    fast: bool = False,
    streaming: Literal[True],
    slice_bytes: int | None = None,
) -> StreamingDataset: ...


@overload
def prepare(
    source: SourceLike,
    spec: Spec,
    *,
    out: str | os.PathLike[str] | None = None,
    tables: Mapping[str, SourceLike | Dataset] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    executor: Executor | None = None,
    fast: bool = False,
    part_records: int = PART_RECORDS,
    streaming: bool,
    slice_bytes: int | None = None,
) -> Dataset | StreamingDataset: ...


@suggests_options
def prepare(
    source: SourceLike,
    spec: Spec,
    *,
    out: str | os.PathLike[str] | None = None,
    tables: Mapping[str, SourceLike | Dataset] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    executor: Executor | None = None,
    fast: bool = False,
    part_records: int = PART_RECORDS,
    streaming: bool = False,
    slice_bytes: int | None = None,
) -> Dataset | StreamingDataset:
    """Tokenize `source` once into a memory-mapped store, or open the store that the same content gave before.

        data = prepare("train.jsonl", recipes.retrieval("intfloat/e5-small-v2"), tables={"corpus": "passages.jsonl"})

    Tokens that an earlier store holds are taken from there: all of them if the spec differs only in what it draws
    or lays out, and a table's whatever the source.

    It is safe to kill, and to call from every rank at once: one builds, and the others wait for it.

    Args:
        source: A file, a glob, a folder, a URL, a `Source`, a `datasets.Dataset` or a list of dicts.
        spec: What a batch holds.
        out: The store's folder; by default one in the cache. An outdated store there is rebuilt, and a folder that
            holds anything else is refused.
        tables: The sources, by name, in which records look up their members by id. A dataset that was prepared
            with `spec.only("group.stream")` serves too, and so does its folder.
        on_error: "skip" counts and lists bad records in `Dataset.summary`, where "raise" stops at the first.
        executor: Runs the parts elsewhere, on workers that share `out` with this process. The store is the same.
        fast: Tokenize with a faster library wherever it gives the same ids. Needs the extra `fast`.
        part_records: The most records in a part, the unit of work. A text that recurs in a part is stored once.
        streaming: Store nothing, and return at once. A `Loader` then reads and tokenizes the files as it goes.
        slice_bytes: With `streaming`, about how much input is read and tokenized at a time. By default 256 KB.
    """
    if isinstance(source, Dataset | StreamingDataset):
        raise SpecError("The source is prepared already. To give it another spec, call its with_spec().")
    _check(spec, out, tables, executor)
    require_one_of("on_error", on_error, ("raise", "skip"))
    require_count("part_records", part_records)
    _check_streaming(streaming, slice_bytes, out, executor, part_records)
    tables = dict(sorted((tables or {}).items()))
    spec._compiled.check_tables(tables)
    skip = on_error == "skip"
    if streaming:
        size = slice_bytes or SLICE_BYTES
        return StreamingDataset(prepare_files(source, spec, tables=tables, skip=skip, fast=fast, slice_bytes=size))
    return prepare_store(
        source, spec, out=out, tables=tables, skip=skip, executor=executor, fast=fast, part_records=part_records
    )


def _check(spec: object, out: object, tables: object, executor: object) -> None:
    if not isinstance(spec, Spec):
        raise SpecError(f"spec must be a plait.Spec, not {show(spec)}. Call a recipe, as in recipes.text(tokenizer).")
    if not isinstance(out, str | os.PathLike | None) or "://" in str(out):
        raise StoreError(f"out must be a folder on this machine or a mounted one, not {show(out)}: stores are mapped.")
    if not isinstance(tables, Mapping | None):
        raise SpecError(f"tables must map names to sources, as in {{'corpus': 'corpus.jsonl'}}, not {show(tables)}.")
    if executor is not None and not isinstance(executor, Executor):
        raise SpecError(
            f"executor must be a concurrent.futures.Executor, not {show(executor)}. Dask's is client.get_executor()."
        )


def _check_streaming(
    streaming: bool, slice_bytes: int | None, out: object, executor: object, part_records: int
) -> None:
    require_one_of("streaming", streaming, (False, True))
    require_count("slice_bytes", slice_bytes, optional=True)
    if not streaming:
        if slice_bytes is not None:
            raise SpecError("slice_bytes is for streaming=True. A store's unit of work is set by part_records.")
    elif out is not None:
        raise SpecError(
            "streaming=True stores nothing, so it takes no out. To stream from a store, prepare that without "
            "streaming=True, and call load(out, streaming=True)."
        )
    elif executor is not None:
        raise SpecError("streaming=True takes no executor, since the Loader tokenizes. Give that num_workers.")
    elif part_records != PART_RECORDS:
        raise SpecError("streaming=True writes no parts, so it takes no part_records. Its unit is set by slice_bytes.")
