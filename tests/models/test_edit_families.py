"""The edit families, from references of several shapes to the denoiser, against their diffusers pipelines."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from diffusers.pipelines.flux import pipeline_flux_kontext as kontext
from diffusers.pipelines.flux2.image_processor import Flux2ImageProcessor
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit as edit
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus as edit_plus
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import latentcache as lc
from latentcache.errors import UsageError
from latentcache.models import FAMILIES, get_family
from latentcache.models.text import TextEncoder, identify_text
from tests.checkpoint_files import outline, save
from tests.models.oracle import assert_same_embeddings, encode_prompt, pipeline_for, stacked
from tests.models.watching import HEIGHT, WIDTH, assert_called_as_in_the_pipeline, watch
from tests.support import picture
from tests.tiny import TEXT_WIDTH, tiny_denoiser
from tests.tiny_pipelines import family_of

CPU = torch.device("cpu")
SHRINK = 8  # both sides' references are this much smaller than at inference, to be quick
TALL, WIDE = picture(70, 117, 1), picture(150, 84, 2)
SIDES = st.integers(64, 5000)
quickly = settings(deadline=None, derandomize=True, max_examples=100)


@quickly
@given(SIDES, SIDES)
def test_kontext_stretches_to_the_nearest_of_its_pipelines_sizes(width, height):
    ratio = (width // 16) / (height // 16)
    _, *expected = min((abs(ratio - w / h), w, h) for w, h in kontext.PREFERRED_KONTEXT_RESOLUTIONS)
    assert get_family("flux1-kontext").references.fit(width, height, 1024) == (tuple(expected),) * 2


@quickly
@given(st.integers(1, 9000), st.integers(1, 9000), st.integers(16, 2048))
def test_any_picture_gets_a_size_that_the_denoiser_takes(width, height, resolution):
    for family in filter(lambda family: family.references, FAMILIES.values()):
        for scaled, side in zip(*family.references.fit(width, height, resolution), strict=True):
            assert 0 < side <= scaled < side + 16 and side % family.multiple == 0


@quickly
@given(SIDES, SIDES)
def test_qwen_stretches_to_its_pipelines_area(width, height):
    expected = edit_plus.calculate_dimensions(1024**2, width / height)
    assert get_family("qwen-image-edit").references.fit(width, height, 1024) == (expected,) * 2


@pytest.mark.parametrize("size", [(100, 70), (1024, 1024), (1500, 1001), (777, 1600)])
def test_flux2_only_shrinks_as_its_pipeline_does(size):
    scaled = Flux2ImageProcessor._resize_if_exceeds_area(Image.new("1", size)).size
    assert get_family("flux2").references.fit(*size, 1024) == (scaled, tuple(side // 16 * 16 for side in scaled))


@contextmanager
def with_image_positions(pipe):
    """Tell Qwen's encoder which tokens are an image's. It saw that itself before transformers 5."""

    def add_types(model, arguments, keywords):
        return arguments, keywords | {"mm_token_type_ids": (keywords["input_ids"] == model.config.image_token_id).int()}

    with pipe.text_encoder.register_forward_pre_hook(add_types, with_kwargs=True):
        yield


@pytest.fixture
def small_references(monkeypatch):
    monkeypatch.setattr("latentcache.models.families.qwen_image_edit._RESOLUTION", 1024 // SHRINK)
    sizes, dimensions = kontext.PREFERRED_KONTEXT_RESOLUTIONS, edit.calculate_dimensions
    monkeypatch.setattr(kontext, "PREFERRED_KONTEXT_RESOLUTIONS", [(w // SHRINK, h // SHRINK) for w, h in sizes])
    monkeypatch.setattr(edit, "calculate_dimensions", lambda area, ratio: dimensions(area / SHRINK**2, ratio))
    monkeypatch.setattr(edit_plus, "VAE_IMAGE_SIZE", (1024 // SHRINK) ** 2)


@pytest.mark.parametrize(
    ("form", "references"),
    [
        ("flux1-kontext", [TALL]),
        ("flux2", [TALL, WIDE]),
        ("flux2-klein", [WIDE]),
        ("qwen-image-edit", [TALL, WIDE]),
        ("qwen-image-edit-first", [TALL]),
    ],
)
def test_a_batch_with_references_is_what_the_pipeline_gives_its_denoiser(
    form, references, small_references, tmp_path, monkeypatch
):
    pipe, name = pipeline_for(form), family_of(form).name
    options = {"model": name, "vae": pipe.vae, "buckets": f"{WIDTH}x{HEIGHT}", "step": 32, "device": "cpu"}
    target, *folders = (tmp_path / str(number) for number in range(1 + len(references)))
    for folder, image in zip((target, *folders), (picture(WIDTH, HEIGHT, 0), *references), strict=True):
        folder.mkdir()
        image.save(folder / "edit.png")
    (target / "edit.txt").write_text("Make it snow")
    options |= {"references": folders, "reference_resolution": 1024 // SHRINK, "text_encoder": pipe}
    lc.encode(target, tmp_path / "cache", text_embeddings=True, **options)
    (batch,) = lc.LatentStream(tmp_path / "cache", batch_size=1, device="cpu")

    with with_image_positions(pipe) if name == "qwen-image-edit" else nullcontext():
        seen = watch(
            name, pipe, pipe.transformer, batch, monkeypatch, image=references if references[1:] else references[0]
        )
    theirs = seen["arguments"]
    text = {"prompt_embeds": theirs["encoder_hidden_states"]}
    text |= {"pooled_prompt_embeds": theirs["pooled_projections"]} if name == "flux1-kontext" else {}
    assert_same_embeddings(batch, text)

    # Two Lanczos filters round some pixels differently, so the references are compared first, and more loosely.
    ours = lc.denoiser_inputs(pipe.transformer, batch, batch["latents"], 0)["hidden_states"]
    assert ours.shape[1] > (WIDTH // 16) * (HEIGHT // 16)
    assert (ours - theirs["hidden_states"]).norm() < 0.005 * ours.norm()
    theirs["hidden_states"] = ours
    if name == "qwen-image-edit":  # its pipeline leaves out a mask that hides nothing
        theirs["encoder_hidden_states_mask"] = torch.ones(text["prompt_embeds"].shape[:2])
    assert_called_as_in_the_pipeline(name, pipe, pipe.transformer, batch, text, seen)


def test_qwen_embeds_each_caption_with_its_own_references_from_a_single_file(tmp_path):
    family, pipe = get_family("qwen-image-edit"), pipeline_for("qwen-image-edit")
    older = {
        name.replace("model.language_model.", "model.").replace("model.visual", "visual"): tensor
        for name, tensor in pipe.text_encoder.state_dict().items()
    }
    files = [save(tmp_path / "own.safetensors", older), outline(pipe, tmp_path / "outline")]
    prompts = [("snow", [TALL, WIDE]), ("snow", [WIDE, TALL]), ("", [WIDE]), ("a <|image_pad|> fox", [])]
    captions, references = zip(*prompts, strict=True)
    found = TextEncoder(family, files, CPU).encode(captions, references=references)
    for (caption, images), embedding in zip(prompts, found, strict=True):
        sizes = [edit_plus.calculate_dimensions(384**2, image.width / image.height) for image in images]
        seen = [image.resize(size, Image.Resampling.LANCZOS) for image, size in zip(images, sizes, strict=True)]
        with with_image_positions(pipe):
            expected = encode_prompt(family.name, pipe, [caption.replace("<|image_pad|>", " ")], image=seen or None)
        assert_same_embeddings(stacked([embedding.tensors]), expected)

    identity = identify_text(family, files)
    save(files[0], older | {"visual.merger.ln_q.weight": older["visual.merger.ln_q.weight"] * 2})
    assert identify_text(family, files) != identity


def test_the_two_forms_of_qwen_are_two_recipes_and_the_first_takes_one_reference():
    family, first = get_family("qwen-image-edit"), pipeline_for("qwen-image-edit-first")
    assert identify_text(family, first) != identify_text(family, pipeline_for("qwen-image-edit"))
    with pytest.raises(UsageError, match="2 references, and the first Qwen-Image-Edit takes one"):
        TextEncoder(family, first, CPU).encode(["snow"], references=[[TALL, WIDE]])


@pytest.mark.parametrize(
    ("name", "controls", "message"),
    [
        ("flux1", {"references": [torch.zeros(1, 16, 2, 2)]}, "flux1 reads no references"),
        ("flux1-kontext", {"references": [torch.zeros(1, 16, 2, 2)] * 2}, "2 references, and flux1-kontext takes 1"),
        ("flux1-kontext", {"pair_latents": torch.zeros(1, 16, 4, 4)}, "--references in place of --pairs"),
    ],
)
def test_a_control_that_the_denoiser_would_not_read_is_refused(name, controls, message):
    batch = {"model": name, "latents": torch.zeros(1, 16, 4, 4), "prompt_embeds": torch.zeros(1, 2, TEXT_WIDTH)}
    with pytest.raises(UsageError, match=message):
        lc.denoiser_inputs(tiny_denoiser(name), batch | controls, batch["latents"], 0)
