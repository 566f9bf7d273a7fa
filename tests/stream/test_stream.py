"""Epochs, resuming, ranks and threads."""

import copy
import json
import os
import pickle
import subprocess
import sys
import threading
from dataclasses import replace
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from latentcache import LatentCacheError, LatentStream
from latentcache.cache import layout
from latentcache.errors import UsageError
from tests.caches import gc
from tests.support import not_on_windows
from tests.synthetic import Part, assert_same, assert_true_latents, numbers, publish, real, write_cache

pytestmark = pytest.mark.filterwarnings("ignore:.*padding")
RANDOM = {"posterior": "sample", "caption_dropout": 0.3, "seed": 5}


def saved_after(stream, steps):
    batches = list(islice(stream, steps))
    return batches, json.loads(json.dumps(stream.state_dict()))


def test_a_finished_pass_advances_the_epoch(plain):
    stream = LatentStream(plain, 4)
    first, second = list(stream), list(stream)
    assert len(first) == len(stream) == 12 and (stream.epoch, stream.step) == (2, 0)
    assert sorted(real(first)) == sorted(real(second)) == list(range(40)) and real(first) != real(second)
    assert {tuple(batch["latents"].shape) for batch in first} == set(stream.shapes)
    stream.set_epoch(1)
    assert_same(stream, second)
    assert real(LatentStream(plain, 4, seed=1)) != real(first)
    assert_same(islice(LatentStream(plain, 4, endless=True), 24), first + second)
    assert real(LatentStream(plain, 4, shuffle=False)) == [*range(25, 39), *range(25), 39]


def test_a_loop_left_early_carries_on_unless_the_epoch_is_set(plain):
    whole, stream = list(LatentStream(plain, 4)), LatentStream(plain, 4)
    assert_same([*islice(stream, 3), *islice(stream, 2)], whole[:5])
    loop = iter(stream)
    next(loop)
    stream.set_epoch(0)
    assert_same(loop, whole)


@pytest.mark.parametrize("options", [{}, {"threads": 3, "read_ahead_mb": 1, "transform": dict}])
def test_resuming_at_every_step_is_bit_identical(rich, options):
    def make(**more):
        return LatentStream(rich, 3, rank=1, world_size=2, run_length=2, endless=True, **RANDOM, **more)

    whole = list(islice(make(), 14))
    for cut in range(14):
        _, state = saved_after(make(**options), cut)
        resumed = make(**options)
        resumed.load_state_dict(state)
        assert_same(islice(resumed, 14 - cut), whole[cut:])


def test_global_batches_do_not_depend_on_the_ranks(rich):
    alone = LatentStream(rich, 6, leftovers="pad", **RANDOM)
    _, state = saved_after(alone, 2)
    ranks = [LatentStream(rich, 2, rank=rank, world_size=3, **RANDOM) for rank in range(3)]
    for stream in ranks:
        stream.load_state_dict(state)
    for whole, *shares in zip(alone, *ranks, strict=True):
        for name in ("latents", "pair_latents", "weights", "time_ids", "pooled_prompt_embeds"):
            assert torch.equal(whole[name], torch.cat([share[name] for share in shares]))
        assert all(stream.state_dict() == alone.state_dict() for stream in ranks)


def test_a_script_that_sets_the_saved_epoch_repeats_nothing(plain):
    reference = LatentStream(plain, 4)
    whole = [*reference, *reference]
    for cut in (5, 12):  # the second is saved during the last step
        stream = LatentStream(plain, 4)
        stream.load_state_dict(saved_after(LatentStream(plain, 4), cut)[1])
        rest = []
        for epoch in range(2):
            stream.set_epoch(epoch)
            rest += stream
        assert_same(rest, whole[cut:])


def test_resuming_reads_nothing_that_it_skips(tmp_path):
    cache = write_cache(tmp_path, [Part(12)], shard_samples=1)
    before, state = saved_after(LatentStream(cache, 2), 4)
    for number in real(before):
        (tmp_path / cache.shard(number).tar).unlink()
        (tmp_path / cache.shard(number).index).unlink()
    stream = LatentStream(cache, 3)
    stream.load_state_dict(state)
    assert len(stream) == 6 and sorted(real(before) + real(stream)) == list(range(12))


