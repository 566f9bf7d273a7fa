"""`latentcache demo`, `models` and `bench`: the commands that need neither a dataset nor a cache."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from latentcache.cli.options import Device, Json, Vae
from latentcache.cli.printing import say_json, say_table
from latentcache.errors import LatentCacheError, UsageError

if TYPE_CHECKING:
    from latentcache.models.families import Family

_JSON_FIELDS = (
    *("name", "title", "channels", "factor", "multiple", "resolution"),
    *("default_vae", "repo", "has_text", "fps", "frame_factor"),
)
_HEADINGS = ("NAME", "MODEL", "LATENT", "MULTIPLE", "RESOLUTION", "CLIPS", "DEFAULT VAE")


def demo(
    folder: Annotated[
        str | None, typer.Argument(metavar="[FOLDER]", help="Take a few of these images. Default: drawn ones.")
    ] = None,
    out: Annotated[
        Path, typer.Option(metavar="FOLDER", help="Where the cache and the picture go.", file_okay=False)
    ] = Path("latentcache-demo"),
    model: Annotated[
        str | None,
        typer.Option(help="The family. Default: sdxl, or builtin if its VAE cannot be downloaded.", metavar="NAME"),
    ] = None,
    vae: Vae = None,
    device: Device = None,
    steps: Annotated[int, typer.Option(metavar="N", help="Training steps for each model.", min=1)] = 100,
) -> None:
    """Encode a few images, and train a small UNet and DiT on them."""
    from latentcache.demo import run_demo

    run_demo(folder, out, model=model, vae=vae, device=device, steps=steps, say=partial(print, flush=True))


def models(as_json: Json = False) -> None:
    """List the model families that --model takes."""
    from latentcache.models.families import CUSTOM, FAMILIES

    if as_json:
        say_json([{name: getattr(family, name) for name in _JSON_FIELDS} for family in FAMILIES.values()])
        return
    rows = map(_family_row, FAMILIES.values())
    clips = f"its VAE's at {CUSTOM.fps} fps"
    custom = CUSTOM.name, CUSTOM.title, "its VAE's", "its factor", str(CUSTOM.resolution), clips, "-"
    say_table([_HEADINGS, *rows, custom], "<<<<<<<")


def _family_row(family: "Family") -> tuple[str, ...]:
    lengths = f"{family.frame_factor}k+1" if family.frame_factor > 1 else "any"
    clips = f"{lengths} at {family.fps} fps" if family.takes_clips else "-"
    sizes = f"{family.channels} at 1/{family.factor}", str(family.multiple), str(family.resolution)
    return family.name, family.title, *sizes, clips, family.default_vae or "-"


def bench(
    context: typer.Context,
    model: Annotated[
        str, typer.Option(metavar="NAME", help="The family to measure. For clips the default is wan21.")
    ] = "sdxl",
    vae: Annotated[str | None, typer.Option(metavar="FOLDER|FILE|REPO", help="Real weights, not seeded ones.")] = None,
    device: Device = None,
    precision: Annotated[
        str, typer.Option(metavar="TYPE", help="For latentcache alone: auto, float32, float16 or bfloat16.")
    ] = "auto",
    resolution: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="The side of a square bucket. Default: 1024, for clips 640, or less on a slow device."
        ),
    ] = None,
    frames: Annotated[int, typer.Option(metavar="N", help="Measure clips of so many frames, such as 81.")] = 1,
    text: Annotated[
        bool, typer.Option("--text", help="Measure text encoders beside encode_prompt. The default model is flux1.")
    ] = False,
    seconds: Annotated[float, typer.Option(metavar="X", help="About how long each contender encodes.")] = 25,
    compiled: Annotated[bool, typer.Option("--compile/--no-compile", help="Run the torch.compile loop too.")] = True,
    profile: Annotated[bool, typer.Option("--profile", help="List the kernels that take the most time.")] = False,
    as_json: Json = False,
) -> None:
    """Measure encoding on this device beside three diffusers loops. Downloads nothing; takes under 8 minutes."""
    from latentcache.bench.run import run_bench

    def say(lines: str) -> None:
        print(lines, file=sys.stderr if as_json else sys.stdout, flush=True)

    def is_given(name: str) -> bool:
        source = context.get_parameter_source(name)
        return source is not None and source.name != "DEFAULT"

    if text:
        from latentcache.bench.text import describe, run_text_bench

        if other := next(filter(is_given, ("vae", "precision", "resolution", "frames", "profile")), None):
            raise UsageError(f"--{other} is for measuring a VAE. Leave out either that or --text.")
        report = run_text_bench(model if is_given("model") else "flux1", device, seconds)
        say(describe(report))
        if as_json:
            say_json(report)
        return
    if frames != 1 and not is_given("model"):
        model = "wan21"
    report = run_bench(model, vae, device, precision, resolution, seconds, compiled, profile, say, frames)
    if as_json:
        say_json(report)
    failure = report["results"][0].get("failure")
    if failure:
        raise LatentCacheError(f"latentcache's own run failed: {failure.rstrip('.')}.")
