"""Users' SQL, run by a DuckDB that can load no extension, open no file and reach no network."""

import json
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import duckdb
import numpy as np
import pyarrow as pa

from latentcache.arrays import flip_bits
from latentcache.cache.fields.store import Fields, suggest_fields
from latentcache.errors import LatentCacheError, UsageError, cause_of
from latentcache.limits import MIB

T = TypeVar("T")

MAX_LENGTH = 1 << 20
_BATCH_ROWS = 2048
# What a query may take to sort, group and join: memory, of which each thread needs a share, and then temporary files.
_MEMORY_BYTES, _THREADS = 768 * MIB, 8
_SPILL_BYTES, _SPILL_ROW_BYTES, _SPILL_PER_STORED_BYTE = 256 * MIB, 128, 40
_POLL_SECONDS, _STOP_SECONDS = 0.1, 1.0
_SANDBOX: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
}
_SETTINGS = "SET TimeZone = 'UTC'; SET enable_external_access = false; SET lock_configuration = true"
# DuckDB's own list of the functions that are not stable has `+` and `year` in it.
_UNSTABLE = re.compile(
    r"random|setseed|(gen_random_)?uuid(v\d)?|now|today|ago|age|transaction_timestamp|(get_|txid_)?current(_\w+)?"
    r"|nextval|pg_\w+_time"
)
_CLOCK_WORDS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
_SYNTAX_HINT = "Text goes in 'single quotes', and a field with an unusual name in \"double quotes\"."
_TYPE_HINT = "`latentcache info` lists the fields' types, and TRY_CAST(name AS DOUBLE) reads text as a number."
_UNKNOWN_COLUMN = re.compile(r'Referenced (?:column|table) "(.*?)" (?:was )?not found')


class Answer(NamedTuple):
    """A query's rows, computed as they are read."""

    schema: pa.Schema
    batches: Iterator[pa.RecordBatch]


class Condition:
    """An expression that is true or false of each row alone, on any machine and at any time."""

    def __init__(self, expression: str, option: str = "where") -> None:
        if not isinstance(expression, str) or not expression.strip():
            raise UsageError(f'{option} takes an SQL expression such as "width > 512", not {expression!r:.200}.')
        self._text, self._what, self._connection = expression, f"{option} {expression!r:.200}", _connect()
        with _explained(self._what):
            nodes = _parse(self._connection, f"SELECT {expression}", self._what, "one expression")
            _parse(self._connection, f"SELECT ({expression}\n)", self._what, "one expression")  # with no clause
            self._expression = duckdb.SQLExpression(expression)
        self._words, self._known = _words(nodes), list[str]()
        references = {node["column_names"][0].lower() for node in nodes if node.get("class") == "COLUMN_REF"}
        if any(node.get("class") in ("SUBQUERY", "WINDOW", "STAR", "POSITIONAL_REFERENCE") for node in nodes):
            raise UsageError(
                f"{self._what} must judge each sample alone, by fields that it names. Work out a threshold with "
                "`latentcache query`, and write the number."
            )
        unstable = {name for node in nodes if _UNSTABLE.fullmatch(name := node.get("function_name", "").lower())}
        if unstable := unstable | references & _CLOCK_WORDS:
            raise UsageError(
                f"{self._what} uses {min(unstable)}, whose answer changes from run to run. For a fixed tenth of the "
                "samples, write hash(id) % 10 = 0."
            )

    def uses(self, name: str) -> bool:
        return name.lower() in self._words

    def columns(self, names: Sequence[str]) -> list[str]:
        """Return those of these fields that it uses. Raise `UsageError` if it uses another."""
        self._known = list(names)
        used = [name for name in names if self.uses(name)]
        try:
            self.mask(pa.table({name: pa.nulls(0) for name in used}))
        except _UnknownFieldError:
            raise
        except UsageError:
            pass  # the types decide the rest
        return used

    def mask(self, table: pa.Table) -> np.ndarray:
        """Tell for each row whether it meets the condition. NULL counts as false."""
        with _explained(self._what, self._known or table.column_names, self._text):
            rows = self._connection.from_arrow(table if table.num_columns else pa.table({"_": pa.nulls(len(table))}))
            rows.filter(self._expression)  # which refuses an aggregate
            answers = rows.project(self._expression)
            if str(answers.types[0]) not in ("BOOLEAN", '"NULL"'):
                raise UsageError(f"{self._what} gives {answers.types[0]}, not true or false. Compare it with a value.")
            column = _interruptible(self._connection, lambda: pa.table(answers)).column(0)
        return column.cast(pa.bool_()).fill_null(False).to_numpy()


