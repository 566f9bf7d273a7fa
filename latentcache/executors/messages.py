"""Tasks and their results as bytes, between the processes of one run."""

import traceback
from pickle import PicklingError
from typing import Any

import cloudpickle
from cloudpickle import loads

from latentcache.errors import LatentCacheError, named_cause
from latentcache.executors.base import WorkerDied
from latentcache.executors.tasks import Worker
from latentcache.signals import Interrupted

__all__ = ["answer", "dumps", "failure", "loads", "unwrap"]


def dumps(message: object) -> bytes:
    try:
        return cloudpickle.dumps(message)
    except (TypeError, PicklingError) as error:
        raise LatentCacheError(
            f"What this run was given cannot be sent to its workers ({named_cause(error)}). "
            "Give a source, a model or a Feature that can be pickled, or use --executor inline."
        ) from error


def answer(worker: Worker, message: bytes) -> bytes:
    """Run the task in a message."""
    try:
        result = loads(message).run(worker)
        worker.check_stop()
        return dumps((result, None))
    except Interrupted:
        return dumps((None, WorkerDied("it was told to stop")))
    except Exception as error:
        return failure(error)


def failure(error: BaseException) -> bytes:
    if not isinstance(error, LatentCacheError):
        error = RuntimeError(f"A worker failed:\n{''.join(traceback.format_exception(error))}")
    return dumps((None, error))


def unwrap(reply: bytes) -> Any:
    """The result in a reply. It raises the error that came instead."""
    result, error = loads(reply)
    if error:
        raise error
    return result
