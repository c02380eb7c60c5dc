"""`inspect`, and the report that it returns."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from plait._core.arguments import require_count
from plait._core.errors import SpecError, show
from plait._data.dataset import Dataset, RecordSet, load, prepare, require_dataset
from plait._data.mix import Mix
from plait._encoding.spec import Batch, Spec
from plait._input.reading import Source, SourceLike, display_name
from plait._report.gathering import gather
from plait._report.model import Contents, MixContents
from plait._report.shares import epoch_shares
from plait._report.views import batch_view


class Report:
    """What `inspect` found. Print it, or leave it as the last line of a notebook's cell."""

    def __init__(self, contents: Contents | MixContents, *, full: bool) -> None:
        self._contents, self._full = contents, full

    def to_text(self, *, color: bool | None = None, width: int | None = None) -> str:
        """For a terminal. By default it suits standard output: no colour in a pipe or under `NO_COLOR`."""
        from plait._report.terminal import Terminal

        require_count("width", width, least=40, optional=True)
        return Terminal(colour=color, width=width, full=self._full).report(self._contents)

    def to_dict(self) -> dict[str, Any]:
        """Every figure and token, in types that `json.dumps` takes."""
        return asdict(self._contents)

    def to_html(self) -> str:
        """One page that has no script and loads nothing."""
        from plait._report.page import document

        return document(self._contents, full=self._full)

    def __repr__(self) -> str:
        return self.to_text(color=False)

    def _repr_html_(self) -> str:
        from plait._report.page import fragment

        return fragment(self._contents, full=self._full)


def inspect(
    data: Dataset | Mix | SourceLike,
    spec: Spec | None = None,
    *,
    tables: Mapping[str, SourceLike | Dataset] | None = None,
    records: int | Iterable[int] | None = None,
    batch_size: int = 16,
    full: bool = False,
    verify: bool = False,
) -> Report:
    """See what the model will see: some records and a batch as tokens, and the figures of the whole dataset.

        print(inspect("train.jsonl", recipes.chat("HuggingFaceTB/SmolLM2-135M-Instruct")))

    Args:
        data: A `Dataset`, a mix or a store's folder; or, with `spec`, any source that `prepare` takes. That is
            prepared into the cache, and its bad records are reported, not raised.
        spec: What a batch holds, for a source that is not yet prepared.
        tables: As for `prepare`.
        records: The records to show, by their number in the source, from 0. By default the first, the first that
            was cut, and the first with each note.
        batch_size: Of the batch that is shown, and of those whose padding is compared.
        full: Show every token of those records, and every row of the batch.
        verify: Read the whole store and check its checksums.
    """
    require_count("batch_size", batch_size)
    numbers = None if records is None else list(records) if isinstance(records, Iterable) else [records]

    def contents_of(dataset: RecordSet, source: str) -> Contents:
        for store in dataset.stores if verify else ():
            store.verify()
        return gather(dataset, source=source, verified=verify, records=numbers, batch_size=batch_size, full=full)

    if isinstance(data, Mix):
        if spec is not None or tables is not None:
            raise SpecError("A mix's datasets have their own specs and tables. Pass it alone.")
        mixture = data._records
        datasets = {name: contents_of(each, name) for name, each in zip(mixture.names, mixture.datasets, strict=True)}
        return Report(MixContents(mixture.separate, list(epoch_shares(mixture)), datasets), full=full)
    path = getattr(data, "path", None) if isinstance(data, Dataset | Source) else data
    source = display_name(os.fspath(path)) if isinstance(path, str | os.PathLike) else "The records"
    return Report(contents_of(require_dataset(_open(data, spec, tables))._records, source), full=full)


def print_batch(data: Dataset, batch: Batch, *, epoch: int = 0, seed: int = 0) -> None:
    """Show a batch that a loader with this seed gave in this epoch."""
    from plait._report.terminal import Terminal

    records = require_dataset(data)._records
    rows = records.row_records.searchsorted(batch.info.records) + batch.info.windows
    print(Terminal().batch(batch_view(records, rows, epoch=epoch, seed=seed)))


def _open(data: Dataset | SourceLike, spec: Spec | None, tables: Mapping[str, SourceLike | Dataset] | None) -> Dataset:
    if isinstance(data, Dataset):
        if spec is not None or tables is not None:
            raise SpecError("A Dataset has its own spec and tables. Pass it alone, or pass its source instead.")
        return data
    if spec is not None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Skipped ")  # the report says it better
            return prepare(data, spec, tables=tables, on_error="skip")
    if isinstance(data, str) and "://" in data:
        data = display_name(data)  # no store lies at a URL, so it serves only the message
    elif tables is None and isinstance(data, str | os.PathLike) and not Path(data).is_file():
        return load(data)
    raise SpecError(f"{show(data)} is not a store, so it needs a spec. Pass one, as in recipes.text(tokenizer).")
