"""What a batch holds."""

import weakref
from collections import Counter
from itertools import islice

import pytest
import torch

from latentcache import LatentStream
from latentcache.errors import UsageError
from latentcache.normalisation import Normalisation
from tests.synthetic import NORMALISATION, Part, description, embedding, key, numbers, tensor, write_cache


def stored(number, name, variant, bucket):
    return torch.from_numpy(tensor(number, f"{name}.{variant}" if variant else name, bucket)).float()


def samples(stream, epochs=1):
    for _ in range(epochs):
        for batch in stream:
            for position, number in enumerate(numbers(batch)):
                columns = {
                    name: value for name, value in batch.items() if torch.is_tensor(value) or type(value) is list
                }
                yield number, {name: value[position] for name, value in columns.items()}


def test_every_field_belongs_to_its_sample_and_variant(rich):
    variants = Counter()
    for number, sample in samples(LatentStream(rich, 4), epochs=12):
        variant, bucket = int(sample["crop_top_left"][0]), (32, 16) if number < 19 else (16, 48)
        variants[number, variant] += 1
        for name, kind in (("latents", "latent"), ("pair_latents", "pair")):
            assert torch.equal(sample[name], NORMALISATION.apply(stored(number, kind, variant, bucket)))
        assert torch.equal(sample["masks"], stored(number, "mask", variant, bucket) / 255)
        geometry = [1000 + number, 2000 + number, variant, number % 7, bucket[1], bucket[0]]
        assert torch.cat([sample[n] for n in ("original_size", "crop_top_left", "target_size")]).tolist() == geometry
        assert sample["time_ids"].tolist() == geometry and sample["flipped"] == variant % 2
        assert sample["ids"] == description(number, bucket)["content"]
        assert (sample["keys"], sample["captions"], sample["subsets"]) == (
            key(number).hex(),
            f"caption {number}",
            "default",
        )
    assert len(variants) >= 26 * 3 - 3


