"""Added fields, ids and sources, in caches that `encode` and `add_table` made."""

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from xxhash import xxh3_128_hexdigest

import latentcache as lc
from latentcache.errors import UsageError
from tests.caches import encode
from tests.stream.batches.handmade import add_feature, add_text
from tests.stream.batches.test_columns import assert_embeddings_follow, shown
from tests.synthetic import Part, description, numbers, real, write_cache


def add_fields(cache, count, **values_of):
    columns = {name: list(map(value_of, range(count))) for name, value_of in values_of.items()}
    lc.add_table(cache.storage.root, pa.table({"path": [f"{number}.png" for number in range(count)], **columns}))
    return lc.open(cache.storage.root)


def column(stream, name):
    return {n: value for batch in stream for n, value in zip(numbers(batch), batch["metadata"][name], strict=True)}


def test_metadata_has_added_fields_beside_the_sources_columns(tmp_path, caplog):
    parts = [Part(9), Part(11, (16, 48))]
    plain = write_cache(tmp_path / "plain", [Part(4)], first=20)
    cache = add_fields(write_cache(tmp_path / "cache", parts, shard_samples=4), 17, label=lambda n: 3 * n)
    caplog.clear()
    stream = lc.LatentStream([cache, plain], 4, metadata=["label", "score"])
    assert column(stream, "label") == {n: 3 * n if n < 17 else None for n in range(24)}
    assert column(stream, "score") == {n: n / 2 if n % 2 else None for n in range(24)}
    assert not caplog.text
    mended, expected = add_fields(cache, 2, score=lambda n: -1.0), {n: n / 2 if n % 2 else None for n in range(20)}
    assert column(lc.LatentStream(mended, 4, metadata="score"), "score") == expected | {0: -1, 1: -1}


def test_a_sources_column_answers_to_its_own_name_and_to_the_tables(tmp_path, caplog):
    def describe(number, bucket, variants):
        return description(number, bucket, variants) | {"metadata": {"width": number, "caption": f"alt {number}"}}

    cache = add_fields(write_cache(tmp_path, [Part(3)], describe=describe), 3, label=int)
    for name in ("width", "source_width"):
        assert column(lc.LatentStream(cache, metadata=name), name) == {0: 0, 1: 1, 2: 2}
    assert dict(shown(lc.LatentStream(cache, captions="source_caption"))) == {n: f"alt {n}" for n in range(3)}
    stream = lc.LatentStream(cache, metadata="caption")
    assert dict(shown(stream)) == {n: f"caption {n}" for n in range(3)}
    assert column(stream, "caption") == {n: f"alt {n}" for n in range(3)}
    assert not caplog.text


def test_added_captions_and_their_embeddings_are_shown(tmp_path):
    values = {"recaption": lambda n: f"again {n}" if n % 2 else None, "alts": lambda n: [f"a {n}", f"b {n}"][: n % 3]}
    cache = add_fields(write_cache(tmp_path, [Part(6, repeats=30)], shard_samples=2), 6, label=int, **values)
    for name, value_of in values.items():
        cache = add_text(cache, "t5", name, value_of)
    batches = list(lc.LatentStream(cache, 60, text="t5", captions={"recaption": 1, "alts": 1}))
    assert_embeddings_follow(batches)
    expected = {"", "again 1", "a 1", "a 2", "b 2", "again 3", "a 4", "again 5", "a 5", "b 5"}
    assert {caption for _, caption in shown(batches)} == expected
    with pytest.raises(UsageError, match="no field of text named 'label'"):
        lc.LatentStream(cache, captions="label")


def test_a_filter_may_leave_out_the_samples_that_lack_a_value_but_never_shows_them(tmp_path):
    cache = add_fields(write_cache(tmp_path, [Part(8)], shard_samples=2), 8, number=int)
    cache = add_feature(cache, "own", lambda number, _: np.full(2, number, np.float32), without=[5, 6, 7])
    assert sorted(real(lc.LatentStream(cache, 2, features="own", where="number < 5"))) == [0, 1, 2, 3, 4]
    for last in (5, 7):  # beside a sample that has a value, and in a shard without a column shard
        stream = lc.LatentStream(cache, features="own", where=f"number IN (0, 1, {last})", shuffle=False)
        with pytest.raises(lc.LatentCacheError, match=r"'own' .* has no value for sample"):
            list(stream)
        assert stream.step == 2


def test_ids_are_the_files_hashes_and_sources_tell_equal_keys_apart(tmp_path):
    hashes = {}
    for shade, name in enumerate("abc"):
        (tmp_path / name).mkdir()
        Image.new("RGB", (64, 64), (shade, 9, 9)).save(tmp_path / name / "same.png")
        hashes[name] = xxh3_128_hexdigest((tmp_path / name / "same.png").read_bytes())
    for cache, source in (("one", tmp_path / "a"), ("two", tmp_path / "b"), ("both", [tmp_path / "b", tmp_path / "c"])):
        encode(source, tmp_path / cache)

    (batch,) = lc.LatentStream([tmp_path / name for name in ("one", "two", "both")], 4)
    expected = {"one": hashes["a"], "two": hashes["b"], "both/b": hashes["b"], "both/c": hashes["c"]}
    assert dict(zip(batch["sources"], batch["ids"], strict=True)) == expected and len(set(batch["keys"])) < 4
    for name in ("one", "both"):
        (batch,) = lc.LatentStream(tmp_path / name, 4, shuffle=False)
        table = lc.open(tmp_path / name).table().to_pydict()
        assert {*zip(batch["sources"], batch["ids"], strict=True)} == {*zip(table["source"], table["id"], strict=True)}


def test_a_rare_column_that_the_table_has_is_no_typing_error(tmp_path, caplog):
    cache = add_fields(write_cache(tmp_path, [Part(4)]), 4, label=int)
    assert next(iter(lc.LatentStream(cache, shuffle=False, metadata="score")))["metadata"] == {"score": [None]}
    assert not caplog.text


@pytest.mark.parametrize("nothing", [None, " "])
def test_a_caption_field_that_most_samples_lack_is_refused(tmp_path, nothing):
    def describe(number, bucket, variants):
        return description(number, bucket, variants) | {"metadata": {"alt": "text" if number >= 7 else nothing}}

    cache = write_cache(tmp_path, [Part(4), Part(6, (16, 48))], describe=describe, shard_samples=3)
    cache = add_fields(cache, 10, long=lambda n: "text" if n < 4 else nothing, number=int)
    for name, share in [("long", "60%"), ("alt", "70%")]:
        with pytest.raises(UsageError, match=f"{share} of the samples have no '{name}'.*add-table"):
            lc.LatentStream(cache, captions=name)
    for options, texts in [
        ({"captions": "long", "where": "number < 8"}, 4),
        ({"captions": {"long": 1, "alt": 1}}, 7),
        ({"captions": {"long": 1, "caption": 1e-9}}, 4),
    ]:
        assert sum(batch["captions"] == ["text"] for batch in lc.LatentStream(cache, **options)) == texts


def test_the_lack_of_captions_is_judged_over_the_whole_of_a_large_cache(tmp_path):
    cache = write_cache(tmp_path, [Part(1500)])
    cache = add_fields(cache, 1500, early=lambda n: "a" if n < 600 else None, late=lambda n: "a" if n >= 600 else None)
    assert len(lc.LatentStream(cache, captions="late")) == 1500
    with pytest.raises(UsageError, match="have no 'early'"):
        lc.LatentStream(cache, captions="early")
