"""The spec beside a trained model, from which it is served as it was trained."""

from __future__ import annotations

import os
from pathlib import Path
from urllib.parse import quote

from plait._data.dataset import Dataset
from plait._data.mix import Mix
from plait._encoding.spec import saving


def save_specs(data: Dataset | Mix, directory: str | os.PathLike[str]) -> None:
    """A mix whose specs differ has each under `specs/<its dataset's name>`."""
    specs = {name: records.spec for name, records in data._records.named_datasets.items()}
    first = next(iter(specs.values()))
    if all(spec == first for spec in specs.values()):
        first.save_pretrained(directory)
        return
    for name, spec in specs.items():
        spec.save_pretrained(Path(directory, "specs", quote(name, safe="")))
    streams = [node for spec in specs.values() for node in spec._compiled.all_streams.values()]
    if len({node.tokenizer and node.tokenizer.traits.digest for node in streams}) == 1:
        saving.add_tokenizer(first._compiled.declaration._asdict(), Path(directory))
