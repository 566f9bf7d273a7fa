import os
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import latentcache as lc
from tests.awkward import Awkward
from tests.caches import SMALL, SMALL_FLAGS, assert_fresh, assert_same, contents, encode, faults, fresh
from tests.minio import free_port
from tests.support import ROOT, command, make_folder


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
    from latentcache.pipeline import build

    with tarfile.open(archive := tmp_path / "photos.tar", "w") as tar:
        for path in sorted(folder.iterdir()):
            tar.add(path, path.name)
    sizes, cut = [], build.encode_tasks
    monkeypatch.setattr(
        build, "encode_tasks", lambda plan, _: (sizes.append(len(t.requests)) or t for t in cut(plan, 4))
    )
    assert encode(archive, tmp_path / "cache").encoded == 40
    assert sizes == [10] * 4


def test_an_error_in_a_worker_reaches_the_caller(folder, tmp_path):
    class Failing(Awkward):
        def read(self, unit, names=None):
            raise lc.LatentCacheError("the archive is away")

    with pytest.raises(lc.LatentCacheError, match="the archive is away"):
        encode(Failing(folder, tmp_path / "notes"), tmp_path / "cache", devices="cpu,cpu")


def torchrun(port, node, *program):
    """One of two nodes on loopback, with one rank."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}"]
    rendezvous = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.Popen([*launcher, *rendezvous, *program], env=environment, stdout=subprocess.PIPE, text=True)


def test_torchrun_runs_the_same_command_on_each_rank(folder, tmp_path):
    port, arguments = free_port(), ["encode", str(folder), str(tmp_path / "cache"), *SMALL_FLAGS]
    nodes = [torchrun(port, node, "-m", "latentcache", *arguments) for node in (0, 1)]
    outputs = [node.communicate(timeout=200)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0]
    assert "40 encoded" in outputs[0] and outputs[1] == ""
    assert_fresh(folder, tmp_path / "cache")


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


def test_ray_survives_a_killed_actor_and_a_lost_node(folder, tmp_path, ray_cluster, caplog):
    expected = fresh(folder)
    source = Awkward(folder, tmp_path / "notes", delay=0.1, kill_once=20)
    assert encode(source, tmp_path / "cache", executor="ray").encoded == 40
    assert (source.notes / "killed").exists() and len(source.readers()) >= 2
    assert "could not be restarted" not in caplog.text
    assert str(os.getpid()) not in source.readers()
    assert_same(contents(tmp_path / "cache"), expected)

    cluster, second = ray_cluster
    source = Awkward(folder, tmp_path / "more notes", delay=0.2)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(encode, source, tmp_path / "other", executor="ray", worker_timeout=15)
        while source.reads() < 10 and not running.done():
            time.sleep(0.05)
        cluster.remove_node(second, allow_graceful=False)
        assert running.result().encoded == 40
    assert_same(contents(tmp_path / "other"), expected)
    assert faults(tmp_path / "other") == []
