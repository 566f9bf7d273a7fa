import json
import shutil
import subprocess
import sys

import pyarrow as pa
import pytest
import torch
from typer.testing import CliRunner

import latentcache as lc
from latentcache.cli import app
from tests.caches import encode, faults, files, flip_bit, gc, mend, two_writers_at_once
from tests.minio import minio  # noqa: F401
from tests.pipeline.embeddings import KINDS, Encoder, shown
from tests.support import KILL, KILLED, ROOT, as_the_shell_reads, make_folder, picture
from tests.tiny_pipelines import tiny_pipeline

PATHS = [f"{number:03}.png" for number in range(6)]
CAPTIONS = {path: f"picture {number}" for number, path in enumerate(PATHS)}
RECAPTIONS = {path: f"a fine view of {path}" for path in PATHS}


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return Encoder(tmp_path_factory.mktemp("t5"))


@pytest.fixture
def source(tmp_path):
    return make_folder(tmp_path / "photos", 6)


@pytest.fixture
def cache(source, tmp_path):
    encode(source, tmp_path / "cache")
    return tmp_path / "cache"


def add_text(cache, name="t5", encoder=None, **options):
    return lc.add_text(cache, name, text_encoder=getattr(encoder, "folder", encoder), progress=False, **options)


def recaption(cache, values):
    return lc.add_table(cache, pa.table({"path": list(values), "recaption": list(values.values())}), on="path")


