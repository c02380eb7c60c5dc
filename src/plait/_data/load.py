"""`load`: from stores to a dataset."""

from __future__ import annotations

import os

from plait._core.arguments import suggests_options
from plait._data.dataset import Dataset, load_store


@suggests_options
def load(path: str | os.PathLike[str], *, verify: bool | None = None) -> Dataset:
    """Open the store that `prepare` or `save` wrote to `path`. Missing and shortened files are always noticed.

    Args:
        verify: Whether to read every byte and check the checksums. By default that is done for a store of up to 1 GB.
    """
    return load_store(path, verify=verify)
