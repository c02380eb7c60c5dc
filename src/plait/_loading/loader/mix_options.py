"""A loader's options, as they hold for each of a mix's plans."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from plait._core.arguments import require_count
from plait._core.errors import SpecError
from plait._data.dataset.record_set import NamedDatasets
from plait._data.mix.quotas import require_names
from plait._encoding.spec.compiled import CompiledSpec


def sizes_of(dataset: str, mixture: NamedDatasets, sizes: Mapping[str, Any]) -> dict[str, Any]:
    """Return one dataset's batch_size or max_tokens, which the user may have given by name."""
    [(argument, size)] = sizes.items()
    if isinstance(size, Mapping):
        if not mixture.separate:
            raise SpecError(f"{argument} by name needs batches of one dataset each. Pass separate=True to the mix.")
        require_names(argument, size, mixture.names)
        size = size[dataset]
    require_count(argument, size)
    return {argument: size}


def distinct_fields(specs: Sequence[CompiledSpec], distinct: bool | list[str]) -> list[bool | list[str]]:
    """Give each plan the fields that its spec has. A name that none has is kept, for the error that it raises."""
    if isinstance(distinct, bool):
        return [distinct] * len(specs)
    known = [{name for node in compiled.nodes for name in (node.name, *node.subject_names)} for compiled in specs]
    unknown = set(distinct).difference(*known)
    return [[name for name in distinct if name in own | unknown] for own in known]
