"""Every family, from pixels and captions to the denoiser, against its diffusers pipeline."""

import json

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from diffusers.image_processor import VaeImageProcessor
from PIL import Image

import latentcache as lc
from latentcache.errors import UsageError
from latentcache.models import FAMILIES, get_family
from latentcache.models.vae.architectures import kind_of
from tests.models.oracle import assert_same_embeddings, downloaded, encode_prompt, pipeline_for
from tests.models.watching import HEIGHT, LEFT, WIDTH, assert_called_as_in_the_pipeline, assert_equal_in_float16, watch
from tests.support import picture, psnr, run
from tests.tiny import tiny_vae

PRETRAINED = [name for name in FAMILIES if name not in ("builtin", "qwen-image-edit")]  # which needs a reference


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Two pictures that reach their bucket by cropping alone, so that the VAE's input is known exactly."""
    folder = tmp_path_factory.mktemp("photos")
    for seed, caption in enumerate(["A fox", "a heron in the reeds"]):
        picture(WIDTH + 2 * LEFT, HEIGHT, seed).save(folder / f"{seed}.png")
        (folder / f"{seed}.txt").write_text(caption)
    return folder


def streamed(photos, cache, **options):
    lc.encode(photos, cache, buckets=f"{WIDTH}x{HEIGHT}", step=32, device="cpu", **options)
    (batch,) = lc.LatentStream(cache, batch_size=2, device="cpu")
    return batch


def crops(photos, batch):
    return np.stack([np.asarray(Image.open(photos / path))[:, LEFT:-LEFT] for path in batch["paths"]])


@torch.no_grad()
def stock_latents(vae, photos, batch):
    pixels = torch.from_numpy(crops(photos, batch)).permute(0, 3, 1, 2).contiguous() / 127.5 - 1
    output = vae.encode(pixels.unsqueeze(2) if kind_of(vae).has_frames else pixels)
    return output.latent_dist.mode() if hasattr(output, "latent_dist") else output[0]


@pytest.mark.parametrize("name", PRETRAINED)
def test_a_streamed_batch_is_what_the_pipeline_gives_its_denoiser(name, photos, tmp_path, monkeypatch):
    pipe = pipeline_for(name)
    denoiser = pipe.components.get("unet") or pipe.transformer
    batch = streamed(photos, tmp_path / "cache", model=name, vae=pipe.vae, text_embeddings=True, text_encoder=pipe)
    text = encode_prompt(name, pipe, batch["captions"])
    assert_same_embeddings(batch, text)

    seen = watch(name, pipe, denoiser, batch, monkeypatch)
    # The pipeline undid its own normalisation and packing before decoding, which must give what the VAE encoded.
    assert_equal_in_float16(seen["raw"], stock_latents(pipe.vae, photos, batch))

    assert_called_as_in_the_pipeline(name, pipe, denoiser, batch, text, seen)


@pytest.mark.parametrize(
    ("name", "repo", "scale"),
    [("sdxl", "stabilityai/sdxl-vae", 0.13025), ("sd15", "stabilityai/sd-vae-ft-mse", 0.18215)],
)
def test_the_default_pretrained_vaes(name, repo, scale, photos, tmp_path):
    vae = AutoencoderKL.from_pretrained(downloaded(repo))
    batch = streamed(photos, tmp_path / "cache", model=name, precision="float32")
    # SDXL's encoder amplifies rounding: in float32, stock differs from float64 by 4e-4 of the largest value.
    assert_equal_in_float16(batch["latents"], stock_latents(vae, photos, batch) * scale, noise=1e-3)
    cache = lc.open(tmp_path / "cache", vae=vae)
    with torch.no_grad():
        (expected,) = VaeImageProcessor().postprocess(vae.decode(batch["latents"][:1] / scale).sample)
    assert psnr(lc.decode(cache, batch["latents"][:1])[0], expected) > 50


def test_a_tiny_autoencoder_is_already_at_the_denoisers_scale(photos, tmp_path):
    vae = tiny_vae("taesd")
    batch = streamed(photos, tmp_path / "cache", model="sd15", vae=vae)
    assert_equal_in_float16(batch["latents"], stock_latents(vae, photos, batch))


@pytest.mark.parametrize(
    ("donor", "name"),
    [
        ("sdxl", "pixart-sigma"),
        ("sdxl", "hunyuan-dit"),
        ("sd15", "sd21"),
        ("flux1", "z-image"),
        ("flux2", "ideogram4"),
        ("wan21", "qwen-image"),
    ],
)
def test_families_that_share_a_vae_share_latents(donor, name, photos, tmp_path):
    theirs, ours = tiny_vae(donor), tiny_vae(name, seed=1)
    streamed(photos, tmp_path / "donor", model=donor, vae=theirs)
    options = {"model": name, "vae": ours, "buckets": f"{WIDTH}x{HEIGHT}", "step": 32, "reuse": [tmp_path / "donor"]}
    assert lc.encode(photos, tmp_path / "other weights", **options).encoded == 2

    ours.load_state_dict(theirs.state_dict())
    summary = lc.encode(photos, tmp_path / "cache", **options)
    assert (summary.encoded, summary.reused) == (0, 2)
    (batch,) = lc.LatentStream(tmp_path / "cache", batch_size=2, device="cpu")
    assert batch["model"] == name
    fresh = streamed(photos, tmp_path / "fresh", model=name, vae=ours)
    assert_equal_in_float16(batch["latents"], fresh["latents"][[fresh["paths"].index(p) for p in batch["paths"]]])


def test_an_unknown_family_names_the_nearest():
    with pytest.raises(UsageError, match="Did you mean flux"):
        get_family("Flux")


def test_the_command_lists_every_family():
    assert [line.split()[0] for line in run("models").stdout.splitlines()[1:]] == [*FAMILIES, "custom"]
    sana = next(row for row in json.loads(run("models", "--json").stdout) if row["name"] == "sana")
    assert (sana["channels"], sana["factor"], sana["multiple"]) == (32, 32, 32)
