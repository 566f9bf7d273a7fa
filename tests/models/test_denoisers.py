import pytest
import torch
from diffusers.models.embeddings import get_2d_rotary_pos_embed
from diffusers.pipelines.hunyuandit.pipeline_hunyuandit import get_resize_crop_region_for_grid
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

import latentcache as lc
from latentcache.errors import UsageError
from latentcache.models import FAMILIES, get_family
from tests.tiny import POOLED_WIDTH, TEXT_WIDTH, tiny_conditioner, tiny_denoiser

HUNYUAN = tiny_denoiser("hunyuan-dit")


def batch_for(name, rows=4, columns=6):
    channels = get_family(name).channels * get_family(name).vae.kind.fold ** 2
    text = {"prompt_embeds": torch.randn(2, 5, TEXT_WIDTH), "pooled_prompt_embeds": torch.randn(2, POOLED_WIDTH)}
    if name == "hunyuan-dit":
        text = {"prompt_embeds": torch.randn(2, 77, POOLED_WIDTH), "prompt_mask": torch.ones(2, 77, dtype=bool)}
        text |= {"prompt_embeds_2": torch.randn(2, 256, TEXT_WIDTH), "prompt_mask_2": torch.ones(2, 256, dtype=bool)}
    if name in ("krea2", "ideogram4"):
        text = {"prompt_embeds": torch.randn(2, 5, *{"krea2": (12, TEXT_WIDTH), "ideogram4": (13 * TEXT_WIDTH,)}[name])}
    if name == "anima":
        text |= {"t5_input_ids": torch.randint(300, (2, 7)), "t5_mask": torch.ones(2, 7, dtype=bool)}
    sizes = torch.tensor([[3000, 2001, 0, 257, 32, 48]] * 2)
    geometry = dict(zip(("original_size", "crop_top_left", "target_size"), sizes.split(2, dim=1), strict=True))
    return {"model": name, "latents": torch.randn(2, channels, rows, columns), "time_ids": sizes} | geometry | text


@pytest.mark.parametrize("name", {family.denoiser.name: name for name, family in FAMILIES.items()}.values())
def test_a_bfloat16_denoiser_takes_a_float32_batch_and_the_callers_own_text(name):
    denoiser, batch = tiny_denoiser(name).bfloat16(), batch_for(name)
    conditioner = tiny_conditioner() if name == "anima" else None
    inputs = lc.denoiser_inputs(denoiser, batch, batch["latents"], torch.tensor([1, 999]), text_conditioner=conditioner)
    prediction = lc.denoiser_output(batch, denoiser(**inputs))
    assert (prediction.shape, prediction.dtype) == (batch["latents"].shape, torch.bfloat16)
    assert torch.equal(prediction, lc.denoiser_output(batch, denoiser(**inputs, return_dict=False)))


def test_sizes_and_positions_are_not_rounded_to_the_models_dtype():
    batch = batch_for("sdxl")
    inputs = lc.denoiser_inputs(tiny_denoiser("sdxl").bfloat16(), batch, batch["latents"], 999)
    assert inputs["added_cond_kwargs"]["time_ids"][0].tolist() == [3000, 2001, 0, 257, 32, 48]
    assert inputs["timestep"].tolist() == [999, 999]
    batch = batch_for("flux1", 2, 516)
    assert lc.denoiser_inputs(tiny_denoiser("flux1").bfloat16(), batch, batch["latents"], 0)["img_ids"][-1, 2] == 257


@settings(deadline=None, derandomize=True, max_examples=40)
@given(st.integers(1, 100), st.integers(1, 100))
def test_hunyuans_rotary_embedding_is_the_pipelines_for_any_bucket(rows, columns):
    batch = batch_for("hunyuan-dit", 2 * rows, 2 * columns)
    region = get_resize_crop_region_for_grid((rows, columns), 32)
    expected = get_2d_rotary_pos_embed(16, region, (rows, columns), output_type="pt")
    torch.testing.assert_close(lc.denoiser_inputs(HUNYUAN, batch, batch["latents"], 0)["image_rotary_emb"], expected)


class Engine(torch.nn.Module):
    """As DeepSpeed's engine wraps a model: under `module`, with the engine's own settings as `config`."""

    def __init__(self, model):
        super().__init__()
        self.module, self.config, self.dtype = model, {"train_batch_size": 2}, torch.float32


def with_lora(model):
    return get_peft_model(model, LoraConfig(target_modules=["to_q"]))


@pytest.mark.parametrize("name", ["flux1", "flux2"])
@pytest.mark.parametrize("wrap", [torch.nn.DataParallel, with_lora, Engine, lambda model: Engine(with_lora(model))])
def test_guidance_follows_the_configuration_of_a_wrapped_denoiser(name, wrap):
    batch = batch_for(name)
    distilled, plain = (wrap(tiny_denoiser(name, guidance_embeds=flag)) for flag in (True, False))
    assert lc.denoiser_inputs(distilled, batch, batch["latents"], 0)["guidance"].tolist() == [1, 1]
    assert lc.denoiser_inputs(plain, batch, batch["latents"], 0)["guidance"] is None


def test_animas_conditioner_is_asked_for_and_can_be_trained():
    denoiser, conditioner, batch = tiny_denoiser("anima"), tiny_conditioner(), batch_for("anima")
    with pytest.raises(UsageError, match="text_conditioner="):
        lc.denoiser_inputs(denoiser, batch, batch["latents"], 500)
    inputs = lc.denoiser_inputs(denoiser, batch, batch["latents"], 500, text_conditioner=conditioner)
    lc.denoiser_output(batch, denoiser(**inputs)).square().mean().backward()
    assert conditioner.embed.weight.grad.any()


def test_sana_scales_its_timesteps():
    batch = batch_for("sana")
    inputs = lc.denoiser_inputs(tiny_denoiser("sana", timestep_scale=0.001), batch, batch["latents"], 500)
    assert inputs["timestep"].tolist() == pytest.approx([0.5, 0.5])


def test_wrong_calls_say_what_to_do():
    batch = batch_for("hunyuan-dit")
    latents = batch["latents"]
    with pytest.raises(UsageError, match="--text-embeddings"):
        lc.denoiser_inputs(HUNYUAN, {"model": "hunyuan-dit", "latents": latents}, latents, 0)
    with pytest.raises(UsageError, match="3 values for 2 samples"):
        lc.denoiser_inputs(HUNYUAN, batch, latents, torch.zeros(3))
    with pytest.raises(UsageError, match="noisy has shape"):
        lc.denoiser_inputs(HUNYUAN, batch, latents[:1], 0)
    with pytest.raises(UsageError, match="first argument"):
        lc.denoiser_inputs(batch, HUNYUAN, latents, 0)
