"""What `plan` and a dry run say that text and features will take, against what is then written."""

import json

import pyarrow as pa
import pytest
import transformers

import latentcache as lc
from latentcache.models import get_family
from latentcache.models.text import TextSize
from tests.caches import SMALL_FLAGS, contents, encode, faults
from tests.ops.test_add_text import command_line
from tests.pipeline.embeddings import Encoder, shown
from tests.support import make_folder
from tests.tiny_pipelines import _sizes, tiny_pipeline


def column_sizes(cache, name):
    opened = lc.open(cache)
    return opened.column_tables[opened.snapshot.column(name)]["size"].astype(int)


def plan(source, *flags):
    return json.loads(command_line("plan", source, "--json", *flags))


@pytest.mark.parametrize(("family", "size"), [("flux1", 4.2e6), ("flux2", 15.7e6), ("sdxl", 315e3), ("sd21", 158e3)])
def test_plan_counts_each_distinct_text_of_a_shard(tmp_path, family, size):
    source = make_folder(tmp_path / "photos", 6, sizes=[(64, 64)])
    bare, flags = plan(source, "--model", family), ["--model", family, "--text-embeddings"]
    assert bare["sizes"]["text"] == 0 and bare["bytes"] == bare["sizes"]["latents"]
    assert plan(source, *flags)["bytes"] - bare["bytes"] == pytest.approx(6 * size, rel=0.03)
    assert plan(source, *flags, "--text-storage", "compact")["sizes"]["text"] < 2 * size
    for caption in source.glob("*.txt"):
        caption.write_text("a, b, c, d, e, f")
    assert plan(source, *flags, "--shuffles", 1)["sizes"]["text"] == pytest.approx(2 * size, rel=0.1)
    assert "more with --text-embeddings" in command_line("plan", source, "--model", family)


def test_a_family_without_padding_is_counted_by_its_tokens():
    size = TextSize.published(get_family("qwen-image").text, None)
    assert size.likely(False, "word" * 48) == 50 * 7 * 1024 and size.likely(False, "word" * 9999) == 512 * 7 * 1024


@pytest.mark.parametrize("kind", ["dinov2", "resnet"])
def test_features_are_counted_from_their_configuration(tmp_path, kind):
    settings = _sizes(512, 1) if kind == "dinov2" else {"hidden_sizes": [8, 8, 8, 2048], "depths": [1] * 4}
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings)).save_pretrained(
        tmp_path / "model"
    )
    source, options = make_folder(tmp_path / "photos", 3, sizes=[(64, 64)]), {"flip": True}
    encode(source, cache := tmp_path / "cache", **options)
    planned = plan(source, *SMALL_FLAGS, "--flip", "--features", f"own={tmp_path / 'model'}")["sizes"]["features"]
    dry = encode(source, cache, features={"own": tmp_path / "model"}, dry_run=True)
    encode(source, cache, features={"own": tmp_path / "model"})
    assert planned["own"] == dry.bytes_to_encode == pytest.approx(column_sizes(cache, "own").sum(), rel=0.05)


def test_a_dry_run_counts_the_text_that_it_would_write(tmp_path):
    pipe, source = tiny_pipeline("flux1"), make_folder(tmp_path / "photos", 6, sizes=[(64, 64)])
    encode(source, cache := tmp_path / "cache", model="flux1", vae=pipe.vae)
    dry = lc.encode(source, cache, text_encoder=pipe, dry_run=True)
    lc.encode(source, cache, text_encoder=pipe)
    written = column_sizes(cache, "text").sum()
    assert dry.bytes_to_encode == dry.bytes_needed == pytest.approx(written, rel=0.15)
    assert lc.encode(source, cache, dry_run=True).bytes_needed == 0
    (source / "000.txt").write_text("another caption")
    assert lc.encode(source, cache, text_encoder=pipe, dry_run=True).bytes_to_rewrite > 0.85 * written


def test_add_text_cuts_the_shards_that_its_embeddings_would_overfill(tmp_path):
    source, t5, limit = make_folder(tmp_path / "photos", 8, sizes=[(64, 64)]), Encoder(tmp_path / "t5"), 0.05
    captions = {f"{n:03}.png": f"{n // 2}" * 480 for n in range(8)}
    for path, caption in captions.items():
        (source / path).with_suffix(".txt").write_text(caption)
    encode(source, cache := tmp_path / "cache", shard_megabytes=limit, features={"mean": lc.Feature(mean, 1)})
    lc.add_table(cache, pa.table({"path": list(captions), "score": list(range(8))}), on="path")
    before, samples, table = lc.open(cache), contents(cache), lc.open(cache).table()
    assert len(before.shards) == 1
    assert lc.add_text(cache, "t5", t5.folder, progress=False).captions_encoded == 4
    after = lc.open(cache)
    assert len(after.shards) > 1 and column_sizes(cache, "t5").max() <= limit * 2**20
    assert after.table() == table and list(contents(cache)) == list(samples) and faults(cache) == []
    assert shown(t5, cache) == captions == shown(t5, cache, features="mean")
    assert not lc.add_text(cache, "t5", progress=False).published and not encode(source, cache).published

    for number in range(8, 16):  # an update leaves room for that column too
        (make_folder(source, 1, [(64, 64)], number) / f"{number:03}.txt").write_text(f"{number}" * 240)
    encode(source, cache, features={"mean": lc.Feature(mean, 1)})
    assert column_sizes(cache, "t5").max() <= limit * 2**20


def mean(images):
    return images.mean((2, 3))
