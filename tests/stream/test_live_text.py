"""Embeddings that a stream computes as it goes."""

import pickle
import threading

import pytest
import torch

import latentcache as lc
from latentcache.errors import UsageError
from tests.caches import encode
from tests.fake_gpu import FakeGpu
from tests.models.oracle import assert_same_embeddings, encode_prompt, pipeline_for
from tests.support import make_folder

CHANGING = {"shuffle_tags": True, "caption_dropout": 0.3, "pick_line": True}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = make_folder(tmp_path_factory.mktemp("photos"), 9, sizes=[(64, 64)])
    for number, path in enumerate(sorted(folder.glob("*.txt"))):
        path.write_text(f"fox {number}, red, {'very ' * number}small, asleep\nanother, line")
    return folder


@pytest.fixture(scope="module")
def qwen(photos, tmp_path_factory):
    """A cache without embeddings, and its pipeline both loaded and in a folder."""
    pipe, folder = pipeline_for("qwen-image"), tmp_path_factory.mktemp("qwen")
    encode(photos, folder / "cache", model="qwen-image", vae=pipe.vae)
    pipe.save_pretrained(folder / "pipeline")
    return folder / "cache", pipe, folder / "pipeline"


@pytest.mark.parametrize(("name", "tokens"), [("sdxl", 150), ("flux1", 24), ("hunyuan-dit", None), ("sana", None)])
def test_live_batches_are_the_stored_ones(photos, tmp_path, name, tokens):
    pipe = pipeline_for(name)
    encode(photos, tmp_path, model=name, vae=pipe.vae, text_encoder=pipe, max_tokens=tokens)
    options = {"batch_size": 4, "caption_dropout": 0.3, "dtype": torch.bfloat16}
    live = lc.LatentStream(tmp_path, text_encoder=pipe, **options)
    for ours, stored in zip(live, lc.LatentStream(tmp_path, **options), strict=True):
        assert ours.keys() == stored.keys()
        for key in filter(lambda key: "prompt" in key, stored):
            torch.testing.assert_close(ours[key], stored[key], atol=1e-3, rtol=2**-6)


@pytest.mark.parametrize("by_layer", [False, True])
def test_shuffled_tags_are_embedded_and_resuming_is_exact(qwen, monkeypatch, by_layer):
    cache, pipe, folder = qwen
    if by_layer:
        monkeypatch.setattr("latentcache.models.weights.LARGE", 0)
    stream = lc.LatentStream(cache, 2, text_encoder=folder, **CHANGING)
    states, batches = zip(*[(stream.state_dict(), batch) for batch in stream], strict=True)
    captions = [caption for batch in batches for caption in batch["captions"]]
    assert "" in captions and any("fox" in caption and not caption.startswith("fox") for caption in captions)
    for batch in batches:
        assert_same_embeddings(batch, encode_prompt("qwen-image", pipe, batch["captions"]))
    for taken in (1, 3):
        resumed = pickle.loads(pickle.dumps(stream))
        resumed.load_state_dict(states[taken - 1])
        for ours, first in zip(resumed, batches[taken:], strict=True):
            assert torch.equal(ours["prompt_embeds"], first["prompt_embeds"])


def test_embedding_runs_ahead_of_the_loop_and_before_the_transform(qwen):
    cache, pipe, _ = qwen
    threads = set()
    with pipe.text_encoder.get_decoder().register_forward_pre_hook(lambda *_: threads.add(threading.get_ident())):
        batches = list(lc.LatentStream(cache, 4, text_encoder=pipe))
    assert threads and threading.get_ident() not in threads
    assert not batches[0]["prompt_embeds"].requires_grad
    lengths = lc.LatentStream(cache, 4, text_encoder=pipe, max_tokens=9, transform=lambda b: b["prompt_mask"].shape[1])
    assert list(lengths) == [9] * 3


@pytest.mark.parametrize("large", [0, 10**9])
def test_on_a_gpu_the_encoder_shares_the_streams_own_queue(qwen, monkeypatch, large):
    cache, _, folder = qwen
    monkeypatch.setattr("latentcache.models.weights.LARGE", large)
    with FakeGpu(memory=1 << 30) as gpu:
        for batch in lc.LatentStream(cache, 2, text_encoder=folder, device=gpu.device, **CHANGING):
            assert batch["prompt_embeds"].device == batch["prompt_mask"].device == gpu.device
            assert batch["prompt_embeds"].isfinite().all()
        assert gpu.devices == {gpu.device} and not gpu.hazards


def test_a_cache_without_a_family_takes_one_model(photos, tmp_path):
    pipe = pipeline_for("pixart-sigma")
    encode(photos, tmp_path)
    batch = next(iter(lc.LatentStream(tmp_path, 4, text_encoder=(pipe.tokenizer, pipe.text_encoder))))
    assert_same_embeddings(batch, encode_prompt("pixart-sigma", pipe, batch["captions"]))
    with pytest.raises(UsageError, match="one model"):
        lc.LatentStream(tmp_path, text_encoder=pipe)

    alone = pipe.tokenizer, pipe.text_encoder
    lc.add_text(tmp_path, "text", alone, max_tokens=8, progress=False)
    for options, tokens in (({}, 8), ({"max_tokens": 11}, 11)):
        batch = next(iter(lc.LatentStream(tmp_path, 4, text_encoder=alone, **options)))
        expected = encode_prompt("pixart-sigma", pipe, batch["captions"], max_sequence_length=tokens)
        assert batch["prompt_embeds"].shape[1] == tokens
        assert_same_embeddings(batch, expected)


def test_caches_of_two_lengths_are_embedded_at_the_longer(photos, tmp_path):
    pipe = pipeline_for("pixart-sigma")
    alone, caches = (pipe.tokenizer, pipe.text_encoder), [tmp_path / "short", tmp_path / "long"]
    for cache, tokens in zip(caches, (8, 11), strict=True):
        encode(photos, cache)
        lc.add_text(cache, "text", alone, max_tokens=tokens, progress=False)
    for both in (caches, caches[::-1]):
        assert next(iter(lc.LatentStream(both, 4, text_encoder=alone)))["prompt_embeds"].shape[1] == 11
    with pytest.raises(UsageError, match="--max-tokens 11, not 8"):
        lc.LatentStream(caches)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": "t5"}, "not both"),
        ({"text_embeddings": True}, "not both"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"text_encoder": None, "max_tokens": 9}, "Add text_encoder="),
        ({"text_encoder": True}, "no tokenizer"),
        ({"text_encoder": "pixart-sigma"}, "does not fit qwen-image"),
    ],
)
def test_what_cannot_work_is_refused_at_once(qwen, options, message):
    cache, pipe, _ = qwen
    if isinstance(name := options.get("text_encoder"), str):
        options = {"text_encoder": pipeline_for(name)}
    with pytest.raises(lc.LatentCacheError, match=message):
        lc.LatentStream(cache, **{"text_encoder": pipe} | options)


def test_an_encoder_that_sees_references_cannot_run_live(photos, tmp_path):
    encode(photos, tmp_path, model="qwen-image-edit", vae=pipeline_for("qwen-image").vae)
    with pytest.raises(UsageError, match="depend on the reference images"):
        lc.LatentStream(tmp_path, text_encoder="Qwen/Qwen-Image-Edit")
