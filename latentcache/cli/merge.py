"""`latentcache merge` and `publish`."""

from dataclasses import asdict
from typing import Annotated

import typer

from latentcache.cli.options import CachePath, Force, Json, SnapshotName, allow_flag
from latentcache.cli.printing import say, say_json, say_table
from latentcache.errors import UsageError
from latentcache.phrases import byte_size, counted, plain

_LISTED = 20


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
) -> None:
    """Join caches, or filter one, into another. It needs no source and no VAE."""
    *inputs, destination = caches
    if not inputs:
        raise UsageError("merge needs at least one cache, and then the destination.")
    from latentcache.ops.merge import merge as join

    merged = join(
        inputs, destination, where=where, without=without or (), logvar=logvar, tag=tag, allow=allow or (), force=force
    )
    if as_json:
        say_json(asdict(merged))
        return
    left_out = f"; --where left out {merged.left_out:,}" if where is not None else ""
    state = "has" if merged.published else "already has"
    say(f"Snapshot {merged.snapshot} of {destination} {state} {counted(merged.samples, 'sample')}{left_out}.")
    say_table([(plain(name), f"{count:,}") for name, count in merged.subsets.items()][:_LISTED], "<>", indent="  ")
    if len(merged.subsets) > _LISTED:
        say(f"  and {counted(len(merged.subsets) - _LISTED, 'more subset')}")
    written = f"{merged.shards_copied:,} copied whole, {merged.shards_packed:,} packed"
    say(f"Shards: {written} ({byte_size(merged.bytes_written)}), {merged.shards_present:,} already there.")
    if merged.held_out:
        say(f"Left out {counted(merged.held_out, 'training sample')} whose files are also held out.")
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
        say(f"Fields: {_some(done.fields)}.")
    if done.fields_left_out:
        say(f"Left out, unless --fields names them: {_some(done.fields_left_out)}.")
    if done.columns_left_out:
        say(f"So are their embeddings: {_some(done.columns_left_out)}.")
    if done.files_removed:
        say(f"Removed {counted(done.files_removed, 'earlier file')}. Delete them from any upload too.")
    if done.card != "README.md":
        other = "So does .huggingface.yaml: its configs may be out of date."
        configs = f"The configs for datasets are in {done.card}." if done.card else other
        say(f"README.md is your own, so it stays. {configs}")


def _some(names: list[str]) -> str:
    return ", ".join(names[:_LISTED]) + (f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else "")
