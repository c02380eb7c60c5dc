"""Records that are Python objects: given as a list or a dataset, or made by `map`."""

from __future__ import annotations

import datetime
import decimal
import json
import os
import sys
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import chain, repeat
from typing import Any

from plait._core.errors import Fault, Origin, show, suggest
from plait._input.images import as_json
from plait._input.limits import MAX_RECORD_BYTES, is_too_large, too_deep, too_large
from plait._input.reading.formats.arrow import (
    filled_cells,
    label_names,
    marked,
    restored,
    type_markers,
    with_label_names,
    without_outdated_names,
)
from plait._input.reading.json_text import not_a_record
from plait._input.reading.number_arrays import TextWithArrays, array_digest, arrays_in, bytes_beside
from plait._input.reading.slices import RecordOrFault
from plait._input.reading.source import ReadRequest, Wanted
from plait._input.unread import is_filled


def is_dataset(given: object) -> bool:
    datasets = sys.modules.get("datasets")  # a user who has a dataset has imported the library
    return isinstance(given, tuple(getattr(datasets, name, ()) for name in ("Dataset", "IterableDataset")))


def features_of(dataset: Any) -> dict[str, Any]:
    return dataset.features.to_dict() if dataset.features else {}


def given_records(given: Iterable[Any], request: ReadRequest) -> Iterator[tuple[Origin, RecordOrFault]]:
    """Number the records from 0, and copy them, so that a `map` that changes a record leaves the user's alone."""
    for number, record in enumerate(_dataset_rows(given, request) if is_dataset(given) else given):
        yield Origin(None, "record", number), dict(record) if isinstance(record, Mapping) else not_a_record(record)


def mapped(function: Callable[[Any], Any], origin: Origin, record: Any) -> Iterator[tuple[Origin, RecordOrFault]]:
    """Yield the records that the user's `map` makes of one record, or a Fault if it fails."""
    columns = list(record) if isinstance(record, dict) else []
    try:
        result = function(record)
        if isinstance(result, Mapping | str | bytes) or not isinstance(result, Iterable):
            result = [result]
        for number, output in enumerate((output for output in result if output is not None), 1):
            where = origin if number == 1 else Origin(origin.file, f"{origin.unit} {origin.number}, output", number)
            yield where, without_outdated_names(dict(output)) if isinstance(output, Mapping) else _wrong_output(output)
    except Exception as error:
        yield origin, _map_failed(error, columns)


def serialized(record: RecordOrFault, wanted: Wanted, *, from_arrow: bool) -> str | Fault:
    """Return a record's wanted columns as JSON text, or a Fault.

    Any other column keeps its name, so that an error can suggest it, and a watched column shows if it has a value.
    """
    if isinstance(record, Fault):
        return record
    columns = {}
    for key, value in record.items():
        name = str(key)
        if name in wanted:
            columns[name] = value
        elif is_filled(value) and wanted.watches(name):
            columns[name] = value if isinstance(value, str) else True
        else:
            columns[name] = None
    if arrays := arrays_in(columns, wanted.as_arrays):
        columns |= {name: array_digest(array) for name, array in arrays.items()}
    if from_arrow:
        read = {name: value for name, value in columns.items() if name not in wanted.as_given}
        try:
            columns |= restored(read, wanted.as_text)
        except RecursionError:
            return too_deep()
    # A field that reads arrays is given bytes too, so that it can refuse them as raw audio.
    text = _as_json(columns, _encode_with_images if wanted.has_images or wanted.as_arrays else _encode)
    if isinstance(text, Fault) or not arrays:
        return text
    text = TextWithArrays(text)
    text.arrays = arrays
    return too_large() if bytes_beside(text) > MAX_RECORD_BYTES else text


def _as_json(columns: dict[str, Any], encode: Callable[[Any], str]) -> str | Fault:
    try:
        text = encode(columns)
    except RecursionError:
        return too_deep()
    except (TypeError, ValueError, Fault):
        return next(filter(None, (_unstorable(name, value, encode) for name, value in columns.items())))
    return too_large() if is_too_large(text) else text


