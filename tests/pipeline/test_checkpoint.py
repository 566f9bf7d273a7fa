"""A user's own weights: one checkpoint, separate files, or a fine-tune's folder."""

import re
import shutil
from contextlib import contextmanager
from dataclasses import replace

import diffusers
import pytest
import torch
from safetensors.torch import load_file

import latentcache as lc
from latentcache.models import FAMILIES, get_family, identify_vae, load_vae
from latentcache.models.text import identify_text
from latentcache.models.text.loading import _warn_of_lacking
from tests.checkpoint_files import clip, open_clip, outline, prefixed, quantised, save, whole_checkpoint
from tests.cli.test_flags import cli
from tests.models.features.tiny import save_vision_model
from tests.models.oracle import assert_same_embeddings, encode_prompt, pipeline_for
from tests.models.test_text import embed
from tests.models.vae.test_vae import narrowed, original_kl, renamed
from tests.support import make_folder
from tests.tiny_pipelines import tiny_pipeline

CAPTIONS = ["A red fox", ""]
SMALL = {"buckets": "32x32", "step": 32, "device": "cpu", "progress": False}


@pytest.fixture(scope="module")
def tuned():
    return tiny_pipeline("sdxl", seed=5)


@pytest.fixture
def published(tmp_path, monkeypatch):
    """Makes a small pipeline the one that a family downloads."""

    def publish(name):
        pipe = pipeline_for(name)
        pipe.save_pretrained(tmp_path / name)
        monkeypatch.setitem(FAMILIES, name, replace(narrowed(name, pipe.vae), repo=str(tmp_path / name), vae_repo=None))
        return pipe

    return publish


@pytest.fixture
def encode(tmp_path):
    photos = make_folder(tmp_path / "photos", 2, [(32, 32)])
    return lambda cache="cache", **options: lc.encode(photos, tmp_path / cache, **SMALL | options)


def assert_made_by(pipe, cache, name="sdxl", vae=None, **options):
    (batch,) = lc.LatentStream(lc.open(cache, vae=vae or pipe.vae), 2, **options)
    expected = encode_prompt(name, pipe, batch["captions"])
    assert_same_embeddings({key: batch[key] for key in expected}, expected)


def test_the_tests_checkpoint_is_one_that_diffusers_reads(tuned, tmp_path):
    file = save(tmp_path / "tuned.safetensors", whole_checkpoint(tuned))
    loaded = diffusers.StableDiffusionXLPipeline.from_single_file(file, config=str(outline(tuned, tmp_path / "xl")))
    for part in ("unet", "vae", "text_encoder", "text_encoder_2"):
        torch.testing.assert_close(loaded.components[part].state_dict(), tuned.components[part].state_dict())


def test_a_checkpoint_gives_the_family_the_vae_and_the_encoders(tuned, published, encode, tmp_path):
    base = published("sdxl")
    file = save(tmp_path / "tuned.safetensors", whole_checkpoint(tuned))
    encode(checkpoint=file)
    assert_made_by(tuned, tmp_path / "cache")
    assert not encode().published and not encode(checkpoint=file).published

    moved = file.rename(tmp_path / "renamed.safetensors")
    with pytest.raises(lc.LatentCacheError, match=r"tuned\.safetensors' does not exist\. Give --checkpoint"):
        encode()
    assert encode(checkpoint=moved).encoded == 0  # and other encoders would need force
    assert str(file) not in str(lc.open(tmp_path / "cache").snapshot.options)

    other = save(tmp_path / "other.safetensors", whole_checkpoint(base))
    with pytest.raises(lc.LatentCacheError, match="--force"):
        encode(checkpoint=other)
    encode(unset="checkpoint", force=True)
    assert_made_by(base, tmp_path / "cache")


def test_options_win_over_the_checkpoint_and_outlast_it(tuned, published, encode, tmp_path):
    base = published("sdxl")
    file = save(tmp_path / "tuned.safetensors", whole_checkpoint(tuned))
    encode(checkpoint=file, vae=tmp_path / "sdxl", text_embeddings=False)
    assert not lc.open(tmp_path / "cache", vae=base.vae).snapshot.columns
    assert not encode(checkpoint=file).published
    lc.add_text(tmp_path / "cache", "text", device="cpu")
    assert_made_by(tuned, tmp_path / "cache", vae=base.vae)
    assert encode(checkpoint=file.rename(tmp_path / "moved.safetensors")).encoded == 0


