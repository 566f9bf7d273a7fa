"""`latentcache verify`, `gc`, `drop`, `remove` and `normalise`: the commands that check or change a cache alone."""

import time
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from latentcache.cli.options import FILE_OPTIONS, CachePath, Force, Json, allow_flag, on_workers, with_flags
from latentcache.cli.printing import first_few, say, say_json
from latentcache.phrases import byte_size, counted, plain, shell_words
from latentcache.progress import byte_progress

if TYPE_CHECKING:
    from latentcache.ops.remove import RemoveSummary
    from latentcache.ops.repair import Repair
    from latentcache.ops.verify import Verdict

_LAST_DATE = 2**32  # in seconds, since --grace may be infinite
_LISTED = 20


@with_flags(FILE_OPTIONS)
def verify(
    cache: CachePath,
    repair: Annotated[
        bool, typer.Option("--repair", help="Keep what is valid, so that the next encode redoes only the rest.")
    ] = False,
    as_json: Json = False,
    **workers: Any,
) -> None:
    """Check every byte of a cache, and name what is damaged."""
    from latentcache.executors import ExecutorOptions, Executors, launch
    from latentcache.ops.verify import verify as check
    from latentcache.storage import open_storage

    storage = open_storage(cache)

    def drive(executors: Executors) -> tuple["Verdict", "Repair | None"]:
        with byte_progress("Checking") as show:
            verdict = check(storage, show, executors)
        if not (repair and (verdict.faults or verdict.restored)):
            return verdict, None
        from latentcache.ops.repair import repair as mend  # it imports the whole pipeline

        return verdict, mend(storage, verdict)

    result = on_workers(lambda **given: launch(ExecutorOptions.for_files(**given), drive), cache, workers)
    if result is None:
        return
    verdict, repaired = result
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
        collect(storage, garbage, progress=True)
    if as_json:
        totals = {"files": len(garbage.files), "bytes": garbage.size, "dry_run": dry_run}
        say_json({"snapshots": garbage.snapshots, "spared": garbage.spared, **totals})
        return
    what = f"{counted(len(garbage.snapshots), 'snapshot')}: {counted(len(garbage.files), 'file')}"
    say(f"{'Would remove' if dry_run else 'Removed'} {what}, {byte_size(garbage.size)}.")
    for number, why in sorted(garbage.spared.items()):
        end = garbage.grace_ends.get(number)
        until = time.strftime(", until %Y-%m-%d %H:%M UTC", time.gmtime(min(end, _LAST_DATE))) if end else ""
        say(f"Snapshot {number} stays: it is {why}{until}.")
    if garbage.before_removal:
        numbers = first_few([f"snapshot {number}" for number in garbage.before_removal], _LISTED)
        sooner = " --grace 0 ends the grace period now." if garbage.grace_ends.keys() & garbage.before_removal else ""
        say(f"Removed samples may still be in {numbers}.{sooner}")


def drop(
    cache: CachePath,
    names: Annotated[
        list[str],
        typer.Argument(metavar="NAME...", help="Columns or added fields. NAME:FIELD is one field's embeddings."),
    ],
    as_json: Json = False,
) -> None:
    """Publish a snapshot without these columns or fields. A field's embeddings go with it."""
    from latentcache.ops.drop import drop as take_out

    dropped = take_out(cache, *names)
    if as_json:
        say_json(asdict(dropped))
        return
    gone = [*(f"the field {name}" for name in dropped.fields), *(f"the column {name}" for name in dropped.columns)]
    say(f"Snapshot {dropped.snapshot} is without {', '.join(gone)}. `latentcache gc` frees the space.")


@with_flags(FILE_OPTIONS)
def remove(
    cache: CachePath,
    where: Annotated[str | None, typer.Option(metavar="EXPR", help="The samples that meet this SQL.")] = None,
    ids: Annotated[
        str | None, typer.Option(metavar="FILE", help="The samples with these ids or keys: one a line, or in a table.")
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Let them back in, at the next encode of their source.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count them, and change nothing.")] = False,
    as_json: Json = False,
    **workers: Any,
) -> None:
    """Take samples out of a cache, and keep them out of later encodes and merges. It needs no source."""
    from latentcache.ops.remove import remove as take_out

    summary = on_workers(partial(take_out, cache, where, ids=ids, undo=undo, dry_run=dry_run), cache, workers)
    if summary is None:
        return
    if as_json:
        say_json(asdict(summary))
    elif undo:
        verb = "Would let" if dry_run else f"Snapshot {summary.snapshot} lets"
        say(f"{verb} {counted(summary.restored, 'sample')} back in. They return when their source is encoded again.")
    else:
        _say_removal(summary, cache, dry_run)


def normalise(
    cache: CachePath,
    mean: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="One for each channel, or one for all. Default: measured.")
    ] = None,
    std: Annotated[str | None, typer.Option(metavar="A,B,...", help="The standard deviations, likewise.")] = None,
    samples: Annotated[
        int | None, typer.Option(metavar="N", help="Measure this many training samples. Default: 10,000.")
    ] = None,
    reset: Annotated[bool, typer.Option("--reset", help="Go back to the VAE's own constants.")] = False,
    as_json: Json = False,
) -> None:
    """Set the mean and deviation of a custom VAE's latents, as given or measured. It needs no source and no VAE."""
    from latentcache.ops.normalise import normalise as set_numbers

    given = (None if text is None else text.strip("[] ").split(",") for text in (mean, std))
    result = set_numbers(cache, *given, samples=samples, reset=reset)
    if as_json:
        say_json(asdict(result))
        return
    measured = f", measured on {counted(result.measured, 'sample')}" if result.measured else ""
    say(f"Snapshot {result.snapshot} {'has' if result.published else 'already has'} this normalisation{measured}:")
    say(f"--mean={','.join(map(repr, result.mean))} --std={','.join(map(repr, result.std))}")


def _say_removal(summary: "RemoveSummary", cache: str, dry_run: bool) -> None:
    if summary.removed:
        examples = ", ".join(map(plain, summary.examples))
        say(f"{'Would remove' if dry_run else 'Removed'} {counted(summary.removed, 'sample')}, such as {examples}.")
        say(f"{'That leaves' if dry_run else f'Snapshot {summary.snapshot} has'} {counted(summary.samples, 'sample')}.")
    else:
        say(f"No sample of snapshot {summary.snapshot} matches, so none was removed.")
    if summary.same_file:
        say(f"Other samples of the same files stay: {summary.same_file:,}. Naming the files' ids removes those too.")
    if summary.shown_by:
        say(f"Samples that have one of the files as a reference stay: {len(summary.shown_by):,}.")
        say(f"To remove those too, give --ids their keys, which --json lists: {first_few(summary.shown_by, _LISTED)}.")
    if summary.unknown:
        say(f"No sample has {counted(summary.unknown, 'id')} that you gave. Files with those ids stay out as well.")
    if summary.held_by:
        named = [
            f"snapshot {number}" + "".join(f" (tag {tag})" for tag in tags) for number, tags in summary.held_by.items()
        ]
        say(f"Removed samples are still in {first_few(named, _LISTED)}.")
        tags = [f"tags/{tag}.json" for tags in summary.held_by.values() for tag in tags]
        after = f", once you have deleted {', '.join(tags)}" if tags else ""
        say(f"`latentcache {shell_words('gc', cache, '--grace', '0')}` erases them{after}. Copies keep their own.")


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
        say("Repeat any later remove, normalise, add-text or drop, and any add-table whose values `info` lacks.")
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
