"""Tasks and their results as bytes, between the processes of one run."""

import traceback
from typing import Any

from cloudpickle import dumps, loads

from latentcache.errors import LatentCacheError
from latentcache.executors.base import WorkerDied
from latentcache.executors.tasks import Worker
from latentcache.signals import Interrupted

__all__ = ["answer", "dumps", "failure", "loads", "unwrap"]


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
