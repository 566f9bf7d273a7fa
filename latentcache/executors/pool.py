"""The two kinds of executor: this process, and a pool of workers elsewhere that may die.

A pool retries and splits tasks. Each way to run workers supplies only a `Link` to one, over which tasks and their
results travel as pickled messages.
"""

import logging
import threading
import traceback
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pickle import PicklingError
from typing import Any, Generic, NamedTuple, TypeVar, cast

import cloudpickle

from latentcache.errors import LatentCacheError, named_cause
from latentcache.executors.tasks import WORKERS_KEEP_DYING, Job, Release, Task, Worker
from latentcache.signals import Interrupted
from latentcache.threads import in_threads

log = logging.getLogger(__name__)

_DEATHS_ALONE = 2  # before a task that cannot be split is given up
_DEATHS_IN_A_ROW = 8  # for each worker, with no task finished in between

T = TypeVar("T")
Progress = Callable[[int], object]  # takes the number of inputs that are newly done


class Executor(ABC):
    size: int
    keeps_model = False  # its workers close their shards after a pass, but leave its weights on their devices

    @abstractmethod
    def map(self, tasks: Iterable[Task[T]], threads: int = 1) -> Iterator[T]:
        """Yield the tasks' results, in any order. Tasks are drawn as workers become free.

        Without other workers, `threads` of them run at once. That suits tasks that wait for storage.
        """

    @abstractmethod
    def map_and_release(self, tasks: Iterable[Task[T]], on_progress: Progress | None = None) -> Iterator[T]:
        """Yield the tasks' results, then what each worker reports on closing its shards and unloading its model.

        The model that these tasks load must report in the type of their results.
        """

    @abstractmethod
    def close(self) -> None:
        """Stop the workers, once they have saved what is finished."""


class Inline(Executor):
    """Runs tasks in this process."""

    size = 1

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        worker.is_apart = False

    def map(self, tasks: Iterable[Task[T]], threads: int = 1) -> Iterator[T]:
        if threads == 1:
            yield from (task.run(self._worker) for task in tasks)
            return
        yield from in_threads(lambda task: task.run(self._worker), tasks, threads)

    def map_and_release(self, tasks: Iterable[Task[T]], on_progress: Progress | None = None) -> Iterator[T]:
        self._worker.on_progress = on_progress
        yield from self.map(tasks)
        if report := self._worker.release(self.keeps_model):
            yield cast(T, report)

    def close(self) -> None:
        self._worker.close()


class WorkerDied(Exception):
    """The worker died during a task, and the next call starts another."""


class WorkerGone(Exception):
    """The worker cannot be reached or replaced."""


class Link(ABC):
    """The driver's end of one worker."""

    name: str

    @abstractmethod
    def call(self, task: Task[T]) -> T:
        """Run a task and wait for its result."""

    @abstractmethod
    def close(self) -> None:
        """Ask the worker to stop, even during a call, and wait while it saves."""


class _Attempt(NamedTuple, Generic[T]):
    task: Task[T]
    deaths: int = 0  # of the workers that have run it