def command_line(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


@pytest.mark.parametrize("kind", KINDS)
def test_an_encoder_on_its_own_gives_what_transformers_does(source, tmp_path, kind):
    (source / "000.txt").write_text(long := "a Long caption, " * 6 + "at last")
    encode(source, cache := tmp_path / "cache")
    shutil.rmtree(source)
    encoder, shards = Encoder(tmp_path / kind, kind), files(cache / "shards")
    summary, most = add_text(cache, "t5", encoder), {"bert": 40, "clip": 77}.get(kind, 512)
    assert (summary.captions_encoded, summary.captions_truncated) == (6, int(most < 512))
    assert shown(encoder, cache, most=most) == CAPTIONS | {"000.png": long}
    assert ("pooled_prompt_embeds" in next(iter(lc.LatentStream(cache, 1, text="t5")))) == (kind == "clip")
    assert files(cache / "shards") == shards and not add_text(cache).published
    assert add_text(cache, "loaded", (encoder.model, encoder.tokenizer)).captions_encoded == 0


def test_a_familys_encoders_on_a_cache_of_another(cache, tmp_path):
    (pipe := tiny_pipeline("sdxl")).save_pretrained(tmp_path / "sdxl")
    add_text(cache, "clips", tmp_path / "sdxl", model="sdxl")
    batch = next(iter(lc.LatentStream(cache, 2, text="clips")))
    with torch.no_grad():
        states, _, pooled, _ = pipe.encode_prompt(batch["captions"], do_classifier_free_guidance=False)
    torch.testing.assert_close(batch["prompt_embeds"].float(), states, atol=0.01, rtol=0.01)
    torch.testing.assert_close(batch["pooled_prompt_embeds"].float(), pooled, atol=0.01, rtol=0.01)


def test_one_name_embeds_several_fields_and_shares_their_texts(cache, t5, embedded):
    recaption(cache, values := RECAPTIONS | {"001.png": "picture 2"})
    add_text(cache, "t5", t5)
    embedded()
    assert add_text(cache, of="recaption").captions_encoded == 5 == len(embedded())
    add_text(cache, "again", t5, of=["caption", "recaption"])
    assert embedded() == []
    gc(cache)
    assert shown(t5, cache, captions="recaption") == values == shown(t5, cache, "again", captions="recaption")
    mixed = shown(t5, cache, captions={"caption": 0.5, "recaption": 0.5}, seed=1)
    assert mixed not in (values, CAPTIONS)


def test_a_piece_of_one_column_that_is_anothers_column_shard_stays(cache, t5):
    recaption(cache, dict(zip(PATHS, [[CAPTIONS[path], "more"] for path in PATHS], strict=True)))
    add_text(cache, "t5", t5, of=["caption", "recaption"])
    assert shown(t5, cache) == CAPTIONS
    assert len(list(cache.glob("text/*.tar"))) == 3 + 3 + 1


def test_a_list_is_embedded_entry_by_entry(cache, t5):
    lists = {path: [f"{path} {entry}" for entry in range(count)] for count, path in enumerate(PATHS)}
    recaption(cache, lists | {"005.png": [*lists["005.png"], None, *map(str, range(8))]})
    summary = add_text(cache, "t5", t5, of="recaption")
    assert summary.captions_encoded == 15 + 8
    assert [(gap.count, gap.examples) for gap in summary.gaps] == [(1, ["000.png"])]
    epochs = [shown(t5, cache, captions="recaption", seed=seed) for seed in range(12)]
    assert {epoch["000.png"] for epoch in epochs} == {""}
    assert {epoch["002.png"] for epoch in epochs} == set(lists["002.png"])


def test_a_replaced_field_serves_nothing_stale_and_embeds_only_what_changed(cache, t5, embedded):
    recaption(cache, RECAPTIONS)
    add_text(cache, "t5", t5, of="recaption")
    recaption(cache, values := RECAPTIONS | {"001.png": "new", "002.png": RECAPTIONS["003.png"]})
    with pytest.raises(lc.LatentCacheError, match="add-text"):
        shown(t5, cache, captions="recaption")
    gc(cache)
    embedded()
    add_text(cache)
    assert embedded() == ["new"] and shown(t5, cache, captions="recaption") == values
    with pytest.raises(lc.LatentCacheError, match="t5 cannot embed the field recaption"):
        lc.add_table(cache, pa.table({"path": ["001.png"], "recaption": [7]}), replace=True)


def test_an_update_keeps_columns_and_fields_in_step_and_names_the_gaps(source, cache, t5, embedded):
    recaption(cache, RECAPTIONS)
    lc.add_table(cache, pa.table({"path": PATHS, "my score": range(6)}))
    add_text(cache, "t5", t5, of=["caption", "recaption"])
    embedded()
    assert not encode(source, cache).published
    (source / "000.txt").write_text("edited")
    (source / "002.png").unlink()
    picture(96, 64, 99).save(source / "003.png")
    for suffix in ("png", "txt"):
        (source / f"001.{suffix}").rename(source / f"moved.{suffix}")
    make_folder(source, 1, first=6)
    summary = encode(source, cache)
    assert embedded() == ["edited", "picture 6"] and summary.fields_dropped == 1
    text, score = summary.gaps
    assert (text.column, text.of, sorted(text.examples)) == ("t5", "recaption", ["003.png", "006.png"])
    assert "add-table" in text.remedy and f"add-text {cache} t5" in text.remedy
    listed = command_line(*as_the_shell_reads(score.remedy.split("`")[1])[1:])
    assert score.count == 2 and [path for path in [*PATHS, "006.png"] if path in listed] == ["003.png", "006.png"]
    kept = {path: RECAPTIONS[path] for path in ("000.png", "004.png", "005.png")}
    expected = kept | {"moved.png": RECAPTIONS["001.png"], "003.png": "", "006.png": ""}
    assert shown(t5, cache, captions="recaption") == expected and shown(t5, cache)["000.png"] == "edited"
    assert "No t5 of recaption for 2 samples" in command_line("encode", source, cache)


@pytest.mark.parametrize("cause", ["object", "is unavailable", "have changed"])
def test_an_update_without_the_encoder_says_how_to_fill_the_column(source, cache, t5, tmp_path, embedded, cause):
    own = Encoder(tmp_path / "own")
    add_text(cache, "t5", (own.tokenizer, own.model) if cause == "object" else own)
    shutil.rmtree(own.folder)
    if cause == "have changed":
        Encoder(own.folder, seed=1)
    (source / "000.txt").write_text("picture 1")
    assert encode(source, cache).gaps == []
    [gap] = encode(make_folder(source, 1, first=6), cache).gaps
    assert (gap.count, gap.examples) == (1, ["006.png"]) and cause in gap.reason
    assert not encode(source, cache).published and faults(cache) == []
    embedded()
    printed = command_line(*as_the_shell_reads(gap.remedy.split("`")[1].replace("FOLDER", str(t5.folder)))[1:])
    assert "1 new caption" in printed and "picture 6" in embedded() and len(shown(t5, cache)) == 7


@pytest.mark.parametrize("part", ["column shard", "empty caption"])
def test_add_text_fills_what_a_repair_took_out(cache, t5, embedded, part):
    add_text(cache, "t5", t5)
    opened = lc.open(cache)
    column = opened.snapshot.column("t5")
    flip_bit(cache / (opened.column_shard(0, column) if part == "column shard" else column.empty).tar, 700)
    mend(cache)
    embedded()
    assert add_text(cache).published and len(embedded()) == 1 and shown(t5, cache) == CAPTIONS


@pytest.mark.parametrize(("form", "texts"), [(list, 12), ("\n".join, 6)], ids=["a list", "lines"])
def test_a_captions_alternatives_or_lines_are_picked_with_their_embeddings(source, tmp_path, form, texts):
    pipe, cache = tiny_pipeline("sd15"), tmp_path / "cache"
    rows = [{"file_name": path, "text": form([f"one {path}", f"two {path}"])} for path in PATHS]
    for caption in source.glob("*.txt"):
        caption.unlink()
    (source / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert encode(source, cache, model="sd15", vae=pipe.vae, text_encoder=pipe).captions_encoded == texts
    if form is not list:
        assert add_text(cache, "text", pipe, lines=True).captions_encoded == 12
        assert not lc.encode(source, cache).published
    for pick_line in (True, False):
        for batch in lc.LatentStream(cache, 2, pick_line=pick_line):
            with torch.no_grad():
                expected = pipe.encode_prompt(batch["captions"], "cpu", 1, False)[0]
            torch.testing.assert_close(batch["prompt_embeds"].float(), expected, atol=0.02, rtol=0.02)
            assert ("\n" in batch["captions"][0]) == (form is not list and not pick_line)
    add_text(cache, "text", lines=False)
    assert not lc.encode(source, cache).published and not lc.open(cache).snapshot.column("text").lines


def test_text_embeddings_is_a_shorthand_and_follows_what_add_text_and_drop_do(source, tmp_path):
    tiny_pipeline("sd15").save_pretrained(model := tmp_path / "sd15")
    short, long = tmp_path / "short", tmp_path / "long"
    encode(source, short, model="sd15", vae=model, text_embeddings=True)
    encode(source, long, model="sd15", vae=model)
    add_text(long, "text")
    ours, theirs = (lc.open(cache).snapshot.column("text") for cache in (short, long))
    assert (ours.recipe, ours.options, ours.lines) == (theirs.recipe, theirs.options, theirs.lines)
    assert encode(source, long, model="sd15", text_embeddings=True).captions_encoded == 0

    moved = shutil.copytree(model, tmp_path / "moved")
    assert add_text(short, "text", moved).captions_encoded == 0
    assert lc.open(short).snapshot.options.text_encoder == str(moved)
    assert not lc.encode(source, short, progress=False).published
    lc.drop(short, "text")
    assert not lc.encode(source, short, progress=False).published and not lc.open(short).snapshot.columns


def test_a_format_1_cache_takes_lines_and_a_column_in_place(tmp_path, monkeypatch, t5):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/cache/format1-full", tmp_path / "frozen"))
    shards = files("cache/shards")
    assert add_text("cache", "text").captions_encoded == 0 and not add_text("cache", "text").published
    add_text("cache", "t5", t5)
    add_text("cache", "text", lines=True)
    assert shown(t5, "cache") and "prompt_embeds" in next(iter(lc.LatentStream("cache", 2, pick_line=True)))
    summary = lc.encode(["photos", "drawings"], "cache")
    assert (summary.encoded, summary.captions_encoded, files("cache/shards")) == (0, 0, shards)


def test_other_encoders_need_force_and_replace_every_field(source, cache, t5, tmp_path):
    recaption(cache, RECAPTIONS)
    add_text(cache, "text", t5, of=["caption", "recaption"])
    other = Encoder(tmp_path / "other", "bert")
    for change in ({"encoder": other}, {"max_tokens": 8}):
        with pytest.raises(lc.LatentCacheError, match="--force"):
            add_text(cache, "text", **change)
    assert add_text(cache, "text", other, force=True).captions_encoded == 12
    assert not encode(source, cache).published
    assert shown(other, cache, None, captions="recaption") == RECAPTIONS


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "a/b"}, "cannot name a column"),
        ({"name": "score"}, "names a field"),
        ({"of": "scores"}, "Did you mean 'score'"),
        ({"of": "score"}, "needs text"),
        ({"of": "many"}, "at most 256"),
        ({"encoder": None}, "Give --text-encoder"),
        ({"encoder": "/absent"}, "does not exist"),
        ({"encoder": object()}, r"\(tokenizer, model\)"),
        ({"model": "builtin"}, "without --model"),
        ({"max_tokens": 0}, "--max-tokens"),
    ],
)
def test_a_wrong_call_is_one_line_and_writes_nothing(cache, t5, options, message):
    lc.add_table(cache, pa.table({"path": ["000.png"], "score": [1], "many": [list(map(str, range(300)))]}))
    before = files(cache)
    with pytest.raises(lc.LatentCacheError, match=message):
        add_text(cache, **{"encoder": t5} | options)
    assert files(cache) == before


