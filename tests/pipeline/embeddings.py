"""Small text encoders on their own, and what transformers itself makes of a text."""

import torch
import transformers

import latentcache as lc
from tests.caches import faults
from tests.tiny import seeded
from tests.tiny_pipelines import _IDS, _sizes, _tokenizer


def _t5():
    config = transformers.T5Config(**_IDS, d_model=8, d_kv=8, d_ff=16, num_layers=1, num_heads=1)
    return transformers.T5ForConditionalGeneration(config)


def _clip():
    vision = _sizes(8, 1) | {"image_size": 8, "patch_size": 4}
    return transformers.CLIPModel(transformers.CLIPConfig(text_config=_sizes(8), vision_config=vision))


def _bart():
    heads = {"encoder_attention_heads": 1, "decoder_attention_heads": 1, "encoder_layers": 1, "decoder_layers": 1}
    return transformers.BartModel(transformers.BartConfig(**_IDS, **heads, d_model=8, encoder_ffn_dim=8))


def _gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**_IDS, n_embd=8, n_layer=1, n_head=1))


def _bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**_sizes(8), max_position_embeddings=40))


# As each is published: how to build it, its tokenizer's template, and its part that reads text.
KINDS = {
    "t5": (_t5, "$A </s>", "encoder"),
    "clip": (_clip, "<s> $A </s>", "text_model"),
    "bert": (_bert, "<s> $A </s>", "bert"),
    "bart": (_bart, "<s> $A </s>", "encoder"),
    "gpt2": (_gpt2, "$A", "transformer"),
}


class Encoder:
    def __init__(self, folder, kind="t5", seed=0):
        build, template, part = KINDS[kind]
        self.folder, self.model, self.tokenizer = folder, seeded(build, seed).eval(), _tokenizer(template)
        self.text_model = getattr(self.model, part)
        if kind == "gpt2":
            self.tokenizer.pad_token = None
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


def shown(encoder, cache, text="t5", most=512, **options):
    """The captions of an epoch by path, once their embeddings are found to be transformers' own."""
    captions = {}
    for batch in lc.LatentStream(cache, 4, text=text, **options):
        for row, (path, caption) in enumerate(zip(batch["paths"], batch["captions"], strict=True)):
            tokens = encoder.tokenizer(caption, truncation=True, max_length=most, return_tensors="pt").input_ids
            with torch.no_grad():
                expected = encoder.text_model(input_ids=tokens)
            count, mask = tokens.shape[1], batch["prompt_mask"][row]
            assert mask[:count].all() and not mask[count:].any()
            pairs = [(batch["prompt_embeds"][row, :count], expected.last_hidden_state[0])]
            if "pooled_prompt_embeds" in batch:
                pairs.append((batch["pooled_prompt_embeds"][row], expected.pooler_output[0]))
            for ours, theirs in pairs:
                torch.testing.assert_close(ours.float(), theirs, atol=2e-3, rtol=2e-3)
            captions[path] = caption
    assert faults(cache) == []
    return captions
