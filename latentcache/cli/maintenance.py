"""`latentcache verify`, `gc` and `drop`: the commands that check a cache and free its space."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from latentcache.cli.options import CachePath, Force, Json, allow_flag
from latentcache.cli.printing import say, say_json
from latentcache.phrases import byte_size, counted
from latentcache.progress import byte_progress

if TYPE_CHECKING:
    from latentcache.ops.repair import Repair
    from latentcache.ops.verify import Verdict


def verify(
    cache: CachePath,
    repair: Annotated[
        bool, typer.Option("--repair", help="Keep what is valid, so that the next encode redoes only the rest.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check every byte of a cache, and name what is damaged."""
    from latentcache.ops.verify import verify as check
    from latentcache.storage import open_storage

    storage = open_storage(cache)
    with byte_progress("Checking") as show:
        verdict = check(storage, show)
    repaired = None
    if repair and (verdict.faults or verdict.restored):
        from latentcache.ops.repair import repair as mend  # it imports the whole pipeline

        repaired = mend(storage, verdict)
    if as_json:
        counts = {"snapshots": verdict.snapshots, "shards": verdict.shards, "bytes": verdict.size}
        faults = [asdict(fault) for fault in verdict.faults]
        say_json({**counts, "faults": faults, "repair": asdict(repaired) if repaired else None})
    else:
        _say_verdict(verdict, repaired)
    if verdict.faults and (not repaired or repaired.remaining):
        raise typer.Exit(1)


def gc(
    cache: CachePath,
    keep: Annotated[int, typer.Option(metavar="N", help="Keep this many of the newest snapshots.")] = 1,
    grace: Annotated[float, typer.Option(metavar="DAYS", help="Keep snapshots superseded this recently.")] = 14,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would go, and remove nothing.")] = False,
    allow: Annotated[list[str] | None, allow_flag("samples, values")] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Remove old snapshots, and the files that nothing lists."""
    from latentcache.ops.gc import collect, find_garbage
    from latentcache.storage import open_storage

    storage = open_storage(cache)
    garbage = find_garbage(storage, keep, grace, force, allow or ())
    if not dry_run:
        collect(storage, garbage)
    if as_json:
        totals = {"files": len(garbage.files), "bytes": garbage.size, "dry_run": dry_run}
        say_json({"snapshots": garbage.snapshots, "spared": garbage.spared, **totals})
        return
    what = f"{counted(len(garbage.snapshots), 'snapshot')}: {counted(len(garbage.files), 'file')}"
    say(f"{'Would remove' if dry_run else 'Removed'} {what}, {byte_size(garbage.size)}.")
    for number, why in sorted(garbage.spared.items()):
        say(f"Snapshot {number} stays: it is {why}.")


def drop(
    cache: CachePath,
    names: Annotated[
        list[str],
        typer.Argument(metavar="NAME...", help="Columns or added fields. NAME:FIELD is one field's embeddings."),
    ],
    as_json: Json = False,
) -> None:
    """Publish a snapshot without these columns or fields. A field's embeddings go with it."""
    from latentcache.ops.drop import drop as remove

    dropped = remove(cache, *names)
    if as_json:
        say_json(asdict(dropped))
        return
    gone = [*(f"the field {name}" for name in dropped.fields), *(f"the column {name}" for name in dropped.columns)]
    say(f"Snapshot {dropped.snapshot} is without {', '.join(gone)}. `latentcache gc` frees the space.")


def _say_verdict(verdict: "Verdict", repaired: "Repair | None") -> None:
    for fault in verdict.faults:
        path = f" ({fault.path})" if fault.path else ""
        sample = f": {fault.key}{path}" if fault.key else ""
        say(f"{fault.file}: {fault.cause}{sample}")
    checked = f"{counted(verdict.snapshots, 'snapshot')} and {counted(verdict.shards, 'shard')}"
    found = counted(len(verdict.faults), "fault") if verdict.faults else "all valid"
    say(f"Checked {checked} ({byte_size(verdict.size)}): {found}.")
    for name in verdict.incomplete:
        say(f"Snapshot {name} is incomplete: it needs a file that an earlier repair quarantined.")
    if verdict.restored and not repaired:
        say(f"Valid again: {counted(len(verdict.restored), 'quarantined shard')}. --repair takes them back.")
    if repaired:
        _say_repair(repaired)
    elif verdict.faults:
        say("Run `latentcache verify --repair`, then encode again: only what is damaged is redone.")


def _say_repair(repaired: "Repair") -> None:
    if repaired.snapshot is None:
        say("No valid snapshot is left, but the shards are. Encode again with the first run's options.")
    elif repaired.fell_back:
        say(f"Readers now get snapshot {repaired.snapshot}, which is out of date. Encode again to catch up.")
        say("Repeat any add-text or drop since, and any add-table whose values `latentcache info` no longer shows.")
    elif repaired.lost:
        say(
            f"Snapshot {repaired.snapshot} lacks {counted(repaired.lost, 'damaged sample')}. Encode again to redo them."
        )
    else:
        say(f"Snapshot {repaired.snapshot} has all its samples.")
    for loss in repaired.losses:
        say(f"Snapshot {repaired.snapshot} lacks {loss.what}. {loss.remedy}.")
    for name in repaired.remaining:
        say(f"{name} cannot be repaired. Restore it or delete it, unless a later release wrote it.")
