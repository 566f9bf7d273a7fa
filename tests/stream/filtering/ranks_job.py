"""What each rank of test_ranks.py runs: python -m tests.stream.filtering.ranks_job CACHE PORT RANK."""

import json
import sys
from itertools import islice

import torch.distributed as dist

import latentcache as lc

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


if __name__ == "__main__":
    cache, port, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=WORLD_SIZE)
    print(json.dumps(run(cache, rank)))
    dist.destroy_process_group()