def test_a_killed_run_publishes_nothing_and_two_workers_carry_on(cache, t5):
    program = f"""
import os
import latentcache as lc
from latentcache.cache import ShardWriter
close = ShardWriter.close
ShardWriter.close = lambda self, **_: (close(self), self.count > 1 and os.kill(os.getpid(), {KILL}))[0]
lc.add_text({str(cache)!r}, "t5", {str(t5.folder)!r})
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=300).returncode == KILLED
    assert lc.open(cache).snapshot.columns == ()
    assert add_text(cache, "t5", t5, devices=["cpu", "cpu"]).captions_encoded <= 4
    assert shown(t5, cache) == CAPTIONS


@pytest.mark.parametrize("store", ["disk", "s3"])
def test_two_writers_add_their_columns_at_once(source, tmp_path, t5, request, store):
    cache = str(tmp_path / "cache") if store == "disk" else request.getfixturevalue("minio").bucket()
    encode(source, cache)
    encoders = {"a": t5, "b": Encoder(tmp_path / "other", seed=1)}
    loaded = {name: (encoder.tokenizer, encoder.model) for name, encoder in encoders.items()}
    with two_writers_at_once() as pool:
        runs = {name: pool.submit(add_text, cache, name, loaded[name]) for name in encoders}
    assert sorted(run.result().snapshot for run in runs.values()) == [2, 3]
    assert all(shown(encoder, cache, name) == CAPTIONS for name, encoder in encoders.items())
