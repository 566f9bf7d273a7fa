"""`latentcache export`."""

from typing import Annotated

import typer

from latentcache.cli.options import CachePath, SnapshotName
from latentcache.cli.printing import say, say_skips
from latentcache.errors import LatentCacheError, UsageError
from latentcache.phrases import counted
from latentcache.skips import group_skips


def export(
    cache: CachePath,
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="The images' folder, or one to copy over it.")],
    format: Annotated[str, typer.Option(metavar="kohya", help="The .npz files of kohya's sd-scripts.")] = "kohya",
    resolution: Annotated[int | None, typer.Option(help="Export only this one of the cache's resolutions.")] = None,
    snapshot: SnapshotName = None,
) -> None:
    """Write a cache's latents as the files of another trainer."""
    if format != "kohya":
        raise UsageError(f"There is no export format {format!r}. Use --format kohya.")

    from latentcache.cache import Cache
    from latentcache.export import export_kohya

    result = export_kohya(Cache(cache, snapshot), folder, resolution)
    say(f"Wrote {counted(result.files, 'file')} under {folder}. sd-scripts finds them beside the images, with:")
    for flags in result.flags:
        say(f"  {flags}")
    if result.skipped:
        say(f"Left out {counted(len(result.skipped), 'image')}:")
        say_skips(group_skips(result.skipped))
    if not result.files:
        raise LatentCacheError(f"No sample of {cache} could be exported, for the reasons above.")