@pytest.mark.parametrize("bucket", [(32, 16), (1024, 512)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_folded_latents_with_constants_by_channel(tmp_path, bucket, dtype):
    normalisation = Normalisation(tuple(n / 7 for n in range(16)), tuple(1 + n / 3 for n in range(16)), fold=2)
    cache = write_cache(tmp_path, [Part(3, bucket)], kinds=("latent", "mask"), normalisation=normalisation)
    stream = LatentStream(cache, 3, dtype=dtype)
    (batch,) = stream
    raw = torch.stack([stored(number, "latent", 0, bucket) for number in numbers(batch)])
    assert batch["latents"].dtype == dtype and torch.equal(batch["latents"], normalisation.apply(raw).to(dtype))
    assert stream.shapes == [batch["latents"].shape] and batch["masks"].shape == batch["latents"][:, :1].shape
    assert batch["model"] == "sdxl"


def test_the_sampled_posterior_has_the_stored_mean_and_variance(tmp_path, plain):
    bucket = (512, 512)
    cache = write_cache(tmp_path, [Part(2, bucket, repeats=2)], kinds=("latent", "logvar", "pair", "pair_logvar"))
    before, noises = torch.get_rng_state(), []
    for number, sample in samples(LatentStream(cache, 2, posterior="sample"), epochs=2):
        for name, mean, logvar in (("latents", "latent", "logvar"), ("pair_latents", "pair", "pair_logvar")):
            deviation = stored(number, logvar, 0, bucket).mul(0.5).exp()
            noises.append((NORMALISATION.invert(sample[name]) - stored(number, mean, 0, bucket)) / deviation)
    noise = torch.stack(noises).flatten(1)
    assert noise.mean(1).abs().max() < 0.04
    assert (noise.cov() - torch.eye(16)).abs().max() < 0.05  # fresh for each sample, repeat, epoch and pair
    assert torch.equal(before, torch.get_rng_state())
    with pytest.raises(UsageError, match="--logvar"):
        LatentStream(plain, posterior="sample")


def test_text_embeddings_are_padded_and_follow_dropout(rich):
    dropped = 0
    for number, sample in samples(LatentStream(rich, 4, caption_dropout=0.25), epochs=10):
        dropped += not sample["captions"]
        for name, expected in embedding(number if sample["captions"] else -1).items():
            assert torch.equal(sample[name][: len(expected)], expected.to(sample[name].dtype))
            assert not sample[name][len(expected) :].any()
        assert (sample["prompt_embeds"].dtype, sample["prompt_mask"].dtype) == (torch.float32, torch.bool)
    assert 45 < dropped < 85


def test_cached_embeddings_cannot_be_shuffled_or_conjured(rich, plain):
    for option in ("shuffle_tags", "pick_line"):
        with pytest.raises(UsageError, match=f"{option} cannot change cached text embeddings"):
            LatentStream(rich, **{option: True})
        assert "prompt_embeds" not in next(iter(LatentStream(rich, text_embeddings=False, **{option: True})))
    with pytest.raises(UsageError, match="--text-embeddings"):
        LatentStream(plain, text_embeddings=True)


def test_lines_are_picked_and_tags_shuffled(tmp_path):
    caption = "dog,a, b ,c\n\nA dog."
    cache = write_cache(tmp_path, [Part(1, repeats=300)], caption=lambda _: caption)

    def captions(**options):
        return next(iter(LatentStream(cache, 300, **options)))["captions"]

    assert set(captions()) == {caption}
    assert set(captions(pick_line=True)) == {"dog,a, b ,c", "A dog."}
    orders = {f"dog, {', '.join(order)}" for order in ("abc", "acb", "bac", "bca", "cab", "cba")}
    options = {"shuffle_tags": True, "keep_tags": 1}
    assert set(captions(**options)) == {f"{order}\n\nA dog." for order in orders}
    assert set(captions(pick_line=True, **options)) == {*orders, "A dog."}
    assert captions(**options) == captions(**options) != captions(seed=1, **options)
    assert set(captions(caption_dropout=1)) == {""}


def test_metadata_comes_on_request(plain):
    for batch in LatentStream(plain, 4, metadata="score"):
        assert batch["metadata"] == {"score": [number / 2 if number % 2 else None for number in numbers(batch)]}
    assert "metadata" not in next(iter(LatentStream(plain)))


def test_a_column_that_no_sample_has_is_pointed_out(plain, caplog):
    list(LatentStream(plain, 4, metadata="score"))
    assert not caplog.text
    misspelt = iter(LatentStream(plain, 20, metadata="scroe"))
    next(misspelt)
    assert caplog.messages == ["No sample so far has the metadata 'scroe', so it is None. They have 'score'."]
    for _ in LatentStream(plain, 20, metadata=["score", "rare"]):
        assert len(caplog.messages) == 1  # later samples might have it
        break
    assert caplog.messages[1:] == ["No sample so far has the metadata 'rare', so it is None. They have 'score'."]


@pytest.mark.parametrize("reverse", [False, True])
def test_any_path_and_caption_comes_back_whatever_the_order_of_the_json(tmp_path, reverse):
    texts = ['a"b\\', "猫 \U0001f408\n", "nul\0l", '{"path":"x","original_size":[1,2]}', "", "\\u0041"]
    paths = [*texts, "not utf-8 \udce9"]

    def describe(number, bucket, variants):
        sizes = {name: [number, 2] for name in ("original_size", "resized_size", "target_size")}
        fields = [("path", paths[number]), *sizes.items(), ("crops", [[3, 4, 0]])]
        return dict(reversed(fields) if reverse else fields)

    cache = write_cache(tmp_path, [Part(7)], describe=describe, caption=[*texts, "last"].__getitem__)
    stream = LatentStream(cache, 7, shuffle=False)
    (batch,) = stream
    assert (batch["paths"], batch["captions"]) == (paths, [*texts, "last"])
    assert batch["time_ids"].tolist() == [[number, 2, 3, 4, number, 2] for number in range(7)]


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_batches_arrive_on_the_device(rich, device):
    for ours, theirs in zip(islice(LatentStream(rich, 4, device=device), 5), LatentStream(rich, 4), strict=False):
        for name, value in theirs.items():
            if torch.is_tensor(value):
                assert (ours[name].device.type, ours[name].shape, ours[name].dtype) == (
                    device,
                    value.shape,
                    value.dtype,
                )
                assert device == "meta" or torch.allclose(ours[name].cpu(), value)


def test_the_stream_keeps_no_batch_that_the_loop_has_left_behind(tmp_path):
    given = []
    for batch in LatentStream(write_cache(tmp_path, [Part(30)]), 1):
        given.append(weakref.ref(batch["latents"]))
        assert all(latents() is None for latents in given[:-2])
