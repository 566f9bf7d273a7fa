"""`latentcache copy`, `merge`, `publish` and `export`: the commands that write a cache's samples elsewhere."""

from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from latentcache.cli.options import (
    FILE_OPTIONS,
    CachePath,
    Force,
    Json,
    SnapshotName,
    allow_flag,
    on_workers,
    with_flags,
)
from latentcache.cli.printing import first_few, say, say_json, say_rest, say_skips, say_table
from latentcache.errors import LatentCacheError, UsageError
from latentcache.phrases import byte_size, counted, group_skips, plain, shell_words
from latentcache.progress import byte_progress

if TYPE_CHECKING:
    from latentcache.cache import Cache
    from latentcache.ops.copy import Copied

_LISTED = 20


@with_flags(FILE_OPTIONS)
def copy(
    cache: CachePath,
    destination: Annotated[str, typer.Argument(metavar="DEST", help="A new folder or URL, or an earlier copy.")],
    snapshot: SnapshotName = None,
    keep_paths: Annotated[
        bool, typer.Option("--keep-paths", help="Keep this machine's paths, as for a backup.")
    ] = False,
    as_json: Json = False,
    **workers: Any,
) -> None:
    """Copy a snapshot to a store of your own. It keeps all its metadata, and only missing files are sent."""
    from latentcache.cache import Cache
    from latentcache.executors import ExecutorOptions, Executors, launch
    from latentcache.ops.copy import copy as send
    from latentcache.storage import open_storage

    def drive(executors: Executors) -> "Copied":
        with byte_progress("Copying") as show:
            return send(Cache(cache, snapshot), open_storage(destination), show, keep_paths, executors)

    copied = on_workers(lambda **given: launch(ExecutorOptions.for_files(**given), drive), destination, workers)
    if copied is None:
        return
    if as_json:
        say_json(asdict(copied))
    else:
        sent = f"{counted(copied.shards_sent, 'shard')} sent ({byte_size(copied.bytes_sent)})"
        say(f"Snapshot {copied.snapshot} is in {destination}: {sent}, {copied.shards_present:,} already there.")
        if copied.newest != copied.snapshot:
            say(f"Its newest snapshot is {copied.newest}, so readers must ask for snapshot {copied.snapshot}.")


@with_flags(FILE_OPTIONS)
def merge(
    caches: Annotated[list[str], typer.Argument(metavar="CACHE... DEST", help="The inputs, then a new folder or URL.")],
    where: Annotated[str | None, typer.Option(metavar="EXPR", help="Take only the samples that meet this SQL.")] = None,
    without: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Leave out an added field or a column.")
    ] = None,
    logvar: Annotated[
        bool | None, typer.Option(help="Keep the log-variance, or only the means. Default: keep it if all have it.")
    ] = None,
    tag: Annotated[str | None, typer.Option(metavar="NAME", help="Name the snapshot, and keep it from gc.")] = None,
    allow: Annotated[list[str] | None, allow_flag("replace, changes, tag")] = None,
    force: Force = False,
    as_json: Json = False,
    **workers: Any,
) -> None:
    """Join caches, or filter one, into another. It needs no source and no VAE."""
    *inputs, destination = caches
    if not inputs:
        raise UsageError("merge needs at least one cache, and then the destination.")
    from latentcache.ops.merge import merge as join

    choices = {"where": where, "without": without or (), "logvar": logvar, "tag": tag, "allow": allow or ()}
    merged = on_workers(partial(join, inputs, destination), destination, workers | choices | {"force": force})
    if merged is None:
        return
    if as_json:
        say_json(asdict(merged))
        return
    left_out = f"; --where left out {merged.left_out:,}" if where is not None else ""
    state = "has" if merged.published else "already has"
    say(f"Snapshot {merged.snapshot} of {destination} {state} {counted(merged.samples, 'sample')}{left_out}.")
    say_table([(plain(name), f"{count:,}") for name, count in merged.subsets.items()][:_LISTED], "<>", indent="  ")
    say_rest(len(merged.subsets), _LISTED, "subset")
    written = f"{merged.shards_copied:,} copied whole, {merged.shards_packed:,} packed"
    say(f"Shards: {written} ({byte_size(merged.bytes_written)}), {merged.shards_present:,} already there.")
    if merged.held_out:
        say(f"Left out {counted(merged.held_out, 'training sample')} whose files are also held out.")
    if merged.removed:
        say(f"Left out {counted(merged.removed, 'sample')} that `latentcache remove` took out of it.")
    if merged.relabelled:
        say(f"New labels for the classes of {', '.join(map(plain, merged.relabelled))}, so that each means one class.")
    if merged.rekeyed:
        say(f"New keys for {counted(merged.rekeyed, 'sample')}, whose names an earlier cache also has.")
    if merged.means_only:
        say(f"Only the means of {counted(merged.means_only, 'sample')} were taken, without their log-variance.")


