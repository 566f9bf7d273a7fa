"""Feature columns: which ones a run has, and the ids of their values."""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from latentcache.cache import Cache, Column
from latentcache.cache.column import (
    DEFAULT_TEXT,
    FEATURE,
    IMAGE_EMBEDS,
    LAST_IMAGE_EMBEDS,
    MAX_COLUMNS,
    TEXT,
    check_name,
)
from latentcache.errors import LatentCacheError, UsageError
from latentcache.executors.tasks import Job
from latentcache.hashing import ID, IdLookup
from latentcache.media.images import PREPROCESSING_VERSION
from latentcache.models.features import Feature, FeatureJob, VisionFiles, has_image_encoder
from latentcache.models.files import locations_of
from latentcache.models.identity import without_dequantised
from latentcache.options import MODULE, Options, absolute
from latentcache.pipeline.columns import ColumnRow, ExtraColumn
from latentcache.pipeline.recipe import Identities
from latentcache.pipeline.samples import Failure, SampleTable
from latentcache.pipeline.stored import Listed, StoredTensors
from latentcache.pipeline.variants import Slot

log = logging.getLogger(__name__)


class FeatureSpec(NamedTuple):
    """All that a worker needs to write one row of a feature, besides its tensors."""

    feature: str
    recipe_id: bytes
    row: ColumnRow


class FeatureColumn(ExtraColumn):
    """A slot for each variant. Rows are numbered like the table's samples."""

    def __init__(
        self, job: Job, table: SampleTable, feature: FeatureJob, listed: Listed, stored: StoredTensors, header: Column
    ) -> None:
        self.table, self.feature = table, feature
        super().__init__(job, listed, stored, _feature_ids(table, feature), table.samples["key"], header)

    @property
    def live(self) -> np.ndarray:
        return self.table.live

    def specs_to_compute(self, samples: np.ndarray, made: np.ndarray) -> list[FeatureSpec]:
        """Describe those of these samples that have a slot to make. They may be in any shards."""
        makes, name, recipe_id = made.any(axis=1), self.feature.name, self.feature.recipe_id
        rows = self.specs(samples[makes], made[makes]) if makes.any() else []
        return [FeatureSpec(name, recipe_id, row) for row in rows]

    def fail(self, failures: dict[int, Failure], rows: np.ndarray) -> None:
        """Leave the samples of these files without the values that are not stored. They keep their latents."""
        contents = self.table.catalogue.rows["content"]
        failed = IdLookup(contents[list(failures)])
        samples = np.flatnonzero(failed.find(contents[self.table.samples["item"]]) >= 0)
        self.do_without(samples, self.stored.lack(self.tensor_ids[samples]))
        reason = f"an image could not be used ({next(iter(failures.values())).reason})"
        self.feature = replace(self.feature, reason=reason, remedy="Run the same command again.")


def _feature_ids(table: SampleTable, feature: FeatureJob) -> np.ndarray:
    """Return, for each sample and variant, the hash of the recipe, the file's bytes, the placement and the variant.

    A clip's features are those of its first frame, or under one name of its last.
    """
    samples, variants = table.samples, table.variants
    ids = np.empty((len(samples), variants.count), ID)
    frames = samples["frames"] if feature.name == LAST_IMAGE_EMBEDS else 1
    for variant in range(variants.count):
        ids[:, variant] = variants.crop_ids(
            feature.recipe_id, table.catalogue.rows, samples, Slot(FEATURE, "content", FEATURE, variant), frames
        )
    return ids


def choose_features(
    given: object, previous: Cache | None, template: Cache | None, options: Options, identities: Identities
) -> tuple[FeatureJob, ...]:
    """Return the features that are given or that the cache remembers. A new cache takes those of its `template`."""
    models, pixels = _checked(given), {"preprocessing": PREPROCESSING_VERSION, "background": list(options.background)}
    _refuse_taken_names(models, previous)
    remembering = previous if previous is not None else template
    columns = remembering.snapshot.columns if remembering is not None else ()
    held = {column.name: column for column in columns if column.kind == FEATURE}
    if options.last_frame and IMAGE_EMBEDS in models:
        models = {LAST_IMAGE_EMBEDS: models[IMAGE_EMBEDS]} | models
    features = {
        name: _remembered(held[name], pixels | _frame_of(name), identities) for name in held.keys() - models.keys()
    }
    for name, model in models.items():
        features[name] = _given(name, model, pixels | _frame_of(name), identities)
        if previous is not None and name in held and held[name].recipe != features[name].recipe:
            log.info("The feature %r is not the one that the cache holds, so all its values are replaced.", name)
    return tuple(features[name] for name in {**held, **models})


