import tomllib

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import latentcache as lc
from latentcache.cli import app
from latentcache.export.musubi import export_musubi
from tests.caches import encode
from tests.clips import numbered_frame, write_video
from tests.models.features.tiny import image_parts
from tests.support import allowed_name, make_folder
from tests.tiny_pipelines import tiny_pipeline

CLIPS = {"frames": (1, 5), "clips": "chunk", "buckets": "48x32", "dtype": "float32"}


@pytest.fixture
def source(tmp_path):
    write_video(tmp_path / "source/3_dog/my_dog.mkv", 10, size=(48, 32), caption="a dog")
    return make_folder(tmp_path / "source/3_dog", 1, sizes=[(48, 32)]).parent


def second_clip():
    frames = np.stack([numbered_frame(number, (48, 32)) for number in range(5, 10)])
    return torch.from_numpy(frames).permute(3, 0, 1, 2)[None] / 127.5 - 1


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@torch.no_grad()
def test_wan_files_hold_what_an_image_to_video_pipeline_makes(source, tmp_path):
    pipe, parts, saved, out = (
        tiny_pipeline("wan21"),
        image_parts(),
        tmp_path / "pipeline",
        tmp_path / allowed_name('o"ut'),
    )
    pipe.save_pretrained(saved)
    for name, part in parts.items():
        part.save_pretrained(saved / name)
    encode(source, tmp_path / "cache", model="wan21", vae=saved, text_embeddings=True, image_condition=True, **CLIPS)
    result = CliRunner().invoke(app, ["export", str(tmp_path / "cache"), str(out), "--format", "musubi"])
    assert "Wrote 3 samples" in result.stdout

    stills, clips = tomllib.loads((out / "latentcache-musubi.toml").read_text())["datasets"]
    assert stills["cache_directory"] == stills["image_directory"] == str(out / "3_dog/stills")
    assert (clips["num_repeats"], clips["target_frames"], clips["resolution"]) == (3, [5], [48, 48])
    assert names(out / "3_dog/stills") == ["000_0048x0032_wan.safetensors", "000_wan_te.safetensors"]
    _, later, text = (out / "3_dog/clips" / name for name in names(out / "3_dog/clips"))
    assert (later.name, text.name) == ("my_dog_00005-005_0048x0032_wan.safetensors", "my_dog_wan_te.safetensors")
    with safe_open(later, "pt") as file:
        assert file.metadata().items() >= {"architecture": "wan", "width": "48", "frame_count": "5"}.items()

    def normalised(clip):
        mean, std = (torch.tensor(pipe.vae.config[f"latents_{name}"]).view(-1, 1, 1, 1) for name in ("mean", "std"))
        return (pipe.vae.encode(clip).latent_dist.mode()[0] - mean) / std

    clip, mask = second_clip(), torch.tensor([1.0, 0.0]).view(1, 2, 1, 1).expand(4, 2, 4, 6)
    first = parts["image_processor"](numbered_frame(5, (48, 32)), return_tensors="pt")
    expected = {
        "latents_2x4x6_float32": normalised(clip),
        "latents_image_2x4x6_float32": torch.cat(
            [mask, normalised(torch.cat([clip[:, :, :1], 0 * clip[:, :, 1:]], 2))]
        ),
        "clip_float16": parts["image_encoder"](**first, output_hidden_states=True).hidden_states[-2][0].half(),
    }
    torch.testing.assert_close(load_file(later), expected, atol=0.02, rtol=0.01)
    ((name, embeds),) = load_file(text).items()
    padded = pipe.encode_prompt("a dog", do_classifier_free_guidance=False, device="cpu")[0][0]
    assert name == "varlen_t5_float16" and not padded[len(embeds) :].any()
    torch.testing.assert_close(embeds.float(), padded[: len(embeds)], atol=0.02, rtol=0.02)


@torch.no_grad()
def test_hunyuan_latents_are_unscaled_and_its_text_is_padded(source, tmp_path):
    pipe = tiny_pipeline("hunyuan-video")
    encode(source, tmp_path / "cache", model="hunyuan-video", vae=pipe.vae, text_encoder=pipe, fps=16, **CLIPS)
    export_musubi(lc.open(tmp_path / "cache"), tmp_path)
    (latent,) = load_file(tmp_path / "3_dog/clips/my_dog_00005-005_0048x0032_hv.safetensors").values()
    torch.testing.assert_close(latent, pipe.vae.encode(second_clip()).latent_dist.mode()[0], atol=1e-3, rtol=1e-3)
    text = load_file(tmp_path / "3_dog/clips/my_dog_hv_te.safetensors")
    embeds, pooled, mask = pipe.encode_prompt("a dog", device="cpu")
    assert torch.equal(text["llm_mask"], mask[0])
    torch.testing.assert_close(text["llm_bfloat16"].float(), embeds[0] * mask[0, :, None], atol=0.05, rtol=0.05)
    torch.testing.assert_close(text["clipL_bfloat16"].float(), pooled[0], atol=0.05, rtol=0.05)


def test_equal_stems_stay_apart_and_a_later_export_removes_only_its_own_files(tmp_path, caplog):
    source, cache, folder = tmp_path / "source", tmp_path / "cache", tmp_path / "out/default/clips"
    for first, name in enumerate(("a/cat.mkv", "b/Cat.mkv")):
        write_video(source / name, 5, size=(48, 32), first=first)
    encode(source, cache, model="wan21", vae=tiny_pipeline("wan21").vae, **CLIPS)
    export_musubi(lc.open(cache), tmp_path / "out")
    assert [name.lower()[:6] for name in sorted(names(folder), key=str.lower)] == ["cat-2_", "cat_00"]
    assert "--text-embeddings" in caplog.text
    save_file({"own": torch.ones(1)}, folder / "own_wan.safetensors")
    (source / "b/Cat.mkv").unlink()
    lc.encode(source, cache)
    export_musubi(lc.open(cache), tmp_path / "out")
    assert len(names(folder)) == 2 and (folder / "own_wan.safetensors").exists()
    assert (folder / "cat_00000-005_0048x0032_wan.safetensors").exists()


def test_two_stretches_of_a_video_do_not_share_the_name_of_their_texts(tmp_path):
    write_video(tmp_path / "source/cat.mkv", 10, size=(48, 32), caption=None)
    (tmp_path / "source/metadata.csv").write_text("video,start_frame,end_frame,text\ncat.mkv,0,5,in\ncat.mkv,5,10,out")
    encode(tmp_path / "source", tmp_path / "cache", model="wan21", vae=tiny_pipeline("wan21").vae, **CLIPS)
    export_musubi(lc.open(tmp_path / "cache"), tmp_path / "out")
    assert sorted(name.partition("_")[0] for name in names(tmp_path / "out/default/clips")) == ["cat", "cat-2"]


def test_other_models_are_refused(source, tmp_path):
    encode(source, tmp_path / "cache", frames=5)
    with pytest.raises(lc.LatentCacheError, match="only for wan21 and hunyuan-video"):
        export_musubi(lc.open(tmp_path / "cache"), tmp_path / "out")