def publish(
    cache: CachePath,
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="A new folder or URL, or an earlier publication.")],
    fields: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Include these fields, besides captions, labels and sizes.")
    ] = None,
    snapshot: SnapshotName = None,
    allow: Annotated[list[str] | None, allow_flag("replace, changes")] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a snapshot for others to train on. It has a dataset card, and no private metadata or history."""
    from latentcache.cache import Cache
    from latentcache.ops.publish import publish as write

    opened, names = Cache(cache, snapshot), list[str]()
    for given in fields or ():  # a field's own name may hold a comma
        names += [given] if given in opened.fields.names else filter(None, map(str.strip, given.split(",")))
    done = write(opened, folder, fields=names, allow=allow or (), force=force)
    if as_json:
        say_json(asdict(done))
        return
    state = "now has" if done.changed else "already has"
    say(f"{folder} {state} {counted(done.samples, 'sample')}, with their file names, captions and sizes.")
    if done.fields:
        say(f"Fields: {first_few(done.fields, _LISTED)}.")
    if done.fields_left_out:
        say(f"Left out, unless --fields names them: {first_few(done.fields_left_out, _LISTED)}.")
    if done.columns_left_out:
        say(f"So are their embeddings: {first_few(done.columns_left_out, _LISTED)}.")
    if done.files_removed:
        say(f"Removed {counted(done.files_removed, 'earlier file')}. Delete them from any upload too.")
    if done.card != "README.md":
        other = "So does .huggingface.yaml: its configs may be out of date."
        configs = f"The configs for datasets are in {done.card}." if done.card else other
        say(f"README.md is your own, so it stays. {configs}")


def export(
    cache: CachePath,
    folder: Annotated[
        str, typer.Argument(metavar="FOLDER", help="For kohya, the images' folder or one to copy over it.")
    ],
    format: Annotated[
        str, typer.Option(metavar="kohya|musubi", help="For kohya's sd-scripts, or for musubi-tuner.")
    ] = "kohya",
    resolution: Annotated[
        int | None, typer.Option(metavar="N", help="Export only this one of the cache's resolutions.")
    ] = None,
    snapshot: SnapshotName = None,
) -> None:
    """Write a cache's latents as the files of another trainer."""
    writers = {"kohya": _kohya, "musubi": _musubi}
    if format not in writers:
        raise UsageError(f"There is no export format {format!r}. Use --format kohya or musubi.")

    from latentcache.cache import Cache

    writers[format](Cache(cache, snapshot), folder, resolution)


def _musubi(cache: "Cache", folder: str, resolution: int | None) -> None:
    from latentcache.export.musubi import export_musubi

    result = export_musubi(cache, folder, resolution)
    say(f"Wrote {counted(result.samples, 'sample')} under {folder}. Skip musubi-tuner's caching steps, and train with:")
    say(f"  --dataset_config {shell_words(str(result.dataset_file))}")
    if result.held_out:
        say(f"Left out {counted(result.held_out, 'sample')} held out for validation.")


def _kohya(cache: "Cache", folder: str, resolution: int | None) -> None:
    from latentcache.export import export_kohya

    result = export_kohya(cache, folder, resolution)
    say(f"Wrote {counted(result.files, 'file')} under {folder}. sd-scripts finds them beside the images, with:")
    for flags in result.flags:
        say(f"  {flags}")
    if result.skipped:
        say(f"Left out {counted(len(result.skipped), 'image')}:")
        say_skips(group_skips(result.skipped))
    if not result.files:
        raise LatentCacheError(f"No sample of {cache.storage.root} could be exported, for the reasons above.")
