"""`plait prepare`: tokenize a file into a store, here or on a cluster."""

from __future__ import annotations

import multiprocessing
import os
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from plait._cli import options
from plait._core.arguments import require_count
from plait._core.errors import Error, SpecError
from plait._data import dataset


def prepare(
    context: typer.Context,
    file: Annotated[str, typer.Argument(help="A file, a folder, a quoted glob or a URL.")],
    recipe: options.RecipeOption = None,
    tokenizer: options.TokenizerOption = None,
    spec: options.SpecOption = None,
    out: Annotated[Path | None, typer.Option(help="The store's folder. By default, one in the cache.")] = None,
    table: options.TableOption = None,
    columns: options.ColumnsOption = None,
    encoding: options.EncodingOption = None,
    quoting: options.QuotingOption = None,
    rename: options.RenameOption = None,
    drop: options.DropOption = None,
    on_error: Annotated[str, typer.Option(metavar="raise|skip", help="What a bad record does.")] = "raise",
    fast: Annotated[bool, typer.Option("--fast", help="Use tokie wherever it gives the same ids.")] = False,
    workers: Annotated[int | None, typer.Option(metavar="N", help="Run on this many processes.")] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
) -> None:
    """Tokenize a file once, into a store that plait.load opens."""
    source = options.source_from(file, columns, encoding, quoting, rename, drop)
    tables = options.tables_from(table, encoding)
    chosen = options.spec_from(recipe, tokenizer, spec, context.args)
    with _executor(workers, scheduler) as executor, warnings.catch_warnings():
        warnings.showwarning = _show_warning
        settings: dict[str, Any] = {"out": out, "tables": tables, "on_error": on_error, "fast": fast}
        data = dataset.prepare(source, chosen, executor=executor, **settings)
    typer.echo(f"{data.summary}\nStored in {data.path}")


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    typer.echo(f"warning: {message}", err=True)


@contextmanager
def _executor(workers: int | None, scheduler: str | None) -> Iterator[Executor | None]:
    require_count("--workers", workers, optional=True)
    if workers and scheduler:
        raise SpecError("--workers starts processes here, and --scheduler uses a cluster's. Give one of them.")
    if scheduler:
        try:
            import distributed
        except ImportError as error:
            raise SpecError("--scheduler needs Dask. Install plait's extra `dask`.") from error
        with distributed.Client(scheduler, set_as_default=False) as client:
            try:
                yield client.get_executor()
            except distributed.KilledWorker as error:
                raise Error("One part killed several workers. Give them more memory, and run this again.") from error
    elif workers:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _end_with_parent) as processes:
            yield processes
    else:
        yield None


def _end_with_parent() -> None:
    """A pool's workers would wait for ever for a parent that was killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
