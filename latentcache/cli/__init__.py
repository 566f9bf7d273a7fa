"""The command line: arguments and printing. Commands import what they need late, so that `--help` is quick."""

import atexit
import io
import logging
import sys
from contextlib import ExitStack
from typing import Annotated

import typer

from latentcache import __version__
from latentcache.cli import encode, info, maintenance, report, sharing, standalone, table
from latentcache.cli.options import GroupedHelp
from latentcache.errors import LatentCacheError, UsageError
from latentcache.phrases import plain
from latentcache.signals import interrupt_on_signals

# The help is plain text, because importing rich would take most of its time.
app = typer.Typer(rich_markup_mode=None, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    standalone.demo,
    report.plan,
    encode.encode,
    table.add_table,
    encode.add_text,
    table.query,
    info.info,
    report.report,
    report.preview,
    maintenance.verify,
    maintenance.gc,
    maintenance.drop,
    maintenance.remove,
    maintenance.normalise,
    sharing.copy,
    sharing.publish,
    sharing.merge,
    sharing.export,
    standalone.models,
    standalone.bench,
):
    app.command(cls=GroupedHelp)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Encode images to VAE latents once, and stream shape-uniform batches to a UNet or DiT."""


class _Format(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + plain(record.getMessage())


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a name that its encoding lacks is escaped, as Python does on stderr
            stream.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_Format())
    log = logging.getLogger("latentcache")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    # Until the last thread has ended, so that a second signal does not cut its tidying short.
    signals = ExitStack()
    signals.enter_context(interrupt_on_signals())
    atexit.register(signals.close)
    try:
        app(prog_name="latentcache")
    except LatentCacheError as error:
        print(f"error: {plain(error)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
