"""A lab's own video VAE under `--model custom`, against its own `encode`."""

import diffusers
import numpy as np
import pytest
import torch
from torch import nn

import latentcache as lc
from latentcache.report.data.cached import CachedDataset
from latentcache.report.data.planned import PlannedDataset
from latentcache.report.documents import write_preview
from tests.caches import by_path, encode, faults
from tests.clips import numbered_frame, write_video
from tests.support import make_folder, picture
from tests.tiny import seeded, tiny_vae


class Causal(nn.Module):
    """Five channels at 1/4 size. `lead` copies of the first frame come before it, which is causal at `stride` - 1."""

    def __init__(self, stride=4, lead=None, gain=1):
        super().__init__()
        self.down = seeded(lambda: nn.Conv3d(3, 10, (1, 4, 4), (1, 4, 4)), 0)
        self.up = seeded(lambda: nn.ConvTranspose3d(5, 3, (1, 4, 4), (1, 4, 4)), 0)
        self.stride, self.lead, self.gain = stride, stride - 1 if lead is None else lead, gain

    def encode(self, pixels):
        frames = torch.cat([pixels[:, :, :1]] * (self.lead + 1) + [pixels[:, :, 1:] * self.gain], 2)
        return nn.functional.avg_pool3d(self.down(frames).float(), (self.stride, 1, 1)).chunk(2, 1)

    def decode(self, latents):
        return self.up(latents).repeat_interleave(self.stride, 2)[:, :, self.lead :]


class Either(Causal):
    """Takes pictures too, and makes something else of them than of one frame."""

    def encode(self, pixels):
        if pixels.ndim == 5:
            return super().encode(pixels)
        return [2 * each[:, :, 0] for each in super().encode(pixels[:, :, None])]


def pixels(*frames):
    return torch.tensor(np.stack(frames)).permute(3, 0, 1, 2)[None] / 127.5 - 1


def clip(frames, first=0):
    return pixels(*map(numbered_frame, range(first, first + frames)))


STILL = pixels(np.array(picture(64, 64, 0)))


@pytest.fixture
def source(tmp_path):
    folder = make_folder(tmp_path / "source", 1, sizes=[(64, 64)])
    write_video(folder / "a.mkv", 20)
    return folder


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def custom(source, cache, vae, **options):
    return encode(source, cache, model="custom", vae=vae, dtype="float32", **options)


def stored(cache, path, name="latent"):
    return torch.tensor(by_path(cache)[path]["tensors"][name])[None]


@pytest.mark.parametrize(("stride", "frames"), [(1, 4), (4, 9), (5, 11), (6, 13), (16, 17)])
def test_clips_and_stills_are_the_modules_own(source, cache, stride, frames):
    vae = Causal(stride).requires_grad_(False)
    custom(source, cache, vae, frames=(1, frames), logvar=True)
    (mean, logvar), still = vae.encode(clip(frames)), vae.encode(STILL)[0]
    torch.testing.assert_close(stored(cache, "a.mkv"), mean)
    torch.testing.assert_close(stored(cache, "a.mkv", "logvar"), logvar)
    torch.testing.assert_close(stored(cache, "000.png"), still[:, :, 0])
    stream = lc.LatentStream(cache, 1, dtype=torch.float32, posterior="mean")
    batches = sorted((batch["latents"] for batch in stream), key=lambda each: each.shape[2])
    torch.testing.assert_close(batches, [still, mean])
    for latents in batches:
        expected = ((vae.decode(latents)[0].permute(1, 2, 3, 0) + 1) * 127.5).clamp(0, 255)
        np.testing.assert_allclose(np.stack(lc.decode(cache, latents, vae=vae)[0]), expected, atol=0.6)


def test_the_self_check_of_a_narrow_format_takes_any_stride(source, cache):
    custom(source, cache, Causal(6), frames=7, precision="bfloat16")
    torch.testing.assert_close(stored(cache, "a.mkv"), Causal(6).encode(clip(7))[0].detach(), atol=0.03, rtol=0)


def other(family, **changes):
    vae = tiny_vae(family)
    return seeded(lambda: type(vae).from_config(vae.config, **changes), 0)


def wan_of_stride_2():
    constants = {"z_dim": 6, "latents_mean": [0.0] * 6, "latents_std": [1.0] * 6}
    return other("wan21", dim_mult=[1, 2, 2], temperal_downsample=[False, True], **constants)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (wan_of_stride_2, (6, 5, 16, 16)),
        (
            lambda: other("ltx-video", latent_channels=6, spatio_temporal_scaling=(1, 1, 0, 0)),
            (6, 3, 4, 4),
        ),
        (lambda: other("hunyuan-video", latent_channels=6), (6, 3, 8, 8)),
    ],
)
def test_a_diffusers_class_with_other_widths_and_strides(tmp_path, source, cache, caplog, build, shape):
    vae = build()
    vae.save_pretrained(tmp_path / "vae")
    custom(source, cache, tmp_path / "vae", frames=(1, 9))
    for path, given in (("a.mkv", clip(9)), ("000.png", STILL)):
        expected = vae.encode(given).latent_dist.mean.detach().squeeze(2)
        torch.testing.assert_close(stored(cache, path), expected, atol=1e-3, rtol=1e-3)
    assert stored(cache, "a.mkv").shape[1:] == shape and "encoder" not in caplog.text
    plan = PlannedDataset([source], 1, "custom", tmp_path / "vae", resolution=64, frames=9)
    assert shape in [plan.latent_shape(each.bucket) for each in plan.usage.buckets]


