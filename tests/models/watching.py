"""Running a diffusers pipeline on a batch, and comparing what its denoiser is given with what we give it."""

from inspect import signature

import torch

import latentcache as lc
from latentcache.models import get_family
from tests.models.oracle import encode_prompt

WIDTH, HEIGHT, LEFT = 96, 64, 3
_NOT_INPUTS = {"return_dict", "attention_kwargs", "joint_attention_kwargs"}


def assert_equal_in_float16(found, expected, noise=1e-4):
    torch.testing.assert_close(found, expected, rtol=2**-11, atol=noise * float(expected.abs().max()))


def as_the_pipeline_keeps_them(name, pipe, latents):
    if get_family(name).denoiser.name in ("flux1", "qwen"):
        return pipe._pack_latents(latents, *latents.shape)
    if get_family(name).takes_clips and latents.ndim == 4:
        latents = latents.unsqueeze(2)
    return pipe._pack_latents(latents) if name == "ltx-video" else latents


def watch(name, pipe, denoiser, batch, monkeypatch, **given):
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
    prompts = {"prompt": list(batch["captions"])}
    if name == "ltx-video":  # LTXPipeline would embed them otherwise than the publisher does
        text = encode_prompt(name, pipe, batch["captions"])
        prompts = {"prompt_embeds": text["prompt_embeds"], "prompt_attention_mask": text["prompt_mask"]}
    with denoiser.register_forward_pre_hook(note_call, with_kwargs=True):
        seen["result"] = pipe(
            **prompts,
            latents=as_the_pipeline_keeps_them(name, pipe, batch["latents"]),
            width=WIDTH,
            height=HEIGHT,
            num_inference_steps=3,
            output_type="pt",
            **{key: value for key, value in offered.items() if key in signature(pipe.__call__).parameters} | given,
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


def assert_called_as_in_the_pipeline(name, pipe, denoiser, batch, text, seen, **options):
    """The arguments and the prediction are the pipeline's, and gradients reach the latents."""
    ours = lc.denoiser_inputs(denoiser, batch | text, batch["latents"], seen["timestep"], guidance=0.5, **options)
    if name in ("pixart-sigma", "sana", "ltx-video", "hunyuan-video"):  # their pipelines keep the padding, and mask it
        for key in ("encoder_hidden_states", "encoder_attention_mask"):
            seen["arguments"][key] = seen["arguments"][key][:, : ours[key].shape[1]]
        seen["arguments"]["encoder_hidden_states"] *= seen["arguments"]["encoder_attention_mask"][..., None]
    assert_same_arguments(ours, seen["arguments"], name)

    noisy = batch["latents"].clone().requires_grad_()
    prediction = lc.denoiser_output(
        batch, denoiser(**lc.denoiser_inputs(denoiser, batch, noisy, seen["timestep"], guidance=0.5, **options))
    )
    assert prediction.shape == noisy.shape
    theirs = pipe._pack_latents(prediction) if name == "flux2" else as_the_pipeline_keeps_them(name, pipe, prediction)
    torch.testing.assert_close(theirs, seen["prediction"], rtol=0, atol=5e-3)
    prediction.square().mean().backward()
    assert noisy.grad.isfinite().all()
    assert noisy.grad.any()
