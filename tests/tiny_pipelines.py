"""A small real diffusers pipeline for each family: the oracle for embeddings and denoiser arguments."""

import diffusers
import tokenizers
import transformers
from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video import DEFAULT_PROMPT_TEMPLATE

from latentcache.models import get_family
from tests.tiny import POOLED_WIDTH, TEXT_WIDTH, seeded, tiny_conditioner, tiny_denoiser, tiny_vae

_SPECIAL = ["<pad>", "<s>", "<unk>", "</s>"]
_VOCABULARY = _SPECIAL + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
_IDS = {"vocab_size": len(_VOCABULARY), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 3}
_ROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 4, 4], "rope_theta": 1e6}}
_VISION = {"image": "<|image_pad|>", "vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
_CHAT = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content if m.content is string else m.content[0].text }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}{% if enable_thinking is false %}[quick]{% endif %}"
)


def tiny_pipeline(name, seed=0):
    """The family's pipeline, whose `save_pretrained` makes a folder for --vae and --text-encoder.

    "flux2-klein" is flux2 with its other text encoder, and "qwen-image-edit-first" the form from before 2509.
    """
    family = family_of(name)
    class_name, scheduler, towers, options = _PIPELINES.get(name) or _PIPELINES[family.text.name]
    parts = {"vae": tiny_vae(family.name, seed), "scheduler": scheduler()}
    parts["unet" if family.denoiser.name in ("unet", "sdxl") else "transformer"] = tiny_denoiser(family.name, seed)
    for i, (build, tokens) in enumerate(towers):
        suffix = f"_{i + 1}" if i else ""
        parts |= {f"text_encoder{suffix}": seeded(build, seed + i), f"tokenizer{suffix}": _tokenizer(**tokens)}
    parts |= options(parts) if callable(options) else options
    pipeline = _modular(class_name, parts) if class_name.endswith("Blocks") else getattr(diffusers, class_name)(**parts)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def family_of(name):
    return get_family(name.removesuffix("-klein").removesuffix("-first"))


def _modular(blocks, parts):
    pipeline = getattr(diffusers, blocks)().init_pipeline()
    pipeline.update_components(**parts)
    save = pipeline.save_pretrained
    pipeline.save_pretrained = lambda folder: save(str(folder))  # it takes no Path
    return pipeline


def _tokenizer(template, limit=4096, side="right", words=()):
    """One token for each byte, and for each of `words`."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(_VOCABULARY)}, []))
    backend.add_tokens(list(words))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = tokenizers.processors.TemplateProcessing(template, None, [("<s>", 1), ("</s>", 3)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **dict(zip(("pad_token", "bos_token", "unk_token", "eos_token"), _SPECIAL, strict=True)),
        model_max_length=limit,
        padding_side=side,
        chat_template=_CHAT,
    )


def _sizes(width, layers=2):
    return _IDS | {"hidden_size": width, "intermediate_size": 16, "num_hidden_layers": layers, "num_attention_heads": 1}


def _decoder_sizes(width, layers=2):
    # Large weights, so that each layer changes the states by more than a test's tolerance.
    return _sizes(width, layers) | {"num_key_value_heads": 1, "head_dim": width, "initializer_range": 0.2}


def _clip(width, projection=None):
    config = transformers.CLIPTextConfig(**_sizes(width), projection_dim=projection or width)
    model = transformers.CLIPTextModelWithProjection if projection else transformers.CLIPTextModel
    return lambda: model(config), {"template": "<s> $A </s>", "limit": 77}


def _t5(kind="T5"):
    config = getattr(transformers, f"{kind}Config")(
        **_IDS, d_model=TEXT_WIDTH, d_kv=8, d_ff=16, num_layers=1, num_heads=1
    )
    return lambda: getattr(transformers, f"{kind}EncoderModel")(config), {"template": "$A </s>"}


def _bert():
    config = transformers.BertConfig(**_sizes(POOLED_WIDTH), initializer_range=0.2)
    return lambda: transformers.BertModel(config), {"template": "<s> $A </s>", "limit": 77}


def _gemma():
    config = transformers.Gemma2Config(**_decoder_sizes(TEXT_WIDTH))
    return lambda: transformers.Gemma2Model(config), {"template": "<s> $A", "side": "left"}


def _qwen3(width, layers, kind="Qwen3ForCausalLM"):
    config = transformers.Qwen3Config(**_decoder_sizes(width, layers))
    return lambda: getattr(transformers, kind)(config), {"template": "$A"}


def _llama():
    """One token for most of HunyuanVideo's instruction, which then takes about as many as the pipeline drops."""
    config = transformers.LlamaConfig(**_decoder_sizes(TEXT_WIDTH, 3) | {"vocab_size": len(_VOCABULARY) + 1})
    instruction = DEFAULT_PROMPT_TEMPLATE["template"].partition("{}")[0][:-93]
    return lambda: transformers.LlamaModel(config), {"template": "<s> $A", "words": [instruction]}


