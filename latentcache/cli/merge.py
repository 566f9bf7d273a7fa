"""`latentcache merge`."""

from dataclasses import asdict
from typing import Annotated

import typer

from latentcache.cli.options import Json
from latentcache.cli.printing import say, say_json, say_table
from latentcache.errors import UsageError
from latentcache.phrases import byte_size, counted, plain

_SUBSETS = 20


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
    force: Annotated[
        bool, typer.Option("--force", help="Replace another merge or later changes in DEST, or move a tag.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Join caches, or filter one, into another. It needs no source and no VAE."""
    *inputs, destination = caches
    if not inputs:
        raise UsageError("merge needs at least one cache, and then the destination.")
    from latentcache.pipeline.merging.merge import merge as join

    merged = join(inputs, destination, where=where, without=without or (), logvar=logvar, tag=tag, force=force)
    if as_json:
        say_json(asdict(merged))
        return
    left_out = f"; --where left out {merged.left_out:,}" if where is not None else ""
    state = "has" if merged.published else "already has"
    say(f"Snapshot {merged.snapshot} of {destination} {state} {counted(merged.samples, 'sample')}{left_out}.")
    say_table([(plain(name), f"{count:,}") for name, count in merged.subsets.items()][:_SUBSETS], "<>", indent="  ")
    if len(merged.subsets) > _SUBSETS:
        say(f"  and {counted(len(merged.subsets) - _SUBSETS, 'more subset')}")
    written = f"{merged.shards_copied:,} copied whole, {merged.shards_packed:,} packed"
    say(f"Shards: {written} ({byte_size(merged.bytes_written)}), {merged.shards_present:,} already there.")
    if merged.rekeyed:
        say(f"New keys for {counted(merged.rekeyed, 'sample')}, whose names an earlier cache also has.")
    if merged.means_only:
        say(f"Only the means of {counted(merged.means_only, 'sample')} were taken, without their log-variance.")
