"""The encoder on clips, against diffusers."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from latentcache.errors import LatentCacheError, UsageError
from latentcache.models import get_family
from latentcache.models.vae.builtin import BuiltinVae
from latentcache.models.vae_encoder import Encoder
from latentcache.models.vae_encoder.cpu_operators import CpuOperators
from latentcache.models.vae_encoder.fused import FusedClips
from latentcache.models.vae_encoder.operators import Operators
from latentcache.models.vae_encoder.stock import Stock
from tests import tiny
from tests.models.vae_encoder.oracle import TensorCores, clips, error, inflated, stock_clip_latents

CPU = torch.device("cpu")
seeded = settings(max_examples=12, deadline=None, derandomize=True, database=None)
tiny_vae = cache(tiny.tiny_vae)


def fused(vae, dtype=torch.float32, logvar=False, scale=1.0):
    return FusedClips(vae, CpuOperators() if dtype == torch.float32 else Operators(), CPU, dtype, logvar, scale)


@pytest.mark.parametrize(
    ("family", "path"),
    [("wan21", "fused"), ("wan22", "fused"), ("ltx-video", "channels-last"), ("hunyuan-video", "framewise")],
)
def test_clips_and_stills_through_one_encoder(family, path, caplog):
    vae, batch = tiny_vae(family), clips(2, 64, 32, 25)
    encoder = Encoder(vae, CPU, logvar=True, dtype="float32")
    assert error(encoder.submit(batch).result(), stock_clip_latents(vae, batch, logvar=True)) < 1e-5
    assert encoder.describe()["path"] == path and not caplog.records
    single, still = encoder.submit([batch[0][:1]]).result(), encoder.submit([batch[0][0]]).result()
    assert np.array_equal(single, still[:, :, None])
    assert error(single, stock_clip_latents(vae, [batch[0][:1]], logvar=True)) < 1e-5


def test_a_wan_encoder_wide_enough_for_winograd():
    vae = tiny.seeded(get_family("wan21").vae.but(base_dim=64, dim_mult=[1, 1, 2, 2], decoder_base_dim=8).build, 0)
    batch = clips(1, 24, 16, 9)
    assert error(fused(vae)(torch.stack(batch)), stock_clip_latents(vae, batch)) < 2e-5


@seeded
@given(st.sampled_from(["wan21", "wan22"]), st.lists(st.integers(1, 3), min_size=1, max_size=4), st.booleans())
def test_the_steps_and_the_scale_change_nothing(family, steps, is_scaled):
    ends = (1 + 4 * np.cumsum(steps)).tolist()
    vae, batch = tiny_vae(family), clips(1, 32, 16, ends[-1])
    encoder = fused(vae, scale=1 / 32 if is_scaled else 1)
    encoder._steps = lambda *_: [0, *ends]
    assert error(encoder(torch.stack(batch)), stock_clip_latents(vae, batch)) < 1e-5


@pytest.mark.parametrize(("family", "frames"), [("wan21", 1), ("wan21", 5), ("wan21", 113), ("wan22", 49)])
def test_an_image_condition_is_the_latent_of_a_frame_and_then_grey(family, frames):
    vae, [clip] = tiny_vae(family), clips(1, 32, 16, 1)
    found = Encoder(vae, CPU, logvar=True, dtype="float32").submit_conditions([clip[0]], frames).result()
    expected = stock_clip_latents(vae, [clip], grey=frames - 1)
    assert max(error(found[:, :, frame], expected[:, :, frame]) for frame in range(expected.shape[2])) < 2e-6


def test_a_block_rests_only_once_it_sees_nothing_but_grey():
    vae, [clip] = tiny_vae("wan21"), clips(1, 32, 16, 1)
    encoder, calls = fused(vae), []
    encoder.blocks[0].append(lambda x: calls.append(len(x.values)) or x)
    resting = encoder(clip[None], grey=112)
    assert sum(calls) == 9
    encoder._reaches = [reach._replace(back=1000) for reach in encoder._reaches]
    torch.testing.assert_close(resting, encoder(clip[None], grey=112), rtol=0, atol=1e-7)


def test_a_stock_encoder_gives_the_same_condition():
    vae, [clip] = tiny.tiny_vae("wan21"), clips(1, 32, 16, 1)
    vae.encoder.conv_in.register_forward_hook(lambda *_: None)
    encoder = Encoder(vae, CPU, dtype="float32")
    assert error(encoder.submit_conditions([clip[0]], 9).result(), stock_clip_latents(vae, [clip], grey=8)) < 1e-6
    assert encoder.describe()["path"] == "stock"


@pytest.mark.parametrize("family", ["wan21", "wan22", "ltx-video", "hunyuan-video"])
def test_the_benchmarks_channels_last_peer_gives_the_same_latents(family):
    vae, batch = tiny_vae(family), torch.stack(clips(1, 32, 32, 9))
    peer = Stock(vae, CPU, torch.float32, logvar=False, channels_last=True)
    assert error(peer(batch), stock_clip_latents(vae, list(batch))) < 1e-5
    assert error(peer(batch[:, 0])[:, :, None], stock_clip_latents(vae, list(batch[:, :1]))) < 1e-5


def test_rescaling_brings_an_overflowing_encoder_into_float16():
    vae, batch = inflated(tiny.tiny_vae("wan21")), clips(1, frames=9)
    with TensorCores():
        plain, rescaled = (fused(vae, torch.float16, scale=scale)(torch.stack(batch)) for scale in (1, 1 / 64))
    assert not plain.isfinite().all()
    assert error(rescaled, stock_clip_latents(vae, batch)) < 0.005


def test_the_self_check_sees_frames_that_were_not_kept(monkeypatch, caplog):
    monkeypatch.setattr(FusedClips, "_keep", lambda *_: None)
    vae, batch = tiny_vae("wan21"), clips(1)
    encoder = Encoder(vae, CPU, dtype="float32")
    assert error(encoder.submit(batch).result(), stock_clip_latents(vae, batch)) < 1e-6
    assert encoder.describe()["path"] == "stock" and "disagrees with the stock module" in caplog.text


def test_a_clip_that_ran_out_of_memory_leaves_nothing_for_the_next(monkeypatch):
    vae, batch = tiny_vae("wan21"), clips(1)
    encoder = Encoder(vae, CPU, dtype="float32")
    expected, earlier = encoder.submit(batch).result(), FusedClips._with_earlier

    def second_step_fails(self, clip, start, end):
        if start:
            raise torch.OutOfMemoryError
        return earlier(self, clip, start, end)

    with monkeypatch.context() as patch, pytest.raises(LatentCacheError, match=r"One 48x32x13 clip .* fewer --frames"):
        patch.setattr(FusedClips, "_with_earlier", second_step_fails)
        encoder.submit(batch)
    assert np.array_equal(encoder.submit(batch).result(), expected)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("ltx-video", {"use_framewise_decoding": True}),
        ("hunyuan-video", {"use_framewise_encoding": False}),
        ("hunyuan-video", {"tile_sample_min_num_frames": 8, "tile_sample_stride_num_frames": 4}),
    ],
)
def test_a_modules_own_tiling_in_time_is_ignored(family, change):
    vae, batch = tiny.tiny_vae(family), clips(1, 32, 32, 25)
    expected = stock_clip_latents(vae, batch)
    vars(vae).update(change)
    assert error(stock_clip_latents(vae, batch), expected) > 1e-3
    assert error(Encoder(vae, CPU, dtype="float32", path="stock").submit(batch).result(), expected) < 1e-6
    assert error(Encoder(vae, CPU, dtype="float32").submit(batch).result(), expected) < 1e-5


@pytest.mark.parametrize(
    ("family", "frames", "rule"), [("wan21", 20, "4k"), ("ltx-video", 5, "8k"), ("sdxl", 2, "only stills")]
)
def test_a_length_off_the_rule_is_refused(family, frames, rule):
    with pytest.raises(UsageError, match=rule):
        Encoder(tiny_vae(family), CPU).submit(clips(1, frames=frames))


def test_a_vae_with_another_stride_in_time_than_it_states_is_refused():
    original = tiny_vae("ltx-video")
    vae = original.from_config(original.config, patch_size=8, spatio_temporal_scaling=(True, True, False, False))
    vae.register_to_config(spatio_temporal_scaling=original.config.spatio_temporal_scaling, patch_size=4)
    with pytest.raises(LatentCacheError, match="3 latent frames of 9"):
        Encoder(vae, CPU).submit(clips(1, 32, 32, 9))


@pytest.mark.parametrize("frames", [2, 7])
def test_builtin_encodes_frame_by_frame(frames):
    encoder, [clip] = Encoder(BuiltinVae(), CPU, logvar=True), clips(1, frames=frames)
    alone = encoder.submit(list(clip)).result()
    assert np.array_equal(encoder.submit([clip]).result()[0], alone.swapaxes(0, 1))
    [condition] = encoder.submit_conditions([clip[0]], frames).result()
    assert (
        condition.shape[1] == frames and np.array_equal(condition[:, 0], alone[0, :16]) and not condition[:, 1:].any()
    )
