"""`latentcache models`."""

from latentcache.cli.options import Json
from latentcache.cli.printing import say_json, say_table
from latentcache.models.families import CUSTOM, FAMILIES, Family

_JSON_FIELDS = (
    "name",
    "title",
    "channels",
    "factor",
    "multiple",
    "resolution",
    "default_vae",
    "repo",
    "has_text",
    "fps",
    "frame_factor",
)
_HEADINGS = ("NAME", "MODEL", "LATENT", "MULTIPLE", "RESOLUTION", "CLIPS", "DEFAULT VAE")


def models(as_json: Json = False) -> None:
    """List the model families that --model takes."""
    if as_json:
        say_json([{name: getattr(family, name) for name in _JSON_FIELDS} for family in FAMILIES.values()])
        return
    rows = [
        (
            f.name,
            f.title,
            f"{f.channels} at 1/{f.factor}",
            str(f.multiple),
            str(f.resolution),
            _clips(f),
            f.default_vae or "-",
        )
        for f in FAMILIES.values()
    ]
    custom = CUSTOM.name, CUSTOM.title, "its VAE's", "its factor", str(CUSTOM.resolution), "-", "-"
    say_table([_HEADINGS, *rows, custom], "<<<<<<<")


def _clips(family: Family) -> str:
    lengths = f"{family.frame_factor}k+1" if family.frame_factor > 1 else "any"
    return f"{lengths} at {family.fps} fps" if family.takes_clips else "-"
