"""Steps 3 and 4 as a loop: plan, run the tasks, and plan again from what is in storage.

A dead worker, a damaged donor and an interrupted run all leave the same thing: tensors that no donor has.
So all three are mended by the next turn of the loop.
"""

import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain

import numpy as np

from latentcache.cache import Cache, Shard
from latentcache.cache.layout import TEXT_FOLDER
from latentcache.cache.snapshot import require_generation
from latentcache.errors import LatentCacheError
from latentcache.executors import Executors
from latentcache.executors.job import Job
from latentcache.executors.tasks import Task
from latentcache.hashing import NO_ID, IdLookup
from latentcache.pipeline.plan.donors import Donor, Donors
from latentcache.pipeline.plan.samples import Failure, SampleTable
from latentcache.pipeline.plan.shards import Kept, Plan, is_current
from latentcache.pipeline.summary import Summary
from latentcache.pipeline.write.feed import encode_tasks
from latentcache.pipeline.write.pack import CheckTask, PackTask
from latentcache.pipeline.write.text import EMPTY_CAPTION, TextPlan
from latentcache.progress import progress_bar
from latentcache.storage import Storage

_FRUITLESS_TURNS = 3
_MOST_TURNS = 40
_SHARDS_WORTH_WORKERS, _BYTES_WORTH_WORKERS = 64, 1 << 30


