"""The video families, from a file's frames to the denoiser, against their diffusers pipelines."""

import diffusers
import numpy as np
import pytest
import torch
from diffusers.video_processor import VideoProcessor
from PIL import Image

import latentcache as lc
from latentcache.errors import UsageError
from latentcache.models import get_family, identify_vae
from tests.clips import numbered_frame, write_video
from tests.models.features.tiny import image_parts
from tests.models.oracle import assert_same_embeddings, encode_prompt, pipeline_for
from tests.models.watching import HEIGHT, WIDTH, assert_called_as_in_the_pipeline, assert_equal_in_float16, watch
from tests.tiny import TEXT_WIDTH, seeded, tiny_denoiser, tiny_vae

VIDEOS = {"fox.mkv": (0, "A fox"), "heron.mkv": (40, "a heron in the reeds")}  # the first frame's number, the caption


def streamed(folder, name, pipe, frames, rate=None, videos=VIDEOS, **options):
    """The videos are lossless and of their bucket's size, so the VAE's input is known exactly."""
    for path, (first, caption) in videos.items():
        write_video(folder / "videos" / path, frames, rate or get_family(name).fps, (WIDTH, HEIGHT), first, caption)
    models = {"model": name, "vae": pipe.vae, "text_embeddings": True, "text_encoder": pipe, "device": "cpu"}
    lc.encode(
        folder / "videos", folder / "cache", buckets=f"{WIDTH}x{HEIGHT}", frames=frames, fps=rate, **models, **options
    )
    (batch,) = lc.LatentStream(folder / "cache", batch_size=len(videos), device="cpu")
    return batch


def frames_of(path, count):
    return [Image.fromarray(numbered_frame(VIDEOS[path][0] + index, (WIDTH, HEIGHT))) for index in range(count)]


# HunyuanVideo's 21 frames take two of its tiles, and LTX's rate is not its usual one.
@pytest.mark.parametrize(
    ("name", "frames", "rate"),
    [("wan21", 9, None), ("wan22", 9, None), ("ltx-video", 17, 30), ("hunyuan-video", 21, None)],
)
def test_a_streamed_batch_of_clips_is_what_the_pipeline_gives_its_denoiser(name, frames, rate, tmp_path, monkeypatch):
    pipe = pipeline_for(name)
    batch = streamed(tmp_path, name, pipe, frames, rate)
    text = encode_prompt(name, pipe, batch["captions"])
    assert_same_embeddings(batch, text)

    told = {"num_frames": frames} | ({"frame_rate": rate} if rate else {})
    seen = watch(name, pipe, pipe.transformer, batch, monkeypatch, **told)
    pixels = VideoProcessor().preprocess_video([frames_of(path, frames) for path in batch["paths"]])
    with torch.no_grad():
        assert_equal_in_float16(seen["raw"], pipe.vae.encode(pixels).latent_dist.mode())
    assert_called_as_in_the_pipeline(name, pipe, pipe.transformer, batch, text, seen)

    monkeypatch.undo()
    (decoded,) = lc.decode(tmp_path / "cache", batch["latents"][1], vae=pipe.vae)
    assert len(decoded) == frames
    assert np.abs(np.stack(decoded) - 255 * seen["result"][0][1].permute(0, 2, 3, 1).numpy()).max() < 0.6


