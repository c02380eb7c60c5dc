"""Find the store for this input and this spec, or build it, once."""

from __future__ import annotations

import datetime
import errno
import os
import warnings
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from plait._core.errors import RecordError, StoreError, show, visible
from plait._core.folders import NO_ROOM, cache_folder
from plait._data.dataset.building import Build
from plait._data.dataset.dataset import Dataset, load_store
from plait._data.dataset.record_set import RecordSet
from plait._data.dataset.running import progress
from plait._data.dataset.stored import LISTING, SPEC, Stored
from plait._data.dataset.summary import Summary
from plait._data.dataset.table_store import TableBuild, TableStore
from plait._data.store.cache import SOURCE
from plait._data.store.folder import StagedSnapshot, claim, is_tidy, locked, tidy
from plait._data.store.manifest import SAVED_VERSION, Damaged, read_manifest
from plait._data.store.store import Store, open_store
from plait._encoding.spec import Spec
from plait._encoding.spec.classes import as_before, with_classes
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.spec.spec import as_spec
from plait._input.reading import PART_RECORDS, Scan, Source, SourceLike, scan


def prepare_store(
    source: SourceLike,
    spec: Spec,
    *,
    out: str | os.PathLike[str] | None,
    tables: Mapping[str, SourceLike | Dataset],
    skip: bool,
    executor: Executor | None,
    fast: bool,
    part_records: int,
) -> Dataset:
    """Do what `prepare` does without `streaming`. It has checked the arguments."""
    compiled = spec._compiled
    name = _name(source)
    with ExitStack() as stack:
        with progress(f"Reading {name}"):
            records = stack.enter_context(scan(source, compiled.source_columns(), part_records=part_records))
            rows = {table: _table_input(given, compiled, part_records, stack) for table, given in tables.items()}
        build = Build(compiled, name, records, rows, skip, part_records, executor, fast, datetime.date.today())
        build = _with_earlier_class_numbers(build, out)
        folder = _folder(build, out)
        store = _current(folder, build.key) or _build_once(build, folder, cached=out is None)
    if not is_tidy(folder):
        with suppress(OSError), locked(folder, wait=0) as alone:  # the folder may be read-only
            if alone and read_manifest(folder) == store.manifest:
                tidy(folder)
    classes = store.manifest.about.get("classes", {})
    compiled.found_classes.update(classes)
    final = with_classes(build.compiled, classes)
    data = Dataset(Stored(store, spec if final is compiled else as_spec(final), build.input_fingerprint))
    _warn_of_skips(data.summary, store)
    return data


def prepare_table(
    compiled: CompiledSpec, name: str, given: SourceLike | Dataset, *, skip: bool, fast: bool
) -> TableStore:
    """Find the cache's store of this table alone, or build it."""
    with ExitStack() as stack:
        with progress(f"Reading the table {show(name)}"):
            rows = {name: _table_input(given, compiled, PART_RECORDS, stack)}
        label = f"the table {show(name)}"
        build = TableBuild(compiled, label, Scan.empty(), rows, skip, PART_RECORDS, None, fast, datetime.date.today())
        folder = _folder(build, None)
        store = _current(folder, build.key) or _build_once(build, folder, cached=True)
    if skipped := store.manifest.about["skipped_in_tables"]:
        listing = visible(str(store.snapshot / LISTING))
        warnings.warn(f"Skipped {skipped:,} rows of {label}. {listing} lists them.", stacklevel=5)
    return TableStore(store)


def _table_input(
    given: SourceLike | Dataset, compiled: CompiledSpec, part_records: int, stack: ExitStack
) -> Scan | RecordSet:
    if isinstance(given, Dataset):
        return given._records
    if folder := _as_store(given):
        return load_store(folder)._records
    return stack.enter_context(scan(given, compiled.table_columns(), part_records=part_records))


def _as_store(table: object) -> Path | None:
    """Return the folder of a table that is given as a store's path."""
    path = table.path if isinstance(table, Source) and table.map is None else table
    if not isinstance(path, str | os.PathLike):
        return None
    with suppress(OSError, RuntimeError):  # a URL or a pattern may be no path at all
        return folder if read_manifest(folder := Path(path).expanduser()) else None
    return None


def _name(source: object) -> str:
    path = source.path if isinstance(source, Source) else source
    if not isinstance(path, str | os.PathLike):
        return "the source"
    return Path(urlsplit(str(path)).path).name if "://" in str(path) else str(path)  # a URL may hold a password


def _folder(build: Build, out: str | os.PathLike[str] | None) -> Path:
    return cache_folder() / build.key if out is None else Path(out).expanduser().absolute()


def _with_earlier_class_numbers(build: Build, out: str | os.PathLike[str] | None) -> Build:
    """If the spec has found classes before, have each keep its number."""
    if not (before := build.compiled.found_classes):
        return build
    store = _current(_folder(build, out), build.key)
    found = store.manifest.about.get("classes", {}) if store else build.classes
    wanted = as_before(found, before)
    return build if wanted == found else replace(build, compiled=with_classes(build.compiled, wanted))


def _current(folder: Path, key: str) -> Store | None:
    """Open the store if it is the one wanted and seems whole. This writes nothing and waits for nobody."""
    with suppress(Damaged):
        if (manifest := read_manifest(folder)) and manifest.key == key:
            store = Store(folder, manifest)
            store.verify("" if store.is_small else f"{SPEC}/")
            return store
    return None


def _build_once(build: Build, folder: Path, *, cached: bool) -> Store:
    try:
        if cached:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / SOURCE).write_text(build.name, "utf-8", "backslashreplace")
        else:
            claim(folder)
        with ExitStack() as stack:
            with progress(f"Waiting for another process that prepares {folder}"):
                stack.enter_context(locked(folder, wait=-1))
            _refuse_a_saved_dataset(folder)
            return _current(folder, build.key) or _build(build, folder, cached=cached)
    except OSError as error:
        if error.errno in NO_ROOM:
            cure = "Free some space and run prepare again: finished parts are kept"
        elif error.errno in (errno.EACCES, errno.EROFS) and Path(error.filename or "").is_relative_to(folder.parent):
            cure = "Set out, or PLAIT_CACHE, to a folder that you may write"
        else:
            raise
        raise StoreError(f"Cannot write the store in {folder}: {os.strerror(error.errno).lower()}. {cure}.") from error


def _refuse_a_saved_dataset(folder: Path) -> None:
    """An outdated store is built again, but a saved dataset's values cannot be."""
    with suppress(Damaged):
        if (manifest := read_manifest(folder)) and manifest.version == SAVED_VERSION:
            raise StoreError(
                f"{folder} holds a saved dataset, which prepare will not replace. Open it with plait.load, or give "
                "out another folder."
            )


def _build(build: Build, folder: Path, *, cached: bool) -> Store:
    with StagedSnapshot(folder) as staged:
        try:
            build.write(staged)
        except RecordError:
            if cached:  # the mended input will have another key, and so another folder
                staged.drop_parts()
            raise
    return open_store(folder)


def _warn_of_skips(summary: Summary, store: Store) -> None:
    in_tables = store.manifest.about["skipped_in_tables"]
    if summary.skipped or in_tables:
        counts = f"{summary.skipped:,} of {summary.kept + summary.cut + summary.skipped:,} records"
        counts += f", and {in_tables:,} of the tables' rows" if in_tables else ""
        listing = visible(str(store.snapshot / LISTING))
        warnings.warn(
            f"Skipped {counts}. summary.skipped_records() lists them, as does {listing}.",
            stacklevel=5,
        )
