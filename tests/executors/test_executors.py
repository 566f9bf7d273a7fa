import ctypes
import os
import stat
import subprocess
import sys
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import pytest

import latentcache as lc
from latentcache.executors import choice, tasks
from latentcache.executors.processes import ProcessLink
from latentcache.executors.tasks import Worker
from latentcache.options import Options
from latentcache.pipeline import scan, worker
from latentcache.pipeline.crop_encoder import CropEncoder
from tests import warm
from tests.awkward import Awkward
from tests.caches import SMALL, SMALL_FLAGS, assert_fresh, assert_same, contents, encode, faults, fresh
from tests.minio import free_port
from tests.support import ROOT, command, make_folder, need, needs_torchrun


@pytest.fixture
def folder(tmp_path):
    return make_folder(tmp_path / "photos", 40)


def test_two_processes_survive_a_killed_worker(folder, tmp_path):
    source = Awkward(folder, tmp_path / "notes", delay=0.05, kill_once=20)
    summary = encode(source, tmp_path / "cache", devices="cpu,cpu")
    assert (source.notes / "killed").exists() and len(source.readers()) >= 2
    assert (summary.encoded, summary.skipped) == (40, [])
    assert_fresh(folder, tmp_path / "cache")


@pytest.mark.parametrize("during", ["scan", "encode"])
def test_a_file_that_always_kills_is_isolated(tmp_path, during):
    folder = make_folder(tmp_path / "photos", 5)
    source = Awkward(folder, tmp_path / "notes", poison="002.png", during=during)
    [skip] = encode(source, tmp_path / "cache", executor="processes").skipped
    assert skip.path == "002.png" and "killed its worker" in skip.reason
    (folder / "002.png").unlink()
    assert_fresh(folder, tmp_path / "cache")


def test_one_archive_is_shared_among_the_workers(folder, tmp_path, monkeypatch):
    from latentcache.pipeline import image_pass

    with tarfile.open(archive := tmp_path / "photos.tar", "w") as tar:
        for path in sorted(folder.iterdir()):
            tar.add(path, path.name)
    sizes, cut = [], image_pass.request_runs
    monkeypatch.setattr(
        image_pass, "request_runs", lambda plan, _: (sizes.append(len(run)) or run for run in cut(plan, 4))
    )
    assert encode(archive, tmp_path / "cache").encoded == 40
    assert sizes == [10] * 4


def test_an_error_in_a_worker_reaches_the_caller(folder, tmp_path):
    class Failing(Awkward):
        def read(self, unit, names=None):
            raise lc.LatentCacheError("the archive is away")

    with pytest.raises(lc.LatentCacheError, match="the archive is away"):
        encode(Failing(folder, tmp_path / "notes"), tmp_path / "cache", devices="cpu,cpu")


def test_a_workers_standard_input_is_not_its_pipe(tmp_path):
    class Asking(Awkward):
        def read(self, unit, names=None):
            raise lc.LatentCacheError(f"is a pipe: {stat.S_ISFIFO(os.fstat(0).st_mode)}")

    source = Asking(make_folder(tmp_path / "photos", 1), tmp_path / "notes")
    with pytest.raises(lc.LatentCacheError, match="is a pipe: False"):
        encode(source, tmp_path / "cache", executor="processes", scan_only=True)


def torchrun(port, node, *program):
    """One of two nodes on loopback, with one rank."""
    launcher = [warm.python(), "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}"]
    rendezvous = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.Popen([*launcher, *rendezvous, *program], env=environment, stdout=subprocess.PIPE, text=True)


@needs_torchrun
def test_torchrun_runs_the_same_command_on_each_rank(folder, tmp_path):
    port, arguments = free_port(), ["encode", str(folder), str(tmp_path / "cache"), *SMALL_FLAGS]
    arguments += ["--publish-every", "0"]  # so the ranks serve several passes
    nodes = [torchrun(port, node, "-m", "latentcache", *arguments) for node in (0, 1)]
    outputs = [node.communicate(timeout=200)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0]
    assert "40 encoded" in outputs[0] and outputs[1] == ""
    assert_fresh(folder, tmp_path / "cache")


@needs_torchrun
def test_torchrun_carries_on_without_a_killed_rank(folder, tmp_path):
    (script := tmp_path / "job.py").write_text(f"""
import latentcache as lc
from tests.awkward import Awkward
source = Awkward({str(folder)!r}, {str(tmp_path / "notes")!r}, delay=0.1, kill_once=12)
summary = lc.encode(source, {str(tmp_path / "cache")!r}, executor="torchrun", worker_timeout=8, **{SMALL!r})
print(summary.encoded, flush=True)
""")
    port = free_port()
    nodes = [torchrun(port, node, str(script)) for node in (0, 1)]
    try:
        assert nodes[0].stdout.readline() == "40\n"
    finally:
        for node in nodes:
            node.terminate()  # the launcher would wait five minutes for the other node
            node.communicate()
    assert (tmp_path / "notes/killed").exists()
    assert_fresh(folder, tmp_path / "cache")


