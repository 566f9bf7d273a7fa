"""`encode`: from a call's arguments to a job for the driver."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec

from latentcache.cache import Cache, Snapshot, layout
from latentcache.cache.stand_ins import revealed
from latentcache.cache.stored_options import StoredOptions
from latentcache.cache.writing import Commit, newest, refuse_newer_format
from latentcache.checks import as_builtin
from latentcache.declarations import OPTIONS, REMEMBERED, RunOptions
from latentcache.errors import UsageError
from latentcache.executors import ExecutorOptions, Executors, launch
from latentcache.executors.tasks import Job
from latentcache.hashing import digest_json
from latentcache.models.vae_encoder import check_precision
from latentcache.options import MODULE, Options, is_object
from latentcache.pipeline.column_writer import wanted_columns
from latentcache.pipeline.driver import Driver, scan_only
from latentcache.pipeline.features import choose_features, with_image_encoder
from latentcache.pipeline.guards import require_appendable
from latentcache.pipeline.recipe import Identities, as_spelled_in, differences, latent_recipe, with_logvar
from latentcache.pipeline.resolve import resolve_options
from latentcache.pipeline.source_list import SourceList, StartAgainError
from latentcache.pipeline.summary import Summary
from latentcache.pipeline.text_encoders import TextColumns, apply_text_options
from latentcache.signals import interrupt_on_signals
from latentcache.sources import Source
from latentcache.storage import Location, Storage, is_remote, open_storage

if TYPE_CHECKING:
    from torch import device as Device
    from torch import dtype as Dtype
    from torch.nn import Module
else:
    Device = Dtype = Module = object  # a run with nothing to do imports no torch

log = logging.getLogger(__name__)

_RESTARTS = 20

Keywords = ParamSpec("Keywords")


def _calls_encode(signature: Callable[Keywords, Summary]) -> Callable[Keywords, Summary]:
    """Return a function with this signature, for editors and type checkers, whose calls go to `_encode`.

    So no keyword is passed on by hand, and an unknown one is a UsageError like any other wrong call.
    """

    @wraps(signature)
    def call(*arguments: Any, **keywords: Any) -> Summary:
        return _encode(*arguments, **keywords)

    described = (f"        {name}: {option.description}\n" for name, option in OPTIONS.items())
    call.__doc__ = f"{signature.__doc__}\n    Keywords:\n{''.join(described)}"
    return call


@_calls_encode
def encode(  # type: ignore[empty-body]
    source: Location | Source | Sequence[Location | Source],
    cache: Location,
    model: str | None = None,
    *,
    # Model
    checkpoint: Location | None = None,
    vae: Location | Module | None = None,
    text_embeddings: bool | None = None,
    text_encoder: Location | Sequence[Location] | object | None = None,
    max_tokens: int | None = None,
    # Buckets
    resolution: int | Sequence[int] | None = None,
    reference_resolution: int | None = None,
    step: int | None = None,
    max_aspect: float | None = None,
    max_crop: float | None = None,
    upscale: bool | None = None,
    buckets: str | Sequence[Sequence[int]] | None = None,
    max_buckets: int | None = None,
    min_bucket_size: int | None = None,
    min_side: int | None = None,
    max_side: int | None = None,
    # Video
    frames: int | Sequence[int] | None = None,
    fps: float | None = None,
    clips: str | None = None,
    image_condition: bool | None = None,
    last_frame: bool | None = None,
    # Source
    background: str | Sequence[int] | None = None,
    max_pixels: int | None = None,
    where: str | None = None,
    caption_column: str | None = None,
    caption_ext: str | None = None,
    default_caption: str | None = None,
    image_column: str | None = None,
    masks: Location | None = None,
    pairs: Location | None = None,
    references: Location | Sequence[Location] | None = None,
    text_encoding: str | None = None,
    labels: str | None = None,
    folder_repeats: bool | None = None,
    splits: bool | None = None,
    decimal_mark: str | None = None,
    # Stored
    flip: bool | None = None,
    crops: int | None = None,
    logvar: bool | None = None,
    dtype: str | Dtype | None = None,
    validation: float | None = None,
    shard_megabytes: float | None = None,
    features: Mapping[str, object] | None = None,
    text_storage: str | None = None,
    shuffles: int | None = None,
    keep_tags: int | None = None,
    # Updating
    append: bool = False,
    publish_every: float | None = None,
    reuse: Location | Cache | Sequence[Location | Cache] = (),
    tag: str | None = None,
    unset: str | Sequence[str] = (),
    allow: str | Sequence[str] = (),
    force: bool = False,
    rehash: bool = False,
    refit: bool = False,
    dry_run: bool = False,
    # Running
    strict: bool = False,
    scan_only: bool = False,
    device: str | int | Device | None = None,
    devices: str | Sequence[str | int | Device] | None = None,
    executor: str | None = None,
    threads: int | None = None,
    worker_timeout: float = 120,
    encoder: str = "auto",
    precision: str | Dtype = "auto",
    batch_size: int | None = None,
    resize_on: str = "auto",
    checkpoint_seconds: float = 300,
    progress: bool = True,
) -> Summary:
    """Make a cache of a dataset, or bring one up to date. Only what is not stored yet goes through the VAE.

    Each keyword is a flag of `latentcache encode`. The cache remembers those from `model` to `shard_megabytes`: None
    means the remembered value, or else the default. `vae` may be a loaded module, and `text_encoder` a loaded pipeline.
    """


def _encode(
    source: Location | Source | Sequence[Location | Source], cache: Location, model: str | None = None, **keywords: Any
) -> Summary:
    given, run = _sort_keywords({"model": model, **keywords})
    hardware = ExecutorOptions.parse(run.executor, run.device, run.devices, run.threads, run.worker_timeout)

    def drive(executors: Executors) -> Summary:
        with Commit.open(open_storage(cache), leased=not run.dry_run) as commit:
            return _drive(_as_list(source), commit, given, run, hardware, executors)

    with interrupt_on_signals():
        for _ in range(0 if hardware.kind == "torchrun" else _RESTARTS):  # whose ranks serve one job
            try:
                return launch(hardware, drive)
            except StartAgainError as error:
                log.warning("%s. This run starts again, and reuses its work.", error.cause)
        return launch(hardware, drive)


def _sort_keywords(keywords: dict[str, Any]) -> tuple[dict[str, Any], RunOptions]:
    """Return the given options that a cache remembers, and those for this run alone."""
    unknown = keywords.keys() - OPTIONS.keys()
    if unknown:
        name = min(unknown)
        similar = get_close_matches(name, OPTIONS, n=1)
        remedy = f"Did you mean {similar[0]!r}?" if similar else "help(latentcache.encode) lists them."
        raise UsageError(f"encode has no option {name!r}. {remedy}")
    if "precision" in keywords:
        keywords["precision"] = str(as_builtin(keywords["precision"])).removeprefix("torch.")
    run = RunOptions(**{name: value for name, value in keywords.items() if name not in REMEMBERED})
    check_precision(run.precision)
    _ = run.consent  # refuses an unknown guard
    if run.tag is not None:
        layout.tag_file(run.tag)  # refuses a bad name before the work, not after it
    return {name: value for name, value in keywords.items() if name in REMEMBERED and value is not None}, run


def _drive(
    locations: list[Location | Source],
    commit: Commit,
    given: dict[str, Any],
    run: RunOptions,
    hardware: ExecutorOptions,
    executors: Executors,
) -> Summary:
    """Resolve the options, open the sources and identify the models; then hand that job to a `Driver`."""
    storage = commit.storage
    given_caches = [run.reuse] if isinstance(run.reuse, Cache) else _as_list(run.reuse or ())  # an empty Cache is false
    reused = [_open_reused(other) for other in given_caches]
    # A new cache takes the removals of the first cache that it reuses, and its options unless it is given a model.
    template = commit.base or next(_newest_of(reused), None)
    if template:
        template = revealed(template, MODULE)  # a copy stores stand-ins for local paths
    if commit.base:
        commit.base = template
    previous = commit.base
    stored = template.snapshot.options if template else StoredOptions()
    remembered = stored if previous or "model" not in given else None
    identities = Identities(storage, template.snapshot if template else None, run.rehash)

    def vae_of(options: Options) -> Any:
        return given["vae"] if is_object(given.get("vae")) else options.vae

    find_form = None if run.scan_only else lambda options: identities.latent_form(options, vae_of(options))
    options = resolve_options(locations, given, remembered, _as_list(run.unset or ()), find_form)
    sources = SourceList(locations, previous, options.source_options, run.append)
    sources.refuse_unnamed_hosts(options, given)
    job = Job(
        sources.open(),
        options,
        storage,
        commit.generation,
        vae=vae_of(options),
        shard_count=len(previous.shards) if previous and run.append else 0,
        removed_list=template.snapshot.removed if template else None,
        removed_in=template.storage if template else None,
        remote_sources=any(map(is_remote, sources.locations)),
        # A job is pickled for workers. These may be open caches, iterators, or objects whose loading imports torch.
        run=replace(run, features=None, reuse=(), unset=(), device=None, devices=None),
    )
    if run.scan_only:
        return scan_only(job, executors.serving(job), commit, sources)

    undone = _what_encode_undoes(previous.snapshot) if previous and not run.append else None
    if undone:
        job.run.consent.require("unmerge", undone)
    job, next_snapshot = _identify(job, identities)
    is_conditioned = given.get("image_condition") or given.get("last_frame")
    models = with_image_encoder(run.features, options) if is_conditioned else run.features
    names_model = "model" in given or "checkpoint" in given
    features = choose_features(models, previous, None if names_model else template, options, identities)
    texts = TextColumns(previous, list(_newest_of(reused)), identities, hardware.driver_device)
    apply_text_options(texts, job, given)
    job = texts.add_to(replace(job, features=features))
    if previous:
        next_snapshot = replace(next_snapshot, lineage=previous.snapshot.lineage)
    elif template and remembered:
        next_snapshot = next_snapshot.normalised_like(template.snapshot)
    sources.check_moved_folders(stored.sources, options, given)
    if previous and run.append:
        require_appendable(previous, job, wanted_columns(job, texts))
    _compare_recipes(job, previous, reused)
    if previous and previous.snapshot.has_set_normalisation and not next_snapshot.has_vae_of(previous.snapshot):
        log.warning("The mean and deviation that `latentcache normalise` set were for another model, and do not stay.")
    if job.removed_list and not previous:
        log.warning("What `remove` took out of the reused cache stays out of this one, until `remove --undo`.")
    commit.reuse_fields(_newest_of(reused))
    commit.progress = run.progress
    summary = Driver(job, executors.serving(job), commit, sources, next_snapshot, texts, reused, stored).run()
    if not run.dry_run:
        identities.save()
    return summary


def _as_list(one_or_many: Any) -> list[Any]:
    return [one_or_many] if isinstance(one_or_many, str | os.PathLike | Source) else list(one_or_many)


def _open_reused(other: Location | Cache) -> Storage:
    storage = other.storage if isinstance(other, Cache) else open_storage(other)
    layout.require_cache(storage)
    refuse_newer_format(storage)
    if not storage.listable:
        raise UsageError(f"{storage.root} cannot be listed. Fetch it with `latentcache copy`, and reuse the copy.")
    return storage


def _newest_of(reused: list[Storage]) -> Iterator[Cache]:
    """Open the newest snapshot of each cache that has samples."""
    return filter(None, map(newest, reused))


def _what_encode_undoes(snapshot: Snapshot) -> str | None:
    """Say why an `encode` of a merged cache's sources would not give its samples again."""
    record, causes = snapshot.options.merged, []
    if record is None:
        return None
    if record["filtered"]:
        causes.append("bring back the samples that its --where left out")
    if unlike := ", ".join(record["unlike"]):
        causes.append(f"give all sources one set of options, though their caches differed in {unlike}")
    if not causes:
        return None
    return f"A merge made this cache, and encode would {', and '.join(causes)}. Update its inputs and merge again."


