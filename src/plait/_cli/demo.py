"""`plait demo`: the main job on a built-in sample, with no network and no torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import typer

from plait import _sample, recipes
from plait._core.folders import scratch_folder
from plait._data.prepare import prepare
from plait._loading.loader import Loader
from plait._report import print_batch

_CODE = """\
    spec = plait.recipes.retrieval(tokenizer, group_size=3, passage_max_length=32)
    data = plait.prepare("retrieval.jsonl", spec)
    batch = next(iter(plait.Loader(data, batch_size=2, return_tensors="np")))
"""


def demo() -> None:
    """Prepare a small retrieval sample and show a batch."""
    typer.echo(f"On a model-written sample, with a small tokenizer of its own:\n\n{_CODE}")
    spec = recipes.retrieval(_sample.path("tokenizer"), group_size=3, passage_max_length=32)
    with scratch_folder() as folder:
        data = prepare(_sample.path("retrieval.jsonl"), spec, out=folder / "store")
        batch = next(iter(Loader(data, batch_size=2, return_tensors="np")))
        typer.echo(f"{data.summary}\n")
        for path, array in _arrays(batch, "batch"):
            is_readable = array.ndim == 1 and "key" not in path  # keys are long hashes
            values = f"  [{', '.join(array.astype(str))}]" if is_readable else ""
            typer.echo(f"{path:45} {array.dtype!s:8} {list(array.shape)!s:8}{values}")
        typer.echo()
        print_batch(data, batch)
    typer.echo("\nNow your own file:  plait inspect FILE --recipe retrieval --tokenizer NAME")


def _arrays(tree: Mapping[str, Any], path: str) -> Iterator[tuple[str, Any]]:
    """Yield each array of a batch, with the Python expression that leads to it."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _arrays(value, f'{path}["{key}"]')
        else:
            yield f'{path}["{key}"]', value
