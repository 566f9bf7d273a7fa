"""Small pretrained text encoders in the places of FLUX.1's and FLUX.2's large ones."""

from types import SimpleNamespace

import torch
import transformers

from latentcache.models import get_family
from latentcache.models.text import TextEncoder
from tests.tiny import seeded
from tests.tiny_pipelines import _clip, _sizes, _tokenizer

CAUSAL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # whose 30 layers are as many as FLUX.2 dev reads
FAMILY_OF = {"google-t5/t5-small": "flux1", "google/flan-t5-base": "flux1", CAUSAL: "flux2"}
_CHAT = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content[0].text }}<|im_end|>\n{% endfor %}"
_PROSE = (
    "A weathered fisherman in a yellow raincoat mends his nets on a wooden pier at dawn, while gulls circle above the "
    "misty harbour and small red boats rock gently behind him. Two children race a paper kite along the dunes. "
    "Close-up of a chipped blue teapot, steam curling past a window streaked with rain; 35mm film, shallow focus. "
    "An isometric drawing of a library inside a hollow oak, lit by 200 fireflies. The sign above the door reads "
    '"OPEN LATE" in peeling gold letters. 1girl, silver hair, school uniform, looking back, cherry blossoms, night. '
    "Aerial view of terraced rice fields after the monsoon, where a lone buffalo wades through mirrored clouds. "
    "Brutalist concrete staircase under harsh noon sun, with long diagonal shadows and one woman in a green coat. "
    "Macro photograph of frost on a spider's web. Oil painting of a crowded market in Marrakesh: saffron, copper "
    "lamps, carpets, cats asleep on sacks of lentils. A rusty robot teaches chess to an astonished goose."
)


def pretrained_encoder(repo):
    """The family's own recipe around this model, and the tokenizer that counts a caption's tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    if FAMILY_OF[repo] == "flux1":
        build, tokens = _clip(8)
        parts = {"tokenizer": _tokenizer(**tokens), "text_encoder": seeded(build, 0), "tokenizer_2": tokenizer}
        parts["text_encoder_2"] = transformers.T5EncoderModel.from_pretrained(repo)
    else:
        tokenizer.chat_template, tokenizer.padding_side = _CHAT, "right"
        parts = {"tokenizer": tokenizer, "text_encoder": _as_mistral(repo)}
    return TextEncoder(get_family(FAMILY_OF[repo]), SimpleNamespace(**parts), torch.device("cpu")), tokenizer


def _as_mistral(repo):
    """Mistral's layers are Llama's, so the weights load as they are."""
    settings = transformers.AutoConfig.from_pretrained(repo).to_dict() | {"model_type": "mistral"}
    text = transformers.MistralConfig(**settings, sliding_window=None)
    vision = _sizes(8, 1) | {"model_type": "pixtral", "image_size": 28, "patch_size": 14}
    with torch.device("meta"):
        config = transformers.Mistral3Config(text_config=text, vision_config=vision)
        model = transformers.Mistral3ForConditionalGeneration(config)
    model.model.language_model = transformers.MistralModel.from_pretrained(repo, config=text, dtype=torch.float32)
    return model


def caption_of(tokenizer, count, start=0):
    """A caption of about so many tokens, from this word of the prose on."""
    words = _PROSE.split()
    ids = tokenizer(
        " ".join(words[start % len(words) :] + words * 3), add_special_tokens=False, verbose=False
    ).input_ids
    return tokenizer.decode(ids[:count])


def worst_error(actual, exact):
    """The largest relative error of any token or place of padding."""
    return float(((actual.double() - exact.double()).norm(dim=1) / exact.double().norm(dim=1)).max())
