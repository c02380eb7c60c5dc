"""`plait prepare` and `plait inspect`, and the flags by which both read a file and choose a spec."""

from __future__ import annotations

import json
import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from plait._cli.recipe_flags import is_json_list, own_flags, spec_from_flags, spelling_of, split_list
from plait._core.arguments import require_count
from plait._core.errors import Error, SpecError, show
from plait._data.prepare import prepare as prepare_dataset
from plait._encoding.spec import Spec
from plait._input.reading import Source, display_name
from plait._report import make_report

RecipeFlag = Annotated[str | None, typer.Option(metavar="NAME", help="The recipe, which says what a batch holds.")]
TokenizerFlag = Annotated[
    str | None, typer.Option(metavar="NAME", help="The recipe's tokenizer: a hub name or a folder.")
]
SpecFlag = Annotated[Path | None, typer.Option(metavar="FOLDER", help="A saved spec, in place of a recipe.")]
TableFlag = Annotated[list[str] | None, typer.Option(metavar="NAME=FILE", help="A table in which records look up ids.")]
ColumnsFlag = Annotated[str | None, typer.Option(metavar="A,B", help="The columns of a file that has no header.")]
EncodingFlag = Annotated[str | None, typer.Option(metavar="NAME", help="The files' encoding, if it is not UTF-8.")]
QuotingFlag = Annotated[bool | None, typer.Option("--quoting/--no-quoting", help="Whether quotes enclose cells.")]
RenameFlag = Annotated[
    list[str] | None, typer.Option(metavar="NEW=OLD", help="Give a column, or a dotted path, a new name.")
]
DropFlag = Annotated[list[str] | None, typer.Option(metavar="A,B", help="Columns to leave out.")]
MayReadFlag = Annotated[
    list[str] | None, typer.Option(metavar="FOLDER|URL", help="Where else records may name images.")
]


def prepare(
    context: typer.Context,
    file: Annotated[str, typer.Argument(help="A file, a folder, a quoted glob or a URL.")],
    recipe: RecipeFlag = None,
    tokenizer: TokenizerFlag = None,
    spec: SpecFlag = None,
    out: Annotated[Path | None, typer.Option(help="The store's folder. By default it goes in the cache.")] = None,
    table: TableFlag = None,
    columns: ColumnsFlag = None,
    encoding: EncodingFlag = None,
    quoting: QuotingFlag = None,
    rename: RenameFlag = None,
    drop: DropFlag = None,
    may_read: MayReadFlag = None,
    on_error: Annotated[str, typer.Option(metavar="raise|skip", help="Stop at a bad record, or skip it.")] = "raise",
    fast: Annotated[bool, typer.Option("--fast", help="Tokenize faster, with the same ids.")] = False,
    workers: Annotated[int | None, typer.Option(metavar="N", help="Run on this many processes.")] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
) -> None:
    """Tokenize a file once, into a store that plait.load opens."""
    source = _source(file, columns, encoding, quoting, rename, drop, may_read)
    settings: dict[str, Any] = {"out": out, "tables": _tables(table, encoding), "on_error": on_error, "fast": fast}
    chosen = _spec(context, recipe, tokenizer, spec)
    with _executor(workers, scheduler) as executor:
        data = prepare_dataset(source, chosen, executor=executor, **settings)
    typer.echo(f"{data.summary}\nStored in {data.path}")


