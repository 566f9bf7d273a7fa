"""The command line as plain text. `released_flags.txt` is what this printed for the first release; never rewrite it."""

import inspect
import re

import typer

from latentcache.cli import app


def describe_flags():
    """A line for each argument and flag: its command, its spellings or position, its type and its default."""
    for name, command in typer.main.get_command(app).commands.items():
        signature = inspect.signature(command.callback).parameters
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        for parameter in command.params:
            spellings = "/".join(parameter.opts + parameter.secondary_opts)
            if parameter in arguments:
                spellings = f"argument {arguments.index(parameter) + 1}"
            annotated = inspect.formatannotation(signature[parameter.name].annotation.__origin__)
            kind = re.search(r"list\[str\]|bool|int|float|str|Path", annotated)[0]
            yield f"{name} {spellings}: {kind} = {'required' if parameter.required else parameter.default}"


if __name__ == "__main__":
    print(*describe_flags(), sep="\n")
