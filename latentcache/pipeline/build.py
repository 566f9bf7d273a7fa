"""Steps 2 to 4 as a loop, for any column: plan, run the tasks, and plan again from what is in storage.

A dead worker, a damaged donor and an interrupted run all leave the same thing: tensors that no donor has.
So all three are mended by the next turn of the loop.
"""

import time
from collections.abc import Container, Iterator, Sequence
from functools import reduce
from itertools import chain
from typing import Generic

import numpy as np

from latentcache.cache.writing import require_generation
from latentcache.errors import LatentCacheError
from latentcache.executors import Executors
from latentcache.hashing import NO_ID, IdLookup
from latentcache.pipeline.plan.columns import C, Kept, Plan, TensorColumn
from latentcache.pipeline.samples import Failure
from latentcache.pipeline.worker import ModelPass, Outcome
from latentcache.pipeline.write.pack import CheckTask, PackTask
from latentcache.progress import progress_bar

_FRUITLESS_TURNS = 3
_MOST_TURNS = 40
_SHARDS_WORTH_WORKERS, _BYTES_WORTH_WORKERS = 64, 1 << 30


class Build(Generic[C]):
    """Brings one column's shards to what is called for. It publishes nothing.

    `riders` have the same rows, and their tensors are made in the same pass. Each is packed by a later build.
    """

    def __init__(
        self, column: C, maker: ModelPass | None, executors: Executors, riders: Sequence[TensorColumn] = ()
    ) -> None:
        self._column, self._maker, self._executors, self._riders = column, maker, executors, riders
        self._job, self._donors = column.job, column.donors
        self._packed: set[str] = set()
        self._columns: list[TensorColumn] = [column, *riders]
        self._made = {each: np.zeros(each.tensor_ids.shape, bool) for each in self._columns}
        self._failed = 0
        self.outcome = Outcome()  # of all workers together; its seconds are one worker's
        self.making_seconds = 0.0
        self.plan = self._plan()

    def made(self, column: TensorColumn) -> tuple[np.ndarray, np.ndarray]:
        """The rows of this column or of a rider that have had a tensor made and are still live; and which slots."""
        made = self._made.get(column, np.zeros(column.tensor_ids.shape, bool))
        makers = np.flatnonzero(made.any(axis=1) & self._column.live)
        return makers, made[makers]

    def complete(self) -> list[Kept]:
        """The column's shards in the next snapshot."""
        for _ in self._turns():
            self._donors.restore_indexes()
            plans = [plan for plan in [self.plan, *self.riders_plans()] if len(plan.makers)]
            if not plans:
                kept, built = self.plan.pack()
                checks = self._checks(kept)
                if not built and not checks:
                    return kept
                self._packed = {shard.donor.shard.tar for shard in kept} | self._pack(checks, built)
            elif self._maker and self._maker.is_available():
                self._make(self._maker, plans)
            else:
                loose = self.plan.loose
                self._column.do_without(loose, self._donors.lack(self._column.tensor_ids[loose]))
            self.plan = self._plan()
        raise LatentCacheError(
            f"The workers' shards do not appear in {self._job.storage.root}. "
            "Check that all machines share that storage, and that workers are not being killed."
        )

    def riders_plans(self) -> list[Plan]:
        live, plans = np.flatnonzero(self._column.live), []
        for rider in self._riders:
            rider.donors.refresh()
            plan = Plan(rider, [], live)
            plans.append(Plan(rider, [], live) if len(plan.makers) and rider.donors.recover() else plan)
        return plans

    def retire(self, spare: Container[str] = ()) -> None:
        """After publishing, delete this generation's pieces whose every tensor is now in a listed shard."""
        published = self.plan.kept
        listed = {shard.donor.shard.tar for shard in published}
        current = filter(self._column.is_current, self._donors.all)
        pieces = [donor for donor in current if donor.shard.tar not in listed and donor.shard.tar not in spare]
        if not pieces:
            return
        samples = np.concatenate([shard.samples for shard in published])
        stored = IdLookup(np.append(self._column.tensor_ids[samples], NO_ID))
        for piece in pieces:
            if (stored.find(piece.rows["tensor_ids"]) >= 0).all():
                self._job.storage.delete(piece.shard.index)
                self._job.storage.delete(piece.shard.tar)

    def _plan(self) -> Plan[C]:
        self._donors.refresh()
        kept, loose = self._column.keep(self._packed)
        if len(loose) and self._donors.recover():
            kept, loose = self._column.keep(self._packed)
        return Plan(self._column, kept, loose)

    def _turns(self) -> Iterator[None]:
        """Go on while turns bring something new, and while no other writer has published."""
        fruitless, before = 0, None
        for _ in range(_MOST_TURNS):
            self._executors.check_stop()
            require_generation(self._job.storage, self._job.generation)
            yield
            donors = [donor for column in self._columns for donor in column.donors.all]
            after = len(donors), sum(donor.whole for donor in donors), self._failed
            fruitless = fruitless + 1 if after == before else 0
            if fruitless > _FRUITLESS_TURNS:
                return
            before = after

    def _make(self, maker: ModelPass, plans: list[Plan]) -> None:
        count = len(reduce(np.union1d, [plan.makers for plan in plans]))
        executor = self._executors.for_models(images=count if maker.reads_images else 0)
        for plan in plans:
            self._made[plan.column][plan.makers] |= plan.made
        failures, started = dict[int, Failure](), time.perf_counter()
        unit = "samples" if maker.reads_images and self._job.options.videos else maker.unit
        with progress_bar(maker.title, count, unit, self._job.run.progress) as bar:
            for outcome in executor.map_and_release(maker.tasks(plans, executor.size), bar.update):
                if outcome.done:  # what a dead worker had reported is done twice
                    bar.update(min(outcome.done, count - bar.n))
                failures |= outcome.failures
                for plan in plans:
                    plan.donors.trusted.update(outcome.written)
                self.outcome.include(outcome, executor.size)
        self.making_seconds += time.perf_counter() - started
        if failures:
            for plan in plans:
                plan.column.fail(failures, plan.makers)
            self._failed += len(failures)

    def _checks(self, kept: list[Kept]) -> list[CheckTask]:
        trusted = self._donors.trusted | self._column.listed.tars
        unchecked = {shard.donor for shard in kept if shard.donor.shard.tar not in trusted}
        numbered = enumerate(self._donors.all)
        return [CheckTask(number, donor.storage, donor.shard) for number, donor in numbered if donor in unchecked]

    def _pack(self, checks: list[CheckTask], built: list[np.ndarray]) -> set[str]:
        """The tars that were written, or read and found sound."""
        count = len(checks) + len(built)
        is_large = count > _SHARDS_WORTH_WORKERS or sum(map(self._column.size, built)) > _BYTES_WORTH_WORKERS
        damaged, sound = [], set()
        with progress_bar("Packing", count, "shards", self._job.run.progress) as bar:
            for packed in self._executors.for_files(is_large).map(chain(checks, map(self._pack_task, built))):
                bar.update()
                sound.update(packed.sound)
                damaged += packed.damaged
        self._donors.reject(damaged)
        self._donors.trusted |= sound
        return sound

    def _pack_task(self, samples: np.ndarray) -> PackTask:
        column = self._column
        return PackTask(column.target(samples), column.specs(samples), self._donors.parts(column.stored_ids(samples)))