def inspect(
    context: typer.Context,
    path: Annotated[str, typer.Argument(help="A store; or a file, a folder, a quoted glob or a URL, with a recipe.")],
    recipe: RecipeFlag = None,
    tokenizer: TokenizerFlag = None,
    spec: SpecFlag = None,
    table: TableFlag = None,
    columns: ColumnsFlag = None,
    encoding: EncodingFlag = None,
    quoting: QuotingFlag = None,
    rename: RenameFlag = None,
    drop: DropFlag = None,
    may_read: MayReadFlag = None,
    record: Annotated[list[int] | None, typer.Option(metavar="N", help="Show this record, counting from 0.")] = None,
    batch_size: Annotated[int, typer.Option(metavar="N", help="The size of the batches shown and compared.")] = 16,
    full: Annotated[bool, typer.Option("--full", help="Show every token and every row.")] = False,
    verify: Annotated[bool, typer.Option("--verify", help="Check the store's checksums.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page with plots.")] = None,
) -> None:
    """Show the model's tokens, what was cut, and how best to batch."""
    reword = spelling_of(context).reword
    report_on = partial(
        make_report, records=record or None, batch_size=batch_size, full=full, verify=verify, reword=reword
    )
    source_flags = (recipe, tokenizer, spec, table, columns, encoding, quoting is not None, rename, drop, context.args)
    if any(source_flags) or may_read or "://" in path or Path(path).is_file():
        source, tables = _source(path, columns, encoding, quoting, rename, drop, may_read), _tables(table, encoding)
        report = report_on(source, _spec(context, recipe, tokenizer, spec), tables=tables)
    else:
        report = report_on(path, None, tables=None)

    if html:
        html.write_text(report.to_html(), encoding="utf-8")
        typer.echo(f"Wrote {html}", err=True)
    if as_json:
        print(json.dumps(report.to_dict()))  # ASCII only, so no record can steer a terminal
    elif not html:
        print(report.to_text().encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))


def _source(
    path: str,
    columns: str | None,
    encoding: str | None,
    quoting: bool | None,
    rename: Sequence[str] | None,
    drop: Sequence[str] | None,
    may_read: Sequence[str] | None,
) -> Source:
    renamed: dict[str, str] = {}
    for pair in _names("--rename", rename or ()):
        new, _, old = map(str.strip, pair.partition("="))
        if not new or not old or new in renamed:
            raise SpecError(f"--rename takes NEW=OLD, once for each new name, as in query=question, not {show(pair)}.")
        renamed[new] = old
    names = None if columns is None else _names("--columns", [columns])
    dropped = list(dict.fromkeys(_names("--drop", drop or ())))
    return Source(
        path,
        columns=names,
        encoding=encoding,
        quoting=quoting,
        rename=renamed or None,
        drop=dropped or None,
        may_read=may_read or None,
    )


def _names(flag: str, texts: Sequence[str]) -> list[str]:
    """Split lists of names, and remove the spaces around each name. Names in a JSON list stay exactly as they are."""
    names = []
    for text in texts:
        names += split_list(flag, text) if is_json_list(text) else [name.strip() for name in text.split(",")]
    return names


def _tables(tables: Sequence[str] | None, encoding: str | None) -> dict[str, Source]:
    found = {}
    for table in tables or ():
        name, _, path = table.partition("=")
        if not name or not path or "://" in name:
            raise SpecError(f"--table takes NAME=FILE, such as corpus=passages.jsonl, not {show(display_name(table))}.")
        found[name] = Source(path, encoding=encoding)
    return found


def _spec(context: typer.Context, recipe: str | None, tokenizer: str | None, saved: Path | None) -> Spec:
    """Load the saved spec, or else call the recipe with the flags that the command itself does not know."""
    extra = context.args
    if saved is not None:
        if recipe or tokenizer or extra:
            raise SpecError(
                f"A saved spec has its own tokenizer and options. Leave out {show(recipe or tokenizer or extra[0])}."
            )
        return Spec.from_pretrained(saved)
    if recipe is None:
        cure = f" {show(extra[0])} is no option of this command." if extra else ""
        raise SpecError(f"Give --recipe NAME and --tokenizer NAME, or --spec FOLDER.{cure}")
    return spec_from_flags(recipe, tokenizer, extra, own_flags(context.command))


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
    """Have this worker exit when its parent does. A pool's workers would wait for ever for a parent that was killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
