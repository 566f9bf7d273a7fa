import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch
from diffusers.image_processor import VaeImageProcessor
from safetensors.torch import save_file

from latentcache.errors import LatentCacheError, MissingError, UsageError
from latentcache.models import (
    FAMILIES,
    VaeIdentity,
    decode_latents,
    get_family,
    identify_vae,
    load_vae,
    vae_fingerprint,
)
from tests.support import shared
from tests.tiny import full_vae, tiny_vae

SDXL = get_family("sdxl")
ONE_OF_EACH = ["sdxl", "flux1", "flux2", "sana", "qwen-image", "wan22"]


@pytest.fixture
def folder(tmp_path):
    tiny_vae("sdxl").save_pretrained(tmp_path / "vae")
    return tmp_path / "vae"


def narrowed(name, vae):
    """The family with a small VAE's configuration, which is where a single file gets its own."""
    family = get_family(name)
    return replace(family, vae=family.vae.but(**{k: v for k, v in vae.config.items() if not k.startswith("_")}))


def renamed(tensors, rules):
    for pattern, replacement in rules:
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


def original_kl(tensors, nested=False):
    """The layout of Stability's and Black Forest Labs' files."""
    tensors = {n: t[..., None, None] if ".to_" in n and t.ndim == 2 else t for n, t in tensors.items()}
    return renamed(
        tensors,
        [
            (r"up_blocks\.(\d)", lambda m: f"up.{3 - int(m[1])}"),
            (r"down_blocks", "down"),
            (r"mid_block\.resnets\.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
            (r"mid_block\.attentions\.0", "mid.attn_1"),
            (r"(up|down)samplers\.0", r"\1sample"),
            (r"to_out\.0", "proj_out"),
            (r"to_([qkv])", r"\1"),
            (r"resnets", "block"),
            (r"conv_shortcut", "nin_shortcut"),
            (r"group_norm", "norm"),
            (r"conv_norm_out", "norm_out"),
            *([(r"^quant", "encoder.quant"), (r"^post_quant", "decoder.post_quant")] if nested else []),
        ],
    )


def original_wan(tensors):
    """The layout of Wan's own files, which Qwen-Image's single files share."""
    residual = "encoder.down_blocks.0.resnets.0.conv1.weight" in tensors
    blocks = [
        (r"(up|down)_blocks\.(\d)\.resnets\.", r"\1samples.\2.\1samples."),
        (r"(up|down)_blocks\.(\d)\.\1sampler\.", lambda m: f"{m[1]}samples.{m[2]}.{m[1]}samples.{2 + (m[1] == 'up')}."),
    ]
    flat = [
        (r"down_blocks", "downsamples"),
        (r"up_blocks\.(\d)\.resnets\.(\d)", lambda m: f"upsamples.{4 * int(m[1]) + int(m[2])}"),
        (r"up_blocks\.(\d)\.upsamplers\.0", lambda m: f"upsamples.{4 * int(m[1]) + 3}"),
    ]
    layers = {"norm1": "residual.0", "conv1": "residual.2", "norm2": "residual.3", "conv2": "residual.6"}
    layers |= {"conv_shortcut": "shortcut", "norm_out": "head.0", "conv_out": "head.2", "conv_in": "conv1"}
    layers |= {"post_quant_conv": "conv2", "quant_conv": "conv1"}
    middle = [
        (r"mid_block\.resnets\.(\d)", lambda m: f"middle.{2 * int(m[1])}"),
        (r"mid_block\.attentions\.0", "middle.1"),
    ]
    return renamed(tensors, [*layers.items(), *middle, *(blocks if residual else flat)])


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_identity_is_the_same_however_the_weights_are_loaded(name, tmp_path):
    vae = tiny_vae(name)
    family = narrowed(name, vae)
    identity = identify_vae(family, vae)
    vae.save_pretrained(tmp_path / "pipeline/vae")
    vae.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    save_file(vae.state_dict(), tmp_path / "single.safetensors")
    places = ["pipeline", "pipeline/vae", "shards", "single.safetensors"]
    assert [identify_vae(family, tmp_path / place) for place in places] == [identity] * len(places)
    assert identify_vae(family, type(vae).from_pretrained(tmp_path / "pipeline/vae")) == identity
    assert VaeIdentity.from_json(json.loads(json.dumps(identity.to_json()))) == identity
    assert not identify_vae(family, tiny_vae(name, seed=1)).matches(identity)
    for dtype in (torch.float16, torch.bfloat16):
        rounded = identify_vae(family, type(vae).from_pretrained(tmp_path / "shards", torch_dtype=dtype))
        assert rounded.weights != identity.weights
        assert rounded.matches(identity)
        assert identity.matches(rounded)


@pytest.mark.parametrize(
    ("name", "prefix", "layout"),
    [
        ("sdxl", "", original_kl),
        ("sdxl", "first_stage_model.", original_kl),
        ("flux1", "vae.", original_kl),
        ("flux2", "", lambda tensors: original_kl(tensors, nested=True)),
        (
            "sd15",
            "",
            lambda t: renamed(t, [("to_q", "query"), ("to_k", "key"), ("to_v", "value"), ("to_out.0", "proj_attn")]),
        ),
        ("qwen-image", "", original_wan),
        ("wan21", "", original_wan),
        ("wan22", "", original_wan),
    ],
)
def test_single_files_in_their_publishers_layouts(name, prefix, layout, tmp_path):
    vae = tiny_vae(name)
    if "z_dim" in vae.config:  # their original names count the blocks
        vae = get_family(name).vae.but(base_dim=8, **({} if name == "qwen-image" else {"decoder_base_dim": 8})).build()
    tensors = {prefix + key: tensor for key, tensor in layout(vae.state_dict()).items()}
    others = {"model.diffusion_model.out.weight": torch.ones(3), "model_ema.decay": torch.ones(())}
    save_file(tensors | others, tmp_path / "model.safetensors")
    loaded = load_vae(narrowed(name, vae), tmp_path / "model.safetensors")
    torch.testing.assert_close(loaded.state_dict(), vae.state_dict(), rtol=0, atol=0)


def test_a_real_size_single_file_takes_its_constants_from_the_family(tmp_path):
    vae = full_vae("sdxl").half()
    save_file(original_kl(vae.state_dict()), tmp_path / "vae.safetensors")
    vae.save_config(tmp_path / "config")
    stock = diffusers.AutoencoderKL.from_single_file(str(tmp_path / "vae.safetensors"), config=str(tmp_path / "config"))
    identity = identify_vae(SDXL, tmp_path / "vae.safetensors")
    assert identity == identify_vae(SDXL, stock)
    assert identity.normalisation.scale == (0.13025,)


def test_a_tiny_autoencoders_single_file_is_recognised(tmp_path):
    vae = diffusers.AutoencoderTiny()
    save_file(vae.state_dict(), tmp_path / "taesdxl.safetensors")
    identity = identify_vae(SDXL, tmp_path / "taesdxl.safetensors")
    assert identity == identify_vae(SDXL, vae)
    assert (identity.normalisation.scale, identity.has_posterior) == ((1.0,), False)


@pytest.mark.parametrize("name", ["sdxl", "flux1"])
def test_the_table_agrees_with_published_configurations(name):
    published = json.loads(shared(f"reference/vae-configs/{name}/config.json").read_text())
    with torch.device("meta"):
        ours = json.loads(get_family(name).vae.build().to_json_string())
    assert {key: ours[key] for key in published} == published


@pytest.mark.parametrize(
    "family",
    {f.vae.class_name + str(f.channels): f for f in FAMILIES.values() if f.repo}.values(),
    ids=lambda f: f.name,
)
def test_each_real_size_architecture_fits_its_family(family):
    with torch.device("meta"):
        vae = family.vae.build()
    assert load_vae(family, vae) is vae


def test_identity_ignores_what_cannot_change_a_latent():
    vae = tiny_vae("sdxl")
    identity = identify_vae(SDXL, vae)
    vae.decoder.conv_out.weight.data += 1
    vae.register_to_config(sample_size=256, force_upcast=False, _name_or_path="elsewhere")
    vae.to(memory_format=torch.channels_last).fuse_qkv_projections()
    assert identify_vae(SDXL, vae) == identify_vae(get_family("pixart-sigma"), vae) == identity


def test_identity_sees_the_smallest_change_to_any_encoder_tensor():
    vae = tiny_vae("sdxl")
    seen = {identify_vae(SDXL, vae).weights}
    tensors = [*vae.encoder.parameters(), *vae.quant_conv.parameters()]
    for tensor in tensors:
        last = tensor.data.view(-1)[-1:]
        last.copy_(last.nextafter(last + 1))
        seen.add(identify_vae(SDXL, vae).weights)
    assert len(seen) == len(tensors) + 1


def test_settings_and_statistics_that_change_latents_do_not_match():
    vae = tiny_vae("flux2")
    flux2 = get_family("flux2")
    identity = identify_vae(flux2, vae)
    regrouped = type(vae).from_config(vae.config, norm_num_groups=2)
    regrouped.load_state_dict(vae.state_dict())
    assert not identify_vae(flux2, regrouped).matches(identity)
    vae.bn.running_mean += 0.1
    assert not identify_vae(flux2, vae).matches(identity)


def test_statistics_in_the_configuration_are_applied_before_the_scale():
    vae = tiny_vae("sdxl")
    vae.register_to_config(latents_mean=[1, 2, 3, 4], latents_std=[2, 2, 4, 4], scaling_factor=0.5)
    normalised = identify_vae(SDXL, vae).normalisation.apply(torch.full((1, 4, 1, 1), 5.0))
    assert normalised.flatten().tolist() == [1, 0.75, 0.25, 0.125]


def test_the_stamp_changes_with_the_files_even_at_the_same_size_and_date(folder, monkeypatch):
    assert vae_fingerprint(SDXL, folder) is None
    assert vae_fingerprint(SDXL, tiny_vae("sdxl")) is None
    monkeypatch.setattr("latentcache.storage.inputs.SETTLE_NS", 0)
    stamp, loaded = vae_fingerprint(SDXL, folder), load_vae(SDXL, folder)
    identity = identify_vae(SDXL, loaded)
    assert vae_fingerprint(SDXL, str(folder)) == stamp
    path = folder / "diffusion_pytorch_model.safetensors"
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(np.float32(7).tobytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert vae_fingerprint(SDXL, folder) != stamp
    assert identify_vae(SDXL, folder) != identity
    assert identify_vae(SDXL, loaded) == identity


def test_stamps_and_the_builtin_identity_import_no_model_library(folder):
    script = (
        "import sys, latentcache.models as m, latentcache.models.text;"
        f"m.vae_fingerprint(m.get_family('sdxl'), {str(folder)!r}); m.identify_vae(m.get_family('builtin'), None);"
        "print({'torch', 'diffusers', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("name", "other", "why"),
    [
        ("flux1", "sdxl", "4 channels at 1/8 size, not 16"),
        ("flux1", "wan21", "its class is AutoencoderKLWan"),
        ("wan21", "wan22", "48 channels at 1/16"),
        ("sana", "flux2", "its class is AutoencoderKLFlux2"),
        ("sd3", "taesd", "4 channels"),
    ],
)
def test_a_vae_of_another_family_is_refused(name, other, why, tmp_path):
    vae = tiny_vae(other)
    vae.save_pretrained(tmp_path)
    for place in (vae, tmp_path):
        with pytest.raises(LatentCacheError, match=f"does not fit {name}: .*{why}"):
            identify_vae(get_family(name), place)
    with pytest.raises(LatentCacheError, match=f"safetensors does not fit {name}"):
        identify_vae(get_family(name), tmp_path / "diffusion_pytorch_model.safetensors")


def configure(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / WEIGHTS).rename(f / "diffusion_pytorch_model.bin"), "never read"),
        (lambda f: os.truncate(f / WEIGHTS, 50_000), "as safetensors"),
        (lambda f: save_file({"lora": torch.ones(1)}, f / WEIGHTS), "holds no VAE"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "config.json").write_text("<html>"), "Cannot read"),
        (lambda f: (f / "config.json").write_text("[]"), "not a model's configuration"),
        (lambda f: configure(f, _class_name="UNet2DModel"), "its class is UNet2DModel"),
        (lambda f: configure(f, act_fn="unheard of"), "diffusers can build"),
        (lambda f: configure(f, layers_per_block=2), "does not match its config.json"),
        (lambda f: configure(f, mid_block_add_attention=False), "extra tensor"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_a_bad_folder_gets_one_clear_line(folder, damage, message):
    damage(folder)
    with pytest.raises(LatentCacheError, match=message) as caught:
        load_vae(SDXL, str(folder))
    assert str(folder) in str(caught.value)
    assert "\n" not in str(caught.value)


def test_other_wrong_arguments(tmp_path):
    (tmp_path / "model.ckpt").write_bytes(b"")
    with pytest.raises(LatentCacheError, match="pickle"):
        load_vae(SDXL, tmp_path / "model.ckpt")
    with pytest.raises(MissingError, match="does not exist"):
        load_vae(SDXL, "models/absent.safetensors")
    with pytest.raises(LatentCacheError, match="its class is Linear"):
        load_vae(SDXL, torch.nn.Linear(1, 1))
    with pytest.raises(LatentCacheError, match="offloading"):
        identify_vae(SDXL, tiny_vae("sdxl").to("meta"))
    with pytest.raises(UsageError, match="Leave out --vae"):
        identify_vae(get_family("builtin"), tmp_path)


@pytest.mark.parametrize("name", ["sdxl", "sana", "wan22", "taesd"])
def test_decoding_gives_diffusers_pictures(name):
    vae = tiny_vae(name)
    raw = torch.randn(2, 4 if name == "taesd" else get_family(name).channels, 2, 3)
    with torch.no_grad():
        pixels = vae.decode(raw.unsqueeze(2)).sample[:, :, 0] if name == "wan22" else vae.decode(raw).sample
    expected = np.stack(VaeImageProcessor().postprocess(pixels))
    np.testing.assert_allclose(np.stack(decode_latents(vae, raw)).astype(int), expected, atol=1)
