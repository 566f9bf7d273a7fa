"""`--model custom`, against the VAE's own `encode`."""

import json
import subprocess
import sys
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from torch import nn

import latentcache as lc
from latentcache.export import export_kohya
from latentcache.report.data.cached import CachedDataset
from latentcache.report.data.planned import PlannedDataset
from latentcache.report.documents import write_preview, write_report
from tests.caches import by_path, encode, settle
from tests.support import make_folder, picture
from tests.tiny import seeded, tiny_vae


def kl(blocks, channels, **config):
    return seeded(
        lambda: diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * blocks,
            up_block_types=["UpDecoderBlock2D"] * blocks,
            block_out_channels=[8] * blocks,
            latent_channels=channels,
            norm_num_groups=4,
            **config,
        ),
        0,
    )


class Own(nn.Module):
    """Five channels. `wrap` makes what `encode` returns from a mean and a log-variance."""

    def __init__(self, wrap=lambda mean, logvar: mean, factor=4, seed=0):
        super().__init__()
        self.down = seeded(lambda: nn.Conv2d(3, 10, factor, factor), seed)
        self.decoder = seeded(lambda: nn.ConvTranspose2d(5, 3, factor, factor), 0)
        self.dropout, self.wrap = nn.Dropout(), wrap

    def encode(self, pixels):
        return self.wrap(*self.dropout(self.down(pixels)).chunk(2, 1))

    def decode(self, latents):
        return self.decoder(self.dropout(latents))


def pixels(side=64, seed=0):
    return torch.tensor(np.array(picture(side, side, seed))).permute(2, 0, 1)[None] / 127.5 - 1


@pytest.fixture
def source(tmp_path):
    return make_folder(tmp_path / "photos", 1, sizes=((64, 64),))


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def custom(source, cache, vae, **options):
    return encode(source, cache, model="custom", vae=vae, dtype="float32", **options)


def stored(cache, name="latent"):
    return torch.tensor(by_path(cache)["000.png"]["tensors"][name])[None]


@pytest.mark.parametrize(
    ("build", "shape", "normalise"),
    [
        (lambda: kl(3, 6, scaling_factor=0.5, shift_factor=0.25), (6, 16, 16), lambda raw: (raw - 0.25) * 0.5),
        (lambda: kl(7, 2, scaling_factor=1, latents_mean=[1, 1], latents_std=[4, 4]), (2, 1, 1), lambda r: (r - 1) / 4),
        (lambda: tiny_vae("sana"), (32, 2, 2), lambda raw: raw * 0.41407),
    ],
)
def test_a_saved_vae_keeps_its_own_form_and_constants(tmp_path, source, cache, caplog, build, shape, normalise):
    vae = build()
    vae.save_pretrained(tmp_path / "vae")
    custom(source, cache, tmp_path / "vae")
    output = vae.encode(pixels())
    raw = (output.latent_dist.mean if hasattr(output, "latent_dist") else output.latent).detach()
    (batch,) = lc.LatentStream(cache, 1, dtype=torch.float32)
    assert batch["latents"].shape[1:] == shape and batch["model"] == "custom" and "encoder" not in caplog.text
    torch.testing.assert_close(batch["latents"], normalise(raw), atol=1e-3, rtol=1e-3)
    assert lc.decode(cache, batch["latents"])[0].size == (64, 64)
    assert not custom(source, cache, vae).encoded and lc.open(cache, vae=vae)
    plan = PlannedDataset([source], 1, "custom", tmp_path / "vae", resolution=64)
    assert plan.latent_shape(plan.usage.buckets[0].bucket) == shape


@pytest.mark.parametrize("family", ["flux2", "wan22"])
def test_a_familys_vae_gives_the_same_batches_as_under_its_family(tmp_path, source, cache, family):
    vae = tiny_vae(family)
    encode(source, tmp_path / "named", model=family, vae=vae, dtype="float32")
    assert custom(source, cache, vae, reuse=tmp_path / "named").encoded == 0
    (ours,), (theirs,) = lc.LatentStream(cache, 1), lc.LatentStream(tmp_path / "named", 1)
    assert torch.equal(ours["latents"], theirs["latents"])


