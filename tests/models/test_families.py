"""Every family, from pixels and captions to the denoiser, against its diffusers pipeline."""

import json
from inspect import signature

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
from tests.support import picture, psnr, run
from tests.tiny import tiny_vae

PRETRAINED = [name for name in FAMILIES if name != "builtin"]
WIDTH, HEIGHT, LEFT = 96, 64, 3
_NOT_INPUTS = {"return_dict", "attention_kwargs", "joint_attention_kwargs"}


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


def assert_equal_in_float16(found, expected, noise=1e-4):
    torch.testing.assert_close(found, expected, rtol=2**-11, atol=noise * float(expected.abs().max()))


def as_the_pipeline_keeps_them(name, pipe, latents):
    if name in ("flux1", "qwen-image"):
        return pipe._pack_latents(latents, *latents.shape)
    if get_family(name).takes_clips and latents.ndim == 4:
        latents = latents.unsqueeze(2)
    return pipe._pack_latents(latents) if name == "ltx-video" else latents


def watch(name, pipe, denoiser, batch, monkeypatch):
    """Run the pipeline on the batch, with a scheduler that changes nothing, and note what it gives each part."""
    seen, decode = {}, pipe.vae.decode

    def note_call(_, arguments, keywords):
        seen["arguments"] = signature(denoiser.forward).bind(*arguments, **keywords).arguments

    def step(prediction, timestep, sample, **_):
        seen.update(prediction=prediction, timestep=timestep)
        return (sample,)

    monkeypatch.setattr(pipe.scheduler, "step", step)
    monkeypatch.setattr(
        pipe.vae, "decode", lambda raw, *rest, **named: decode(seen.setdefault("raw", raw), *rest, **named)
    )
    offered = {
        "guidance_scale": 0.0 if name == "z-image" else 0.5,  # low enough for no pipeline to add a negative prompt
        "original_size": (HEIGHT, WIDTH + 2 * LEFT),
        "crops_coords_top_left": (0, LEFT),
        "use_resolution_binning": False,
        "clean_caption": False,
        "num_frames": 1,
    }
    if name == "qwen-image":
        offered = {"true_cfg_scale": 1.0}
    with denoiser.register_forward_pre_hook(note_call, with_kwargs=True):
        pipe(
            prompt=list(batch["captions"]),
            latents=as_the_pipeline_keeps_them(name, pipe, batch["latents"]),
            width=WIDTH,
            height=HEIGHT,
            num_inference_steps=3,
            output_type="pt",
            **{key: value for key, value in offered.items() if key in signature(pipe.__call__).parameters},
        )
    return seen


def assert_same_arguments(ours, theirs, name):
    if isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours.float(), theirs.float().expand_as(ours), rtol=1e-6, atol=1e-5, msg=name)
    elif isinstance(ours, dict):
        given = {key for key, value in theirs.items() if value is not None} - _NOT_INPUTS
        assert given <= ours.keys()
        for key, value in ours.items():
            assert_same_arguments(value, theirs.get(key), key)
    elif isinstance(ours, list | tuple):
        for one, other in zip(ours, theirs, strict=True):
            assert_same_arguments(one, other, name)
    else:
        assert ours == theirs, name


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

    ours = lc.denoiser_inputs(denoiser, batch | text, batch["latents"], seen["timestep"], guidance=0.5)
    if name in ("pixart-sigma", "sana", "ltx-video", "hunyuan-video"):  # their pipelines keep the padding, and mask it
        for key in ("encoder_hidden_states", "encoder_attention_mask"):
            seen["arguments"][key] = seen["arguments"][key][:, : ours[key].shape[1]]
        seen["arguments"]["encoder_hidden_states"] *= seen["arguments"]["encoder_attention_mask"][..., None]
    assert_same_arguments(ours, seen["arguments"], name)

    noisy = batch["latents"].clone().requires_grad_()
    prediction = lc.denoiser_output(
        batch, denoiser(**lc.denoiser_inputs(denoiser, batch, noisy, seen["timestep"], guidance=0.5))
    )
    assert prediction.shape == noisy.shape
    theirs = pipe._pack_latents(prediction) if name == "flux2" else as_the_pipeline_keeps_them(name, pipe, prediction)
    torch.testing.assert_close(theirs, seen["prediction"], rtol=0, atol=5e-3)
    prediction.square().mean().backward()
    assert noisy.grad.isfinite().all()
    assert noisy.grad.any()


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