def _frame_of(name: str) -> dict[str, str]:
    """Return what a feature's recipe says of the frame that it is made from. The first goes without saying."""
    return {"frame": "last"} if name == LAST_IMAGE_EMBEDS else {}


def with_image_encoder(given: object, options: Options) -> dict[str, str | Feature]:
    """Return the given features, with CLIP's if the models come from a pipeline whose denoiser reads them."""
    models = _checked(given)
    for location in locations_of(options.vae) + locations_of(options.text_encoder):
        with suppress(LatentCacheError):  # whoever needs these files says what is wrong with them
            if location != MODULE and has_image_encoder(location):
                return {IMAGE_EMBEDS: location} | models
    if IMAGE_EMBEDS not in models and options.model == "wan21":
        log.info(f"Wan 2.1's image-to-video models, unlike 2.2's, also need --features {IMAGE_EMBEDS}=THEIR_PIPELINE.")
    return models


def _checked(given: object) -> dict[str, str | Feature]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise UsageError(
            f'features maps names to models, as in {{"dino": "facebook/dinov2-small"}}, not {given!r:.80}.'
        )
    for name, model in given.items():
        check_name(name, "column")
        if not isinstance(model, str | os.PathLike | Feature):
            raise UsageError(
                f"The feature {name!r} is a {type(model).__name__}. Give a model's folder or repository, "
                "or lc.Feature(function, version)."
            )
    return {name: model if isinstance(model, Feature) else absolute(model) for name, model in given.items()}


def _refuse_taken_names(models: Mapping[str, object], previous: Cache | None) -> None:
    """Refuse a name that is in use, since `drop` knows columns and fields by their names alone."""
    if not models:
        return
    columns = previous.snapshot.columns if previous is not None else ()
    taken = {DEFAULT_TEXT: "the embeddings of --text-embeddings"}
    taken |= {column.name: "text embeddings" for column in columns if column.kind == TEXT}
    taken |= dict.fromkeys(previous.fields.added if previous is not None else (), "a field")
    if clashes := sorted(models.keys() & taken.keys()):
        raise UsageError(f"{clashes[0]!r} names {taken[clashes[0]]}. Give the feature another name.")
    if len(columns) + len(models.keys() - {column.name for column in columns}) > MAX_COLUMNS:
        raise UsageError(f"A cache holds at most {MAX_COLUMNS} columns. Give fewer features, or `drop` some.")


def _given(name: str, model: str | Feature, pixels: dict[str, Any], identities: Identities) -> FeatureJob:
    if isinstance(model, Feature):
        return FeatureJob(name, {"function": name, "version": str(model.version), **pixels}, model)
    files = VisionFiles.find(model)
    identity = identities.recall(["feature"], files.fingerprint(), files.identify)
    files.warn_if_statistics_are_assumed()
    return FeatureJob(name, identity | pixels, model, {"location": model})


def _remembered(column: Column, pixels: dict[str, Any], identities: Identities) -> FeatureJob:
    """Continue a stored feature, unless it was wrong. New values come only from the files that made the others."""
    name, recipe, location = column.name, column.recipe | pixels, column.options.get("location")
    remedy = f"Run encode again with --features {name}=MODEL."
    if "function" in recipe:
        reason = "its function was not given"
        remedy = f"Run encode again with features={{{name!r}: lc.Feature(function, {recipe.get('version')!r})}}."
    elif location is None:
        reason = "the cache does not say where its model is"
    else:
        try:
            files = VisionFiles.find(location)
            found = identities.recall(["feature"], files.fingerprint(), files.identify) | pixels
            if found != recipe == without_dequantised(found):
                log.warning(f"The feature {name!r} is made again: version 0.1 read some quantised weights wrongly.")
            if recipe in (found, without_dequantised(found)):
                return FeatureJob(name, found, location, dict(column.options))
            reason = f"the files of {location} have changed"
        except LatentCacheError as error:
            reason = f"its model is unavailable ({str(error).rstrip('.')})"
    return FeatureJob(name, recipe, None, dict(column.options), reason, remedy)
