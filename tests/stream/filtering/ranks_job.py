"""What each rank of test_ranks.py runs: python -m tests.stream.filtering.ranks_job CACHE FOLDER PORT RANK."""

import json
import sys
from itertools import islice
from random import Random
from unittest.mock import patch

import torch.distributed as dist

import latentcache as lc
from latentcache.stream.changes import Changes
from tests.stream.changing import ChangingCache
from tests.synthetic import real

WORLD_SIZE = 3


def paths(batches):
    return [[path for path, weight in zip(each["paths"], each["weights"], strict=True) if weight] for each in batches]


def error_of(cache, **options):
    try:
        lc.LatentStream(cache, **options)
    except lc.LatentCacheError as error:
        return str(error)
    return None


def run(cache, rank):
    pair, state, results = dist.new_group([0, 1]), [None], {"before": []}
    if rank < 2:
        stream = lc.LatentStream(cache, 2, where="rating > 4", group=pair)
        results["before"], state = paths(islice(stream, 4)), [stream.state_dict()]
    dist.broadcast_object_list(state)
    stream = lc.LatentStream(cache, 3, where="rating > 4")
    stream.load_state_dict(state[0])
    results["after"], results["evaluated"] = paths(stream), "duckdb" in sys.modules

    results["misspelt"] = error_of(cache, where="ratng > 4")
    results["spellings"] = error_of(cache, where=f"rating + {rank} > 4 + {rank}")
    results["disagreeing"] = error_of(cache, where=f"number % 3 = {rank} AND number < 30")
    dist.barrier()
    if rank == 2:
        results["alone"] = len(lc.LatentStream(cache, 1, where="number < 6"))
    dist.barrier()
    return results


def changes(folder, rank):
    """Rank 0 writes too, and always publishes between its own look at the cache and the others'."""
    writer = ChangingCache(folder, Random(0)).hold(range(0, 60, 2)) if rank == 0 else None

    def in_turn(action, numbers):
        result = action() if writer else None
        if writer:
            writer.hold(numbers)
        dist.barrier()
        return result if writer else action()

    stream = in_turn(lambda: lc.LatentStream(folder, 2, new_snapshot="now", order="key"), range(10, 80, 2))
    results = {"opened": stream.state_dict()["snapshots"], "before": real(islice(stream, 2))}
    with patch.object(Changes, "_step", autospec=True, side_effect=Changes._step) as counting:
        in_turn(stream.refresh, range(4))
    results |= {"counted": counting.call_count, "state": stream.state_dict(), "after": real(stream)}
    stream.set_epoch(5 + bool(rank))
    try:
        in_turn(stream.refresh, range(6))
    except lc.LatentCacheError as error:
        results["error"] = str(error)
    dist.barrier()
    return results


if __name__ == "__main__":
    cache, folder, port, rank = *sys.argv[1:4], int(sys.argv[4])
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=WORLD_SIZE)
    print(json.dumps({"changes": changes(folder, rank)} | run(cache, rank)))
    dist.destroy_process_group()