def test_a_diffusers_class_that_no_family_uses(source, cache):
    sizes = {"block_out_channels": (4,) * 4, "layers_per_block": 1, "norm_num_groups": 2, "latent_channels": 4}
    vae = seeded(lambda: diffusers.AutoencoderKLCogVideoX(**sizes), 0)
    custom(source, cache, vae, frames=(1, 9))
    torch.testing.assert_close(stored(cache, "a.mkv"), vae.encode(clip(9)).latent_dist.mean.detach())


class Pooling(nn.Module):
    def encode(self, pixels):
        return nn.functional.avg_pool3d(pixels, 4)


class Spoilt(Causal):
    def __init__(self, spoil):
        super().__init__()
        self.spoil = spoil

    def encode(self, pixels):
        return self.spoil(super().encode(pixels)[0])


@pytest.mark.parametrize(
    ("build", "options", "says"),
    [
        (Causal, {"frames": 8}, "4k\\+1 frames. Use 5 or 9"),
        (lambda: Causal(lead=0), {"frames": 8}, "must turn kn\\+1 frames.*repeats the first frame"),
        (lambda: Spoilt(lambda mean: mean.mean(2, keepdim=True)), {"frames": 9}, "makes 1 latent frames of 49"),
        (lambda: Spoilt(lambda mean: mean.transpose(1, 2)), {"frames": 9}, "must give \\(B, C, 1, H / f"),
        (Pooling, {"frames": 8}, "With a time axis.*must turn kn\\+1 frames"),
        (wan_of_stride_2, {"frames": 7}, "turns 7 frames.*can store only \\(6, 4, 8, 8\\)"),
        (lambda: tiny_vae("sd15"), {"frames": 1}, "only stills. It has no time axis"),
        (Causal, {"frames": 5, "image_condition": True}, "not for custom"),
    ],
)
def test_what_cannot_be_stored_is_refused_before_the_work(source, cache, build, options, says):
    with pytest.raises(lc.LatentCacheError, match=says):
        custom(source, cache, build(), **options)
    assert not cache.exists()


def test_a_family_refuses_another_stride(source, cache):
    with pytest.raises(lc.LatentCacheError, match="stride in time is 2, and that of wan21 is 4"):
        encode(source, cache, model="wan21", vae=other("wan21", temperal_downsample=[False, False, True]), frames=9)


@pytest.mark.parametrize("kind", [Causal, Either])
def test_stills_stay_when_clips_join_them_and_other_code_in_time_is_another_vae(source, cache, kind):
    custom(source, cache, kind())
    expected = kind().encode(STILL[:, :, 0] if kind is Either else STILL)[0].detach().squeeze(2)
    torch.testing.assert_close(stored(cache, "000.png"), expected)
    assert custom(source, cache, kind(), frames=(1, 9), force=True).encoded == 1
    assert not custom(source, cache, kind()).published and not encode(source, cache, model=None).published
    for another in (kind(stride=2), kind(gain=2)):
        with pytest.raises(lc.LatentCacheError, match="none of its latents can stay"):
            custom(source, cache, another)


def test_it_updates_appends_merges_and_resumes(tmp_path, source, cache):
    vae, more = Causal(), write_video(tmp_path / "more/c.mkv", 9, first=7).parent
    custom(source, cache, vae, frames=(1, 9))
    write_video(source / "b.mkv", 9, first=3)
    assert custom(source, cache, vae).encoded == custom(more, cache, vae, append=True).encoded == 1
    custom(make_folder(tmp_path / "stills", 1, [(64, 64)], first=5), tmp_path / "other", vae)
    lc.merge([tmp_path / "other", cache], merged := tmp_path / "merged", progress=False)
    (path,) = (path for path in by_path(merged) if path.endswith("c.mkv"))
    torch.testing.assert_close(stored(merged, path), vae.encode(clip(9, first=7))[0].detach())
    write_preview(CachedDataset(lc.open(merged), 1, 10), tmp_path / "preview.png", vae=vae)

    whole, stream, resumed = (lc.LatentStream(merged, 1) for _ in range(3))
    first = next(iter(stream))
    resumed.load_state_dict(stream.state_dict())
    expected = [batch["latents"] for batch in whole]
    torch.testing.assert_close([batch["latents"] for batch in (first, *resumed)], expected)
    assert len(expected) == 5 and faults(merged) == []


def test_a_dataset_files_lengths_follow_the_stride_from_the_first_run(tmp_path, cache):
    write_video(tmp_path / "videos/a.mkv", 20)
    file = tmp_path / "data.toml"
    file.write_text('[[datasets]]\nvideo_directory = "videos"\ncaption_extension = ".txt"\ntarget_frames = [12]\n')
    assert list(custom(file, cache, Causal()).buckets) == ["64x64x9"]
    assert not custom(file, cache, Causal()).published