def test_a_state_pins_its_snapshot(tmp_path):
    write_cache(tmp_path, [Part(12)])
    running = LatentStream(tmp_path, 2)
    _, state = saved_after(running, 2)
    write_cache(tmp_path, [Part(7, (16, 16))], first=100)
    rest = list(running)
    with pytest.raises(LatentCacheError, match=r"for snapshot 1, but the stream reads snapshot 2.*next_epoch"):
        LatentStream(tmp_path, 2).load_state_dict(state)

    pinned, moving = LatentStream(tmp_path, 2, snapshot=1), LatentStream(tmp_path, 2, new_snapshot="next_epoch")
    for stream in (pinned, moving):
        stream.load_state_dict(state)
        assert stream.state_dict() == state and len(stream) == 6
        assert_same(stream, rest)
    assert sorted(real(pinned)) == list(range(12))
    assert len(moving) == 4 and sorted(real(moving)) == list(range(100, 107))

    (tmp_path / layout.snapshot_file(1)).unlink()
    with pytest.raises(LatentCacheError, match=r"Snapshot 1 is gone.*next_epoch"):
        LatentStream(tmp_path, 2).load_state_dict(state)
    moving.load_state_dict(state)
    assert (moving.epoch, moving.step) == (1, 0) and sorted(real(moving)) == list(range(100, 107))


def test_a_state_fits_any_snapshot_with_the_same_shards(tmp_path):
    first = write_cache(tmp_path, [Part(12)])
    running = LatentStream(tmp_path, 2)
    _, state = saved_after(running, 2)
    rest = list(running)
    publish(tmp_path, replace(first.snapshot, options=first.snapshot.options.updated(another="option")), first.shards)
    gc(first.storage.root)
    assert not (tmp_path / layout.snapshot_file(1)).exists()
    stream = LatentStream(tmp_path, 2)
    stream.load_state_dict(state)
    assert_same(stream, rest)


def test_other_repeats_of_the_same_shards_wait_for_the_next_epoch(tmp_path):
    first = write_cache(tmp_path, [Part(12)])
    before, state = saved_after(LatentStream(tmp_path, 2), 2)
    publish(tmp_path, replace(first.snapshot, subsets=(replace(first.snapshot.subsets[0], repeats=2),)), first.shards)
    stream = LatentStream(tmp_path, 2, new_snapshot="next_epoch")
    stream.load_state_dict(state)
    assert sorted(real([*before, *stream])) == list(range(12)) and len(real(stream)) == 24


def test_a_state_from_elsewhere_is_refused(plain, rich):
    _, state = saved_after(LatentStream(plain, 4), 2)
    for stream, message in [
        (LatentStream(rich, 4), "another cache"),
        (LatentStream(plain, 4, seed=1), "seed=0, not 1"),
        (LatentStream(plain, 4, repeats={"default": 2}), "other subsets"),
        (LatentStream([plain, plain], 4), "for 1 caches"),
    ]:
        with pytest.raises(LatentCacheError, match=message):
            stream.load_state_dict(state)
    changes = [{"version": 2}, {"cursors": [99] * 3}, {"lanes": [0] * 3}, {"step": -1}, {"bucket": 3}, {"epoch": "0"}]
    for broken in [{}, None, state | {"lineages": []}, *(state | change for change in changes)]:
        with pytest.raises(UsageError, match="state"):
            LatentStream(plain, 4).load_state_dict(broken)