def normal(mean, logvar):
    return torch.distributions.Normal(mean, (logvar / 2).exp())


def diffusers_output(mean, logvar):
    from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
    from diffusers.models.modeling_outputs import AutoencoderKLOutput

    return AutoencoderKLOutput(DiagonalGaussianDistribution(torch.cat([mean, logvar], 1)))


WITH_SPREAD = [normal, diffusers_output, lambda *both: both, lambda *both: (normal(*both),)]
WITHOUT = [
    lambda mean, _: mean,
    lambda mean, _: (mean, 0.0, None),
    lambda mean, _: SimpleNamespace(latents=mean),
    lambda mean, _: {"latent": mean},
]


@pytest.mark.parametrize("wrap", WITH_SPREAD + WITHOUT)
def test_any_module_with_an_encode(source, cache, wrap):
    vae = Own(wrap)
    mean, logvar = vae.down(pixels()).detach().chunk(2, 1)
    if wrap in WITHOUT:
        with pytest.raises(lc.LatentCacheError, match="no posterior"):
            custom(source, cache, vae, logvar=True)
    custom(source, cache, vae, logvar=wrap in WITH_SPREAD)
    torch.testing.assert_close(stored(cache), mean)
    if wrap in WITH_SPREAD:
        torch.testing.assert_close(stored(cache, "logvar"), logvar)
    assert vae.training


@pytest.mark.parametrize("precision", ["auto", "bfloat16"])
def test_a_factor_of_14_in_a_traced_module(tmp_path, cache, precision):
    vae = torch.jit.trace_module(Own(factor=14).eval(), {"encode": pixels(56)})
    custom(make_folder(tmp_path / "a", 1, ((56, 56),)), cache, vae, resolution=56, step=14, precision=precision)
    torch.testing.assert_close(stored(cache), vae.encode(pixels(56)).detach(), atol=0.03, rtol=0)


def test_a_namesake_or_subclass_of_a_known_class_runs_its_own_code(source, cache):
    class Scaled(diffusers.AutoencoderKL):
        def encode(self, pixels):
            return super().encode(pixels).latent_dist.mean * self.gain

    vae = kl(4, 4, scaling_factor=0.5)
    vae.__class__, vae.gain = Scaled, nn.Parameter(torch.tensor(3.0))
    custom(source, cache, vae)
    torch.testing.assert_close(stored(cache), vae.encode(pixels()).detach())
    assert lc.open(cache).snapshot.normalisation.scale == (0.5,)
    assert custom(source, cache, type("AutoencoderKL", (Own,), {})(), force=True).encoded == 1


def test_a_module_is_known_by_its_weights_and_what_it_makes_of_them(source, cache):
    custom(source, cache, Own())
    assert not custom(source, cache, Own()).published and not encode(source, cache, model=None).published
    assert lc.open(cache, vae=Own().half())
    for other in (Own(seed=1), Own(lambda mean, _: 2 * mean)):
        with pytest.raises(lc.LatentCacheError, match="other VAE weights"):
            lc.open(cache, vae=other)
        with pytest.raises(lc.LatentCacheError, match="--force"):
            custom(source, cache, other)
    assert custom(source, cache, other, force=True).encoded == 1
    assert not custom(source, cache, other).published
    make_folder(source, 1, first=1)
    with pytest.raises(lc.LatentCacheError, match="Pass vae= again"):
        encode(source, cache, model=None)


def test_a_module_that_draws_its_latent_is_warned_of(source, cache, caplog):
    class Drawing(Own):
        def encode(self, pixels):
            return normal(*self.down(pixels).chunk(2, 1)).sample()

    custom(source, cache, Drawing())
    assert "one draw" in caplog.text and not custom(source, cache, Drawing()).published