@pytest.mark.parametrize("form", ["file", "folder"])
def test_a_fine_tune_given_as_the_vae_brings_its_encoders(form, tuned, published, encode, tmp_path):
    published("sdxl")
    tuned.save_pretrained(tmp_path / "folder")
    vae = save(tmp_path / "tuned.safetensors", whole_checkpoint(tuned)) if form == "file" else tmp_path / "folder"
    encode(model="sdxl", vae=vae, text_embeddings=True)
    assert_made_by(tuned, tmp_path / "cache")
    encode("later", model="sdxl", vae=vae)
    lc.add_text(tmp_path / "later", "clips", device="cpu")
    assert_made_by(tuned, tmp_path / "later", text="clips")


def test_another_familys_pipeline_gives_only_its_vae(tuned, published, encode, tmp_path):
    base = published("pixart-sigma")
    tuned.save_pretrained(tmp_path / "folder")
    for cache, vae in {
        "a": tmp_path / "folder",
        "b": save(tmp_path / "x.safetensors", whole_checkpoint(tuned)),
    }.items():
        encode(cache, model="pixart-sigma", vae=vae, text_embeddings=True)
        assert_made_by(base, tmp_path / cache, "pixart-sigma", vae=tuned.vae)


def test_a_cache_with_the_base_encoders_stops_until_told_which_to_keep(tuned, published, encode, tmp_path):
    base = published("sdxl")
    file = save(tmp_path / "tuned.safetensors", whole_checkpoint(tuned))
    with pytest.MonkeyPatch.context() as release:
        release.setattr("latentcache.pipeline.resolve._from_vae_files", lambda *_: {})
        encode(model="sdxl", vae=file, text_embeddings=True)
    with pytest.raises(lc.LatentCacheError, match=f"--text-encoder {re.escape(str(tmp_path / 'sdxl'))}.*--force"):
        encode()
    assert_made_by(base, tmp_path / "cache", vae=tuned.vae)

    kept = shutil.copytree(tmp_path / "cache", tmp_path / "kept")
    lc.add_text(kept, "own", device="cpu")
    assert_made_by(tuned, kept, text="own")
    assert encode("kept", text_encoder=tmp_path / "sdxl").captions_encoded == 0
    assert not encode("kept").published
    assert_made_by(base, kept, vae=tuned.vae)

    assert encode(force=True).encoded == 0
    assert_made_by(tuned, tmp_path / "cache")
    assert not encode().published


def test_a_fine_tune_that_left_the_encoders_alone_keeps_the_embeddings(published, encode, tmp_path):
    file = save(tmp_path / "tuned.safetensors", whole_checkpoint(published("sdxl")))
    encode(model="sdxl", text_embeddings=True)
    summary = encode(vae=file)
    assert (summary.encoded, summary.captions_encoded) == (0, 0)


def test_another_familys_vae_is_refused_though_the_cache_that_it_made_still_opens(published, encode, tmp_path):
    published("sdxl")
    vae = tiny_pipeline("sd15", seed=5).vae
    vae.save_pretrained(tmp_path / "vae")
    with pytest.MonkeyPatch.context() as release:
        release.setattr("latentcache.storage.inputs.SETTLE_NS", 0)
        release.setattr("latentcache.models.vae.loading.why_foreign", lambda *_: None)
        release.setattr("latentcache.pipeline.recipe.code_id", bytes)
        encode(model="sdxl", vae=tmp_path / "vae")
    for options in ({}, {"force": True}, {"cache": "new", "model": "sdxl", "vae": vae}):
        with pytest.raises(lc.LatentCacheError, match=r"does not fit sdxl: its scaling_factor is 0\.18215"):
            encode(**options)
    (batch,) = lc.LatentStream(lc.open(tmp_path / "cache", vae=vae), 2)
    assert len(lc.decode(tmp_path / "cache", batch["latents"])) == 2
    assert encode(unset="vae", force=True).encoded == 2


@contextmanager
def as_released(ignoring_scales):
    with pytest.MonkeyPatch.context() as release:
        release.setattr("latentcache.models.identity.is_quantised", lambda *_: False)
        release.setattr("latentcache.pipeline.recipe.code_id", bytes)
        if ignoring_scales:
            release.setattr("latentcache.models.weights._dequantise", lambda tensors, _: tensors)
        yield


