"""From a source and a spec to shards, without reading more than the start of a few files."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from plait._core.errors import RecordError
from plait._data.dataset import Dataset
from plait._data.dataset.preparing import prepare_table
from plait._data.streaming.files.file_shards import FileShards
from plait._data.streaming.files.sample import Sample
from plait._encoding.spec import Spec
from plait._encoding.spec.spec import as_spec
from plait._input.reading import Source, SourceLike
from plait._input.reading.listing import list_files

SLICE_BYTES = 1 << 18


def prepare_files(
    source: SourceLike,
    spec: Spec,
    *,
    tables: Mapping[str, SourceLike | Dataset],
    skip: bool,
    fast: bool,
    slice_bytes: int,
) -> FileShards:
    """Do what `prepare` does with `streaming`. It has checked the arguments."""
    sources, files = list_files(source, spec._compiled.source_columns(), slice_bytes)
    if all(each.file.has_size and not each.file.size for each in files):
        raise RecordError(files[0].file.name, None, "holds no records", "Give a source with at least one")
    sample = Sample(spec._compiled, sources, files)
    sample.check_old_names()
    compiled = sample.with_classes()
    own_fields = sample.try_own_fields()
    stored = {name: prepare_table(compiled, name, table, skip=skip, fast=fast) for name, table in tables.items()}
    options = {
        "on_error": "skip" if skip else "raise",
        "slice_bytes": slice_bytes,
        "source": _options_of(sources),
        "tables": {name: table.digest for name, table in stored.items()},
        "the code of your own fields": list(own_fields.probe.code.values()),
    }
    spec = spec if compiled is spec._compiled else as_spec(compiled)
    return FileShards(spec, sources, files, stored, own_fields, options, skip=skip, fast=fast, slice_bytes=slice_bytes)


def _options_of(sources: list[Source]) -> list[dict[str, Any]]:
    """List the sources' options, each set of them once. A `map` is known only by its name."""
    found: list[dict[str, Any]] = []
    for source in sources:
        given = {
            "columns": list(source.columns) if source.columns else None,
            "encoding": source.encoding,
            "quoting": source.quoting,
            "map": getattr(source.map, "__name__", type(source.map).__name__) if source.map is not None else None,
            "rename": dict(sorted(source.rename.items())) if source.rename else None,
            "drop": sorted(source.drop) if source.drop else None,
        }
        options = {name: value for name, value in given.items() if value is not None}
        if options and options not in found:
            found.append(options)
    return found
