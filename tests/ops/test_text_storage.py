"""Compact columns, lines and tag orders, from the commands to every reader."""

import shlex
import shutil
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file

import latentcache as lc
from latentcache.errors import LatentCacheError, UsageError
from tests.cache.specification import Reader
from tests.cache.test_compact import assert_within_bound, documented
from tests.caches import copy_cache, encode, faults, flip_bit, gc, mend
from tests.ops.test_add_text import command_line
from tests.pipeline.embeddings import Encoder, shown
from tests.support import make_folder
from tests.tars import use_small_windows, write_tars
from tests.tiny import seeded
from tests.tiny_pipelines import _IDS, _tokenizer, tiny_pipeline

CAPTIONS = [
    "a dog",
    "a, b, c, d, e",
    "a, b, c, d, e",
    "x",
    "the first line, red\nthe second, blue, green",
    "long " * 20,
]
add_text = partial(lc.add_text, progress=False)


def make_cache(folder, captions=CAPTIONS, **options):
    source = make_folder(folder / "photos", len(captions), sizes=[(64, 64)])
    for number, caption in enumerate(captions):
        (source / f"{number:03}.txt").write_text(caption)
    encode(source, folder / "cache", **options)
    return folder / "cache"


@pytest.fixture
def cache(tmp_path):
    return make_cache(tmp_path)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return Encoder(tmp_path_factory.mktemp("t5"))


@pytest.fixture
def wide(tmp_path):
    """An encoder that is wide enough to gain from compact storage."""
    config = transformers.T5Config(**_IDS, d_model=256, d_kv=8, d_ff=16, num_layers=1, num_heads=1)
    seeded(lambda: transformers.T5EncoderModel(config), 0).save_pretrained(tmp_path / "wide")
    _tokenizer("$A </s>").save_pretrained(tmp_path / "wide")
    return tmp_path / "wide"


def epoch(cache, text, **options):
    """Each sample's caption and its row of the embeddings, by path."""
    found = {}
    for batch in lc.LatentStream(cache, 3, text=text, **options):
        rows = zip(batch["captions"], batch["prompt_embeds"], batch["prompt_mask"], strict=True)
        found |= dict(zip(batch["paths"], rows, strict=True))
    return found


def assert_close_to(cache, text, expected, **options):
    found = epoch(cache, text, **options)
    assert found.keys() == expected.keys()
    for path, (caption, states, mask) in found.items():
        own_caption, own_states, own_mask = expected[path]
        assert caption == own_caption and not states[~mask].any()
        assert_within_bound(states[mask], own_states[own_mask])


def size(cache, name):
    opened = lc.open(cache)
    return opened.column_tables[opened.snapshot.column(name)]["size"].sum()


def run_remedy(error):
    command_line(*shlex.split(str(error.value).split("`")[1])[1:])


def test_a_compact_column_reads_like_an_exact_one(cache, wide):
    command_line("add-text", cache, "small", "--text-encoder", wide, "--text-storage", "compact", "--lines")
    add_text(cache, "exact", wide, lines=True)
    assert size(cache, "small") < 0.75 * size(cache, "exact") and faults(cache) == []
    for options in ({}, {"caption_dropout": 0.5}, {"pick_line": True}):
        assert_close_to(cache, "small", epoch(cache, "exact", **options), **options)
    assert {states.dtype for _, states, _ in epoch(cache, "small", dtype=torch.bfloat16).values()} == {torch.bfloat16}
    assert next(iter(lc.LatentStream(cache, 6, text="small", device="meta")))["prompt_embeds"].is_meta

    reader, opened = Reader(cache), lc.open(cache)
    for sample in reader.samples():
        small, exact = (opened[sample["key"]].column(name) for name in ("small", "exact"))
        assert {n: (t.shape, t.dtype) for n, t in small.items()} == {n: (t.shape, t.dtype) for n, t in exact.items()}
        assert_within_bound(small["prompt_embeds"], exact["prompt_embeds"])
        stored = reader.embedding(sample, "small", "caption", sample["caption"])
        assert_within_bound(documented(stored), exact["prompt_embeds"])
    assert "compact" in command_line("info", cache)


