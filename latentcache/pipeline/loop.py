"""The one loop that writes shards: plan from what is in storage, run the tasks, and plan again.

A dead worker, a damaged shard and an interrupted run all leave the same thing: wanted rows that are not stored. So the
next turn mends all three, and no command has recovery code of its own.

Rows are wanted in two ways. `Build`, here, knows them by the ids of their tensors, and can run a model for those that
are missing. `row_writer.py` takes them from caches, by their positions.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Sequence
from functools import reduce
from itertools import chain
from typing import Generic, NamedTuple

import numpy as np

from latentcache.errors import LatentCacheError
from latentcache.executors import Executors
from latentcache.executors.tasks import Job, Task
from latentcache.hashing import NO_ID, IdLookup
from latentcache.pipeline.plan import C, Kept, Plan, TensorColumn
from latentcache.pipeline.rewrite import CheckTask, JoinedRows, RewriteTask, ShardResult
from latentcache.pipeline.samples import Failure
from latentcache.pipeline.stored import StoredShard
from latentcache.pipeline.worker import ModelPass, Outcome
from latentcache.progress import progress_bar

_FRUITLESS_TURNS = 3
_MOST_TURNS = 40
_SHARDS_WORTH_WORKERS, _BYTES_WORTH_WORKERS = 64, 1 << 30


class ShardWork(NamedTuple):
    """The shards that are still to be checked, copied or rewritten."""

    tasks: Iterable[Task[ShardResult]]
    total: int
    busy_count: int  # of the tasks that keep a core busy, and so gain from a process each
    busy_bytes: int
    threads: int = 1  # how many may run at once in one process


class Wanted(ABC):
    """The rows that a commit wants in one column, with a plan for them that is up to date."""

    def run_models(self) -> bool:
        """Deal with the tensors that are stored nowhere, and tell whether there were any."""
        return False

    @abstractmethod
    def shard_work(self) -> ShardWork: ...

    @abstractmethod
    def record(self, results: list[ShardResult]) -> None:
        """Take the results of the last `shard_work`."""

    @abstractmethod
    def replan(self) -> object:
        """Plan again from what is in storage. Return a value that changes whenever the work has moved on."""


def complete(wanted: Wanted, job: Job, executors: Executors) -> None:
    """Take turns until all wanted rows are in shards that a snapshot may list."""
    fruitless, before = 0, None
    for _ in range(_MOST_TURNS):
        executors.check_stop()
        if not wanted.run_models():
            work = wanted.shard_work()
            if not work.total:
                return
            wanted.record(_run(work, job, executors))
        after = wanted.replan()
        fruitless = fruitless + 1 if after == before else 0
        if fruitless > _FRUITLESS_TURNS:
            break
        before = after
    raise LatentCacheError(
        f"The workers' shards do not appear in {job.storage.root}. "
        "Check that all machines share that storage, and that workers are not being killed."
    )


def _run(work: ShardWork, job: Job, executors: Executors) -> list[ShardResult]:
    is_large = work.busy_count > _SHARDS_WORTH_WORKERS or work.busy_bytes > _BYTES_WORTH_WORKERS
    results = []
    with progress_bar("Packing", work.total, "shards", job.run.progress) as bar:
        for result in executors.for_files(is_large).map(work.tasks, work.threads):
            results.append(result)
            bar.update()
    return results


class Build(Wanted, Generic[C]):
    """Joins a column's rows with the stored tensors, and makes the rest. Without a model, those are left lacking.

    The columns in `same_pass` have the same rows, and their tensors are made with these. A later build packs each.
    """

    def __init__(
        self, column: C, model: ModelPass | None, executors: Executors, same_pass: Sequence[TensorColumn] = ()
    ) -> None:
        self._column, self._model, self._executors, self._same_pass = column, model, executors, same_pass
        self._job, self._stored = column.job, column.stored
        self._columns: list[TensorColumn] = [column, *same_pass]
        self._made = {each: np.zeros(each.tensor_ids.shape, bool) for each in self._columns}
        self._failed = 0
        self._kept: list[Kept] = []  # by the last packing
        self._packed: set[str] = set()  # the tars that it kept or wrote
        self.outcome = Outcome()  # of all workers together; its seconds are one worker's
        self.making_seconds = 0.0
        self.plan = self._plan()

    def complete(self) -> list[Kept]:
        """Return the column's shards in the next snapshot."""
        complete(self, self._job, self._executors)
        return self._kept

    def made(self, column: TensorColumn) -> tuple[np.ndarray, np.ndarray]:
        """Return the live rows of a column of this pass that have had a tensor made, and which of their slots."""
        made = self._made.get(column, np.zeros(column.tensor_ids.shape, bool))
        rows = np.flatnonzero(made.any(axis=1) & self._column.live)
        return rows, made[rows]

    def same_pass_plans(self) -> list[Plan]:
        live, plans = np.flatnonzero(self._column.live), []
        for column in self._same_pass:
            column.stored.refresh()
            plan = Plan(column, [], live)
            if len(plan.rows_to_make) and column.stored.recover():
                plan = Plan(column, [], live)
            plans.append(plan)
        return plans

    def retire(self, spare: Container[str] = ()) -> None:
        """Delete this generation's pieces whose every tensor is now in a shard that stays."""
        published = self.plan.kept
        listed = {kept.shard.tar for kept in published} | self._column.listed.tars  # this run may have published before
        current = filter(self._column.is_current, self._stored.all)
        pieces = [each for each in current if each.shard.tar not in listed and each.shard.tar not in spare]
        if not pieces:
            return
        samples = np.concatenate([kept.samples for kept in published])
        listed_ids = IdLookup(np.append(self._column.tensor_ids[samples], NO_ID))
        for piece in pieces:
            if (listed_ids.find(piece.rows["tensor_ids"]) >= 0).all():
                self._job.storage.delete(piece.shard.index)
                self._job.storage.delete(piece.shard.tar)

    # The loop's steps

    def run_models(self) -> bool:
        self._stored.restore_indexes()
        plans = [plan for plan in [self.plan, *self.same_pass_plans()] if len(plan.rows_to_make)]
        if not plans:
            return False
        if self._model and self._model.is_available():
            self._make(self._model, plans)
        else:
            loose = self.plan.loose
            self._column.do_without(loose, self._stored.lack(self._column.tensor_ids[loose]))
        return True

    def shard_work(self) -> ShardWork:
        self._kept, built = self.plan.pack()
        checks = [CheckTask(each.shard.folder, each.shard.name, number) for number, each in self._unchecked()]
        count = len(checks) + len(built)
        return ShardWork(chain(checks, map(self._rewrite, built)), count, count, sum(map(self._column.size, built)))

    def record(self, results: list[ShardResult]) -> None:
        valid = {result.shard.tar for result in results if result.shard}
        self._stored.reject([row for result in results for row in result.damaged])
        self._stored.trusted |= valid
        for _, each in self._unchecked():  # even if each of its samples is valid
            each.whole = False
        self._packed = {kept.shard.tar for kept in self._kept} | valid

    def replan(self) -> object:
        self.plan = self._plan()
        shards = [each for column in self._columns for each in column.stored.all]
        return len(shards), sum(each.whole for each in shards), self._failed

    def _plan(self) -> Plan[C]:
        self._stored.refresh()
        kept, loose = self._column.keep(self._packed)
        if len(loose) and self._stored.recover():
            kept, loose = self._column.keep(self._packed)
        return Plan(self._column, kept, loose)

    def _make(self, model: ModelPass, plans: list[Plan]) -> None:
        count = len(reduce(np.union1d, [plan.rows_to_make for plan in plans]))
        executor = self._executors.for_models(images=count if model.reads_images else 0)
        for plan in plans:
            self._made[plan.column][plan.rows_to_make] |= plan.slots_to_make
        failures, started = dict[int, Failure](), time.perf_counter()
        unit = "samples" if model.reads_images and self._job.options.videos else model.unit
        with progress_bar(model.title, count, unit, self._job.run.progress) as bar:
            for outcome in executor.map_and_release(model.tasks(plans, executor.size), bar.update):
                if outcome.done:  # what a dead worker had reported is done twice
                    bar.update(min(outcome.done, count - bar.n))
                failures |= outcome.failures
                for plan in plans:
                    plan.stored.trusted.update(outcome.written)
                self.outcome.include(outcome, executor.size)
        self.making_seconds += time.perf_counter() - started
        if failures:
            for plan in plans:
                plan.column.fail(failures, plan.rows_to_make)
            self._failed += len(failures)

    def _unchecked(self) -> list[tuple[int, StoredShard]]:
        """List, with their numbers, the kept shards that an earlier run left and that nobody has read since."""
        tars = {kept.shard.tar for kept in self._kept} - self._stored.trusted - self._column.listed.tars
        return [(number, each) for number, each in enumerate(self._stored.all) if each.own and each.shard.tar in tars]

    def _rewrite(self, samples: np.ndarray) -> RewriteTask:
        column, target = self._column, self._column.target(samples)
        parts = self._stored.parts(column.stored_ids(samples))
        return RewriteTask(target, JoinedRows(target, column.specs(samples), parts))
