"""The demo's steps."""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import torch

from latentcache import api
from latentcache.cache import Cache
from latentcache.demo import pictures, training
from latentcache.errors import MissingError
from latentcache.models import Family, get_family, load_vae
from latentcache.models.devices import choose_device
from latentcache.models.files import HubRefusalError, HubUnreachableError
from latentcache.options import Options
from latentcache.pipeline.encode import encode
from latentcache.report.data.dataset import ShownSample
from latentcache.report.pictures import Tile, make_tile
from latentcache.report.sheet import PICTURE_BOX, contact_sheet
from latentcache.storage.inputs import content
from latentcache.stream import LatentStream

_SHOWN = 4
_BATCH_SIZE = 3


def run_demo(
    folder: str | None,
    out: Path,
    *,
    model: str | None = None,
    vae: str | None = None,
    device: str | None = None,
    steps: int,
    say: Callable[[str], None] = print,
) -> None:
    """Encode a few images of `folder`, or drawn ones, into `out`; train on them; and write a picture there."""
    where = choose_device(device)
    sheet = out / "comparison.png"
    count, resolution = (12, 256) if where.type == "cpu" else (48, 512)
    source = pictures.draw(count) if folder is None else pictures.pick(folder, count, sheet)
    family, module = _choose_model(model, vae, say)

    origin = "drawn pictures" if folder is None else f"images from {folder}"
    say(f"1. Encoding {len(source.items)} {origin} with {family.name}, at resolution {resolution} on {where}.")
    path = out / f"cache-{family.name}"
    summary = encode(
        source,
        path,
        model=family.name,
        vae=vae or family.default_vae,  # left out, it would be the last run's
        resolution=resolution,
        step=32,
        device=str(where),
        force=True,  # the cache is the demo's own, and the last run may have had other images
    )
    cache = api.open(path)
    say(f"   {summary.encoded} encoded, {summary.reused} reused and {len(summary.skipped)} skipped, into {path}")
    say("   Buckets: " + ", ".join(f"{bucket} ({samples})" for bucket, samples in cache.buckets.items()))

    say(f"2. Streaming them into two small diffusers models, for {steps} steps each.")
    for name, build in (("UNet", training.small_unet), ("DiT", training.small_dit)):
        torch.manual_seed(0)
        stream = LatentStream(cache, _BATCH_SIZE, device=where, endless=True)
        channels = stream.shapes[0][1]
        denoiser, predict = build(channels)
        before, after = training.train(denoiser.to(where), predict, stream, steps)
        say(f"   {name} loss: {before:.3f} -> {after:.3f}")

    say("3. Decoding streamed latents.")
    tiles = _tiles(cache, source, module.to(where), where)
    contact_sheet(tiles).save(sheet)
    psnr = fmean(tile.psnr for tile in tiles if tile.psnr is not None)
    say(f"   They agree with their crops to {psnr:.1f} dB. Each is to the right of its source in {sheet}")
    say("For a dataset of your own: latentcache encode PHOTOS CACHE --model sdxl")


def _choose_model(model: str | None, vae: str | None, say: Callable[[str], None]) -> tuple[Family, torch.nn.Module]:
    family = get_family(model or "sdxl")
    try:
        return family, load_vae(family, vae)
    except (HubUnreachableError, HubRefusalError, MissingError):
        if model or vae:
            raise
    say(f"Could not get {family.default_vae} from the Hugging Face Hub, so this run uses the builtin model instead.")
    return _choose_model("builtin", None, say)


def _tiles(cache: Cache, source: pictures.Handful, module: torch.nn.Module, device: torch.device) -> list[Tile]:
    """One sample from each of the first few buckets that the stream visits."""
    descriptions = [sample.described() for sample in cache.samples()]
    by_path = {description.path: description for description in descriptions}
    batches = {batch["latents"].shape: batch for batch in LatentStream(cache, 1, device=device)}
    tiles = []
    for batch in list(batches.values())[:_SHOWN]:
        (path,), (caption,) = batch["paths"], batch["captions"]
        (decoded,) = api.decode(cache, batch["latents"], vae=module)
        sample, file = ShownSample.of(by_path[path], caption), content(source.items[path].image)
        tiles.append(make_tile(sample, file, Options(), PICTURE_BOX, decoded))
    return tiles