def test_embeddings_that_ignored_their_encoders_scales_are_made_again_and_no_others(published, encode, tmp_path):
    base = published("wan21")
    for form in ("weight_scale", "int8"):
        tensors, restored = quantised(base.text_encoder.state_dict(), form)
        file = save(tmp_path / f"{form}.safetensors", tensors)
        with as_released(ignoring_scales=form == "int8"):
            encode(form, model="wan21", text_encoder=file)
        if form == "int8":
            with pytest.raises(lc.LatentCacheError, match=r"quantised .*--force"):
                encode(form)
        assert encode(form, force=True).captions_encoded == (2 if form == "int8" else 0)
        pipe = tiny_pipeline("wan21")
        pipe.text_encoder.load_state_dict(restored)
        assert_made_by(pipe, tmp_path / form, "wan21")


@pytest.mark.parametrize("form", ["weight_scale", "int8"])
def test_an_update_corrects_such_a_column_of_add_text(published, encode, tmp_path, form):
    pipe, cache = published("wan21"), tmp_path / "cache"
    tensors, restored = quantised(pipe.text_encoder.state_dict(), form)
    with as_released(ignoring_scales=form == "int8"):
        encode(model="wan21")
        lc.add_text(cache, "umt5", save(tmp_path / "umt5.safetensors", tensors), device="cpu")
    if form == "int8":
        with pytest.raises(lc.LatentCacheError, match=r"column umt5 .*quantised .*--allow text"):
            encode()
    summary = encode(allow="text" if form == "int8" else ())
    assert (summary.encoded, summary.captions_encoded) == (0, 2 if form == "int8" else 0)
    pipe.text_encoder.load_state_dict(restored)
    assert_made_by(pipe, cache, "wan21", text="umt5")
    assert not encode().published


def test_an_update_stops_at_a_column_from_weights_that_cannot_be_read(published, encode, tmp_path):
    tensors, _ = quantised(published("wan21").text_encoder.state_dict(), "int8")
    file = save(tmp_path / "umt5.safetensors", {name: tensors[name] for name in tensors if "comfy" not in name})
    with as_released(ignoring_scales=True):
        encode(model="wan21")
        lc.add_text(tmp_path / "cache", "umt5", file, device="cpu")
    with pytest.raises(lc.LatentCacheError, match=r"column umt5 may be wrong.* stored as int8.*`drop` umt5"):
        encode()
    file.unlink()
    assert not encode().published


def test_an_update_corrects_such_a_feature(encode, tmp_path):
    folder = save_vision_model(tmp_path / "dino")
    tensors, restored = quantised(load_file(folder / "model.safetensors"), "int8")
    plain = save_vision_model(tmp_path / "plain")
    save(folder / "model.safetensors", tensors)
    save(plain / "model.safetensors", restored)
    with as_released(ignoring_scales=True):
        encode(model="builtin", features={"dino": folder, "plain": plain})

    def values():
        (batch,) = lc.LatentStream(tmp_path / "cache", 2, features=["dino", "plain"])
        return batch["features"]["dino"], batch["features"]["plain"]

    assert not torch.allclose(*values(), atol=0.1)
    assert encode().features_encoded == {"dino": 2, "plain": 0}
    torch.testing.assert_close(*values())
    assert not encode().published


def test_an_unmasked_ltx_column_goes_on_as_it_began_and_a_new_one_is_masked(published, encode, tmp_path):
    pipe, cache = published("ltx-video"), tmp_path / "cache"
    with pytest.MonkeyPatch.context() as release:
        release.setitem(FAMILIES, "ltx-video", replace(FAMILIES["ltx-video"], text=get_family("ltx-video").former_text))
        encode(model="ltx-video", text_embeddings=True)
        lc.add_text(cache, "old", device="cpu")
    assert not encode().published and not lc.add_text(cache, "old", device="cpu").published
    make_folder(tmp_path / "photos", 1, [(32, 32)], first=2)
    assert encode().captions_encoded == 1
    for name in ("text", "old"):
        (batch,) = lc.LatentStream(cache, 3, text=name)
        with torch.no_grad():
            expected = pipe.encode_prompt(batch["captions"], do_classifier_free_guidance=False)[0]
        assert_same_embeddings(batch, {"prompt_embeds": expected[:, : len("picture 0") + 1]})

    (tmp_path / "photos/002.png").unlink()
    lc.drop(cache, "text")
    encode(text_embeddings=True)
    lc.add_text(cache, "new", device="cpu")
    for name in ("text", "new"):
        assert_made_by(pipe, cache, "ltx-video", text=name)
    make_folder(tmp_path / "photos", 1, [(32, 32)], first=3)
    assert not encode(text_embeddings=False).gaps


