"""`plait cache`: list and clear the stores that `prepare` keeps when it is given no folder."""

from __future__ import annotations

import json
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from plait._core.errors import StoreError, show, visible
from plait._core.folders import cache_folder
from plait._core.hashing import fingerprint
from plait._data.store.cache import CachedStore, cached_stores, hints_folder, remove_cached
from plait._data.store.manifest import REVISION
from plait._encoding.text.tokenizer_cache import tokenizers_folder
from plait._report.wording import counted

_KEY_LENGTH, _HASH_LENGTH = 12, 8  # the characters shown of a store's key, and of any other hash

Options = Mapping[str, Any]
"""All that a store says of how it was made, by dotted names such as "query.max_length". Defaults are left out."""

app = typer.Typer(help="List and clear the cache of prepared datasets.", no_args_is_help=True)


@app.command("list")
def list_stores() -> None:
    """Show the cached stores, oldest first, each with its spec and with what sets it apart from stores like it."""
    stores = [store for store in cached_stores() if store.size]
    described = [_describe(store) for store in stores]
    alike = defaultdict(list)
    for store, (outline, options) in zip(stores, described, strict=True):
        alike[store.source, outline].append(options)

    if stores:
        _print_row("KEY", "SIZE", "RECORDS", "BUILT", "SOURCE")
    for store, (outline, options) in zip(stores, described, strict=True):
        built = time.strftime("%Y-%m-%d %H:%M", time.localtime(store.modified))
        source = store.source if store.source.isprintable() else repr(store.source)
        if store.manifest and store.manifest.revision < REVISION:
            source += f" (by an earlier release, in {store.folder})"
        _print_row(store.folder.name[:_KEY_LENGTH], decimal(store.size), _records(store), built, source)
        if outline:
            for line in [outline, *_differences(options, alike[store.source, outline])]:
                typer.echo(f"    {visible(line)}")
    typer.echo(f"{_total(stores)} in {cache_folder()}")


@app.command()
def clear(
    keys: Annotated[list[str] | None, typer.Argument(help="The starts of the keys to clear. By default, all.")] = None,
) -> None:
    """Delete cached stores, except those that a process is building or has open."""
    stores = [store for store in cached_stores() if not keys or store.folder.name.startswith(tuple(keys))]
    for key in keys or ():
        if not key or not any(store.folder.name.startswith(key) for store in stores):
            raise StoreError(f"No cached store has the key {show(key)}. `plait cache list` shows the keys.")
    removed = []
    for store in stores:
        if remove_cached(store.folder):
            removed.append(store)
        else:
            typer.echo(f"Kept {store.folder.name[:_KEY_LENGTH]}, which is in use.")
    if not keys:
        shutil.rmtree(hints_folder(), ignore_errors=True)
        shutil.rmtree(tokenizers_folder(), ignore_errors=True)
    typer.echo(f"Cleared {_total(removed)} from {cache_folder()}")


def _print_row(key: str, size: str, records: str, built: str, source: str) -> None:
    typer.echo(f"{key:{_KEY_LENGTH}}  {size:>9}  {records:>11}  {built:16}  {source}")


def _records(store: CachedStore) -> str:
    if store.manifest is None:
        return "unfinished"
    summary = store.manifest.about["summary"]
    return f"{summary['kept'] + summary['cut']:,}"


def _total(stores: list[CachedStore]) -> str:
    sizes = [store.size for store in stores if store.size]
    return f"{counted(len(sizes), 'store')} ({decimal(sum(sizes))})"


def _describe(store: CachedStore) -> tuple[str, Options]:
    """Return a line that outlines the store's spec, and all its options. The spec is read as JSON, and never built."""
    if store.manifest is None:
        return "", {}
    about = store.manifest.about
    try:
        saved = json.loads((store.folder / store.manifest.snapshot / "spec" / "spec.json").read_bytes())
        fields = dict(_flatten(saved["fields"]))
        others = dict(_flatten({"mapping": {key: saved[key] for key in ("main", "outputs", "keep", "adapter")}}))
        outline = _outline(fields, others.get(("adapter", "name")), saved["tokenizers"])
        options = {".".join(path): value for path, value in (fields | others).items()}
        options["new_tokens"] = saved["new_tokens"]
        for number, traits in enumerate(saved["tokenizers"]):
            options |= {f"tokenizers.{number}.{name}": value for name, value in traits.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # a damaged store is listed all the same
        return "its spec cannot be read", {}
    options |= {
        "revision": store.manifest.revision,
        "date": about.get("date"),
        "hash of the input": about["fingerprints"]["data"][:_HASH_LENGTH],
    }
    return outline, options


def _flatten(saved: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the path and the value of each option in a piece of `spec.json`. A class stands at its own path.

    `{"Text": {"max_length": 8}}` at the path `("query",)` yields `("query",), "Text"` and `("query", "max_length"), 8`.
    """
    if isinstance(saved, list) and any(isinstance(item, dict) for item in saved):
        for index, item in enumerate(saved):
            yield from _flatten(item, (*path, str(index)))
        return
    if not isinstance(saved, dict):
        yield path, saved
        return
    ((kind, content),) = saved.items()
    if kind in ("tuple", "tokenizer"):
        yield from _flatten(content, path)
        return
    if kind == "Field":
        kind, content = content["class"], content["options"]["mapping"]
    if kind != "mapping":
        yield path, kind
    for name, inner in content.items():
        is_transparent = kind == "Group" and name == "fields"  # users write "passages.text"
        yield from _flatten(inner, path if is_transparent else (*path, name))


def _outline(fields: Mapping[tuple[str, ...], Any], adapter: str | None, tokenizers: Sequence[Options]) -> str:
    """Name the layout of the records that a spec reads, its fields, their limits and its tokenizers."""
    kinds = [f"{path[0]} ({kind})" for path, kind in fields.items() if len(path) == 1]
    limits = [f"{'.'.join(path)}={limit}" for path, limit in fields.items() if path[-1] == "max_length"]
    vocabularies = [f"tokenizer {each['digest'][:_HASH_LENGTH]} of {each['size']:,} tokens" for each in tokenizers]
    outline = "; ".join(", ".join(dict.fromkeys(each)) for each in (kinds, limits, vocabularies) if each)
    return f"{adapter}: {outline}" if adapter else outline


def _differences(own: Options, alike: Sequence[Options]) -> Iterator[str]:
    """Yield what sets a store apart among the stores of its source that have the same outline, itself included."""
    names = dict.fromkeys(name for options in alike for name in options)
    differing = [name for name in names if any(_value(options, name) != _value(own, name) for options in alike)]
    if differing:
        yield "with " + ", ".join(f"{name}={_value(own, name)}" for name in differing)
    if own and alike.count(own) > 1:
        yield "another store has the same spec and input, so on_error, part_records or a field's code differs"


def _value(options: Options, name: str) -> str:
    """Show an option's value. A long one is shortened, so a hash of all of it follows."""
    if name not in options:
        return "default"
    text = show(options[name])
    return text if text == repr(options[name]) else f"{text} ({fingerprint(options[name])[:_HASH_LENGTH]})"
