import json

import numpy as np
import pytest
import torch
from diffusers import FluxPipeline

import latentcache as lc
from latentcache.normalisation import Normalisation
from tests.synthetic import Part, assert_same, numbers, real, write_cache

STILLS = [Part(9, (32, 48)), Part(7, (64, 16)), Part(3, (24, 40))]  # the last has odd sides
CLIPS = [Part(5, (32, 16, 9)), Part(6, (32, 16))]


def unpacked(cache, **options):
    """By number, each sample's batch of one."""
    return {numbers(batch)[0]: batch for batch in lc.LatentStream(cache, **options)}


@pytest.mark.parametrize("parts", [STILLS, CLIPS])
def test_a_pack_holds_what_batches_would(tmp_path, parts):
    kinds = ("latent", "logvar", "pair", "pair_logvar", "mask", *["condition"] * (parts is CLIPS))
    cache = write_cache(tmp_path, parts, kinds=kinds, variants=2, text=True, features=["dino"])
    options = {"posterior": "sample", "features": "dino", "dtype": torch.bfloat16}
    expected, packs = unpacked(cache, **options), list(lc.LatentStream(cache, token_budget=20, pack=True, **options))
    assert sorted(real(packs)) == sorted(expected) and any(len(pack["shapes"].unique(dim=0)) > 1 for pack in packs)
    for pack in packs:
        lengths = pack["cu_seqlens"].diff()
        assert pack["tokens"].shape == (lengths.sum(), 16) and len(pack["tokens"]) <= 20 and "latents" not in pack
        assert (pack["cu_seqlens"].dtype, pack["max_seqlen"]) == (torch.int32, lengths.max())
        assert torch.equal(pack["sample_index"], torch.repeat_interleave(lengths.long()))
        names = {
            "tokens": "latents",
            "pair_tokens": "pair_latents",
            "masks": "masks",
            "image_condition": "image_condition",
        }
        for row, number in enumerate(numbers(pack)):
            batch = expected[number]
            for packed in names.keys() & pack.keys():
                ours = lc.unpack(pack, pack[packed])[row]
                assert torch.equal(ours, batch[names[packed]][0].expand_as(ours))
            assert pack["shapes"][row].tolist() == [1, *batch["latents"].shape[2:]][-3:]
            assert torch.equal(pack["features"]["dino"][row], batch["features"]["dino"][0])
            assert torch.equal(pack["pooled_prompt_embeds"][row], batch["pooled_prompt_embeds"][0])


@pytest.mark.parametrize("fold", [1, 2])
def test_tokens_and_positions_are_those_of_flux(tmp_path, fold):
    cache = write_cache(tmp_path, STILLS[:2], normalisation=Normalisation((0.25,), (0.5,), fold))
    expected = unpacked(cache)
    for pack in lc.LatentStream(cache, token_budget=20, pack=True):
        for row, number in enumerate(numbers(pack)):
            latents, own = (
                torch.nn.functional.pixel_shuffle(expected[number]["latents"], fold),
                pack["sample_index"] == row,
            )
            assert torch.equal(pack["tokens"][own], FluxPipeline._pack_latents(latents, *latents.shape)[0])
            height, width = np.array(latents.shape[2:]) // 2
            ids = FluxPipeline._prepare_latent_image_ids(1, height, width, "cpu", torch.int64)
            assert torch.equal(pack["positions"][own], ids)


@pytest.mark.parametrize("options", [{"token_budget": 14, "pack": True}, {"batch_size": 2, "same_bucket": False}])
def test_a_saved_state_resumes_bit_for_bit_and_on_other_ranks(tmp_path, options):
    cache = write_cache(tmp_path, STILLS)

    def ranks(count, state=None):
        streams = [lc.LatentStream(cache, rank=rank, world_size=count, **options) for rank in range(count)]
        for stream in streams if state else ():
            stream.load_state_dict(json.loads(state))
        return streams

    first, second = ranks(2)
    keys, steps = first.state_dict().keys(), list(zip(first, second, strict=True))
    first.set_epoch(0)
    for taken, _ in enumerate(first, 1):
        if taken < len(steps):
            assert first.state_dict().keys() == keys
            state = json.dumps(first.state_dict())
            assert_same(ranks(2, state)[1], [step[1] for step in steps[taken:]])
            rest = [batch for stream in ranks(3, state) for batch in stream]
            assert sorted(real(batch for step in steps[:taken] for batch in step) + real(rest)) == list(range(19))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda cache: lc.LatentStream(cache, pack=True), "token_budget=16384"),
        (lambda cache: lc.LatentStream(cache, pack=True, token_budget=8), "64x64 has 16 tokens.*Raise the budget"),
        (lambda cache: lc.LatentStream(cache, pack=True, token_budget=16).shapes, "no fixed shapes"),
        (lambda cache: lc.LatentStream(cache, 8, pack=True, token_budget=2**63 - 1), "token_budget must be"),
        (lambda c: lc.LatentStream(c, pack=True, token_budget=999, leftovers="drop", run_length=2), "fill one step"),
        (lambda cache: lc.unpack(next(iter(lc.LatentStream(cache)))), "pack=True"),
        (lambda c: lc.unpack(next(iter(lc.LatentStream(c, pack=True, token_budget=16))), torch.ones(3)), "of shape"),
    ],
)
def test_a_wrong_call_says_what_to_do(plain, call, message):
    with pytest.raises(lc.LatentCacheError, match=message):
        call(plain)


def test_packs_that_are_shuffled_many_at_a_time_come_as_they_would_singly(tmp_path, monkeypatch):
    cache = write_cache(tmp_path, STILLS)

    def order(at_once):
        monkeypatch.setattr("latentcache.stream.order.packs._SHUFFLED_AT_ONCE", at_once)
        return [real(lc.LatentStream(cache, token_budget=8, pack=True, rank=rank, world_size=2)) for rank in (0, 1)]

    assert order(1) == order(3) == order(1024)
