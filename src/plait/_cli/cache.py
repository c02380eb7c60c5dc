"""`plait cache`: list and clear the stores that `prepare` keeps when it is given no folder."""

from __future__ import annotations

import shutil
import time
from typing import Annotated

import typer
from rich.filesize import decimal

from plait._core.errors import StoreError, show
from plait._core.folders import cache_folder
from plait._data.store.cache import Entry, entries, hints_folder, remove
from plait._data.store.manifest import REVISION
from plait._encoding.text.remembering import tokenizers_folder

KEY_LENGTH = 12

app = typer.Typer(help="List and clear the cache of prepared datasets.", no_args_is_help=True)


@app.command("list")
def list_stores() -> None:
    """Show the cached stores, oldest first."""
    stores = [store for store in entries() if store.size]
    if stores:
        _print_row("KEY", "SIZE", "RECORDS", "BUILT", "SOURCE")
    for store in stores:
        built = time.strftime("%Y-%m-%d %H:%M", time.localtime(store.modified))
        source = store.source if store.source.isprintable() else repr(store.source)
        if store.manifest and store.manifest.revision < REVISION:
            source += f" (by an earlier release, in {store.folder})"
        _print_row(store.folder.name[:KEY_LENGTH], decimal(store.size), _records(store), built, source)
    typer.echo(f"{_total(stores)} in {cache_folder()}")


@app.command()
def clear(
    keys: Annotated[list[str] | None, typer.Argument(help="The starts of the keys to clear. By default, all.")] = None,
) -> None:
    """Delete cached stores, but for those that a process is building or has open."""
    stores = [store for store in entries() if not keys or store.folder.name.startswith(tuple(keys))]
    for key in keys or ():
        if not key or not any(store.folder.name.startswith(key) for store in stores):
            raise StoreError(f"No cached store has the key {show(key)}. `plait cache list` shows the keys.")
    removed = []
    for store in stores:
        if remove(store.folder):
            removed.append(store)
        else:
            typer.echo(f"Kept {store.folder.name[:KEY_LENGTH]}, which is in use.")
    if not keys:
        shutil.rmtree(hints_folder(), ignore_errors=True)
        shutil.rmtree(tokenizers_folder(), ignore_errors=True)
    typer.echo(f"Cleared {_total(removed)} from {cache_folder()}")


def _print_row(key: str, size: str, records: str, built: str, source: str) -> None:
    typer.echo(f"{key:{KEY_LENGTH}}  {size:>9}  {records:>11}  {built:16}  {source}")


def _records(store: Entry) -> str:
    if store.manifest is None:
        return "unfinished"
    summary = store.manifest.about["summary"]
    return f"{summary['kept'] + summary['cut']:,}"


def _total(stores: list[Entry]) -> str:
    sizes = [store.size for store in stores if store.size]
    return f"{len(sizes)} store{'s' * (len(sizes) != 1)} ({decimal(sum(sizes))})"