def _dataset_rows(dataset: Any, request: ReadRequest) -> Iterator[dict[str, Any]]:
    """Yield the rows of a Hugging Face dataset, with only the columns decoded that may be needed."""
    if getattr(dataset, "format", {}).get("type") == "custom":  # its transform may read and make any column
        yield from dataset
        return
    features = features_of(dataset)
    labels = label_names(features, request)
    unread = dict.fromkeys(features)
    dataset = dataset.with_format(None)
    types, watched = {}, {}
    if features:  # decoding images or audio that nobody reads would take most of the time
        read = [name for name in features if request.wants(name) or name in labels]
        read += [name for name in features if request.watches(name) and not _is_media(features[name])]
        watched = {
            name: _media_presence(dataset, name) for name in features if name not in read and request.watches(name)
        }
        types = type_markers(dataset.features.arrow_schema, structs=request.by_spec.has_chats, json_text=False)
        dataset = dataset.select_columns(list(dict.fromkeys(read)) or list(features)[:1])
        may_read_media = request.by_spec.has_images or request.by_spec.as_arrays
        if may_read_media and request.source.map is None:  # a map is given the images that it expects
            _stop_decoding(dataset)
    for batch in dataset.iter(256):
        for values in zip(*batch.values(), strict=True):
            row = marked(dict(zip(batch, values, strict=True)), types)
            yield with_label_names(unread | row | {name: next(each) for name, each in watched.items()}, labels)


def _stop_decoding(dataset: Any) -> None:
    """Have a copy of the user's dataset give its media as bytes and paths. `cast_column` would rewrite nested ones."""

    def undecoded(feature: Any) -> Any:
        if isinstance(feature, list):
            return list(map(undecoded, feature))
        if not isinstance(feature, dict):
            return feature
        if feature.get("_type") in ("Image", "Audio", "Video") and feature.get("mode") in (None, "RGB"):
            return feature | {"decode": False}
        return {key: undecoded(inner) for key, inner in feature.items()}

    dataset.info.features = type(dataset.features).from_dict(undecoded(features_of(dataset)))


def _is_media(feature: object) -> bool:
    return any(f"'_type': '{kind}'" in str(feature) for kind in ("Image", "Audio", "Video", "Pdf"))


def _media_presence(dataset: Any, column: str) -> Iterator[str | bool | None]:
    """Tell for each row whether it has media, without decoding them. A stream is read only once, so assume it has."""
    if not isinstance(dataset, Sized):
        return repeat(True)
    tables = dataset.select_columns([column]).with_format("arrow").iter(256)  # type: ignore[attr-defined]
    return chain.from_iterable(filled_cells(table[column]) for table in tables)


def _plain(value: Any) -> Any:
    """Convert a value that `json` cannot write by itself."""
    if hasattr(value, "tolist"):  # NumPy, torch, pandas
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value)
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal | uuid.UUID | os.PathLike):
        return str(value)
    raise TypeError(f"it holds a value of type {type(value).__name__}")


_encode = json.JSONEncoder(default=_plain, check_circular=False, separators=(",", ":")).encode
_encode_with_images = json.JSONEncoder(
    default=lambda value: as_json(value) or _plain(value), check_circular=False, separators=(",", ":")
).encode


def _unstorable(column: str, value: Any, encode: Callable[[Any], str]) -> Fault | None:
    try:
        encode(value)
    except Fault as fault:
        return fault.in_field(column)
    except (TypeError, ValueError) as error:
        cure = "Use text, numbers, lists, dicts and arrays"
        return Fault("wrong type", column, f"this column cannot be read: {error}", cure)
    return None


def _wrong_output(output: object) -> Fault:
    return Fault("map failed", None, f"map gave {show(output)}", "Return a dict, a list or generator of dicts, or None")


def _map_failed(error: Exception, columns: list[str]) -> Fault:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    problem = f"map raised {type(error).__name__}: {str(error)[:200]} (at {frame.filename}:{frame.lineno})"
    cure = "Mend the function, or have it return None for such a record"
    if isinstance(error, KeyError) and error.args and error.args[0] not in columns:
        cure = f"The record has no such column. {suggest(error.args[0], columns)}"
    return Fault("map failed", None, problem, cure)
