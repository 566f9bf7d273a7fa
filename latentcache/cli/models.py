"""`latentcache models`."""

from latentcache.cli.options import Json
from latentcache.cli.printing import say_json, say_table

_JSON_FIELDS = ("name", "title", "channels", "factor", "multiple", "resolution", "default_vae", "repo", "has_text")
_HEADINGS = ("NAME", "MODEL", "LATENT", "MULTIPLE", "RESOLUTION", "DEFAULT VAE")


def models(as_json: Json = False) -> None:
    """List the model families that --model takes."""
    from latentcache.models import CUSTOM, FAMILIES

    if as_json:
        say_json([{name: getattr(family, name) for name in _JSON_FIELDS} for family in FAMILIES.values()])
        return
    rows = [
        (f.name, f.title, f"{f.channels} at 1/{f.factor}", str(f.multiple), str(f.resolution), f.default_vae or "-")
        for f in FAMILIES.values()
    ]
    custom = CUSTOM.name, CUSTOM.title, "its VAE's", "its factor", str(CUSTOM.resolution), "-"
    say_table([_HEADINGS, *rows, custom], "<<<<<<")
