"""The programs of `test_growth.py`. They wait for each other by files in a folder."""

import json
import sys
import time
from pathlib import Path

import latentcache as lc
from latentcache.cache import writing
from tests.caches import encode


def wait_until(is_so):
    deadline = time.monotonic() + 240
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def append(folder, cache, tar):
    """Stop just before publishing, until the test lets all jobs race."""
    create = writing.create_header

    def racing(*arguments):
        Path(folder, f"ready-{Path(tar).stem}").touch()
        wait_until(Path(folder, "publish").exists)
        create(*arguments)

    writing.create_header = racing
    encode(tar, cache, append=True)


def train(folder, cache, rank, ranks):
    """Two ranks stop after some steps, each of which the test allows. Three finish the epoch."""
    import torch.distributed as dist

    rank, ranks, state = int(rank), int(ranks), Path(folder, "state.json")
    dist.init_process_group("gloo", init_method=Path(folder, f"store{ranks}").as_uri(), rank=rank, world_size=ranks)
    stream = lc.LatentStream(cache, 1, new_snapshot="now")
    if ranks == 3:
        stream.load_state_dict(json.loads(state.read_text()))
    for step, batch in enumerate(stream):
        shown = [caption for caption, weight in zip(batch["captions"], batch["weights"], strict=True) if weight]
        (note := Path(folder, f"note{rank}")).write_text(json.dumps(shown))
        note.rename(Path(folder, f"seen-{ranks}-{step:03}-{rank}"))
        if ranks == 2:
            wait_until((order := Path(folder, f"after-{step}")).exists)
            stream.refresh()
            if order.is_dir():
                break
    if ranks == 2 and rank == 0:
        state.write_text(json.dumps(stream.state_dict()))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    {"append": append, "train": train}[sys.argv[1]](*sys.argv[2:])
