"""`latentcache info`."""

from typing import Annotated, Any

import typer

from latentcache.cli.options import CachePath, Json, SnapshotName
from latentcache.cli.printing import say, say_buckets, say_json
from latentcache.phrases import byte_size, counted, plain


def info(
    cache: CachePath,
    snapshot: SnapshotName = None,
    skipped: Annotated[bool, typer.Option("--skipped", help="List the skipped inputs with their reasons.")] = False,
    as_json: Json = False,
) -> None:
    """Describe a cache and list its snapshots."""
    from latentcache.cache import Cache
    from latentcache.cache.maintenance.describe import describe

    opened = Cache(cache, snapshot)
    if as_json:
        listed = {"skipped": [{"path": s.path, "reason": s.reason} for s in opened.skipped()]} if skipped else {}
        say_json(describe(opened) | listed)
    elif skipped:
        for skip in opened.skipped():
            print(plain(skip.path), plain(skip.reason), sep="\t")
    else:
        _say(describe(opened))


def _say(facts: dict[str, Any]) -> None:
    recipe, options = facts["recipe"], facts["options"]
    extras = [name for name in ("logvar", "flip", "masks", "pairs") if options.get(name)]
    extras += [f"{options['crops']} crops"] if options.get("crops", 1) != 1 else []
    extras += ["text embeddings"] if facts["text_recipe"] else []
    say(f"{facts['location']}, snapshot {facts['snapshot']}")
    say(f"Model    {facts['model']}, VAE {options.get('vae') or 'default'}, weights {recipe.get('vae_weights')}")
    say(", ".join([f"Stored   {recipe.get('channels')} channels in {recipe.get('dtype')}", *extras]))
    say(f"Samples  {facts['samples']:,} in {counted(facts['shards'], 'shard')}, {byte_size(facts['bytes'])}")
    say(f"Skipped  {facts['skipped_count']:,}{' (--skipped lists them)' if facts['skipped_count'] else ''}")
    say("Buckets")
    say_buckets(facts["buckets"])
    say("Subsets")
    for subset in facts["subsets"]:
        repeats = f", {subset['repeats']} repeats" if subset["repeats"] > 1 else ""
        say(f"  {subset['name']}: {counted(subset['samples'], 'sample')} at {subset['resolution']}{repeats}")
    say("Snapshots")
    for entry in facts["snapshots"]:
        state = "damaged" if entry["samples"] is None else f"{entry['created']}  {counted(entry['samples'], 'sample')}"
        say(f"  {entry['number']}  {state}  {' '.join(entry['tags'])}".rstrip())
