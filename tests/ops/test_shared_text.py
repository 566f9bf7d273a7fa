"""Equal captions share their bytes within a shard, and no sample depends on another's staying."""

import tarfile

import pytest
import torch
from safetensors.torch import load

import latentcache as lc
from latentcache.cache.reader import read_rows
from latentcache.cache.shard import member_offset
from latentcache.errors import DamageError
from tests.cache.specification import Reader
from tests.caches import encode, faults, flip_bit, gc, mend
from tests.pipeline.embeddings import Encoder, shown
from tests.stream.batches.handmade import CountingStorage, add_text, embed
from tests.support import make_folder
from tests.synthetic import Part, write_cache

COMMON = "a photo of a dog\nsitting"
CAPTIONS = {f"{n:03}.png": COMMON if n < 5 else f"dog {n}\nsitting" for n in range(7)}


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return Encoder(tmp_path_factory.mktemp("t5"))


@pytest.fixture
def cache(tmp_path, t5):
    source = make_folder(tmp_path / "photos", len(CAPTIONS), sizes=[(64, 64)])
    for path, caption in CAPTIONS.items():
        (source / path).with_suffix(".txt").write_text(caption)
    encode(source, tmp_path / "cache")
    lc.add_text(tmp_path / "cache", "t5", t5.folder, lines=True, progress=False)
    return tmp_path / "cache"


def text_shard(cache):
    opened = lc.open(cache)
    shard = opened.column_shard(0, opened.snapshot.column("t5"))
    return shard, read_rows(opened.storage, shard)


def first_holder(cache):
    return next((row, each["path"]) for row, each in enumerate(Reader(cache).samples()) if each["caption"] == COMMON)


def test_a_text_is_stored_once_and_every_reader_has_it(cache, t5):
    reader, opened, tar = Reader(cache), lc.open(cache), (cache / text_shard(cache)[0].tar).read_bytes()
    for sample in reader.samples():
        for text in (sample["caption"], *sample["caption"].split("\n")):
            assert tar.count(reader.embedding(sample, "t5", "caption", text)["prompt_embeds"].numpy().tobytes()) == 1
        torch.testing.assert_close(opened[sample["key"]].column("t5"), sample["t5", "caption"]["tensors"])
    assert shown(t5, cache) == CAPTIONS
    assert "sitting" in shown(t5, cache, pick_line=True).values()


def test_the_others_outlive_the_first_holder(cache, t5, tmp_path):
    _, path = first_holder(cache)
    others = {name: caption for name, caption in CAPTIONS.items() if name != path}
    assert shown(t5, cache, where=f"path != '{path}'") == others
    lc.merge([cache], tmp_path / "merged", where=f"path != '{path}'", progress=False)
    assert shown(t5, tmp_path / "merged") == others

    (tmp_path / "photos" / path).unlink()
    assert encode(tmp_path / "photos", cache).captions_encoded == 0
    gc(cache)
    assert shown(t5, cache) == others and shown(t5, cache, pick_line=True)


def test_each_sample_of_a_published_tar_holds_its_own(cache, t5, tmp_path):
    lc.publish(cache, public := tmp_path / "public", progress=False)
    with tarfile.open(public / text_shard(public)[0].tar) as tar:
        members = [member for member in tar if member.name.endswith(".safetensors")]
        for member in members:
            torch.testing.assert_close(
                load(tar.extractfile(member).read()), lc.open(cache)[member.name[:32]].column("t5")
            )
    assert len(members) == len(CAPTIONS) and shown(t5, public) == CAPTIONS
    lc.publish(cache, public, progress=False)
    assert lc.open(public).snapshot.number == 1


def test_a_stream_reads_one_shards_copy_of_a_text_unless_that_is_damaged(tmp_path):
    cache = write_cache(tmp_path, [Part(32)], shard_samples=4, caption=lambda _: "a dog")
    cache, storage = add_text(cache, "text", "caption", lambda _: "a dog", width=2**16), CountingStorage(tmp_path)
    expected = torch.from_numpy(embed("a dog", width=2**16)["prompt_embeds"])
    options = {"where": "CAST(replace(path, '.png', '') AS INTEGER) % 4 > 0", "shuffle": False, "max_damaged": 3}
    [batch] = lc.LatentStream(lc.Cache(storage), 24, **options)
    assert (batch["prompt_embeds"] == expected).all() and storage.received < 3 * expected.nbytes

    flip_bit(tmp_path / cache.column_shard(0, cache.snapshot.column("text")).tar, 5000)
    [batch] = lc.LatentStream(cache, 24, **options)
    assert batch["weights"].sum() == 21 and (batch["prompt_embeds"][batch["weights"] > 0] == expected).all()


@pytest.mark.parametrize("hit", ["latent", "json", "index", "embedding"])
def test_damage_to_the_first_holder_costs_only_what_it_hit(cache, t5, hit):
    (row, path), (shard, rows), opened = first_holder(cache), text_shard(cache), lc.open(cache)
    offset = int(rows["offset"][row])
    if hit == "latent":
        flip_bit(cache / opened.shard(0).tar, int(read_rows(opened.storage, opened.shard(0))["offset"][row]) + 700)
    elif hit == "index":
        (cache / shard.index).unlink()
    else:
        within = member_offset(rows, "json")[row] if hit == "json" else rows["parts"]["offset"][row, 4]
        flip_bit(cache / shard.tar, offset + int(within) + 3)
    if hit == "embedding":
        last = [each for each in opened.samples() if each.caption == COMMON.encode()][-1]
        with pytest.raises(DamageError, match="shares the embedding"):
            opened[last.key.hex()].column("t5")
        with pytest.raises(DamageError):
            list(lc.LatentStream(cache, 4, text="t5", where=f"path != '{path}'"))
    mend(cache)
    repaired = lc.open(cache)
    assert repaired.lacking(repaired.snapshot.column("t5")) == {"json": 1, "embedding": 5}.get(hit, 0)
    lc.add_text(cache, "t5", progress=False)
    assert shown(t5, cache) == {name: text for name, text in CAPTIONS.items() if hit != "latent" or name != path}
    assert faults(cache) == []
