"""One epoch on MinIO, during which the cache grows and shrinks, loses its source, and the job changes its ranks."""

import io
import json
import os
import socket
import subprocess
import sys
import tarfile
import time
from itertools import islice
from pathlib import Path

import torch.distributed as dist

import latentcache as lc
from tests import warm
from tests.caches import encode, faults, gc
from tests.minio import free_port, minio  # noqa: F401
from tests.support import ROOT, needs_gloo, picture

IN_TAR = 12


def write_tar(folder, week):
    with tarfile.open(path := folder / f"week{week}.tar", "w") as tar:
        for number in range(week * IN_TAR, (week + 1) * IN_TAR):
            picture(64, 64, number).save(image := io.BytesIO(), "png")
            for extension, data in {"png": image.getvalue(), "json": json.dumps({"number": number}).encode()}.items():
                member = tarfile.TarInfo(f"{number:04}.{extension}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    return path


def numbers(batches):
    pairs = (pair for batch in batches for pair in zip(batch["metadata"]["number"], batch["weights"], strict=True))
    return [number for number, weight in pairs if weight]


def begin(stream, cache, folder):
    """Take a step on each new snapshot until all four jobs have appended, and some more after a takedown."""
    loop = iter(stream)
    early = numbers(islice(loop, 1))
    (folder / "training").touch()
    while len(lc.open(cache, *stream.state_dict()["snapshots"])) < 5 * IN_TAR:
        if stream.refresh():
            early += numbers(islice(loop, 1))
        time.sleep(0.05)
    early += numbers(islice(loop, 6))
    if dist.get_rank() == 0:
        lc.remove(cache, where=f"number % 5 = 0 OR number = {early[0]}", progress=False)
    dist.barrier()
    stream.refresh()
    return {"early": early, "late": numbers(islice(loop, 3)), "state": stream.state_dict()}


def finish(stream, cache, folder):
    stream.load_state_dict(json.loads((folder / "begin-0.json").read_text())["state"])
    return {"early": [], "late": numbers(stream), "state": stream.state_dict()}


def start(*arguments):
    settings = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    return subprocess.Popen([warm.python(), "-m", *map(str, arguments)], cwd=ROOT, env=settings)


def start_ranks(job, count, cache, folder):
    port = free_port()
    return [start("tests.test_growth_story", job, cache, folder, port, rank, count) for rank in range(count)]


def wait_for(processes):
    assert [process.wait(300) for process in processes] == [0] * len(processes)


@needs_gloo
def test_each_surviving_sample_is_seen_once_and_no_removed_one_after_its_removal(minio, tmp_path):  # noqa: F811
    cache, tars = f"{minio.bucket()}/cache", [write_tar(tmp_path, week) for week in range(6)]
    encode(tars[0], cache)
    processes = start_ranks("begin", 2, cache, tmp_path)
    try:
        while not (tmp_path / "training").exists():
            assert all(process.poll() is None for process in processes)
            time.sleep(0.05)
        processes = [*(start("latentcache", "encode", tar, cache, "--append") for tar in tars[1:5]), *processes]
        wait_for(processes)

        for tar in tars[:5]:
            tar.unlink()
        encode(tars[5], cache, append=True)
        gc(cache)
        wait_for(processes := start_ranks("finish", 3, cache, tmp_path))
    finally:
        for process in processes:
            process.terminate()

    results = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("*-?.json"))]
    early, late = ([number for result in results for number in result[name]] for name in ("early", "late"))
    removed = {*range(0, 5 * IN_TAR, 5), early[0]}
    assert removed - set(early) and removed.isdisjoint(late)
    assert sorted(number for number in early + late if number not in removed) == sorted({*range(6 * IN_TAR)} - removed)
    assert [result["state"]["epoch"] for result in results] == [0, 0, 1, 1, 1] and faults(cache) == []


if __name__ == "__main__":
    job, cache, folder, port, rank, count = sys.argv[1:]
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=int(rank), world_size=int(count))
    stream = lc.LatentStream(cache, 1, metadata="number", new_snapshot="now")
    result = {"begin": begin, "finish": finish}[job](stream, cache, Path(folder))
    Path(folder, f"{job}-{rank}.json").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()
