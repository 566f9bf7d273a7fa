"""The demo's steps."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

import torch

from latentcache import api
from latentcache.cache import Cache
from latentcache.cache.writing import newest
from latentcache.demo import pictures, training
from latentcache.errors import MissingError, UsageError, install_hint
from latentcache.media import video
from latentcache.models import Family, get_family, load_vae
from latentcache.models.devices import choose_device
from latentcache.models.files import HubRefusalError, HubUnreachableError
from latentcache.options import Options
from latentcache.pipeline.encode import encode
from latentcache.report.data.cached import CachedDataset
from latentcache.report.data.dataset import ShownSample
from latentcache.report.documents import free_name, write_preview, write_sheet
from latentcache.report.pictures import Reel, Tile, make_tile
from latentcache.report.sheet import PICTURE_BOX
from latentcache.storage import open_storage
from latentcache.storage.base import disk_errors
from latentcache.stream import LatentStream

_SHOWN = 4
_BATCH_SIZE = 3
_FRAMES = 33
_VIDEO = Path(".demo-video/hills.mp4")  # hidden, so that no dataset around it takes it in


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
    target = choose_device(device)
    count, resolution = (12, 256) if target.type == "cpu" else (48, 512)
    source = pictures.draw(count) if folder is None else pictures.pick(folder, count)
    family, module = _choose_model(model, vae, say)

    origin = "drawn pictures" if folder is None else f"images from {folder}"
    say(f"1. Encoding {len(source.items)} {origin} with {family.name}, at resolution {resolution} on {target}.")
    path = _own_cache(out / f"cache-{family.name}")
    summary = encode(
        source,
        path,
        model=family.name,
        vae=vae or family.default_vae,  # left out, it would be the last run's
        resolution=resolution,
        step=32,
        device=str(target),
        allow="recipe,removal",  # the cache is the demo's own, and the last run may have had other images
    )
    cache = api.open(path)
    say(f"   {summary.encoded} encoded, {summary.reused} reused and {len(summary.skipped)} skipped, into {path}")
    say("   Buckets: " + ", ".join(f"{bucket} ({samples})" for bucket, samples in cache.buckets.items()))

    say(f"2. Streaming them into two small diffusers models, for {steps} steps each.")
    for name, build in (("UNet", training.small_unet), ("DiT", training.small_dit)):
        torch.manual_seed(0)
        stream = LatentStream(cache, _BATCH_SIZE, device=target, endless=True)
        channels = stream.shapes[0][1]
        denoiser, predict = build(channels)
        before, after = training.train(denoiser.to(target), predict, stream, steps)
        say(f"   {name} loss: {before:.3f} -> {after:.3f}")

    say("3. Decoding streamed latents.")
    tiles = _tiles(cache, source, module.to(target), target)
    write_sheet(tiles, sheet := free_name(out / "comparison.png"))
    psnr = fmean(tile.psnr for tile in tiles if tile.psnr is not None)
    say(f"   They agree with their crops to {psnr:.1f} dB. Each is to the right of its source in {sheet}")
    if find_spec("av"):
        clip_family, clip_vae = (family, vae) if family.takes_clips else (get_family("builtin"), None)
        _show_clip(clip_family, clip_vae, target, out, say)
    else:
        say(f"With the video extra, the demo also encodes a clip. {install_hint('video')}")
    say("For a dataset of your own: latentcache encode PHOTOS CACHE --model sdxl")


def _show_clip(family: Family, vae: str | None, device: torch.device, out: Path, say: Callable[[str], None]) -> None:
    video.require_av()
    videos, path = out / _VIDEO.parent, _own_cache(out / f"clips-{family.name}")
    rate = pictures.VIDEO_RATE
    say(f"4. Encoding a clip with {family.name}, from a drawn video at {rate} fps that is stored on its side.")
    with disk_errors("write", videos):
        pictures.write_video(out / _VIDEO)
    vae = vae or family.default_vae
    encode(
        videos,
        path,
        model=family.name,
        vae=vae,
        resolution=256,
        frames=_FRAMES,
        device=str(device),
        allow="recipe,removal",
    )
    cache = api.open(path)
    batch = next(iter(LatentStream(cache, 1)))
    say(f"   It streams as latents of shape {tuple(batch['latents'].shape)}, at {float(batch['fps'][0]):g} fps.")
    still, moving = write_preview(CachedDataset(cache, 1, 1), free_name(out / "clip.png"), device=str(device))
    say(f"   Its frames stand above the decoded ones in {still}, and move in {moving}")


def _own_cache(path: Path) -> Path:
    """Refuse a cache that no demo made, since the demo replaces all its samples."""
    cache = newest(open_storage(path))
    if cache is None or all(subset.source == pictures.Handful.__name__ for subset in cache.snapshot.subsets):
        return path
    if len(cache) != 1 or next(cache.samples()).described().path != _VIDEO.name:
        raise UsageError(f"{path} is a cache of other pictures, which the demo would replace. Give another --out.")
    return path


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
    """Return a tile for one sample from each of the first few buckets that the stream visits."""
    descriptions = [sample.described() for sample in cache.samples()]
    by_path = {description.path: description for description in descriptions}
    batches = {batch["latents"].shape: batch for batch in LatentStream(cache, 1, device=device)}
    tiles = []
    for batch in list(batches.values())[:_SHOWN]:
        (path,), (caption,) = batch["paths"], batch["captions"]
        (decoded,) = api.decode(cache, batch["latents"], vae=module)
        sample, file = ShownSample.of(by_path[path], caption), source.items[path].image
        tiles.append(make_tile(sample, file, Options(), PICTURE_BOX, Reel(decoded)))
    return tiles