class Pool(Executor):
    """Runs tasks on workers elsewhere, and does again what a dead one left undone."""

    def __init__(self, job: Job, links: Sequence[Link], stop: threading.Event) -> None:
        self._job, self._stop = job, stop
        self._all, self._links = links, list(links)
        self._callers = ThreadPoolExecutor(2 * len(links), "latentcache-call")
        self._used: set[Link] = set()
        self.size = len(links)

    def map(self, tasks: Iterable[Task[T]], threads: int = 1) -> Iterator[T]:
        fresh, retry_queue = map(_Attempt, tasks), deque[_Attempt[T]]()
        running: dict[Future[T], tuple[Link, _Attempt[T]]] = {}
        idle, deaths_in_a_row = deque(self._links), 0
        while True:
            while idle:
                attempt = retry_queue.popleft() if retry_queue else next(fresh, None)
                if attempt is None:
                    break
                link = idle.popleft()
                self._used.add(link)
                running[self._callers.submit(link.call, attempt.task)] = link, attempt
            if not running:
                return
            for future in self._finished(running):
                link, attempt = running.pop(future)
                try:
                    result = future.result()
                except WorkerGone as error:
                    self._drop(link, error)
                    retry_queue.append(attempt)
                    continue
                except WorkerDied as error:
                    log.warning("%s died (%s). Its work is done again.", link.name, error)
                    deaths_in_a_row += 1
                    if deaths_in_a_row > _DEATHS_IN_A_ROW * self.size:
                        raise LatentCacheError(WORKERS_KEEP_DYING) from error
                    if retries := _retries(attempt):
                        retry_queue += retries
                    else:
                        yield attempt.task.give_up(self._job)
                else:
                    deaths_in_a_row = 0
                    yield result
                idle.append(link)

    def map_and_release(self, tasks: Iterable[Task[T]], on_progress: Progress | None = None) -> Iterator[T]:
        self._used.clear()
        yield from self.map(tasks)
        running = {
            self._callers.submit(link.call, Release(self.keeps_model)): link
            for link in self._links
            if link in self._used
        }
        while running:
            for future in self._finished(running):
                link = running.pop(future)
                try:
                    if report := future.result():
                        yield cast(T, report)
                except WorkerGone as error:
                    self._drop(link, error)
                except WorkerDied as error:  # the next plan finds what it had not saved
                    log.warning("%s died (%s). Its work is done again.", link.name, error)

    def close(self) -> None:
        wait([self._callers.submit(link.close) for link in self._all])
        self._callers.shutdown(wait=False)

    def _finished(self, running: Iterable[Future[T]]) -> set[Future[T]]:
        done = wait(running, timeout=0.1, return_when=FIRST_COMPLETED).done
        if self._stop.is_set():
            raise Interrupted
        return done

    def _drop(self, link: Link, error: WorkerGone) -> None:
        self._links.remove(link)
        if not self._links:
            raise LatentCacheError(f"No worker is left: {link.name} {error}. The work is kept: run the same command.")
        log.warning("%s %s. The others carry on with its work.", link.name, error)


def _retries(fatal: _Attempt[T]) -> list[_Attempt[T]]:
    """Return what to try after a death: the task's pieces, or else the task again, or else nothing."""
    smaller = fatal.task.split()
    if len(smaller) > 1:
        return [_Attempt(piece) for piece in smaller]
    deaths = fatal.deaths + 1
    return [_Attempt(fatal.task, deaths)] if deaths < _DEATHS_ALONE else []


def dumps(message: object) -> bytes:
    """Pickle a message, or say what cannot be sent."""
    try:
        return cloudpickle.dumps(message)
    except (TypeError, PicklingError) as error:
        raise LatentCacheError(
            f"What this run was given cannot be sent to its workers ({named_cause(error)}). "
            "Give a source, a model or a Feature that can be pickled, or use --executor inline."
        ) from error


def run_message(worker: Worker, message: bytes) -> bytes:
    """Run the task in a message, and return the reply."""
    try:
        result = cloudpickle.loads(message).run(worker)
        worker.check_stop()
        return dumps((result, None))
    except Interrupted:
        return dumps((None, WorkerDied("it was told to stop")))
    except Exception as error:
        return error_reply(error)


def error_reply(error: BaseException) -> bytes:
    """Return a reply that carries an error. An unexpected one takes its traceback along."""
    if not isinstance(error, LatentCacheError):
        error = RuntimeError(f"A worker failed:\n{''.join(traceback.format_exception(error))}")
    return dumps((None, error))


def result_of(reply: bytes) -> Any:
    """Return the result in a reply, or raise the error that came instead."""
    result, error = cloudpickle.loads(reply)
    if error:
        raise error
    return result