def _identify(job: Job, identities: Identities) -> tuple[Job, Snapshot]:
    """Return the job with its recipe, and what is known so far of the next snapshot."""
    options, vae = job.options, identities.vae(job.options, job.vae)
    identities.check_clips(options, job.vae)
    job = replace(job, recipe=as_spelled_in(identities.previous, latent_recipe(options, vae)))
    snapshot = Snapshot(options.family.name, job.recipe, vae.normalisation, (), vae=vae.to_json())
    return job, replace(snapshot, frame_factor=options.frame_factor)


def _compare_recipes(job: Job, previous: Cache | None, reused: list[Storage]) -> None:
    compatible = {job.recipe_id, *map(digest_json, with_logvar(job.recipe))}
    if previous and previous.snapshot.recipe_id not in compatible:
        changed = differences(previous.snapshot.recipe, job.recipe)
        job.run.consent.require(
            "recipe", f"The recipe of {job.storage.root} differs in {changed}, so none of its latents can stay."
        )
    for other in _newest_of(reused):
        if other.snapshot.recipe_id not in compatible:
            changed = differences(other.snapshot.recipe, job.recipe) or "how it is spelled"
            log.warning("The recipe of %s differs in %s, so its latents cannot be reused.", other.storage.root, changed)
    if job.options.model == "builtin":
        log.info("The builtin model is for trying a dataset: its latents match no pretrained denoiser.")
