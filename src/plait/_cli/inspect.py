"""`plait inspect`: see what the model will see."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from plait import _report
from plait._cli import options


def inspect(
    context: typer.Context,
    path: Annotated[str, typer.Argument(help="A store; or a file, a folder, a quoted glob or a URL, with a recipe.")],
    recipe: options.RecipeOption = None,
    tokenizer: options.TokenizerOption = None,
    spec: options.SpecOption = None,
    table: options.TableOption = None,
    columns: options.ColumnsOption = None,
    encoding: options.EncodingOption = None,
    quoting: options.QuotingOption = None,
    rename: options.RenameOption = None,
    drop: options.DropOption = None,
    record: Annotated[list[int] | None, typer.Option(metavar="N", help="Show this record, counting from 0.")] = None,
    batch_size: Annotated[int, typer.Option(metavar="N", help="Of the batches shown and compared.")] = 16,
    full: Annotated[bool, typer.Option("--full", help="Show every token and every row.")] = False,
    verify: Annotated[bool, typer.Option("--verify", help="Check the store's checksums.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page with plots.")] = None,
) -> None:
    """Show records and a batch as tokens, what was cut or skipped, and the best way to batch."""
    settings: dict[str, Any] = {"records": record or None, "batch_size": batch_size, "full": full, "verify": verify}
    reads_a_source = any(
        (recipe, tokenizer, spec, table, columns, encoding, quoting is not None, rename, drop, context.args)
    )
    if reads_a_source or "://" in path or Path(path).is_file():
        source = options.source_from(path, columns, encoding, quoting, rename, drop)
        tables = options.tables_from(table, encoding)
        chosen = options.spec_from(recipe, tokenizer, spec, context.args)
        report = _report.inspect(source, chosen, tables=tables, **settings)
    else:
        report = _report.inspect(path, **settings)

    if html:
        html.write_text(report.to_html(), encoding="utf-8")
        typer.echo(f"Wrote {html}", err=True)
    if as_json:
        print(json.dumps(report.to_dict()))  # ASCII only, so no record can steer a terminal
    elif not html:
        print(report.to_text().encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))