@pytest.mark.parametrize(
    ("build", "says"),
    [
        (lambda: None, "needs --vae"),
        (nn.Identity, "with an encode method"),
        (lambda: Own(lambda mean, _: "text"), "returned a str"),
        (lambda: Own(lambda mean, _: mean.long()), "int64"),
        (lambda: Own(lambda mean, _: mean.flatten(2)), r"shape \(1, 5, 4096\)"),
        (lambda: Own(lambda mean, _: 1 / 0), "ZeroDivisionError"),
        (lambda: Own(lambda mean, _: nn.functional.adaptive_avg_pool2d(mean, 32)), "for a 64x64 image"),
        (lambda: kl(2, 4, in_channels=1), "images have 3"),
        (lambda: kl(2, 4, latents_mean=[0, 0], latents_std=[1, 1]), "cannot normalise its 4 channels"),
    ],
)
def test_what_cannot_be_used_is_refused(source, cache, build, says):
    with pytest.raises(lc.LatentCacheError, match=says):
        custom(source, cache, build())


def test_files_that_do_not_describe_a_known_vae_are_refused(tmp_path, source, cache):
    kl(2, 4).save_pretrained(tmp_path / "vae")
    with pytest.raises(lc.LatentCacheError, match="single file"):
        custom(source, cache, tmp_path / "vae/diffusion_pytorch_model.safetensors")
    (tmp_path / "vae/config.json").write_text(json.dumps({"_class_name": "VQModel"}))
    with pytest.raises(lc.LatentCacheError, match=r"VQModel.*pass it as vae="):
        custom(source, cache, tmp_path / "vae")


def test_the_other_commands_work_or_say_why_not(tmp_path, source, cache):
    vae = Own()
    custom(source, cache, vae)
    (batch,) = lc.LatentStream(cache, 1, dtype=torch.float32)
    expected = (vae.decoder(stored(cache))[0].permute(1, 2, 0).detach() + 1) * 127.5
    np.testing.assert_allclose(lc.decode(cache, batch["latents"], vae=vae)[0], expected.clamp(0, 255), atol=0.6)
    dataset = CachedDataset(lc.open(cache), 1, 10)
    write_report(dataset, tmp_path / "report.html")
    assert "No latent was decoded" in (tmp_path / "report.html").read_text()
    write_preview(dataset, tmp_path / "preview.png", vae=vae)
    vae.decode = None
    with pytest.raises(lc.LatentCacheError, match="no decode method"):
        lc.decode(cache, batch["latents"], vae=vae)
    with pytest.raises(lc.LatentCacheError, match="no known denoiser"):
        lc.denoiser_output(batch, batch["latents"])
    with pytest.raises(lc.LatentCacheError, match="holds custom latents"):
        export_kohya(lc.open(cache), tmp_path / "out")


def test_a_module_reaches_worker_processes_and_fitted_buckets_stay(tmp_path, cache):
    source = make_folder(tmp_path / "photos", 1)
    assert list(custom(source, cache, Own(), max_buckets=1, executor="processes").buckets) == ["80x48"]
    make_folder(source, 5, sizes=((64, 80),), first=1)
    assert list(custom(source, cache, Own(), max_crop=0.5).buckets) == ["80x48"]


def test_a_plan_and_a_run_with_nothing_to_do_import_no_torch(tmp_path, source, cache):
    kl(3, 6).save_pretrained(tmp_path / "vae")
    settle()
    custom(source, cache, tmp_path / "vae")
    program = (
        "import sys, latentcache as lc; from latentcache.report.data.planned import PlannedDataset as Plan;"
        "_, source, cache, vae = sys.argv; assert not lc.encode(source, cache).published;"
        "assert Plan([source], 1, 'custom', vae).family.channels == 6; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, source, cache, tmp_path / "vae"], check=True)