def _mistral(width=TEXT_WIDTH // 3, layers=31, kind="Mistral3ForConditionalGeneration", **tokens):
    config = transformers.Mistral3Config(
        text_config=_decoder_sizes(width, layers) | {"model_type": "mistral"},
        vision_config=_sizes(8, 1) | {"model_type": "pixtral", "image_size": 28, "patch_size": 14},
    )
    return lambda: getattr(transformers, kind)(config), {"template": "<s> $A", "side": "left"} | tokens


def _qwen_vl(words=()):
    config = transformers.Qwen2_5_VLConfig(
        text_config=_decoder_sizes(TEXT_WIDTH) | _ROPE | {"vocab_size": len(_VOCABULARY) + len(words)},
        **{f"{name}_token_id": len(_VOCABULARY) + i for i, name in enumerate(_VISION) if words},
        vision_config={"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 24},
    )
    return lambda: transformers.Qwen2_5_VLForConditionalGeneration(config), {"template": "$A", "words": words}


def _qwen3_vl():
    """Three tokens for most of Krea's closing words, which then take the five that its pipeline counts on."""
    words = ["<|im_end|>", "<|im_start|>", "assistant"]
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLConfig(
        text_config=_decoder_sizes(TEXT_WIDTH, 36) | _ROPE | {"vocab_size": len(_VOCABULARY) + len(words)},
        vision_config=vision | {"out_hidden_size": TEXT_WIDTH},
    )
    return lambda: transformers.Qwen3VLModel(config), {"template": "$A", "words": words}


class _StillsProcessor(transformers.Qwen2VLProcessor):
    """Qwen's processor without its part for videos, which needs torchvision."""

    def __init__(self, image_processor, tokenizer):
        super().__init__(image_processor, tokenizer, None)


def _processor(parts):
    return {"processor": _StillsProcessor(transformers.Qwen2VLImageProcessor(), parts["tokenizer"])}


def _unguided(_):
    return {"transformer": tiny_denoiser("flux2", guidance_embeds=False)}


def _anima_parts(_):
    return {"t5_tokenizer": _tokenizer("$A </s>"), "text_conditioner": tiny_conditioner()}


def _ddim():
    return diffusers.DDIMScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", steps_offset=1, clip_sample=False
    )


def _flow():
    return diffusers.FlowMatchEulerDiscreteScheduler()


_UNCHECKED = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
_HALF = POOLED_WIDTH // 2
_PIPELINES = {
    "sd": ("StableDiffusionPipeline", _ddim, [_clip(TEXT_WIDTH)], _UNCHECKED),
    "sdxl": ("StableDiffusionXLPipeline", _ddim, [_clip(8), _clip(TEXT_WIDTH - 8, POOLED_WIDTH)], {}),
    "sd3": ("StableDiffusion3Pipeline", _flow, [_clip(8, _HALF), _clip(12, _HALF), _t5()], {}),
    "flux1": ("FluxPipeline", _flow, [_clip(POOLED_WIDTH), _t5()], {}),
    "flux2": ("Flux2Pipeline", _flow, [_mistral()], {}),
    "flux1-kontext": ("FluxKontextPipeline", _flow, [_clip(POOLED_WIDTH), _t5()], {}),
    "flux2-klein": ("Flux2KleinPipeline", _flow, [_qwen3(TEXT_WIDTH // 3, 28)], _unguided),
    "hunyuan": ("HunyuanDiTPipeline", _ddim, [_bert(), _t5("MT5")], _UNCHECKED),
    "pixart": ("PixArtSigmaPipeline", _ddim, [_t5()], {}),
    "sana": ("SanaPipeline", _flow, [_gemma()], {}),
    "qwen": ("QwenImagePipeline", _flow, [_qwen_vl()], {}),
    "qwen-image-edit": ("QwenImageEditPlusPipeline", _flow, [_qwen_vl([*_VISION.values()])], _processor),
    "qwen-image-edit-first": ("QwenImageEditPipeline", _flow, [_qwen_vl([*_VISION.values()])], _processor),
    "krea2": ("Krea2Pipeline", _flow, [_qwen3_vl()], {}),
    "ideogram4": (
        "Ideogram4Pipeline",
        _flow,
        [_qwen3_vl()],
        lambda _: {"unconditional_transformer": tiny_denoiser("ideogram4", 9)},
    ),
    "ernie": ("ErnieImagePipeline", _flow, [_mistral(TEXT_WIDTH, 3, "Mistral3Model", template="$A", limit=512)], {}),
    "anima": ("AnimaAutoBlocks", _flow, [_qwen3(TEXT_WIDTH, 2, "Qwen3Model")], _anima_parts),
    "chroma": ("ChromaPipeline", _flow, [_t5()], {}),
    "z-image": ("ZImagePipeline", _flow, [_qwen3(TEXT_WIDTH, 3)], {}),
    "wan": ("WanPipeline", _flow, [_t5("UMT5")], {}),
    "ltx-masked": ("LTXPipeline", _flow, [_t5()], {}),
    "hunyuan-video": ("HunyuanVideoPipeline", _flow, [_llama(), _clip(POOLED_WIDTH)], {}),
}
