"""What diffusers' own pipelines compute, under latentcache's names."""

from functools import cache
from inspect import signature

import diffusers
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from latentcache.errors import MissingError
from latentcache.models.files import HubRefusalError, HubUnreachableError, locate
from tests.tiny_pipelines import family_of, tiny_pipeline

pipeline_for = cache(tiny_pipeline)


def downloaded(repo):
    """The repository's name. Skips if the Hub does not give it."""
    try:
        locate(repo, "--vae").need("config.json")
    except (HubUnreachableError, HubRefusalError, MissingError):
        pytest.skip(f"the Hugging Face Hub does not give {repo} here")
    return repo


@torch.no_grad()
def encode_prompt(name, pipe, captions, **options):
    """`pipe.encode_prompt`, with the lengths and the instruction that calling the pipeline would give it."""
    if (
        name == "ltx-video"
    ):  # of diffusers' pipelines, this one embeds as the publisher's does, once a prompt is stripped
        pipe, captions = diffusers.LTXConditionPipeline(**pipe.components), [text.strip() for text in captions]
    if name == "qwen-image-edit" and not options.get("image") and diffusers.__version__ < "0.44":
        pytest.skip("this pipeline may need an image to embed a caption")
    if name == "anima":
        return _anima_block(pipe, captions, **options)
    defaults = signature(pipe.__call__).parameters
    offered = {
        key: defaults[key].default for key in ("max_sequence_length", "complex_human_instruction") if key in defaults
    }
    offered |= {"prompt_2": None, "prompt_3": None, "num_images_per_prompt": 1, "do_classifier_free_guidance": False}
    offered |= {"grid_h": 0, "grid_w": 0}
    accepted = signature(pipe.encode_prompt).parameters
    arguments = {key: value for key, value in offered.items() if key in accepted} | options
    if name == "ideogram4":  # which refuses a longer caption, and would spend long on its padding
        arguments["max_sequence_length"] = max(len(text.encode()) for text in captions) + 32
    result = pipe.encode_prompt(list(captions), device="cpu", **arguments)
    embeds = result[0]
    match family_of(name).text.name:
        case "sdxl" | "sd3":
            return {"prompt_embeds": embeds, "pooled_prompt_embeds": result[2]}
        case "flux1":
            return {"prompt_embeds": embeds, "pooled_prompt_embeds": result[1]}
        case "hunyuan":
            long = pipe.encode_prompt(list(captions), device="cpu", text_encoder_index=1, **arguments)
            first = {"prompt_embeds": embeds, "prompt_mask": result[2].bool()}
            return first | {"prompt_embeds_2": long[0], "prompt_mask_2": long[2].bool()}
        case "pixart" | "sana" | "qwen" | "qwen-edit" | "ltx-masked":
            mask = torch.ones(embeds.shape[:2]) if result[1] is None else result[1]
            return _trimmed(embeds, mask.bool())
        case "hunyuan-video":
            return _trimmed(embeds, result[2].bool()) | {"pooled_prompt_embeds": result[1]}
        case "wan":
            return _trimmed(embeds, embeds.any(-1))
        case "krea2":
            return _gathered(embeds, result[1])
        case "ideogram4":
            return _gathered(embeds, result[3] > 0)
        case "chroma":
            return _gathered(embeds, result[2].bool())
        case "ernie":
            return stacked([{"prompt_embeds": row, "prompt_mask": row.any(-1)} for row in result])
        case "z-image":
            return stacked([{"prompt_embeds": row, "prompt_mask": row.any(-1)} for row in embeds])
    return {"prompt_embeds": embeds}


def _trimmed(embeds, mask):
    longest = mask.any(0).nonzero().max() + 1
    return {"prompt_embeds": (embeds * mask[..., None])[:, :longest], "prompt_mask": mask[:, :longest]}


def _gathered(embeds, mask):
    return stacked(
        [{"prompt_embeds": row[kept], "prompt_mask": kept[kept]} for row, kept in zip(embeds, mask, strict=True)]
    )


def _anima_block(pipe, captions, **options):
    block = pipe.blocks.sub_blocks["text_encoder"].init_pipeline()
    block.update_components(**{name: getattr(pipe, name) for name in ("text_encoder", "tokenizer", "t5_tokenizer")})
    state = block(prompt=list(captions), **options)
    return {
        "prompt_embeds": state.get("qwen_prompt_embeds"),
        "prompt_mask": state.get("qwen_attention_mask").bool(),
        "t5_input_ids": state.get("t5_input_ids"),
        "t5_mask": state.get("t5_attention_mask").bool(),
    }


def stacked(rows):
    return {name: pad_sequence([row[name] for row in rows], batch_first=True) for name in rows[0]}


def assert_same_embeddings(found, expected):
    """Equal to the rounding of the dtype in which they are stored."""
    for name, tensor in expected.items():
        if tensor.is_floating_point():
            exact_in_bfloat16 = torch.equal(found[name], found[name].bfloat16().to(found[name].dtype))
            torch.testing.assert_close(
                found[name].float(), tensor, rtol=2**-8 if exact_in_bfloat16 else 2**-11, atol=1e-4
            )
        else:
            assert torch.equal(found[name], tensor), name