def bare_rank(rank, port, *arguments):
    ranks = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    arguments = command("encode", *arguments, *SMALL_FLAGS, "--worker-timeout", 3)
    return subprocess.run(arguments, env=os.environ | ranks, capture_output=True, text=True, timeout=200)


def test_a_rank_that_never_comes_is_named(folder, tmp_path):
    with ThreadPoolExecutor() as pool:
        leader, follower = pool.map(lambda rank: bare_rank(rank, free_port(), folder, tmp_path / "cache"), (0, 1))
    assert leader.returncode == 0 and "Rank 1 has not joined within 3 s" in leader.stderr
    assert follower.returncode == 1 and "Rank 0 does not answer" in follower.stderr
    assert_fresh(folder, tmp_path / "cache")


@pytest.fixture
def ray_cluster(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    # Without this file Ray asks the cloud metadata services where it runs, even with its statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    need("ray")
    import ray
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        second = cluster.add_node(**node)
        ray.init(address=cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)
        yield cluster, second
    finally:
        ray.shutdown()
        cluster.shutdown()


def test_ray_survives_a_killed_actor_and_a_lost_node(folder, tmp_path, ray_cluster, caplog, monkeypatch):
    expected = fresh(folder)
    monkeypatch.setattr(scan, "_UNITS_WORTH_WORKERS", 10)  # so that the scan gets an actor for each core
    source = Awkward(folder, tmp_path / "notes", delay=0.1, kill_once=20)
    assert encode(source, tmp_path / "cache", executor="ray").encoded == 40
    assert (source.notes / "killed").exists() and len(source.readers()) >= 2
    assert "could not be restarted" not in caplog.text
    assert str(os.getpid()) not in source.readers()
    assert_same(contents(tmp_path / "cache"), expected)

    monkeypatch.setattr(scan, "_UNITS_WORTH_WORKERS", 1000)
    cluster, second = ray_cluster
    caplog.clear()
    source = Awkward(folder, tmp_path / "more notes", delay=0.2)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(encode, source, tmp_path / "other", executor="ray", worker_timeout=15)
        while source.reads() < 10 and not running.done():
            time.sleep(0.05)
        cluster.remove_node(second, allow_graceful=False)
        assert running.result().encoded == 40
    assert " died " not in caplog.text, "a lost node must not count against a file"
    assert_same(contents(tmp_path / "other"), expected)
    assert faults(tmp_path / "other") == []


@pytest.fixture
def started(monkeypatch):
    """The worker processes that a run starts on a machine of three cores: the device and the cores of each."""
    found, start = [], ProcessLink._start
    monkeypatch.setattr(ProcessLink, "_start", lambda link: found.append(link._setup[1:]) or start(link))
    monkeypatch.setattr(choice, "usable_cores", lambda: 3)
    return found


def test_one_device_scans_and_packs_on_every_core(folder, tmp_path, monkeypatch, started):
    monkeypatch.setattr(scan, "_UNITS_WORTH_WORKERS", 10)
    encode(folder, tmp_path / "cache", device="cpu")
    assert started == [("cpu", 1)] * 3
    for caption in folder.glob("*.txt"):
        caption.write_text("edited")
    monkeypatch.setattr(scan, "_UNITS_WORTH_WORKERS", 1000)
    for_files = choice.Executors.for_files
    monkeypatch.setattr(
        choice.Executors, "for_files", lambda self, large, scanning=False: for_files(self, not scanning, scanning)
    )
    assert encode(folder, tmp_path / "cache", device="cpu", threads=2).encoded == 0
    assert started == [("cpu", 1)] * 5
    monkeypatch.undo()
    assert_fresh(folder, tmp_path / "cache")


def test_a_scan_of_few_units_moves_to_processes_once_it_proves_long(folder, tmp_path, monkeypatch, started):
    monkeypatch.setattr(scan, "_SECONDS_TO_JUDGE", 0)
    monkeypatch.setattr(scan, "_SECONDS_WORTH_WORKERS", 0)
    assert encode(folder, tmp_path / "cache", device="cpu").scanned == 40 and len(started) == 3
    monkeypatch.undo()
    assert_fresh(folder, tmp_path / "cache")


def test_a_source_of_ones_own_stays_in_the_process_unless_asked(folder, tmp_path, monkeypatch, started):
    monkeypatch.setattr(scan, "_UNITS_WORTH_WORKERS", 10)
    monkeypatch.setattr(choice, "IMAGES_WORTH_PROCESSES", 10)
    source = Awkward(folder, tmp_path / "notes")
    source.connection = threading.Lock()  # cannot be pickled
    assert encode(source, tmp_path / "cache", device="cpu").encoded == 40 and started == []


def test_many_small_images_get_several_processes_for_one_device(folder, tmp_path, monkeypatch, started):
    expected = fresh(folder)
    monkeypatch.setattr(choice, "IMAGES_WORTH_PROCESSES", 10)
    assert encode(folder, tmp_path / "cache", device="cpu", threads=2, publish_every=0).encoded == 40
    assert started == [("cpu", 1)] * 2  # they serve every pass
    assert_same(contents(tmp_path / "cache"), expected)


@pytest.mark.skipif(sys.platform == "win32", reason="a shell script stands for nvidia-smi")
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, 2),
        ({"resolution": 128}, 4),
        ({"resolution": 128, "gpu": "Default, 24564, [N/A]"}, 2),
        ({"resolution": 512}, 1),
        ({"resolution": [256, 1024]}, 1),
        ({"cores": 7}, 1),
        ({"images": 5000}, 1),
        ({"devices": ["cuda:0", "cuda:0"]}, 1),
        ({"devices": ["mps"]}, 1),
        ({"devices": ["cpu"]}, 1),
        ({"gpu": "Exclusive_Process, 81559, Disabled"}, 1),
        ({"gpu": "Default, 81559, Enabled"}, 1),
        ({"gpu": "Default, [N/A], [N/A]"}, 1),
    ],
)
def test_a_gpu_is_shared_only_where_that_helps_and_is_allowed(tmp_path, monkeypatch, change, expected):
    case = {
        "resolution": 256,
        "cores": 16,
        "images": 10**6,
        "devices": ["cuda:0"],
        "gpu": "Default, 81559, Disabled",
    } | change
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{case['gpu']}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    options = Options(model="sdxl", resolution=case["resolution"])
    assert choice.processes_per_device(case["devices"], case["cores"], options, case["images"]) == expected


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 96), ("250000 100000", 3), ("50000 100000", 1)])
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, quota, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(96), raising=False)
    monkeypatch.setattr(tasks, "_CPU_QUOTA", tmp_path / "cpu.max")
    assert tasks.usable_cores() == 96
    (tmp_path / "cpu.max").write_text(quota + "\n")
    assert tasks.usable_cores() == cores