def test_separate_files_in_any_order_and_a_word_for_those_that_lack(published, encode, tmp_path, caplog):
    base, pipe = published("flux1"), tiny_pipeline("flux1", seed=5)
    denoiser = save(tmp_path / "flux.safetensors", {"double_blocks.0.img_mod.lin.weight": torch.ones(1)})
    ae = save(tmp_path / "ae.safetensors", original_kl(pipe.vae.state_dict()))
    clip_l = save(tmp_path / "clip_l.safetensors", clip(pipe.text_encoder))
    t5 = save(tmp_path / "t5xxl.safetensors", pipe.text_encoder_2.state_dict())
    flags = ["--checkpoint", denoiser, "--vae", ae, "--text-encoder", f"{t5},{clip_l}", "--buckets", "32x32"]
    cli("encode", tmp_path / "photos", tmp_path / "cache", *flags, "--step", 32, "--device", "cpu")
    assert f"{t5}, {clip_l}" in cli("info", tmp_path / "cache")
    assert_made_by(pipe, tmp_path / "cache", "flux1")
    assert not encode().published and "is used" not in caplog.text

    _warn_of_lacking.cache_clear()
    encode("partly", checkpoint=denoiser, text_encoder=clip_l)
    assert "holds no VAE" in caplog.text and "no text_encoder_2 in" in caplog.text
    pipe.text_encoder_2 = base.text_encoder_2
    assert_made_by(pipe, tmp_path / "partly", "flux1", vae=base.vae)


def test_a_smaller_flux2_does_not_get_the_default_encoder(published, encode, tmp_path):
    width = published("flux2").transformer.config.joint_attention_dim

    def denoiser(name, width):
        tensors = {"single_stream_modulation.lin.weight": torch.ones(1), "txt_in.weight": torch.ones(4, width)}
        return save(tmp_path / f"{name}.safetensors", tensors)

    with pytest.raises(lc.LatentCacheError, match="Give --text-encoder its own pipeline"):
        encode(checkpoint=denoiser("klein", width // 2))
    assert encode(checkpoint=denoiser("dev", width)).captions_encoded == 2


def all_in_one(pipe):
    parts = {"clip_l": clip(pipe.text_encoder), "clip_g": clip(pipe.text_encoder_2)}
    parts["t5xxl"] = pipe.text_encoder_3.state_dict()
    return {f"text_encoders.{part}.transformer.{n}": t for part, own in parts.items() for n, t in own.items()}


def older_qwen_names(pipe):
    tensors = pipe.text_encoder.state_dict()
    return {
        n.replace("model.language_model.", "model.").replace("model.visual", "visual"): t for n, t in tensors.items()
    }


def without_text_model(pipe):
    return {name.replace("text_model.", ""): tensor for name, tensor in whole_checkpoint(pipe).items()}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("sd15", whole_checkpoint),
        ("sd15", without_text_model),
        ("sd21", lambda pipe: prefixed("cond_stage_model.model.", open_clip(pipe.text_encoder))),
        ("sd3", all_in_one),
        ("wan21", lambda pipe: pipe.text_encoder.state_dict() | {"spiece_model": torch.ones(9, dtype=torch.uint8)}),
        ("hunyuan-video", lambda pipe: prefixed("model.", pipe.text_encoder.state_dict()) | clip(pipe.text_encoder_2)),
        ("qwen-image", older_qwen_names),
        ("z-image", lambda pipe: pipe.text_encoder.state_dict()),
        ("krea2", lambda pipe: prefixed("model.", pipe.text_encoder.state_dict())),
        ("ernie-image", lambda pipe: prefixed("model.", pipe.text_encoder.language_model.state_dict())),
        ("anima", lambda pipe: prefixed("model.", pipe.text_encoder.state_dict())),
        ("flux2", lambda pipe: prefixed("model.", pipe.text_encoder.get_decoder().state_dict())),
    ],
)
def test_each_layout_gives_its_pipelines_embeddings(name, layout, tmp_path):
    pipe = pipeline_for(name)
    places = [save(tmp_path / "own.safetensors", layout(pipe)), outline(pipe, tmp_path / "outline")]
    assert_same_embeddings(embed(get_family(name), places, CAPTIONS)[0], encode_prompt(name, pipe, CAPTIONS))