class Build:
    """Brings the cache's shards to what is wanted. It publishes nothing."""

    def __init__(
        self,
        job: Job,
        wanted: SampleTable,
        reuse: list[Storage],
        previous: Cache | None,
        executors: Executors,
        summary: Summary,
    ) -> None:
        latents, self._companions = _still_good(previous, job)
        self._job, self._wanted = job, wanted
        self._listed = {shard.tar for shard in previous.listed()} if previous else set()
        self._executors, self._summary = executors, summary
        self._latents = Donors([job.storage, *reuse], "shards", job.recipe_id, latents)
        self._texts = Donors([job.storage, *reuse], TEXT_FOLDER, job.text_recipe_id, set(self._companions.values()))
        self._trusted = set(self._listed)  # listed, written by this run, or read and found sound
        self._packed: set[str] = set()
        self._through_vae = np.zeros(len(wanted.samples), bool)
        self._text_ids = wanted.tensor_ids[:0]
        self.plan = self._plan()

    def latents(self) -> list[Kept]:
        """The shards of the next snapshot."""
        for _ in self._turns(self._latents):
            self._latents.restore_indexes()
            if len(self.plan.makers):
                self._encode()
            else:
                kept, built = self.plan.pack()
                checks = self._checks(self._latents, [k.donor for k in kept])
                if not built and not checks:
                    self._summary.encoded = int((self._through_vae & self._wanted.live).sum())
                    return kept
                tasks = chain(checks, map(self._pack_task, built))
                written = self._copy(self._latents, tasks, len(checks) + len(built), sum(map(self.plan.size, built)))
                self._packed = {k.donor.shard.tar for k in kept} | written
            self.plan = self._plan()
        raise AssertionError

    def text_plan(self, shards: list[np.ndarray]) -> TextPlan:
        plan = partial(TextPlan, self._job, self._wanted, [*shards, EMPTY_CAPTION], self._texts, self._listed)
        self._texts.refresh()
        first = plan()
        return plan() if not all(first.companions) and self._texts.recover() else first

    def companions(self, kept: list[Kept]) -> list[Shard]:
        """The companion of each shard, and then the empty caption's."""
        for _ in self._turns(self._texts):
            plan = self.text_plan([k.samples for k in kept])
            self._texts.restore_indexes()
            found = [donor for donor in plan.companions if donor]
            checks, lacking = self._checks(self._texts, found), len(plan.companions) - len(found)
            if len(plan.makers):
                self._embed(plan)
            elif lacking or checks:
                self._copy(self._texts, chain(checks, plan.pack_tasks()), len(checks) + lacking)
            else:
                self._text_ids = plan.text_ids
                return [donor.shard for donor in found]
        raise AssertionError

    def retire(self, listed: set[str]) -> None:
        """After publishing, delete this generation's pieces whose every tensor is now in a listed shard."""
        for donors, stored in (
            (self._latents, self._wanted.tensor_ids[self._wanted.live]),
            (self._texts, self._text_ids),
        ):
            pieces = [
                d for d in donors.all if d.own and is_current(d, self._job.generation) and d.shard.tar not in listed
            ]
            if not pieces:
                continue
            lookup = IdLookup(np.append(stored, NO_ID))
            for piece in pieces:
                if (lookup.find(piece.rows["tensor_ids"]) >= 0).all():
                    self._job.storage.delete(piece.shard.index)
                    self._job.storage.delete(piece.shard.tar)

    def _plan(self) -> Plan:
        plan = partial(Plan, self._job, self._wanted, self._latents, self._listed, self._packed, self._companions)
        self._latents.refresh()
        first = plan()
        return plan() if len(first.loose) and self._latents.recover() else first

    def _turns(self, donors: Donors) -> Iterator[None]:
        """Go on while turns bring something new, and while no other writer has published."""
        fruitless, state = 0, None
        for _ in range(_MOST_TURNS):
            self._executors.check_stop()
            require_generation(self._job.storage, self._job.generation)
            yield
            previous, state = state, (len(donors.all), sum(d.whole for d in donors.all), len(self._wanted.skips))
            fruitless = fruitless + 1 if state == previous else 0
            if fruitless > _FRUITLESS_TURNS:
                break
        raise LatentCacheError(
            f"The workers' shards do not appear in {self._job.storage.root}. "
            "Check that all machines share that storage, and that workers are not being killed."
        )

    def _encode(self) -> None:
        summary, plan, executor = self._summary, self.plan, self._executors.for_models(len(self.plan.makers))
        self._through_vae[plan.through_vae] = True
        failures, started = dict[int, Failure](), time.perf_counter()
        with progress_bar("Encoding", len(plan.makers), "images", self._job.progress) as bar:
            for outcome in executor.map_and_release(encode_tasks(plan, executor.size), bar.update):
                bar.update(min(outcome.done, len(plan.makers) - bar.n) if outcome.done else 0)
                failures |= outcome.failures
                self._trusted.update(outcome.written)
                summary.encoder |= outcome.encoder
                summary.races |= outcome.races
                for stage, seconds in outcome.seconds.items():
                    summary.stage_seconds[stage] = summary.stage_seconds.get(stage, 0) + seconds / executor.size
        summary.encode_seconds += time.perf_counter() - started
        self._wanted.fail(failures)
        self._wanted.fail_again(self._wanted.skips if failures else ())  # the duplicates of a file that kills workers

    def _embed(self, plan: TextPlan) -> None:
        with progress_bar("Embedding", len(plan.makers), "captions", self._job.progress) as bar:
            for result in self._executors.for_models().map_and_release(plan.embed_tasks()):
                bar.update(result.done)
                self._trusted.update(result.written)
                self._summary.captions_truncated += result.truncated
        self._summary.captions_encoded += int((plan.makers >= 0).sum())

    def _pack_task(self, samples: np.ndarray) -> PackTask:
        parts = self._latents.parts(self._latents.find(self._wanted.tensor_ids[samples].ravel()))
        return PackTask(parts, self._wanted.orders(samples), self._wanted.variants)

    def _checks(self, donors: Donors, chosen: list[Donor]) -> list[Task]:
        unchecked = {id(donor) for donor in chosen if donor.shard.tar not in self._trusted}
        return [CheckTask(n, d.storage, d.shard) for n, d in enumerate(donors.all) if id(d) in unchecked]

    def _copy(self, donors: Donors, tasks: Iterable[Task], count: int, size: int = 0) -> set[str]:
        damaged, written = [], set()
        large = count > _SHARDS_WORTH_WORKERS or size > _BYTES_WORTH_WORKERS
        with progress_bar("Packing", count, "shards", self._job.progress) as bar:
            for packed in self._executors.for_files(large).map(tasks):
                bar.update()
                written.update(packed.written)
                damaged += packed.damaged
        donors.reject(damaged)
        self._trusted |= written
        return written


def _still_good(previous: Cache | None, job: Job) -> tuple[set[Shard], dict[str, Shard]]:
    """A snapshot's shards if they have this run's recipe; and likewise its companions, by their shards' tars.

    The empty caption's has no shard, and comes under "".
    """
    if previous is None:
        return set(), {}
    snapshot, positions = previous.snapshot, range(len(previous.shards))
    shards = [previous.shard(position) for position in positions]
    companions = {}
    if snapshot.text and snapshot.text.recipe == job.text_recipe:
        pairs = zip(shards, map(previous.companion, positions), strict=True)
        companions = {shard.tar: companion for shard, companion in pairs if companion} | {"": snapshot.text.empty}
    return set(shards) if snapshot.recipe_id == job.recipe_id else set(), companions
