"""Running a diffusers pipeline on a batch, and comparing what its denoiser is given with what we give it."""

from inspect import signature

import diffusers
import torch
from diffusers.schedulers.scheduling_utils import SchedulerOutput

import latentcache as lc
from latentcache.models import get_family
from tests.models.oracle import encode_prompt

WIDTH, HEIGHT, LEFT = 96, 64, 3
_NOT_INPUTS = {"return_dict", "attention_kwargs", "joint_attention_kwargs"}


def assert_equal_in_float16(found, expected, noise=1e-4):
    torch.testing.assert_close(found, expected, rtol=2**-11, atol=noise * float(expected.abs().max()))


def as_the_pipeline_keeps_them(name, pipe, latents):
    if get_family(name).denoiser.name in ("flux1", "qwen", "krea2", "chroma"):
        return pipe._pack_latents(latents, *latents.shape)
    if name == "ideogram4":
        return latents.permute(0, 2, 3, 1).flatten(1, 2)
    if (get_family(name).takes_clips or name == "anima") and latents.ndim == 4:
        latents = latents.unsqueeze(2)
    return pipe._pack_latents(latents) if name == "ltx-video" else latents


def watch(name, pipe, denoiser, batch, monkeypatch, **given):
    """Run the pipeline on the batch, with a scheduler that changes nothing, and note what it gives each part."""
    seen, decode = {}, pipe.vae.decode

    def note_call(_, arguments, keywords):
        if name == "chroma":  # its pipeline gives floats, which mask nothing, and its publisher's code booleans
            keywords = keywords | {"attention_mask": keywords["attention_mask"].bool()}
        seen["arguments"] = signature(denoiser.forward).bind(*arguments, **keywords).arguments
        return arguments, keywords

    def step(prediction, timestep, sample, **_):
        seen.update(prediction=prediction, timestep=timestep)
        return SchedulerOutput(sample)

    monkeypatch.setattr(pipe.scheduler, "step", step)
    monkeypatch.setattr(
        pipe.vae, "decode", lambda raw, *rest, **named: decode(seen.setdefault("raw", raw), *rest, **named)
    )
    offered = {
        "guidance_scale": 0.0 if name in ("z-image", "krea2") else 0.5,  # so that no pipeline adds a negative prompt
        "original_size": (HEIGHT, WIDTH + 2 * LEFT),
        "crops_coords_top_left": (0, LEFT),
        "use_resolution_binning": False,
        "clean_caption": False,
        "num_frames": 1,
        "max_area": WIDTH * HEIGHT,
    }
    if name.startswith("qwen-image"):
        offered = {"true_cfg_scale": 1.0}
    if name == "ideogram4":
        offered = {"guidance_scale": 1.0, "guidance_schedule": None, "max_sequence_length": 64}
    if name == "anima":
        pipe.update_components(guider=diffusers.ClassifierFreeGuidance(1.0))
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


def without_padding(name, given, tokens):
    """A pipeline's arguments with only so many tokens of text, and zeros for those that it masks."""
    if name == "ideogram4":  # which pads in front, in one sequence with the image
        spare = int((given["indicator"] == 0).all(0).sum())
        return {key: value[:, spare:] if getattr(value, "ndim", 0) > 1 else value for key, value in given.items()}
    if name not in ("pixart-sigma", "sana", "ltx-video", "hunyuan-video", "krea2", "chroma"):
        return given
    text, key = given["encoder_hidden_states"], "attention_mask" if name == "chroma" else "encoder_attention_mask"
    mask, of_image = given[key].tensor_split([text.shape[1]], dim=1)
    mask, order = (each[:, :tokens] for each in mask.sort(descending=True, stable=True))  # Krea pads in the middle
    kept = torch.stack([row[own] for row, own in zip(text, order, strict=True)])
    kept[~mask.bool()] = 0
    ids = {each: given[each][text.shape[1] - tokens :] for each in ("txt_ids", "position_ids") if each in given}
    return given | ids | {"encoder_hidden_states": kept, key: torch.cat([mask, of_image], dim=1)}


def assert_called_as_in_the_pipeline(name, pipe, denoiser, batch, text, seen, **options):
    """The arguments and the prediction are the pipeline's, and gradients reach the latents."""
    if name == "anima":
        options["text_conditioner"] = pipe.text_conditioner
    ours = lc.denoiser_inputs(denoiser, batch | text, batch["latents"], seen["timestep"], guidance=0.5, **options)
    assert_same_arguments(ours, without_padding(name, seen["arguments"], text["prompt_embeds"].shape[1]), name)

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
