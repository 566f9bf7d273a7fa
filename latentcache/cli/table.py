"""`latentcache add-table` and `latentcache query`."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain, islice
from textwrap import indent
from typing import Annotated

import typer

from latentcache.cli.options import CachePath, Json, SnapshotName
from latentcache.cli.printing import say, say_json, say_table
from latentcache.phrases import counted, plain, table

_FILES = "Parquet, CSV, TSV, JSON Lines or JSON files, or folders or patterns of them."
_ON = "What names the samples; by default path, key or id. FIELD=COLUMN if the table has another name for it."
_COLUMNS = "The columns to add; by default, all the others. NEW=OLD renames one."
_REPLACE = "Erase these fields' values for the samples that have no row."
_ROOT = "Where the table's paths begin, if it was made from a copy of the dataset elsewhere."
_ENCODING = "The encoding of a text file that is not Unicode."
_DECIMAL_MARK = "How a CSV writes its numbers."
_NUMBERS = ("int", "uint", "float", "double", "decimal")
_MEASURED_ROWS = 1000


def add_table(
    cache: CachePath,
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help=_FILES)],
    on: Annotated[str | None, typer.Option(metavar="path|key|id|FIELD", help=_ON)] = None,
    columns: Annotated[str | None, typer.Option(metavar="A,B", help=_COLUMNS)] = None,
    replace: Annotated[bool, typer.Option("--replace", help=_REPLACE)] = False,
    root: Annotated[str | None, typer.Option(metavar="FOLDER", help=_ROOT)] = None,
    text_encoding: Annotated[str | None, typer.Option(metavar="NAME", help=_ENCODING)] = None,
    decimal_mark: Annotated[str | None, typer.Option(metavar="point|comma", help=_DECIMAL_MARK)] = None,
    as_json: Json = False,
) -> None:
    """Add scores, labels or captions as fields. No latent is rewritten."""
    from latentcache.ops.table.add_table import join_table
    from latentcache.sources.options import SourceOptions

    options = SourceOptions(text_encoding=text_encoding, decimal_mark=decimal_mark)
    summary = join_table(cache, files, options, on=on, columns=columns, replace=replace, root=root, progress=True)
    if as_json:
        say_json(asdict(summary))
        return
    say(f"{counted(summary.rows, 'row')} joined by {summary.on} to {counted(summary.matched_samples, 'sample')}:")
    rows = [(plain(name), kind, "updated" * (name in summary.replaced)) for name, kind in summary.fields.items()]
    say_table(rows, "<<<", indent="  ")
    if summary.kept_samples:
        say(f"Kept the values of {counted(summary.kept_samples, 'sample')} without a row; --replace erases them.")
    for warning in summary.warnings:
        say(warning)
    say(f"Published snapshot {summary.snapshot}." if summary.published else "The cache has these values already.")


def query(
    cache: CachePath,
    statement: Annotated[str, typer.Argument(metavar="SQL", help='Such as "SELECT count(*) FROM samples".')],
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write a .parquet, .csv, .tsv or .jsonl file.")
    ] = None,
    snapshot: SnapshotName = None,
    as_json: Json = False,
) -> None:
    """Ask about a cache's samples in SQL. No latent is read."""
    from latentcache.cache import Cache
    from latentcache.cache.fields import sql
    from latentcache.ops.table.query import as_text, plain_rows, saver

    save = saver(out) if out is not None else None
    fields = Cache(cache, snapshot).fields
    fields.progress = out is not None or not sys.stdout.isatty()  # a bar would cut into the rows
    answer = sql.query(fields, statement)
    if save:
        count = save(answer)
        if as_json:
            say_json({"out": out, "rows": count})
        else:
            say(f"Wrote {counted(count, 'row')} to {out}.")
    elif as_json:
        _say_json_list(plain_rows(answer))
    else:
        rows = chain([answer.schema.names], (row.values() for row in plain_rows(answer)))
        align = "".join(">" if str(kind).startswith(_NUMBERS) else "<" for kind in answer.schema.types)
        _say_rows(([plain(as_text(value)) for value in row] for row in rows), align)


def _say_json_list(items: Iterator[object]) -> None:
    """Print what `say_json` would, an item at a time."""
    before = "["
    for item in items:
        print(before, indent(json.dumps(item, indent=2), "  "), sep="\n", end="")
        before = ","
    print("[]" if before == "[" else "\n]")


def _say_rows(rows: Iterator[list[str]], align: str) -> None:
    """Print a table as its rows come. The first ones set the columns' widths."""
    first = list(islice(rows, _MEASURED_ROWS))
    widths = [max(map(len, column)) for column in zip(*first, strict=True)]
    for row in chain(first, rows):
        print(*table([row], align, widths))
