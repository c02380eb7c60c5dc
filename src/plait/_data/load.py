"""`load`: from stores to a dataset."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, overload

from plait._core.arguments import require_count, suggests_options
from plait._core.errors import SpecError, StoreError, show
from plait._data.dataset import Dataset, load_store
from plait._data.streaming import StreamingDataset
from plait._data.streaming.stores import stream_stores
from plait._input.reading.files.remote import display_name
from plait._input.reading.source import PathLike

_SLICE_BYTES = 1 << 20
_JOIN = "Pass streaming=True, or load each and join them with plait.concat"


@overload
def load(path: PathLike, *, verify: bool | None = None, streaming: Literal[False] = False) -> Dataset: ...


@overload
def load(
    path: PathLike | Iterable[PathLike],
    *,
    verify: bool | None = None,
    streaming: Literal[True],
    slice_bytes: int | None = None,
) -> StreamingDataset: ...


@overload
def load(
    path: PathLike | Iterable[PathLike], *, verify: bool | None = None, streaming: bool, slice_bytes: int | None = None
) -> Dataset | StreamingDataset: ...


@suggests_options
def load(
    path: PathLike | Iterable[PathLike],
    *,
    verify: bool | None = None,
    streaming: bool = False,
    slice_bytes: int | None = None,
) -> Dataset | StreamingDataset:
    """Open the store that `prepare` or `save` wrote to `path`. Missing and shortened files are always noticed.

        data = load("https://example.org/stores/web", streaming=True)

    Args:
        path: The store's folder. With `streaming` also an fsspec URL, a glob, or a list of any of these.
        verify: Whether to read every byte and check the checksums. By default that is done for a store of up to 1 GB.
            With `streaming`, each piece is checked as it is read, unless this is False.
        streaming: Read only the manifests now, and the records while a `Loader` needs them.
        slice_bytes: With `streaming`, about how much of a store is read at a time. By default that is 1 MB.
    """
    require_count("slice_bytes", slice_bytes, optional=True)
    if not streaming:
        if slice_bytes is not None:
            raise SpecError("slice_bytes is only for streaming. Pass streaming=True, or leave it out.")
        return load_store(_one_local_folder(path), verify=verify)
    if verify:
        raise SpecError(
            "verify=True reads a whole store, and streaming=True checks each piece as it reads it. Leave one out."
        )
    return stream_stores(path, verify=verify is None, slice_bytes=slice_bytes or _SLICE_BYTES)


def _one_local_folder(path: object) -> PathLike:
    if not isinstance(path, str | os.PathLike):
        if isinstance(path, Iterable) and not isinstance(path, bytes | Mapping):
            raise StoreError(f"Without streaming, load opens one store, and not a list. {_JOIN}.")
        raise StoreError(f"load takes a store's path, not {show(path)}.")
    if "://" in str(path):
        cure = "Pass streaming=True, or copy the store to this machine"
        raise StoreError(f"{display_name(str(path))} is a URL, and without streaming a store is mapped. {cure}.")
    if glob.has_magic(str(path)) and not Path(path).expanduser().exists():
        raise StoreError(f"There is no folder {path}, and without streaming, load takes no glob. {_JOIN}.")
    return path
