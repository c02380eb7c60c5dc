"""`inspect`, and the report that it returns."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from plait._core.arguments import require_count
from plait._core.errors import SpecError, show
from plait._data.dataset import Dataset
from plait._data.dataset.record_set import NamedDatasets
from plait._data.load import load
from plait._data.mix import Mix, Mixture
from plait._data.prepare import prepare
from plait._data.streaming import StreamingDataset
from plait._data.streaming.joined import sample
from plait._data.streaming.mixture import StreamingMixture
from plait._encoding.spec import Batch, Spec
from plait._input.reading import SourceLike, display_name
from plait._report.contents import Contents, MixContents
from plait._report.gathering import gather
from plait._report.measuring import epoch_shares
from plait._report.views import batch_view
from plait._report.wording import Reword

_SAMPLED_SLICES = 16


class Report:
    """What `inspect` found. Print it, or leave it as the last line of a notebook's cell."""

    def __init__(self, contents: Contents | MixContents, *, full: bool) -> None:
        self._contents = contents
        self._full = full

    def to_text(self, *, color: bool | None = None, width: int | None = None) -> str:
        """Render the report for a terminal. By default it has no colour in a pipe or under `NO_COLOR`."""
        from plait._report.terminal import Terminal  # here, so that `import plait` does not load rich

        require_count("width", width, least=40, optional=True)
        return Terminal(colour=color, width=width, full=self._full).report(self._contents)

    def to_dict(self) -> dict[str, Any]:
        """Return every figure and token, in types that `json.dumps` takes."""
        return asdict(self._contents)

    def to_html(self) -> str:
        """Render the report as one page, which has no script and loads nothing."""
        from plait._report.page import document

        return document(self._contents, full=self._full)

    def __repr__(self) -> str:
        return self.to_text(color=False)

    def _repr_html_(self) -> str:
        from plait._report.page import fragment

        return fragment(self._contents, full=self._full)


def inspect(
    data: Dataset | StreamingDataset | Mix | SourceLike,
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
            prepared into the cache, and its bad records are reported, not raised. Of streaming data only a sample
            is read, and the figures and the records' numbers are that sample's.
        spec: What a batch holds, for a source that is not yet prepared.
        tables: As for `prepare`.
        records: The records to show, by their number in the source, from 0. By default the first, the first that
            was cut, and the first with each note.
        batch_size: The size of the batch that is shown, and of the batches whose padding is compared.
        full: Show every token of those records, and every row of the batch.
        verify: Read the whole store and check its checksums.
    """
    return make_report(data, spec, tables=tables, records=records, batch_size=batch_size, full=full, verify=verify)


def make_report(
    data: Dataset | StreamingDataset | Mix | SourceLike,
    spec: Spec | None,
    *,
    tables: Mapping[str, SourceLike | Dataset] | None,
    records: int | Iterable[int] | None,
    batch_size: int,
    full: bool,
    verify: bool,
    reword: Reword = str,
) -> Report:
    """Do what `inspect` does, and pass each cure through `reword`, with which the command line names its flags."""
    require_count("batch_size", batch_size)
    numbers = None
    if records is not None:
        numbers = list(records) if isinstance(records, Iterable) else [records]
    gather_from = partial(gather, records=numbers, batch_size=batch_size, full=full, verify=verify, reword=reword)

    rows = _open(data, spec, tables)
    if isinstance(rows, StreamingMixture):
        if verify:
            raise SpecError("verify reads a whole store, and of streaming data only a sample is read. Leave it out.")
        datasets = {
            name: gather_from(sample(shards, _SAMPLED_SLICES), source=f"A sample of {name or shards.name}")
            for name, shards in zip(rows.names, rows.datasets, strict=True)
        }
        return Report(MixContents(rows.separate, [], datasets) if rows.is_mix else datasets[""], full=full)
    datasets = {name: gather_from(each, source=name or _title(data)) for name, each in rows.named_datasets.items()}
    if isinstance(rows, Mixture):
        return Report(MixContents(rows.separate, list(epoch_shares(rows)), datasets), full=full)
    return Report(datasets[""], full=full)


def _open(data: Any, spec: Spec | None, tables: Mapping[str, SourceLike | Dataset] | None) -> NamedDatasets:
    """Return the rows of data that is prepared already, of a source once it is prepared, or of a store's folder."""
    if isinstance(getattr(data, "_records", None), NamedDatasets):
        if spec is not None or tables is not None:
            raise SpecError("Prepared data has its own spec and tables. Pass it alone, or pass its source instead.")
        return data._records
    if spec is not None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Skipped ")  # the report lists the skipped records
            return prepare(data, spec, tables=tables, on_error="skip")._records
    if isinstance(data, str) and "://" in data:
        data = display_name(data)  # no store lies at a URL, and the message must not show a password
    elif tables is None and isinstance(data, str | os.PathLike) and not Path(data).is_file():
        return load(data)._records
    raise SpecError(f"{show(data)} is not a store, so it needs a spec. Pass one, as in recipes.text(tokenizer).")


def _title(data: object) -> str:
    path = getattr(data, "path", data)
    return display_name(os.fspath(path)) if isinstance(path, str | os.PathLike) else "The records"


def print_batch(data: Dataset, batch: Batch) -> None:
    """Print the tokens of a batch that a loader gave in epoch 0 under seed 0."""
    from plait._report.terminal import Terminal

    rows = data._records.row_records.searchsorted(batch.info.records) + batch.info.windows
    print(Terminal().batch(batch_view(data._records, rows)))
