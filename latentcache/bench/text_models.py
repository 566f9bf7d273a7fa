"""Seeded text pipelines of the published depths and proportions, and captions to give them. Nothing is downloaded."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from latentcache.errors import require

_TEXT = (
    "a the of in on with and at under beside red old small quiet bright wooden snowy fox heron harbour street woman "
    "child lantern window river forest portrait photograph painting evening light mist stands sleeps looks , ."
)
_WORDS = _TEXT.split()
_SPECIAL = ("<pad>", "<s>", "<unk>", "</s>")
_PIECE = r"<\|\w+\|>|\[/?[A-Z_]+\]|\w+|\n+|[^\w\s]"  # about one token each, in the real tokenizers too
_CHAT = "{% for m in messages %}[{{ m.role | upper }}]{{ m.content[0].text }}[/{{ m.role | upper }}]{% endfor %}"
_MEDIAN_WORDS, _SPREAD = 43, 0.55  # which give a mean of 50


class _PublishedEncoder(NamedTuple):
    """One text encoder as it is published."""

    class_name: str
    model_type: str
    layers: int
    width: int
    inner_width: int
    heads: int
    key_heads: int
    head_width: int
    vocabulary: int
    tokens: str = "<s> $A"  # what its tokenizer puts around a text
    padding_side: str = "right"

    @property
    def parameters(self) -> int:
        attention = 2 * (self.heads + self.key_heads) * self.head_width
        return self.width * (self.layers * (attention + 3 * self.inner_width) + 2 * self.vocabulary)

    def narrowed(self, times: int) -> _PublishedEncoder:
        """Divide every width. The vocabulary too, so that an output layer keeps its share of the work."""
        heads = 1 << (max(1, self.heads // times) - 1).bit_length() if times > 1 else self.heads
        return self._replace(
            width=self.width // times,
            inner_width=self.inner_width // times,
            heads=heads,
            key_heads=max(1, heads * self.key_heads // self.heads),
            head_width=self.heads * self.head_width // times // heads,
            vocabulary=self.vocabulary // times,
        )


_CLIP = _PublishedEncoder("CLIPTextModel", "clip_text_model", 12, 768, 3072, 12, 12, 64, 49408, "<s> $A </s>")
_T5 = _PublishedEncoder("T5EncoderModel", "t5", 24, 4096, 10240, 64, 64, 64, 32128, "$A </s>")
_GEMMA = _PublishedEncoder("Gemma2Model", "gemma2", 26, 2304, 9216, 8, 4, 256, 256000)
_LLAMA = _PublishedEncoder("LlamaModel", "llama", 32, 4096, 14336, 32, 8, 128, 128320)
_QWEN = _PublishedEncoder("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl", 28, 3584, 18944, 28, 4, 128, 152064, "$A")
_MISTRAL = _PublishedEncoder(
    "Mistral3ForConditionalGeneration", "mistral3", 40, 5120, 32768, 32, 8, 128, 131072, "<s> $A", "left"
)
PIPELINES = {
    "flux1": ("FluxPipeline", (_CLIP, _T5)),
    "flux2": ("Flux2Pipeline", (_MISTRAL,)),
    "hunyuan-video": ("HunyuanVideoPipeline", (_LLAMA, _CLIP)),
    "qwen-image": ("QwenImagePipeline", (_QWEN,)),
    "sana": ("SanaPipeline", (_GEMMA,)),
}


def parameter_count(model: str, narrowing: int) -> int:
    return sum(encoder.narrowed(narrowing).parameters for encoder in PIPELINES[model][1])


def build_pipeline(model: str, narrowing: int, device: torch.device, dtype: torch.dtype) -> Any:
    """Return a family's pipeline with only its text encoders, which are so many times narrower than the real ones."""
    import diffusers

    transformers = require("transformers", "text", "bench --text")
    class_name, encoders = PIPELINES[model]
    parts: dict[str, Any] = dict.fromkeys(("vae", "transformer", "scheduler"))
    with torch.random.fork_rng(devices=[]), torch.device(device):
        torch.manual_seed(0)
        for suffix, encoder in zip(("", "_2"), encoders, strict=False):
            kind, config = getattr(transformers, encoder.class_name), _config(encoder.narrowed(narrowing))
            parts[f"text_encoder{suffix}"] = kind._from_config(config, dtype=dtype).eval()
            parts[f"tokenizer{suffix}"] = _tokenizer(encoder)
    return getattr(diffusers, class_name)(**parts)


def varied_captions(count: int) -> list[str]:
    """Return captions of 50 words on average, most of them from 15 to 130."""
    random = np.random.default_rng(0)
    lengths = np.ceil(random.lognormal(np.log(_MEDIAN_WORDS), _SPREAD, count)).astype(int)
    return [" ".join(random.choice(_WORDS, length)) for length in lengths]


def _config(encoder: _PublishedEncoder) -> Any:
    from transformers import AutoConfig

    kind = encoder.model_type
    text: dict[str, Any] = {"vocab_size": encoder.vocabulary, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 3}
    text |= {"num_hidden_layers": encoder.layers, "hidden_size": encoder.width, "num_attention_heads": encoder.heads}
    if kind == "t5":
        inner = {"d_kv": encoder.head_width, "d_ff": encoder.inner_width, "feed_forward_proj": "gated-gelu"}
        return AutoConfig.for_model(kind, **text, **inner)
    text |= {"intermediate_size": encoder.inner_width, "num_key_value_heads": encoder.key_heads}
    text |= {"head_dim": encoder.head_width}
    vision = {"hidden_size": 16, "intermediate_size": 16}  # which never runs
    if kind == "qwen2_5_vl":
        third = encoder.head_width // 6
        sections = [encoder.head_width // 2 - 2 * third, third, third]
        text["rope_parameters"] = {"rope_type": "default", "mrope_section": sections, "rope_theta": 1e6}
        return AutoConfig.for_model(kind, text_config=text, vision_config=vision | {"depth": 1, "num_heads": 1})
    if kind == "mistral3":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 1}
        text["sliding_window"] = None
        return AutoConfig.for_model(kind, text_config=text, vision_config=vision, tie_word_embeddings=False)
    return AutoConfig.for_model(kind, **text)


def _tokenizer(encoder: _PublishedEncoder) -> Any:
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word: number for number, word in enumerate((*_SPECIAL, *_WORDS))}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(_PIECE), "removed", invert=True)
    backend.post_processor = tokenizers.processors.TemplateProcessing(encoder.tokens, None, [("<s>", 1), ("</s>", 3)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **dict(zip(("pad_token", "bos_token", "unk_token", "eos_token"), _SPECIAL, strict=True)),
        model_max_length=77 if encoder is _CLIP else 4096,
        padding_side=encoder.padding_side,
        chat_template=_CHAT,
    )
