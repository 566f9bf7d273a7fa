"""Which family a pipeline or a checkpoint is taken for, and what is refused."""

import json

import diffusers
import pytest
import torch

import latentcache as lc
from latentcache.errors import LatentCacheError, UsageError
from latentcache.models import get_family, identify_vae
from latentcache.models.files import Folder
from latentcache.models.pipelines import families_of
from latentcache.models.single_file import SingleFile
from latentcache.models.text import TextEncoder, identify_text
from latentcache.pipeline.resolve import resolve_options
from tests.checkpoint_files import save
from tests.models.oracle import assert_same_embeddings, encode_prompt, pipeline_for, stacked
from tests.support import make_folder
from tests.tiny import tiny_vae

CPU = torch.device("cpu")


def folder_of(class_name, folder):
    index = folder / "model_index.json"
    index.write_text(
        json.dumps((json.loads(index.read_text()) if index.exists() else {}) | {"_class_name": class_name})
    )
    return Folder(str(folder), "--checkpoint")


@pytest.mark.parametrize(
    ("class_name", "names"),
    {
        "StableDiffusionXLControlNetUnionImg2ImgPipeline": "sdxl",
        "StableDiffusion3ControlNetInpaintingPipeline": "sd3 sd35",
        "FluxKontextInpaintPipeline": "flux1-kontext",
        "QwenImageEditPlusModularPipeline": "qwen-image-edit",
        "WanImageToVideoPipeline": "wan21 wan22",
        "Krea2TurboModularPipeline": "krea2",
        **dict.fromkeys(("Ideogram46Pipeline", "Flux3ModularPipeline", "QwenImage21Pipeline", "LTX2Pipeline"), ""),
        **dict.fromkeys(("QwenImageLayeredPipeline", "HunyuanVideo15Pipeline", "SanaVideoPipeline"), ""),
    }.items(),
)
def test_a_class_is_of_its_own_family_and_not_of_its_nearest_kin(class_name, names, tmp_path):
    assert [family.name for family in families_of(folder_of(class_name, tmp_path))] == names.split()


def test_a_pipeline_of_an_unknown_class_is_refused_however_it_is_given(tmp_path):
    photos, folder, pipe = make_folder(tmp_path / "photos", 1), tmp_path / "pipeline", pipeline_for("z-image")
    pipe.save_pretrained(folder)
    folder_of("ZImageOmniPipeline", folder)
    for options in ({"checkpoint": folder, "text_embeddings": False}, {"vae": folder, "text_embeddings": True}):
        with pytest.raises(UsageError, match="ZImageOmniPipeline, which is of no known family"):
            lc.encode(photos, tmp_path / "cache", model="z-image", **options)
    family = get_family("z-image")
    with pytest.raises(UsageError, match="ZImageOmniPipeline"):
        identify_text(family, diffusers.ZImageOmniPipeline(**pipe.components, siglip=None, siglip_processor=None))
    own = type("OwnPipeline", (diffusers.ZImagePipeline,), {})
    assert identify_text(family, own(**pipe.components)) == identify_text(family, pipe)


def test_a_checkpoints_folder_must_be_of_the_family(tmp_path):
    folder_of("ErnieImagePipeline", tmp_path)
    with pytest.raises(UsageError, match="a pipeline of ernie-image, not of flux2"):
        lc.encode(make_folder(tmp_path / "photos", 1), tmp_path / "cache", model="flux2", checkpoint=tmp_path)


@pytest.mark.parametrize(
    ("names", "family"),
    [
        (["net.llm_adapter.blocks.0.cross_attn.q_proj.weight"], "anima"),
        (["embed_image_indicator.weight"], "ideogram4"),
        (["embed_image_indicator.weight", "ref_latent_proj.weight"], None),
        (["double_blocks.0.img_mod.lin.weight"], "flux1"),
        (["transformer_blocks.0.img_mod.1.weight"], "qwen-image"),
    ],
)
def test_a_single_file_shows_its_family(names, family, tmp_path):
    path = save(tmp_path / "model.safetensors", dict.fromkeys(names, torch.zeros(1)))
    assert SingleFile.at(path, "--checkpoint").family == family


@pytest.mark.parametrize(
    ("tensor", "name", "base", "edit"),
    [
        ("double_blocks.0.img_mod.lin.weight", "flux1-dev-Kontext_fp8", "flux1", "flux1-kontext"),
        ("transformer_blocks.0.img_mod.1.weight", "qwen_image_edit_2511", "qwen-image", "qwen-image-edit"),
    ],
)
def test_an_edit_models_file_is_not_taken_for_its_base(tensor, name, base, edit, tmp_path):
    named, plain = (save(tmp_path / f"{each}.safetensors", {tensor: torch.zeros(1)}) for each in (name, "tuned"))
    for flags in ({"checkpoint": named}, {"checkpoint": plain, "references": "ref"}):
        with pytest.raises(UsageError, match=f"may be of {base} or of {edit}"):
            resolve_options([], flags)
        assert [resolve_options([], flags | {"model": model}).model for model in (base, edit)] == [base, edit]
    assert resolve_options([], {"checkpoint": plain}).model == base


def test_flux2s_vae_and_ideograms_do_not_pass_for_each_other():
    vae, means = tiny_vae("flux2"), torch.randn(32)
    for own, other, folded in [
        ("flux2", "ideogram4", means.repeat_interleave(4)),
        ("ideogram4", "flux2", means.repeat(4)),
    ]:
        vae.bn.running_mean.copy_(folded + torch.randn(128) * 0.02)
        assert identify_vae(get_family(own), vae, strict=True).normalisation.channels_last == (own == "ideogram4")
        with pytest.raises(LatentCacheError, match=f"does not fit {other}: its statistics are folded in another order"):
            identify_vae(get_family(other), vae, strict=True)


def test_ernie_has_its_own_epsilon():
    vae = tiny_vae("flux2")
    vae.bn.running_var.zero_()
    scales = [identify_vae(get_family(name), vae).normalisation.scale[0] for name in ("flux2", "ernie-image")]
    assert scales == pytest.approx([1e-4**-0.5, 1e-5**-0.5])


def test_krea_reads_the_layers_that_its_pipeline_names(tmp_path):
    family, pipe = get_family("krea2"), pipeline_for("krea2")
    pipe = diffusers.Krea2Pipeline(**pipe.components, text_encoder_select_layers=(3, 1))
    pipe.save_pretrained(tmp_path)
    assert identify_text(family, tmp_path)["encoders"][0]["layers"] == [3, 1]
    found = stacked([each.tensors for each in TextEncoder(family, tmp_path, CPU).encode(["a fox"])])
    assert_same_embeddings(found, encode_prompt("krea2", pipe, ["a fox"], max_sequence_length=160))


def test_an_older_diffusers_is_told_which_is_needed(monkeypatch):
    pipe = pipeline_for("anima")
    monkeypatch.delitem(vars(diffusers), "AnimaAutoBlocks")
    monkeypatch.delitem(diffusers._class_to_module, "AnimaAutoBlocks")
    with pytest.raises(LatentCacheError, match=r"anima needs diffusers 0\.39 or later"):
        identify_text(get_family("anima"), pipe)


def test_an_edit_pipeline_does_not_embed_without_its_references():
    with pytest.raises(LatentCacheError, match="Use --model qwen-image-edit with --references"):
        identify_text(get_family("qwen-image"), pipeline_for("qwen-image-edit"))