def test_a_column_converts_without_its_encoder_and_never_back(cache, wide, tmp_path):
    add_text(cache, "t5", wide)
    exact, before = epoch(cache, "t5"), size(cache, "t5")
    wide.rename(tmp_path / "away")
    summary = add_text(cache, "t5", text_storage="compact")
    assert summary.published and (summary.captions_encoded, summary.gaps) == (0, [])
    assert not add_text(cache, "t5", text_storage="compact").published
    gc(cache)
    assert size(cache, "t5") < 0.75 * before
    assert_close_to(cache, "t5", exact)
    with pytest.raises(LatentCacheError):
        add_text(cache, "t5", text_storage="exact")
    assert_close_to(cache, "t5", exact)

    (tmp_path / "away").rename(wide)
    for index in (cache / "text").glob("*.idx"):  # not even by way of a tar whose recipe is unknown
        index.unlink()
    assert add_text(cache, "t5", text_storage="exact").captions_encoded == len(set(CAPTIONS))
    assert size(cache, "t5") == before


def test_a_compact_column_follows_updates_repairs_and_merges(cache, wide, tmp_path):
    other = make_cache(tmp_path / "other", ["one more caption", "and its neighbour"])
    add_text(cache, "t5", wide, text_storage="compact")
    add_text(other, "t5", wide)
    (tmp_path / "photos/000.txt").write_text("a very different caption")
    assert encode(tmp_path / "photos", cache).captions_encoded == 1
    opened = lc.open(cache)
    flip_bit(cache / opened.column_shard(0, opened.snapshot.column("t5")).tar, 1500)
    mend(cache)
    add_text(cache, "t5")
    assert lc.open(cache).snapshot.column("t5").compact
    assert sum(len(batch["keys"]) for batch in lc.LatentStream({"a": cache, "b": other}, 4, text="t5")) == 8

    with pytest.raises(LatentCacheError, match="is compact in") as error:
        lc.merge([cache, other], tmp_path / "merged", progress=False)
    run_remedy(error)
    lc.merge([cache, other], merged := tmp_path / "merged", progress=False)
    add_text(merged, "exact", wide)
    assert_close_to(merged, "t5", epoch(merged, "exact"))


def test_lines_are_embedded_only_on_request(cache, t5, tmp_path):
    assert add_text(cache, "t5", t5.folder).captions_encoded == len(set(CAPTIONS))
    with pytest.raises(UsageError, match="line by line") as error:
        lc.LatentStream(cache, 2, text="t5", pick_line=True)
    run_remedy(error)
    assert shown(t5, cache, pick_line=True)["004.png"] in CAPTIONS[4].split("\n")

    plain = make_cache(tmp_path / "plain", ["one line", "another"])
    add_text(plain, "t5", t5.folder)
    assert sorted(shown(t5, plain, pick_line=True).values()) == ["another", "one line"]


def test_stored_tag_orders_serve_shuffle_tags(cache, t5, tmp_path):
    add_text(cache, "t5", t5.folder, lines=True)
    with pytest.raises(UsageError, match="no tag orders"):
        lc.LatentStream(cache, 2, text="t5", shuffle_tags=True)
    command_line("add-text", cache, "t5", "--shuffles", 3, "--keep-tags", 1)
    options = {"shuffle_tags": True, "keep_tags": 1}
    epochs = [shown(t5, cache, seed=seed, **options) for seed in range(8)]
    orders = {each[path] for each in epochs for path in ("001.png", "002.png")}
    assert len(orders) == 3 and all(order[0] == "a" and sorted(order.split(", ")) == list("abcde") for order in orders)
    assert shown(t5, cache)["001.png"] == CAPTIONS[1]
    assert shown(t5, cache, pick_line=True, caption_dropout=0.2, **options)

    (tmp_path / "photos/000.txt").write_text("p, q, r, s, t, u")
    assert encode(tmp_path / "photos", cache).captions_encoded == 4
    assert shown(t5, cache, **options)["000.png"].startswith("p, ")
    shutil.copytree(cache, more := tmp_path / "more")
    assert 0 < add_text(more, "t5", shuffles=4).captions_encoded <= 4
    lc.merge({"a": cache, "b": more}, tmp_path / "merged", progress=False)
    assert shown(t5, tmp_path / "merged", **options)

    with pytest.raises(UsageError, match="keep_tags=1, not 2") as error:
        lc.LatentStream(cache, 2, text="t5", shuffle_tags=True, keep_tags=2)
    run_remedy(error)
    assert shown(t5, cache, shuffle_tags=True, keep_tags=2)["001.png"].startswith("a, b, ")