def select(fields: Fields, expression: str, beside: Sequence[Fields] = ()) -> np.ndarray:
    """Return a bit for each sample in stored order, the lowest first. A field that only `beside` has is NULL."""
    condition, owners = Condition(expression), dict[str, Fields]()
    for each in (fields, *beside):
        spelled = {name.lower() for name in owners}
        owners |= {name: each for name in each.names if name.lower() not in spelled}
    used = condition.columns(list(owners))
    absent = {name: owners[name].type_of(name) for name in used if owners[name] is not fields}
    chosen = np.zeros(-(-len(fields) // 8), np.uint8)
    pages = fields.by_page([name for name in used if name not in absent])
    for page, (_, table) in zip(fields.pages, pages, strict=True):
        for name, kind in absent.items():
            table = table.append_column(name, pa.nulls(page.rows, kind))
        flip_bits(chosen, fields.rows_of(page)[condition.mask(table)])
    return chosen


def query(fields: Fields, statement: str) -> Answer:
    """Start one SELECT over `samples`. Only the fields that it names are read, a few pages at a time."""
    what = "The query"
    with _explained(what):
        nodes = _parse(_connect(), statement, what, "one SELECT, such as: SELECT count(*) FROM samples")
    whole_rows = any(
        node.get("class") in ("STAR", "POSITIONAL_REFERENCE")
        or node.get("ref_type") == "NATURAL"
        or node.get("type") in ("PIVOT", "SHOW_REF")
        or node.get("column_name_alias")
        for node in nodes
    )
    words, known = _words(nodes), {name.lower() for name in fields.names}
    tables = {node.get("alias", "samples").lower() for node in nodes if node.get("type") == "BASE_TABLE"} - known
    whole_rows |= any(node["column_names"][-1].lower() in tables for node in nodes if node.get("class") == "COLUMN_REF")
    names = [name for name in fields.names if whole_rows or name.lower() in words]
    samples, scratch = _Samples(fields, names or ["frames"]), tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    stored = sum(file.size for page in fields.pages for file in page.files)
    spill = _SPILL_BYTES + _SPILL_ROW_BYTES * len(fields) + _SPILL_PER_STORED_BYTE * stored
    connection = _connect(
        memory_limit=f"{_MEMORY_BYTES}B",
        threads=min(_THREADS, os.cpu_count() or 1),
        temp_directory=scratch.name,
        max_temp_directory_size=f"{spill}B",
    )
    connection.register("samples", samples)

    def run(step: Callable[[], T]) -> T:
        try:
            with _explained(what, fields.names, statement):
                return _interruptible(connection, step)
        except UsageError:
            if samples.error:  # DuckDB passes on only its text
                raise samples.error from None
            raise

    def batches() -> Iterator[pa.RecordBatch]:
        with scratch:
            while (batch := run(lambda: next(reader, None))) is not None:
                yield pa.RecordBatch.from_arrays(batch.columns, schema=schema)

    reader = run(lambda: connection.sql(statement).to_arrow_reader(_BATCH_ROWS))
    schema = _with_distinct_names(reader.schema)
    return Answer(schema, batches())


class _Samples:
    """Some fields as a table that DuckDB reads piece by piece, as often as a query needs."""

    def __init__(self, fields: Fields, names: list[str]) -> None:
        self._fields, self._schema = fields, pa.schema([(name, fields.type_of(name)) for name in names])
        self.error: LatentCacheError | None = None

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.RecordBatchReader.from_batches(self._schema, self._batches()).__arrow_c_stream__()

    def _batches(self) -> Iterator[pa.RecordBatch]:
        try:
            for table in self._fields.pieces(self._schema.names):
                yield from table.cast(self._schema).to_batches()
        except LatentCacheError as error:
            self.error = error
            raise


class _UnknownFieldError(UsageError):
    pass


def _connect(**settings: Any) -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(config=_SANDBOX | settings)
    connection.execute(_SETTINGS).fetchall()
    return connection


def _interruptible(connection: duckdb.DuckDBPyConnection, work: Callable[[], T]) -> T:
    """Run DuckDB in another thread, since Python handles no signal while its main thread is inside a query."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run, daemon=True).start()
        while not wait([outcome], _POLL_SECONDS).done:  # the signal may reach one of DuckDB's threads
            pass
    except BaseException:
        connection.interrupt()
        wait([outcome], _STOP_SECONDS)  # it is noticed only between batches of rows
        raise
    return outcome.result()


def _with_distinct_names(schema: pa.Schema) -> pa.Schema:
    fields: dict[str, pa.Field] = {}
    for field in schema:
        name = field.name
        while name in fields:
            name += "_"
        fields[name] = field.with_name(name)
    return pa.schema(fields.values())


def _parse(connection: duckdb.DuckDBPyConnection, statement: str, what: str, wanted: str) -> list[dict[str, Any]]:
    """Return every node of the syntax tree of one SELECT."""
    if len(statement) > MAX_LENGTH or "\0" in statement or statement.encode(errors="replace").decode() != statement:
        raise UsageError(f"{what} is not text, or is longer than 1 MiB. Add a long list as a field, with add-table.")
    answer = connection.execute("SELECT json_serialize_sql(?::VARCHAR, skip_empty := true)", [statement]).fetchall()
    nodes: list[dict[str, Any]] = []

    def collect(node: dict[str, Any]) -> dict[str, Any]:
        nodes.append(node)
        return node

    tree = json.loads(answer[0][0], object_hook=collect)
    if tree.get("error_type") == "parser":
        raise UsageError(f"{what} is not valid SQL: {_cause(tree['error_message'])}. {_SYNTAX_HINT}")
    if tree["error"] or len(tree.get("statements", ())) != 1:
        raise UsageError(f"{what} must be {wanted}.")
    return nodes


def _words(nodes: list[dict[str, Any]]) -> set[str]:
    """Return all that may be a field's name."""
    lists = (node.get(entry, ()) for node in nodes for entry in ("column_names", "using_columns"))
    return {name.lower() for names in lists for name in names}


@contextmanager
def _explained(what: str, names: Sequence[str] = (), text: str = "") -> Iterator[None]:
    try:
        yield
    except duckdb.PermissionException:
        raise UsageError(f"{what} may read only the table `samples`. Add a file's values with add-table.") from None
    except duckdb.ParserException as error:
        raise UsageError(f"{what} is not valid SQL: {_cause(error)}. {_SYNTAX_HINT}") from None
    except (duckdb.Error, pa.ArrowException, OSError, RecursionError) as error:
        if "Out of Memory Error" in str(error):  # by its text, since Arrow's reader changes its class
            raise UsageError(
                f"{what} needs too much memory. Check that each join has a condition, add a LIMIT, or run it in DuckDB "
                "itself, on the files that cache.parquet_urls() lists."
            ) from None
        if unknown := _UNKNOWN_COLUMN.search(str(error)):
            hint = f" {_SYNTAX_HINT}" if f'"{unknown[1]}"' in text else ""
            remedy = suggest_fields(unknown[1], names) + hint
            raise _UnknownFieldError(f"{what} fails: there is no field {unknown[1]!r:.200}.", remedy) from None
        hint = "The one table is `samples`." if "Table with name" in str(error) else _TYPE_HINT
        raise UsageError(f"{what} fails: {_cause(error)}.", hint) from None


def _cause(error: object) -> str:
    first_line = re.sub(r"^[\w ]+ Error: ", "", str(error)).partition("\n")[0]
    return cause_of(Exception(first_line.rstrip("!")))
