"""`encode`: from a call's arguments to a job for the driver."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from latentcache.cache import Cache, Snapshot, layout
from latentcache.cache.snapshot import current_generation, refuse_newer_format, usable_numbers
from latentcache.cache.text_identity import TextIdentity
from latentcache.checks import boolean, number, whole_number
from latentcache.errors import LatentCacheError, UsageError
from latentcache.executors import ExecutorOptions, Executors, launch
from latentcache.executors.job import Job
from latentcache.models.vae_encoder import check_precision
from latentcache.options import Options, is_object, merge_options
from latentcache.pipeline.recipe import Identities, as_spelled_in, differences, latent_recipe
from latentcache.pipeline.roster import Roster
from latentcache.pipeline.run import Driver, Flags, need_force
from latentcache.pipeline.scan.scanning import as_list
from latentcache.pipeline.summary import Summary
from latentcache.pipeline.text_recipe import TextRecipe
from latentcache.signals import interrupt_on_signals
from latentcache.sources import Source, open_sources
from latentcache.storage import Location, Storage, is_remote, open_storage

log = logging.getLogger(__name__)


def encode(
    source: Location | Source | Sequence[Location | Source],
    cache: Location,
    model: str | None = None,
    *,
    reuse: Location | Cache | Sequence[Location | Cache] = (),
    unset: str | Sequence[str] = (),
    tag: str | None = None,
    force: bool = False,
    rehash: bool = False,
    refit: bool = False,
    strict: bool = False,
    dry_run: bool = False,
    scan_only: bool = False,
    device: Any = None,
    devices: str | Sequence[str] | None = None,
    executor: str | None = None,
    threads: int | None = None,
    worker_timeout: float = 120,
    precision: str = "auto",
    batch_size: int | None = None,
    resize_on: str = "auto",
    checkpoint_seconds: float = 300,
    progress: bool = True,
    **options: Any,
) -> Summary:
    """Make a cache of a dataset, or bring one up to date. Only what no donor has goes through the VAE.

    The arguments are the flags of `latentcache encode`. `options` are those that the cache remembers, such as
    `vae` (a location or a module), `resolution`, `buckets`, `upscale`, `flip` and `text_embeddings`.
    """
    if tag is not None:
        layout.tag_file(tag)
    number("--checkpoint-seconds", checkpoint_seconds, 0, 1e9)
    whole_number("--batch-size", 1 if batch_size is None else batch_size, 1, 65_536)
    precision = str(precision).removeprefix("torch.")
    check_precision(precision)
    if resize_on not in ("auto", "cpu", "device"):
        raise UsageError(f"--resize-on cannot be {resize_on!r}. Choose from auto, cpu, device.")
    if "no_upscale" in options:
        options["upscale"] = not boolean("no_upscale", options.pop("no_upscale"))
    placement = ExecutorOptions.parse(executor, device, devices, threads, worker_timeout)
    flags = Flags(force, rehash, refit, strict, dry_run, tag)
    scan_only, progress = boolean("scan_only", scan_only), boolean("progress", progress)

    def drive(executors: Executors) -> Summary:
        locations, storage = as_list(source), open_storage(cache)
        generation, previous = _open_for_writing(storage)
        donors = [_open_donor(other) for other in ([reuse] if isinstance(reuse, Cache) else as_list(reuse or ()))]
        template = previous or next(filter(None, map(_newest, donors)), None)
        stored = template.snapshot.options if template else {}
        merged = merge_options(
            stored if previous or not model else {}, {"model": model, **options}, as_list(unset or ())
        )
        roster = Roster(locations, previous.snapshot if previous else None)
        job = Job(
            open_sources(locations, merged.source_options, roster.namings),
            merged,
            storage,
            generation,
            vae=options["vae"] if is_object(options.get("vae")) else merged.vae,
            text_encoder=options["text_encoder"] if is_object(options.get("text_encoder")) else merged.text_encoder,
            precision=precision,
            batch_size=batch_size,
            resize_on=resize_on,
            checkpoint_seconds=checkpoint_seconds,
            remote_sources=any(map(is_remote, roster.places)),
            progress=progress,
        )
        if scan_only:
            return Driver(job, executors.serving(job), previous, flags, roster).scan_only()
        identities = Identities(storage, template.snapshot if template else None, rehash)
        job, draft = _identify(job, identities, roster)
        job, text = _identify_text(job, identities, [previous, *map(_newest, donors)], placement)
        draft = replace(draft, lineage=previous.snapshot.lineage) if previous else draft
        _warn_of_left_folders(stored, roster.places, merged, options)
        _compare_recipes(job, previous, donors, flags)
        summary = Driver(job, executors.serving(job), previous, flags, roster).run(draft, text, donors, stored)
        if not dry_run:
            identities.save()
        return summary

    with interrupt_on_signals():
        return launch(placement, drive)


def _open_for_writing(storage: Storage) -> tuple[int, Cache | None]:
    if not storage.listable:
        raise UsageError(f"{storage.root} cannot be written to. Give a folder or an object store as the cache.")
    if not storage.remote and os.path.isfile(storage.root):
        raise LatentCacheError(f"{storage.root} is a file, not a cache. Choose a new or empty folder.")
    layout.require_cache_or_empty(storage)
    refuse_newer_format(storage)
    # The generation comes first: should a snapshot appear in between, this run is the one that loses.
    return current_generation(storage), _newest(storage)


def _newest(storage: Storage) -> Cache | None:
    return Cache(storage) if usable_numbers(storage) else None


def _open_donor(other: Location | Cache) -> Storage:
    storage = other.storage if isinstance(other, Cache) else open_storage(other)
    layout.require_cache(storage)
    refuse_newer_format(storage)
    if not storage.listable:
        raise UsageError(f"{storage.root} cannot be listed. Fetch it with `latentcache copy`, and reuse the copy.")
    return storage


def _identify(job: Job, identities: Identities, roster: Roster) -> tuple[Job, Snapshot]:
    """The job with its recipe, and what is known so far of the next snapshot."""
    options = job.options
    vae = identities.vae(options, job.vae)
    job = replace(job, recipe=as_spelled_in(identities.previous, latent_recipe(options, vae)))
    stored = options.to_json() | roster.to_json()
    return job, Snapshot(options.family.name, job.recipe, vae.normalisation, (), stored, vae.to_json())


def _identify_text(
    job: Job, identities: Identities, caches: list[Cache | None], placement: ExecutorOptions
) -> tuple[Job, TextIdentity | None]:
    if not job.options.text_embeddings:
        return job, None
    device = None if placement.kind == "ray" else next(iter(placement.devices), None)  # one that the driver has
    text = TextRecipe(
        job.options, job.text_encoder, [cache for cache in caches if cache is not None], identities, device
    )
    job = replace(job, text_recipe=text.identity.recipe, text_identity=text.given, embedding_bytes=text.embedding_bytes)
    return job, text.identity


def _warn_of_left_folders(stored: dict[str, Any], sources: list[str], options: Options, given: dict[str, Any]) -> None:
    before = stored["sources"] if isinstance(stored.get("sources"), list) else []
    moved = any(place not in sources for place in before) and any(place not in before for place in sources)
    for name in ("masks", "pairs"):
        folder = getattr(options, name)
        if folder not in (None, "alpha") and not given.get(name) and moved:
            log.warning(
                "The source has moved, but its %s are still read from %s. --%s changes that.", name, folder, name
            )


def _compare_recipes(job: Job, previous: Cache | None, donors: list[Storage], flags: Flags) -> None:
    if previous and (changed := differences(previous.snapshot.recipe, job.recipe)):
        need_force(flags, f"The recipe of {job.storage.root} differs in {changed}, so none of its latents can stay.")
    old_text = previous.snapshot.text if previous else None
    if old_text and job.text_recipe and differences(old_text.recipe, job.text_recipe):
        need_force(flags, f"The text encoders of {job.storage.root} differ, so none of its embeddings can stay.")
    for other in filter(None, map(_newest, donors)):
        if other.snapshot.recipe_id != job.recipe_id:
            changed = differences(other.snapshot.recipe, job.recipe) or "how it is spelled"
            log.warning("The recipe of %s differs in %s, so its latents cannot be reused.", other.storage.root, changed)
    if job.options.model == "builtin":
        log.info("The builtin model is for trying a dataset: its latents match no pretrained denoiser.")