@pytest.mark.parametrize("version", ["2.1", "2.1 last", "2.2 A14B", "2.2 A14B last", "2.2 5B"])
def test_image_to_video_equals_wans_pipeline(version, tmp_path, monkeypatch):
    name = "wan22" if version == "2.2 5B" else "wan21"
    parts, options, keywords = dict(pipeline_for(name).components), {"image_condition": True}, {}
    version, has_last, _ = version.partition(" last")
    first, *_, last = frames_of("heron.mkv", 13)
    if has_last:
        options = {"last_frame": True}
    if version == "2.1":
        parts |= image_parts()
        tokens = parts["image_encoder"].config.image_size ** 2 // parts["image_encoder"].config.patch_size ** 2 + 1
        reads_image = {"image_dim": 16, "added_kv_proj_dim": 32, "pos_embed_seq_len": 2 * tokens if has_last else None}
        parts["transformer"] = tiny_denoiser(name, in_channels=36, **reads_image)
        options["features"] = {"image_embeds": str(tmp_path / "pipeline")}
    elif version == "2.2 A14B":
        parts["transformer"] = tiny_denoiser(name, in_channels=36)
    else:
        parts["expand_timesteps"], options, keywords = True, {}, {"keep_first_frame": True}
    pipe = diffusers.WanImageToVideoPipeline(**parts)
    pipe.set_progress_bar_config(disable=True)
    pipe.save_pretrained(tmp_path / "pipeline")
    only = {"heron.mkv": VIDEOS["heron.mkv"]}  # the pipeline takes one image
    batch = streamed(tmp_path, name, pipe, 13, videos=only, dtype="float32", **options)

    images = {"image": first, "last_image": last if has_last else None}
    seen = watch(name, pipe, pipe.transformer, batch, monkeypatch, num_frames=13, **images)
    theirs, exact = seen["arguments"], encode_prompt(name, pipe, batch["captions"])
    if version == "2.1":  # features are stored in float16
        states = theirs["encoder_hidden_states_image"].split(1)
        exact["features"] = dict(zip(("image_embeds", "last_image_embeds"), states, strict=False))
        for feature, expected in exact["features"].items():
            assert_equal_in_float16(batch["features"][feature].float(), expected)
    if name == "wan21":
        torch.testing.assert_close(batch["image_condition"], theirs["hidden_states"][:, 16:], rtol=0, atol=1e-5)
    assert_called_as_in_the_pipeline(name, pipe, pipe.transformer, batch, exact, seen, **keywords)


def clips_for(name, frames=3):
    latents = torch.randn(2, get_family(name).channels, frames, 4, 6)
    return {"model": name, "latents": latents, "prompt_embeds": torch.randn(2, 5, TEXT_WIDTH), "fps": 24}


def test_ltx_keeps_the_first_frame_as_its_pipeline_for_images_does(monkeypatch):
    pipe = diffusers.LTXImageToVideoPipeline(**pipeline_for("ltx-video").components)
    pipe.set_progress_bar_config(disable=True)
    batch, calls = clips_for("ltx-video"), []
    with pipe.transformer.register_forward_pre_hook(lambda _, __, named: calls.append(named), with_kwargs=True):
        pipe(
            prompt=["a", "b"], latents=pipe._pack_latents(batch["latents"]), width=192, height=128, num_frames=17,
            num_inference_steps=2, guidance_scale=1, output_type="latent",
        )  # fmt: skip
    noisy = batch["latents"].clone()
    noisy[:, :, 0] = 7
    ours = lc.denoiser_inputs(pipe.transformer, batch, noisy, calls[0]["timestep"].max(), keep_first_frame=True)
    for name in ("hidden_states", "timestep"):
        assert torch.equal(ours[name], calls[0][name])


def test_ltx_is_told_each_clips_own_rate():
    denoiser, batch = tiny_denoiser("ltx-video"), clips_for("ltx-video")

    def predicted(fps):
        return denoiser(**lc.denoiser_inputs(denoiser, batch | {"fps": fps}, batch["latents"], 500)).sample

    mixed, slow, fast = predicted(torch.tensor([8.0, 60.0])), predicted(8), predicted(60)
    torch.testing.assert_close(mixed, torch.stack([slow[0], fast[1]]), rtol=0, atol=1e-3)
    assert (slow - fast).abs().max() > 0.01
    stills = clips_for("ltx-video", 1) | {"fps": torch.zeros(2)}
    assert denoiser(**lc.denoiser_inputs(denoiser, stills, stills["latents"], 500)).sample.isfinite().all()