def test_flags_that_would_do_nothing_are_refused(cache, t5, tmp_path):
    with pytest.raises(UsageError, match="--keep-tags does nothing alone"):
        add_text(cache, "t5", t5.folder, keep_tags=1)
    for options in ({"shuffles": 2}, {"text_storage": "compact"}):
        with pytest.raises(UsageError, match="is for text embeddings"):
            encode(tmp_path / "photos", cache, **options)


def test_encode_converts_appends_and_removes_window_by_window(tmp_path, monkeypatch):
    use_small_windows(monkeypatch)
    pipe, cache, tars = tiny_pipeline("flux1"), tmp_path / "cache", tmp_path / "tars"
    options = {"model": "flux1", "vae": pipe.vae, "text_encoder": pipe, "max_tokens": 200}

    update = partial(lc.encode, tars, cache, progress=False)

    def embeddings():
        batches = lc.LatentStream(cache, 1, shuffle_tags=lc.open(cache).snapshot.column("text").shuffles > 0)
        return {batch["keys"][0]: (batch["captions"][0], batch["prompt_embeds"][0]) for batch in batches}

    encode(write_tars(tars, range(3), caption="a, b, c"), cache, **options)
    before = size(cache, "text")
    assert update(text_storage="compact", dry_run=True).bytes_to_rewrite > 0
    assert update(text_storage="compact").captions_encoded == 0
    assert size(cache, "text") < before and not update().published
    with pytest.raises(UsageError, match="--append cannot"):
        encode(write_tars(tmp_path / "more", [3], caption="d, e, {}"), cache, append=True, shuffles=2, **options)
    assert encode(tars, cache, shuffles=2, **options).captions_encoded in (1, 2)
    assert encode(tmp_path / "more", cache, append=True, **options).captions_encoded > 4
    assert lc.remove(cache, ids=[next(lc.open(cache).samples()).key.hex()], progress=False).removed == 1
    gc(cache)
    found = embeddings()
    assert len(found) == 15 and faults(cache) == [] and lc.open(cache).snapshot.column("text").compact
    with torch.no_grad():
        expected = pipe.encode_prompt([caption for caption, _ in found.values()], None, max_sequence_length=200)[0]
    for (_, states), exact in zip(found.values(), expected, strict=True):
        assert_within_bound(states, exact.half())


def test_export_and_copies_hold_what_the_cache_gives(tmp_path):
    pipe = tiny_pipeline("wan21")
    cache = make_cache(tmp_path, ["a long caption " * 4] * 2, model="wan21", vae=pipe.vae, text_encoder=pipe)
    key = next(lc.open(cache).samples()).key.hex()
    exact = lc.open(cache)[key].column("text")["prompt_embeds"]
    add_text(cache, "text", text_storage="compact")
    small = lc.open(cache)[key].column("text")["prompt_embeds"]
    assert not torch.equal(small, exact)
    lc.publish(cache, tmp_path / "public", progress=False)
    assert "load_expanded" in (tmp_path / "public/README.md").read_text()
    copy_cache(tmp_path / "public", tmp_path / "copy")
    command_line("export", tmp_path / "copy", tmp_path / "out", "--format", "musubi")
    files = list((tmp_path / "out").rglob("*_te.safetensors"))
    assert len(files) == 2
    for file in files:
        [exported] = load_file(file).values()
        torch.testing.assert_close(exported, small.to(exported.dtype), rtol=0, atol=0)
