"""Real DDP on gloo: two torchrun nodes on loopback, running the recipes of the docs."""

import os
import shutil
import socket
import subprocess

import pytest
import torch
import torch.distributed as dist

import latentcache as lc
from tests import warm
from tests.minio import free_port
from tests.restarts import two_agents
from tests.stream import jobs
from tests.support import ROOT, needs_torchrun
from tests.synthetic import Part, publish, real, write_cache

pytestmark = needs_torchrun
LOOPBACK = socket.if_indextoname(1)


def torchrun(job, cache, folder):
    """The exit codes of the two nodes, and what they printed."""
    meeting = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = ["--local-addr=127.0.0.1", "-m", "tests.stream.jobs", job, cache, folder]
    settings = {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with open(folder / f"{job}.log", "w+") as log:
        nodes = [
            subprocess.Popen(
                [warm.python(), "-m", "torch.distributed.run", *meeting, f"--node-rank={node}", *script],
                cwd=folder,  # Lightning writes its logs there
                env={**os.environ, **settings, "ACCELERATE_USE_CPU": "true", "PYTHONPATH": str(ROOT)},
                stdout=log,
                stderr=log,
            )
            for node in range(2)
        ]
        try:
            codes = [node.wait(400) for node in nodes]
        finally:
            for node in nodes:
                node.terminate()
        log.seek(0)
        return codes, log.read()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributed")
    cache = write_cache(folder / "cache", [Part(26, (32, 32)), Part(13, (32, 48)), Part(1, (64, 32))])  # 12 steps
    publish(folder / "cache", cache.snapshot, cache.shards)  # a second snapshot, to disagree about
    codes, log = torchrun("until_killed", folder / "cache", folder)
    assert all(codes) and "SIGKILL" in log, log
    shutil.copy(folder / "checkpoint", folder / "when killed")
    codes, log = torchrun("resume", folder / "cache", folder)
    assert codes == [0, 0], log
    return folder


def results(folder, name):
    return [torch.load(folder / f"{name}-{rank}.pt") for rank in range(2)]


def test_killed_and_resumed_ends_with_the_same_weights(folder):
    for whole, resumed in zip(results(folder, "whole"), results(folder, "resumed"), strict=True):
        assert len(whole["seen"]) == 24 and resumed["seen"] == whole["seen"][6:]
        assert torch.equal(resumed["weights"], whole["weights"])


def test_resumed_on_one_rank_ends_with_the_same_weights_to_rounding(folder, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    then = torch.load(folder / "when killed")["model"]
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        alone = jobs.train(jobs.RECIPES[0], folder / "cache", folder / "when killed", jobs.unet)
    finally:
        dist.destroy_process_group()
    expected = results(folder, "whole")[0]["weights"]
    torch.testing.assert_close(alone["weights"], expected, rtol=0, atol=1e-5)
    assert (torch.cat([tensor.flatten() for tensor in then.values()]) - expected).abs().max() > 1e-2


@pytest.mark.parametrize("recipe", jobs.RECIPES)
def test_each_recipe_resumes_exactly(folder, recipe):
    for result, bare in zip(results(folder, recipe), results(folder, jobs.RECIPES[0]), strict=True):
        assert result["whole"]["seen"] == bare["whole"]["seen"]
        for stopped, saved in ((7, 6), (13, 12)):
            assert result[stopped]["seen"] == result["whole"]["seen"][saved:]
            assert torch.equal(result[stopped]["weights"], result["whole"]["weights"])


def test_ranks_that_disagree_are_stopped_and_a_group_sets_the_place(folder):
    first, second = results(folder, "ranks")
    snapshots, seeds = second["errors"]
    assert "rank 1 has snapshot 2" in snapshots and "rank 0 has 1" in snapshots and "rank 1 has seed 1" in seeds
    assert first["keys"] == second["keys"] and len(set(first["keys"])) == 40


def test_a_rank_with_a_head_start_stops_every_rank(folder):
    for result in results(folder, "head starts"):
        for name, steps in {"one looks": 1, "one looks at three": 3, "one loads a state": 31}.items():
            assert result[name][0] == steps and "The ranks are out of step" in result[name][1], name
        for name in ("all look", "all look at three", "one looks and goes back"):
            assert result[name] == (40, None), name


@pytest.mark.parametrize("mode", jobs.APART)
def test_ranks_in_different_buckets_have_the_gradient_of_one_process_over_their_samples(folder, mode):
    latents = {real([batch])[0]: batch["latents"] for batch in lc.LatentStream(folder / "cache")}
    first, second = (result[mode] for result in results(folder, "gradients"))
    assert sorted(number for _, numbers in first + second for number in numbers) == list(range(40))
    model = jobs.packed_example()[0] if mode == "packed" else jobs.convolution()
    for (gradient, ours), (_, theirs) in zip(first, second, strict=True):
        model.zero_grad()
        errors = [(alone(model, latents[n]) if mode == "packed" else model(latents[n])).square() for n in ours + theirs]
        torch.stack([error.mean() for error in errors]).mean().backward()
        torch.testing.assert_close(gradient, jobs.gradient_of(model), rtol=1e-4, atol=1e-6)


def alone(block, latent):
    """The error of the packed example on one sample, with nothing of the stream's packing."""
    patches = torch.nn.functional.pixel_unshuffle(latent, 2)[0]
    tokens, places = patches.flatten(1).T, torch.cartesian_prod(*map(torch.arange, (1, *patches.shape[1:])))
    noise = tokens.flip(1)
    return block(tokens + noise, {"positions": places, "sample_index": torch.zeros(len(tokens))}) - noise


def test_the_ranks_compare_afresh_after_torchrun_has_restarted_them(tmp_path):
    cache = write_cache(tmp_path / "cache", [Part(4)])
    publish(tmp_path / "cache", cache.snapshot, cache.shards)
    first, second = two_agents("stream", tmp_path)
    assert (first["restarts"], second["restarts"]) == (0, 1)
    assert first["errors"] == [] and "rank 1 has seed 1, but rank 0 has 0" in second["errors"][0]