def test_the_text_recipe_follows_the_encoders_and_nothing_else_in_the_file(tuned, tmp_path):
    tensors, folder = whole_checkpoint(tuned), outline(tuned, tmp_path / "outline")

    def recipe(changed):
        file = save(tmp_path / "a.safetensors", tensors | {name: tensors[name] + 1 for name in changed})
        return identify_text(get_family("sdxl"), [file, folder])

    assert recipe([]) == recipe(["model.diffusion_model.out.2.bias"])
    assert recipe([]) != recipe(["conditioner.embedders.1.model.text_projection"])


def test_the_vae_in_an_ltx_checkpoint(tmp_path):
    vae = pipeline_for("ltx-video").vae
    downs = {"3": 8, "2.downsamplers.0": 7, "2": 6, "1.conv_out": 5, "1.downsamplers.0": 4, "1": 3}
    downs |= {"0.conv_out": 2, "0.downsamplers.0": 1}
    ups = {"3.conv_in": 7, "3.upsamplers.0": 8, "3": 9, "2.conv_in": 4, "2.upsamplers.0": 5, "2": 6}
    ups |= {"1.upsamplers.0": 2, "1": 3, "0": 1}
    rules = [(f"down_blocks.{new}", f"down.{old}") for new, old in downs.items()]
    rules += [(f"up_blocks.{new}", f"up.{old}") for new, old in ups.items()]
    rules += [("encoder.mid_block", "encoder.down.9"), ("mid_block", "up.0"), (r"\.(up|down)\.", r".\1_blocks.")]
    rules += [("resnets", "res_blocks"), ("conv_shortcut.conv", "conv_shortcut"), ("norm3", "norm3.norm")]
    rules += [("latents_(mean|std)", r"per_channel_statistics.\1-of-means")]
    file = save(tmp_path / "ltx.safetensors", prefixed("vae.", renamed(vae.state_dict(), rules)))
    torch.testing.assert_close(load_vae(narrowed("ltx-video", vae), file).state_dict(), vae.state_dict())


def test_playgrounds_statistics_normalise_its_latents(tuned, published, encode, tmp_path, monkeypatch):
    published("sdxl")
    monkeypatch.setattr("latentcache.storage.inputs.SETTLE_NS", 0)
    mean, std = (
        torch.tensor([-1.6, 1.9, -1.4, 2.5]).view(1, 4, 1, 1),
        torch.tensor([8.5, 5.9, 6.5, 5.2]).view(1, 4, 1, 1),
    )
    file = save(tmp_path / "playground.safetensors", whole_checkpoint(tuned) | {"edm_mean": mean, "edm_std": std})
    with pytest.MonkeyPatch.context() as release:
        release.setattr("latentcache.models.vae.loading._stated_normalisation", lambda _: {})
        release.setattr("latentcache.pipeline.recipe.code_id", bytes)
        encode(model="sdxl", vae=file)
    (before,) = lc.LatentStream(tmp_path / "cache", 2)
    assert encode().encoded == 0
    (after,) = lc.LatentStream(tmp_path / "cache", 2)
    torch.testing.assert_close(after["latents"], (before["latents"] / 0.13025 - mean) * 0.5 / std)


@pytest.mark.parametrize(
    ("name", "option", "file", "remedy"),
    [
        ("wan21", "vae", "Wan2.1_VAE.pth", "split_files/vae/wan_2.1_vae.safetensors"),
        ("wan22", "vae", "Wan2.2_VAE.pth", "split_files/vae/wan2.2_vae.safetensors"),
        ("wan21", "text_encoder", "models_t5_umt5-xxl-enc-bf16.pth", "umt5_xxl_fp16.safetensors"),
        ("sd15", "checkpoint", "model.ckpt", "Give --checkpoint a .safetensors file"),
    ],
)
def test_a_pickle_is_refused_with_the_file_to_use(name, option, file, remedy, published, encode, tmp_path):
    published(name)
    (tmp_path / file).write_bytes(b"PK")
    with pytest.raises(lc.LatentCacheError, match=f"pickle.*{remedy}"):
        encode(model=name, **{option: tmp_path / file})


