"""Write docs/cli.md from the commands and their declared options. Run it after changing a flag or a help text."""

import re
from pathlib import Path
from typing import Any

import typer

from latentcache.cli import app
from latentcache.declarations import GROUPS, OPTIONS, PLANNED

PAGE = Path(__file__).resolve().parents[1] / "docs/cli.md"

INTRODUCTION = """\
# Command reference

<!-- Written by tools/write_reference.py. Edit the help texts, and run it again. -->

`python -m latentcache` is the same command. Results go to standard output, and progress and warnings to standard error.
The exit status is 0 for success, 1 for a failed job or check, 2 for a wrong call, and 130 after Ctrl-C, SIGTERM or
SIGHUP. `--json` prints a command's result as JSON, and `--snapshot` takes the number or tag of an older snapshot.
"""
SHARED_FLAGS = ("--json", "--snapshot")

# Where the manual explains each command, and each group of encode's options.
LINKS = {
    "demo": "guide.md#install",
    "plan": "buckets.md#compare-lists",
    "encode": "guide.md#encode",
    "add-table": "table.md#add-fields",
    "add-text": "table.md#embed-text",
    "query": "table.md#ask-questions",
    "info": "updating.md#snapshots",
    "report": "guide.md#check-what-the-model-will-see",
    "preview": "guide.md#check-what-the-model-will-see",
    "verify": "updating.md#repair-damage",
    "gc": "updating.md#free-space",
    "drop": "table.md#drop-fields-and-columns",
    "remove": "updating.md#remove-samples",
    "normalise": "models.md#set-the-mean-and-deviation",
    "copy": "sharing.md#copying",
    "publish": "sharing.md#publishing",
    "merge": "sharing.md#merging",
    "export": "training.md#another-trainer",
    "models": "models.md#families",
    "bench": "performance.md#measure-your-device",
    "Model": "models.md",
    "Buckets": "buckets.md",
    "Video": "video.md",
    "Source": "sources.md",
    "Stored": "guide.md#variants-masks-and-pairs",
    "Updating": "updating.md",
    "Running": "scaling.md",
}


def reference() -> str:
    """Return the whole page."""
    commands = typer.main.get_command(app).commands
    parts = [INTRODUCTION.strip()]
    for name, command in commands.items():
        parts += _heading(name, command)
        parts += _encode_options(command) if name == "encode" else _other_options(command)
    return "\n\n".join(parts) + "\n"


def _heading(name: str, command: Any) -> list[str]:
    words = ["latentcache", name]
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            words.append(parameter.metavar)
        elif parameter.opts[0] in SHARED_FLAGS:
            words.append(f"[{parameter.opts[0]}]")
    summary = command.help.splitlines()[0]
    return [f"## {name}", f"[`{' '.join(words)}`]({LINKS[name]})", _with_flags_as_code(summary)]


def _encode_options(command: Any) -> list[str]:
    parts = ["A new cache needs `--model` or `--checkpoint`. It remembers the options of the first five tables."]
    for group in GROUPS:
        flags = [flag for flag in _flags(command) if OPTIONS[flag.name].group == group]
        parts.append(_table(f"[{group}]({LINKS[group]})", flags))
    return parts


def _other_options(command: Any) -> list[str]:
    """Return a table of the command's own flags, and a sentence that names those which it shares with `encode`."""
    flags = _flags(command)
    shared = [flag for flag in flags if flag.name in OPTIONS and flag.help == OPTIONS[flag.name].description]
    own = [flag for flag in flags if flag not in shared]
    parts = [_table("Option", own)] if own else []

    names = []
    if PLANNED.keys() <= {flag.name for flag in shared}:
        names.append("the bucket, video and source options")
        shared = [flag for flag in shared if OPTIONS[flag.name].group not in ("Buckets", "Video", "Source")]
    names += [f"`{flag.opts[0]}`" for flag in shared]
    if names:
        parts.append(f"As in [`encode`](#encode): {', '.join(names)}.")
    return parts


def _flags(command: Any) -> list[Any]:
    return [each for each in command.params if each.param_type_name == "option" and each.opts[0] not in SHARED_FLAGS]


def _table(title: str, flags: list[Any]) -> str:
    rows = [f"| {title} | Meaning |", "|---|---|"]
    for flag in flags:
        cells = [_spelling(flag), _meaning(flag)]
        rows.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(rows)


def _spelling(flag: Any) -> str:
    if flag.is_flag:
        return ", ".join(f"`{name}`" for name in flag.opts + flag.secondary_opts)
    return f"`{flag.opts[0]} {flag.metavar}`"


def _meaning(flag: Any) -> str:
    sentences = [_with_flags_as_code(flag.help)]
    if flag.show_default and flag.default is not None and not flag.is_flag:
        sentences.append(f"Default: {flag.default}.")
    if flag.multiple:
        sentences.append("It may be repeated.")
    return " ".join(sentences)


def _with_flags_as_code(text: str) -> str:
    return re.sub(r"--[a-z-]*[a-z]", r"`\g<0>`", text)


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8", newline="\n")