def test_a_denoiser_says_what_its_batch_lacks():
    batch = clips_for("wan21")

    def inputs(batch, keep_first_frame=False, **config):
        denoiser = tiny_denoiser("wan21", **config)
        return lc.denoiser_inputs(denoiser, batch, batch.get("latents"), 0, keep_first_frame=keep_first_frame)

    with pytest.raises(UsageError, match="--image-condition"):
        inputs(batch, in_channels=36)
    with pytest.raises(UsageError, match="--image-condition"):
        inputs(batch, keep_first_frame=True)
    conditioned = batch | {"image_condition": torch.zeros(2, 20, 3, 4, 6)}
    with pytest.raises(UsageError, match="image_embeds=PIPELINE"):
        inputs(conditioned, in_channels=36, image_dim=16, added_kv_proj_dim=32)
    assert torch.equal(inputs(conditioned)["hidden_states"], batch["latents"])
    with pytest.raises(UsageError, match="pack=True"):
        inputs({"model": "wan21", "tokens": torch.zeros(4, 64)})
    with pytest.raises(UsageError, match="takes no clips"):
        inputs(batch | {"model": "builtin"})


@pytest.mark.parametrize(
    ("name", "frames", "message"),
    [
        ("wan21", 80, "77 or 81"),
        ("ltx-video", 5, "1 or 9"),
        ("qwen-image", 5, "only stills"),
    ],
)
def test_a_length_off_the_familys_rule_is_refused(name, frames, message):
    with pytest.raises(UsageError, match=message):
        get_family(name).check_frames([1, frames])


def test_ltx_with_other_statistics_is_another_vae():
    family, vae = get_family("ltx-video"), tiny_vae("ltx-video")
    identity = identify_vae(family, vae)
    assert identity.matches(identify_vae(family, vae.bfloat16()))
    vae.latents_std *= 1.1
    assert not identity.matches(identify_vae(family, vae))


def test_a_later_ltx_loads_from_its_folder_and_decodes(tmp_path):
    """From 0.9.5 on the encoder halves in four steps, and the decoder takes a timestep."""
    later = get_family("ltx-video").vae.but(
        block_out_channels=(8, 16, 32, 64, 128), down_block_types=("LTXVideo095DownBlock3D",) * 4,
        layers_per_block=(1,) * 5, spatio_temporal_scaling=(True,) * 4, timestep_conditioning=True,
        downsample_type=("spatial", "temporal", "spatiotemporal", "spatiotemporal"),
        decoder_block_out_channels=(8,) * 4, decoder_layers_per_block=(1,) * 5,
        spatial_compression_ratio=32, temporal_compression_ratio=8,
    )  # fmt: skip
    vae = seeded(later.build, 0)
    vae.save_pretrained(tmp_path / "vae")
    write_video(tmp_path / "videos/fox.mkv", 9, 25, (WIDTH, HEIGHT))
    options = {"model": "ltx-video", "vae": tmp_path / "vae", "buckets": f"{WIDTH}x{HEIGHT}", "device": "cpu"}
    lc.encode(tmp_path / "videos", tmp_path / "cache", frames=9, **options)
    (batch,) = lc.LatentStream(tmp_path / "cache", 1, device="cpu")
    with torch.no_grad():
        raw = vae.encode(VideoProcessor().preprocess_video(frames_of("fox.mkv", 9))).latent_dist.mode()
    assert_equal_in_float16(lc.open(tmp_path / "cache").snapshot.normalisation.invert(batch["latents"]), raw)
    (decoded,) = lc.decode(tmp_path / "cache", batch["latents"])
    assert [frame.size for frame in decoded] == [(WIDTH, HEIGHT)] * 9
    with pytest.raises(UsageError, match=r"\(B, 128, F, h, w\)"):
        lc.decode(tmp_path / "cache", batch["latents"][:, :, 0].repeat(2, 1, 1, 1))
    with pytest.raises(UsageError, match="not a list"):
        lc.decode(tmp_path / "cache", list(batch["latents"]))