def test_wans_own_folder_is_refused_with_the_file_to_use(tmp_path):
    (tmp_path / "config.json").write_text('{"_class_name": "WanModel"}')
    save(tmp_path / "diffusion_pytorch_model.safetensors", {"head.head.weight": torch.ones(1)})
    with pytest.raises(lc.LatentCacheError, match=r"wan_2\.1_vae\.safetensors"):
        load_vae(get_family("wan21"), tmp_path)


def test_files_that_are_not_what_they_should_be(tuned, published, encode, tmp_path):
    published("sdxl")
    tensors = whole_checkpoint(tuned)
    file = save(tmp_path / "tuned.safetensors", tensors)
    lora = save(tmp_path / "lora.safetensors", {"lora_unet_a.lora_up.weight": torch.ones(1)})
    other = save(tmp_path / "upscaler.safetensors", {"conv.weight": torch.ones(1)})
    holed = save(tmp_path / "holed.safetensors", {n: t for n, t in tensors.items() if "ln_final.bias" not in n})
    table = "conditioner.embedders.0.transformer.text_model.embeddings.token_embedding.weight"
    longer = save(tmp_path / "longer.safetensors", tensors | {table: torch.ones(999, 8)})
    (tmp_path / "cut.safetensors").write_bytes(file.read_bytes()[:-1])
    (tmp_path / "model.gguf").write_bytes(b"GGUF\3\0\0\0" + bytes(99))
    for options, message in [
        ({"checkpoint": file, "model": "flux1"}, "checkpoint of sdxl, not of flux1"),
        ({"checkpoint": lora}, "is a LoRA. Give --checkpoint the whole model"),
        ({"checkpoint": other}, "Name that with --model"),
        ({"checkpoint": other, "model": "sdxl"}, "holds no denoiser, VAE or text encoder"),
        ({"checkpoint": file, "text_encoder": lora}, "lora.safetensors holds no text encoder"),
        ({"checkpoint": longer}, "longer.safetensors holds a text encoder whose table of tokens is .999, 8."),
        ({"checkpoint": holed}, "holed.safetensors has no tensor .*final_layer_norm.bias"),
        ({"checkpoint": tmp_path / "cut.safetensors"}, "cut short. Check --checkpoint"),
        ({"checkpoint": tmp_path / "model.gguf"}, "another format"),
        ({"checkpoint": tmp_path / "absent.safetensors"}, "does not exist. Give --checkpoint"),
        ({"checkpoint": tuned}, "must be a file"),
        ({"model": "sdxl", "vae": tmp_path / "absent.safetensors", "text_embeddings": True}, "Give --vae"),
    ]:
        with pytest.raises(lc.LatentCacheError, match=message):
            encode(**options)


def test_offline_the_remedy_keeps_the_checkpoints_encoders(tuned, published, encode, tmp_path, monkeypatch):
    published("sdxl")
    monkeypatch.setitem(FAMILIES, "sdxl", replace(FAMILIES["sdxl"], repo="nobody/nothing"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    file = save(tmp_path / "tuned.safetensors", whole_checkpoint(tuned))
    with pytest.raises(lc.LatentCacheError, match=r"give --text-encoder \S*tuned\.safetensors,FOLDER"):
        encode(checkpoint=file)
    encode(checkpoint=file, text_encoder=[file, tmp_path / "sdxl"])
    assert_made_by(tuned, tmp_path / "cache")


def test_a_checkpoint_in_its_pipelines_folder_needs_no_download(tuned, tmp_path):
    file = save(outline(tuned, tmp_path) / "tuned.safetensors", whole_checkpoint(tuned))
    assert identify_vae(get_family("sdxl"), file) == identify_vae(get_family("sdxl"), tuned.vae)
    assert_same_embeddings(embed(get_family("sdxl"), file, CAPTIONS)[0], encode_prompt("sdxl", tuned, CAPTIONS))
