"""A reader written from docs/format.md alone, on new and frozen caches; and what the frozen ones must keep giving."""

import json
import shutil
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pytest
import torch

import latentcache as lc
from latentcache.cache.layout import seal
from latentcache.cache.reader import read_rows
from tests.cache.format2 import record
from tests.cache.specification import Reader, slot_of
from tests.caches import assert_fresh, encode, faults
from tests.support import make_folder

HERE = Path(__file__).parent
FORMAT_1, FORMAT_2 = HERE / "format1", HERE / "format2"


@pytest.mark.parametrize("written", ["now", "format1", "format1-full", "format2"])
def test_the_specification_is_enough_to_read_the_latents(tmp_path, written):
    cache = HERE / written / "cache"
    if written == "now":
        encode(make_folder(tmp_path / "photos"), cache := tmp_path / "cache", logvar=True, flip=True)
    reader = Reader(cache)
    samples = {sample["key"]: sample for sample in reader.samples()}
    sides = {subset.validation for subset in lc.open(cache).snapshot.subsets}
    batches = [batch for side in sides for batch in lc.LatentStream(cache, validation=side)]
    assert {batch["keys"][0] for batch in batches} == samples.keys() and len(samples) > 1
    for batch in batches:
        latent = slot_of(samples[batch["keys"][0]], int(batch["flipped"]))["latent"]
        assert torch.equal(batch["latents"][0], reader.normalised(latent))


def test_the_specification_is_enough_to_read_fields_and_columns():
    reader, cache = Reader(FORMAT_2 / "cache"), lc.open(FORMAT_2 / "cache")
    names = cache.table().column_names
    assert [dict.fromkeys(names) | row for row in reader.fields()] == cache.table().to_pylist()
    samples = {sample["key"]: sample for sample in reader.samples()}
    for of in ("caption", "recaption"):
        for batch in lc.LatentStream(cache, captions=of, features="colour"):
            sample = samples[batch["keys"][0]]
            embedding = reader.embedding(sample, "text", of, batch["captions"][0])["prompt_embeds"]
            assert torch.equal(batch["prompt_embeds"][0], embedding.float())
            feature = slot_of(sample["colour", None], int(batch["flipped"]))["feature"]
            assert torch.equal(batch["features"]["colour"][0], feature.float())


def test_a_cache_of_the_first_release_is_whole_and_needs_no_encoding(tmp_path):
    source, cache = (shutil.copytree(FORMAT_1 / name, tmp_path / name) for name in ("photos", "cache"))
    assert faults(cache) == [] and len(lc.open(cache, "first")) == 3
    assert [skip.path for skip in lc.open(cache).skipped()] == ["empty.png"]
    assert lc.encode(source, cache).encoded == 0
    assert_fresh(source, cache, resolution=32, logvar=True, masks="alpha")


def test_a_text_column_of_format_1_is_read_in_the_current_form_even_from_a_later_snapshot(tmp_path):
    cache = shutil.copytree(HERE / "format1-full/cache", tmp_path / "cache")
    [column] = lc.open(cache).snapshot.columns
    assert column.options == {"model": "sd15", "text_encoder": "model", "max_tokens": None}
    assert [encoder["weights"] for encoder in column.identity.loaded] == [["57c5a01581387a6a87d856705e1dae82"]]

    lc.add_table(cache, pa.table({"path": ["0.png"], "rank": [1]}))
    header = json.loads((file := cache / "snapshots/000002.json").read_text())
    header["columns"][0] |= {"options": {}, "encoders": None}  # as release 0.1 copied it
    del header["checksum"]
    file.write_bytes(seal(header | {"format": 2}))
    assert lc.open(cache).snapshot.format == 2 and lc.open(cache).snapshot.columns == (column,)


def test_rows_of_an_old_index_come_with_unknown_contents():
    cache = lc.open(FORMAT_1 / "cache")
    rows = read_rows(cache.storage, cache.shard(0))
    assert cache.shard(0).version == 1 and not rows["sizes"].any() and not rows["parts"]["length"].any()
    assert rows["key"][0].tobytes().hex() == next(iter(Reader(FORMAT_1 / "cache").samples()))["key"]


def test_the_frozen_format_2_cache_is_whole_and_its_update_runs_no_model(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(record.INPUTS, tmp_path / "copy", ignore=shutil.ignore_patterns("cache")))
    assert faults(shutil.copytree(FORMAT_2 / "cache", "cache")) == []
    summary = lc.encode(record.SOURCES, "cache", features={"colour": record.COLOUR})
    assert (summary.encoded, summary.captions_encoded, summary.changed, summary.removed) == (0, 0, 0, 0)
    assert not any(summary.features_encoded.values())
    assert lc.open("cache").table() == lc.open(FORMAT_2 / "cache").table()
    assert not lc.encode(record.SOURCES, "cache", features={"colour": record.COLOUR}).published


def test_a_filtered_state_of_format_2_is_followed_by_the_same_batches():
    saved, stream = (
        json.loads((FORMAT_2 / "stream.json").read_text()),
        lc.LatentStream(FORMAT_2 / "cache", **record.STREAM),
    )
    stream.load_state_dict(saved["state"])
    for actual, recorded in zip(record.summarise(islice(stream, record.STEPS_AFTER)), saved["following"], strict=True):
        assert actual == recorded | {"sums": pytest.approx(recorded["sums"], abs=1e-3)}
