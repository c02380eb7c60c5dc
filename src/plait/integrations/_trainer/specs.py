"""Saving the training set's spec beside a model."""

from __future__ import annotations

from pathlib import Path
from urllib.parse import quote

from plait._data.dataset.record_set import NamedDatasets
from plait._encoding.spec import saving


def save_specs(rows: NamedDatasets, directory: Path) -> None:
    """Save the spec beside the model. Where a mix's specs differ, save each under `specs/<its dataset's name>`."""
    specs = {name: records.spec for name, records in rows.named_datasets.items()}
    first = next(iter(specs.values()))
    if all(spec == first for spec in specs.values()):
        first.save_pretrained(directory)
        return
    for name, spec in specs.items():
        spec.save_pretrained(directory / "specs" / quote(name, safe=""))
    compiled = [spec._compiled for spec in specs.values()]
    streams = [node for each in compiled for node in (*each.all_streams.values(), *each.text_streams)]
    if len({node.tokenizer.traits.digest if node.tokenizer else None for node in streams}) == 1:
        saving.add_tokenizer(first._compiled.declaration._asdict(), directory)
