"""The flags made from the declared options, and the arguments that several commands share."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperArgument, TyperCommand

from latentcache.declarations import OPTIONS, REMEMBERED, Option

Command = Callable[..., None]
T = TypeVar("T")

# What a command that runs no model takes, for its workers.
FILE_OPTIONS = {name: OPTIONS[name] for name in ("device", "devices", "executor", "threads", "worker_timeout")}


class GroupedHelp(TyperCommand):
    """A command whose help lists its arguments, its main options, and then each group of other options."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(name for name, _ in self._arguments())]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = {"Arguments": self._arguments(), "Options": []}
        for parameter in self.get_params(ctx):
            if parameter.param_type_name == "option" and (row := parameter.get_help_record(ctx)):
                sections.setdefault(getattr(parameter, "rich_help_panel", None) or "Options", []).append(row)
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def _arguments(self) -> list[tuple[str, str]]:
        """List each argument's name and help, without the Python type that typer would add."""
        return [(each.metavar or "", each.help or "") for each in self.params if isinstance(each, TyperArgument)]


def with_flags(options: Mapping[str, Option], main: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command these options as flags. Its `**options` receives those that have a value.

    The help lists the `main` ones first, and the others by group.
    """

    def decorate(command: Command) -> Command:
        @wraps(command)
        def call(**arguments: Any) -> None:
            own = {name: value for name, value in arguments.items() if name not in options}
            given = {name: value for name, value in arguments.items() if name in options and value is not None}
            command(**own, **{name: _parsed(options[name], value) for name, value in given.items()})

        *own_parameters, _ = inspect.signature(command).parameters.values()
        flags = [_parameter(option, option.name in main) for option in options.values() if option.has_flag]
        call.__signature__ = inspect.Signature([*own_parameters, *flags])  # type: ignore[attr-defined]
        return call

    return decorate


def _parsed(option: Option, value: Any) -> object:
    return option.parse(value) if option.parse else value


def _parameter(option: Option, is_main: bool) -> inspect.Parameter:
    # A remembered option that is left out must differ from one that is given at its default.
    default = None if option.name in REMEMBERED or option.repeated else option.default
    flag_type = list[str] if option.repeated else option.simple_type
    annotation = Annotated[flag_type | None, _flag(option, is_main)]  # type: ignore[valid-type]
    return inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _flag(option: Option, is_main: bool = True) -> typer.models.OptionInfo:
    can_be_turned_off = option.simple_type is bool and (option.name in REMEMBERED or option.default)
    spelling = f"{option.flag}/--no-{option.flag.removeprefix('--')}" if can_be_turned_off else option.flag
    metavar = option.metavar or "|".join(option.choices) or {int: "N", float: "X"}.get(option.simple_type, "TEXT")
    group = None if is_main else option.group
    return typer.Option(spelling, help=option.description, metavar=metavar, rich_help_panel=group, show_default=False)


def on_workers(run: Callable[..., T], cache: str, options: dict[str, Any]) -> T | None:
    """Call a command with its options. A launcher's processes work together, and all but the first get None."""
    from latentcache.executors.torchrun import find_launch, is_launched

    if "executor" not in options and is_launched(cache, options["worker_timeout"]):
        options["executor"] = "torchrun"
    result = run(**options)
    return None if options.get("executor") == "torchrun" and find_launch().rank != 0 else result


Sources = Annotated[
    list[str],
    typer.Argument(metavar="SOURCE...", help="Folders, archives, parquet files, dataset files, globs or URLs."),
]
CachePath = Annotated[str, typer.Argument(metavar="CACHE", help="The cache's folder or URL.")]
SnapshotName = Annotated[str | None, typer.Option(metavar="NUMBER|TAG", help="A snapshot other than the newest.")]
GlobalBatchSize = Annotated[int, typer.Option(metavar="N", help="The global batch size, over all GPUs.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Vae = Annotated[str | None, _flag(OPTIONS["vae"])]
Device = Annotated[str | None, _flag(OPTIONS["device"])]
Force = Annotated[bool, typer.Option("--force", help=OPTIONS["force"].help)]


def allow_flag(guards: str) -> Any:
    return typer.Option(metavar="GUARD[,GUARD]", help=f"Let the run past these guards: {guards}.")
