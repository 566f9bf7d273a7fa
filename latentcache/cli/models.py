"""`latentcache models`."""

import json
from typing import Annotated

import typer


def models(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the model families that --model takes."""
    from latentcache.models import FAMILIES

    if as_json:
        fields = ("name", "title", "channels", "factor", "multiple", "resolution", "default_vae", "repo", "has_text")
        print(json.dumps([{key: getattr(family, key) for key in fields} for family in FAMILIES.values()], indent=2))
        return
    rows = [("NAME", "MODEL", "LATENT", "MULTIPLE", "RESOLUTION", "DEFAULT VAE")] + [
        (f.name, f.title, f"{f.channels} at 1/{f.factor}", str(f.multiple), str(f.resolution), f.default_vae or "-")
        for f in FAMILIES.values()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