def test_every_thread_of_a_worker_is_given_its_device(folder, tmp_path, monkeypatch):
    threads = set()
    monkeypatch.setattr(Worker, "use_device", lambda _: threads.add(threading.current_thread().name.partition("_")[0]))
    encode(folder, tmp_path / "cache", device="cpu")
    assert threads == {"MainThread", "latentcache-read", "latentcache-device", "latentcache-write"}


@pytest.mark.gpu
def test_a_worker_on_the_last_gpu_leaves_the_callers_device_alone(folder, tmp_path, monkeypatch):
    import torch

    last, seen, prepared = torch.cuda.device_count() - 1, set(), CropEncoder.count_seconds
    monkeypatch.setattr(
        CropEncoder, "count_seconds", lambda *arguments: seen.add(torch.cuda.current_device()) or prepared(*arguments)
    )
    encode(folder, tmp_path / "cache", device=f"cuda:{last}", resize_on="device")
    assert seen == {last} and torch.cuda.current_device() == 0
    expected = fresh(folder, device="cpu")
    for key, sample in contents(tmp_path / "cache").items():
        assert abs(sample["tensors"]["latent"] - expected[key]["tensors"]["latent"]).max() < 0.1


@pytest.mark.skipif(sys.platform != "linux", reason="threads are counted in /proc")
def test_the_callers_openmp_team_does_not_idle_beside_the_encoders(folder, tmp_path):
    import_module("torch")
    if not hasattr(ctypes.CDLL(None), "omp_pause_resource_all"):
        pytest.skip("this torch's OpenMP cannot end a team")
    program = f"""
import os, torch
from latentcache.pipeline.crop_encoder import CropEncoder
from tests.caches import encode
threads = lambda: set(os.listdir("/proc/self/task"))
torch.set_num_threads(3)
before = threads()
torch.ones(10**6).sum()
team, seen, close = threads() - before, [], CropEncoder.close
CropEncoder.close = lambda self: seen.append(threads()) or close(self)
encode({str(folder)!r}, {str(tmp_path / "cache")!r}, device="cpu")
print(len(team), len(team & seen[0]), int(torch.ones(10**6).sum()), torch.get_num_threads())
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "2 0 1000000 3\n"


def test_options_that_only_the_driver_reads_are_not_sent_to_workers(folder, tmp_path):
    unpicklable = (name for name in ["flip"])
    assert encode(folder, tmp_path / "cache", executor="processes", unset=unpicklable).encoded == 40


def test_open_shards_are_saved_though_the_device_cannot_be_freed(folder, tmp_path, monkeypatch):
    def broken(device):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="illegal memory"):
        patch.setattr(worker, "free_device", broken)
        encode(folder, tmp_path / "cache")
    assert encode(folder, tmp_path / "cache").encoded == 0
