"""Two torchrun agents on loopback, one of whose ranks fails once. Only that agent counts a restart."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import latentcache as lc
from tests import warm
from tests.support import KILL, ROOT


def two_agents(job, folder):
    """What each rank's job returned in the second attempt."""
    from tests.minio import free_port

    meeting = ["--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    launch = [warm.python(), "-m", "torch.distributed.run", *meeting, "--local-addr=127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    with open(folder / "log", "w") as log:
        agents = [
            subprocess.Popen([*launch, "-m", __name__, job, folder], env=environment, stdout=log, stderr=log)
            for _ in range(2)
        ]
    try:
        assert [agent.wait(300) for agent in agents] == [0, 0], (folder / "log").read_text()
    finally:
        for agent in agents:
            agent.terminate()
    return [json.loads((folder / f"result-{rank}").read_text()) for rank in range(2)]


def encode(folder, rank, restarted):
    from tests.awkward import Awkward
    from tests.caches import SMALL

    source = Awkward(folder / "photos", folder / "notes", delay=0.1, kill_once=4)
    return {"samples": lc.encode(source, folder / "cache", executor="torchrun", worker_timeout=12, **SMALL).samples}


def stream(folder, rank, restarted):
    import torch.distributed as dist
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    # gloo would find its own stale addresses in the store, so the first attempt does without it.
    if restarted:
        dist.init_process_group("gloo")
        assert dist.distributed_c10d._get_default_store().check(["opened/0"])  # the first attempt's keys are there
    else:
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        dist.init_process_group("fake", store=dist.PrefixStore("default_pg", store), rank=rank, world_size=2)
    lc.LatentStream(folder / "cache", snapshot=1 + restarted)  # the cache was updated in between
    if not restarted:
        store = dist.distributed_c10d._get_default_store()
        store.set(f"opened/{rank}", "")
        if rank == 1:
            store.wait(["opened/0"])
            os.kill(os.getpid(), KILL)
        time.sleep(300)  # until its agent stops it
    errors = []
    for turn in range(2):
        try:
            if turn == rank:
                lc.LatentStream(folder / "cache", seed=rank)
        except lc.LatentCacheError as error:
            errors.append(str(error))
        dist.barrier()
    dist.destroy_process_group()
    return {"errors": errors}


if __name__ == "__main__":
    job, folder, rank = {"encode": encode, "stream": stream}[sys.argv[1]], Path(sys.argv[2]), int(os.environ["RANK"])
    restarted = (started := folder / f"started-{rank}").exists()
    started.touch()
    result = job(folder, rank, restarted) | {"restarts": int(os.environ["TORCHELASTIC_RESTART_COUNT"])}
    (folder / f"result-{rank}").write_text(json.dumps(result))
