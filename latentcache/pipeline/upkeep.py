"""An update's features and text columns, kept in step with its latents."""

import numpy as np

from latentcache.cache import Column
from latentcache.cache.column import CAPTION, FEATURE
from latentcache.cache.fields.store import Fields
from latentcache.executors.job import Job
from latentcache.pipeline.accompanying import Companions
from latentcache.pipeline.build import Build
from latentcache.pipeline.embedding import FieldTexts, embed
from latentcache.pipeline.gaps import column_gaps, embedding_gaps, textless_gaps
from latentcache.pipeline.plan.columns import Plan
from latentcache.pipeline.plan.features import FeatureColumn
from latentcache.pipeline.plan.latents import LatentColumn
from latentcache.pipeline.plan.samples import SampleTable
from latentcache.pipeline.plan.text import SourceTexts
from latentcache.pipeline.summary import Summary
from latentcache.pipeline.text_columns import TextColumns
from latentcache.pipeline.write.feed import FROM_PIXELS


class Upkeep:
    def __init__(
        self, job: Job, table: SampleTable, companions: Companions, texts: TextColumns, summary: Summary
    ) -> None:
        self._table, self.companions, self._texts, self._summary = table, companions, texts, summary
        headers = [Column(each.name, FEATURE, each.recipe, options=each.options) for each in job.features]
        self._features = [
            FeatureColumn(job, table, feature, companions.listed, companions.donors(header), header)
            for feature, header in zip(job.features, headers, strict=True)
        ]
        self.riders = [column for column in self._features if column.feature.model is not None]

    def count(self, latents: Build[LatentColumn]) -> None:
        """What a real run would make. Other fields than the caption are known only once the shards are."""
        for rider, plan in zip(self.riders, latents.riders_plans(), strict=True):
            self._summary.features_encoded[rider.header.name] = len(plan.makers)
        headers = {header.recipe_id: header for header in self._texts.headers if header.of == CAPTION}
        for header in headers.values():
            kept, built = latents.plan.pack()
            shards = [shard.samples for shard in kept] + built
            texts = SourceTexts(header, self._table, shards)
            column = self.companions.text_column(texts, self._table.samples["key"], shards)
            column.donors.refresh()
            plan = Plan(column, *column.keep(()))
            self._summary.captions_encoded += column.count_made(plan.makers, plan.made)

    def complete(
        self, latents: Build[LatentColumn], shards: list[np.ndarray], fields: Fields
    ) -> dict[Column, np.ndarray]:
        """Every column of the next snapshot, given the samples of its shards and its fields."""
        for column in self._features:
            self._complete_feature(column, latents, shards, fields)
        for header in self._texts.headers:
            self._complete_text(header, shards, fields)
        return self.companions.tables

    def _complete_feature(
        self, column: FeatureColumn, latents: Build[LatentColumn], shards: list[np.ndarray], fields: Fields
    ) -> None:
        summary = self._summary
        column.cut(shards)
        build = self.companions.complete(column, None if column.feature.model is None else FROM_PIXELS)
        made = np.union1d(latents.made(column)[0], build.made(column)[0])
        summary.features_encoded[column.header.name] = len(made)
        summary.gaps += column_gaps(column, fields, column.feature.reason, column.feature.remedy)

    def _complete_text(self, header: Column, shards: list[np.ndarray], fields: Fields) -> None:
        table, summary = self._table, self._summary
        texts = SourceTexts(header, table, shards) if header.of == CAPTION else FieldTexts(header, fields)
        column = self.companions.text_column(texts, table.samples["key"], shards)
        embed(self.companions, column, self._texts.maker(header), summary)
        if column.lacks.any():
            summary.gaps += embedding_gaps(column, fields, self._texts.why_not_at_hand(header), needs_encoder=True)
        summary.gaps += textless_gaps(column, fields)