@pytest.mark.parametrize("names", [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")])
def test_a_launcher_decides_the_rank_even_after_the_stream_is_made(plain, monkeypatch, names):
    stream = LatentStream(plain, 2)
    monkeypatch.setenv(names[0], "1")
    monkeypatch.setenv(names[1], "3")
    for each in (pickle.loads(pickle.dumps(stream)), copy.deepcopy(stream), stream):
        assert_same(each, LatentStream(plain, 2, rank=1, world_size=3))


def test_ranks_that_cannot_compare_snapshots_say_so(tmp_path, caplog):
    write_cache(tmp_path, [Part(4)])
    list(LatentStream(tmp_path, rank=0, world_size=2, snapshot=1))
    assert not caplog.text
    list(LatentStream(tmp_path, rank=0, world_size=2))
    assert "cannot check that they opened the same snapshot" in caplog.text


def test_padding_changes_no_gradient(plain):
    def gradient(batch, divisor):
        weight = torch.tensor(1.5, requires_grad=True)
        errors = (weight * batch["latents"]).square().mean((1, 2, 3))
        return torch.autograd.grad((errors * batch["weights"]).sum() / divisor, weight)[0]

    ranks = [LatentStream(plain, 2, rank=rank, world_size=4) for rank in range(4)]
    for unpadded, *shares in zip(LatentStream(plain, 8), *ranks, strict=True):
        averaged = torch.stack([gradient(share, share["loss_divisor"]) for share in shares]).mean()
        torch.testing.assert_close(averaged, gradient(unpadded, len(unpadded["keys"])))


def test_buckets_too_small_for_the_batch_are_pointed_out(plain):
    with pytest.warns(UserWarning, match="44% of each epoch is padding"):
        LatentStream(plain, 18, leftovers="pad")
    with pytest.warns(UserWarning, match=r"never shows .*\(64x64\)"):
        LatentStream(plain, 4, leftovers="drop")
    with pytest.raises(UsageError, match="leaves nothing"):
        LatentStream(plain, 26, leftovers="drop")


def test_a_token_budget_sets_each_buckets_batch(plain):
    stream = LatentStream(plain, token_budget=12, leftovers="pad", largest_first=True)
    assert stream.shapes == [(1, 4, 8, 8), (4, 4, 6, 2), (6, 4, 2, 4)]
    assert numbers(next(iter(stream))) == [39]
    assert [shape[0] for shape in LatentStream(plain, 5, token_budget=12, leftovers="pad").shapes] == [1, 4, 5]


class Wrapper(IterableDataset):
    def __init__(self, cache):
        self.root = cache.storage.root

    def __iter__(self):
        return iter(LatentStream(self.root, 2))


def test_a_dataloader_is_refused(plain):
    for loader in (DataLoader(LatentStream(plain, 2)), DataLoader(Wrapper(plain), batch_size=None, num_workers=1)):
        with pytest.raises(UsageError, match="Loop over it directly"):
            next(iter(loader))


def test_a_transform_runs_in_order_in_another_thread(plain):
    def transform(batch):
        if 39 in numbers(batch):
            raise KeyError("the user's own")
        return threading.current_thread(), numbers(batch)

    stream, results = LatentStream(plain, 4, shuffle=False, transform=transform), []
    with pytest.raises(KeyError, match="the user's own"):
        results += stream
    assert stream.step == 11 and threading.current_thread() not in {thread for thread, _ in results}
    assert [number for _, batch in results for number in batch] == real(LatentStream(plain, 4, shuffle=False))[:-1]


@not_on_windows("does not list open files in /dev/fd")
def test_leaving_early_leaks_no_thread_and_no_file(plain):
    threads, files = set(threading.enumerate()), len(os.listdir("/dev/fd"))

    def leaks():
        return set(threading.enumerate()) - threads or len(os.listdir("/dev/fd")) > files

    for _ in LatentStream(plain, 1, threads=3, transform=dict):
        assert leaks()
        break
    assert not leaks()
    with LatentStream(plain, 1) as stream:
        held = iter(stream)
        next(held)
    assert not leaks()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("count", "bucket"), [(4200, (32, 16)), (70, (1024, 1024))])
def test_batches_that_are_kept_outlive_the_reused_buffers(tmp_path_factory, threads, count, bucket):
    cache = write_cache(tmp_path_factory.mktemp("large"), [Part(count, bucket)], shard_samples=1000)
    stream = LatentStream(cache, count // 30, read_ahead_mb=1, threads=threads)
    kept = [batch | {"latents": batch["latents"][:]} for step, batch in enumerate(stream) if step % 3]
    assert len(set(real(kept))) == len(real(kept)) > count / 2
    assert_true_latents(kept)


@pytest.mark.parametrize(
    "options",
    [
        *({"batch_size": 0}, {"batch_size": 2.0}, {"seed": -1}, {"leftovers": "keep"}, {"posterior": "mode"}),
        *({"rank": 1}, {"rank": 2, "world_size": 2}, {"group": -100}, {"device": "gpu"}, {"dtype": torch.int8}),
        *({"caption_dropout": 10}, {"keep_tags": 1}, {"repeats": 3}, {"weights": {"default": -1}}, {"threads": 0}),
        *({"new_snapshot": "soon"}, {"run_length": 0}, {"transform": 1}, {"metadata": True}, {"max_damaged": -1}),
        *({name: "false"} for name in ("shuffle", "validation", "endless", "largest_first", "pick_line")),
        *({name: "false"} for name in ("shuffle_tags", "text_embeddings")),
    ],
    ids=str,
)
def test_a_wrong_option_is_named(plain, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        LatentStream(plain, **options)


def test_a_script_imports_no_model_library_and_exits_with_a_loop_open(plain):
    script = (
        "import sys, latentcache as lc; loop = iter(lc.LatentStream(sys.argv[1], transform=dict)); next(loop);"
        "print({'diffusers', 'transformers', 'fsspec', 'PIL'} & set(sys.modules))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, plain.storage.root], capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "set()\n", "")
