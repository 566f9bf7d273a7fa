"""What `publish` writes is enough to train on, and holds no byte of what was private or has been withdrawn."""

import json
import os
import shutil
import subprocess
import sys
from importlib import import_module

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

import latentcache as lc
from latentcache.cache import Sample, history, writing
from latentcache.cli import app
from latentcache.ops.copy import copy
from latentcache.storage import open_storage
from tests.caches import by_path, contents, encode, faults, files
from tests.minio import minio  # noqa: F401
from tests.support import ROOT, make_folder, need, not_on_windows, picture

FROZEN = ROOT / "tests/cache/format1-full"
PRIVATE = {
    "exif": {"GPS GPSLatitude": "[48, 51, 2961/100]"},
    "url": "https://cdn.example.org/5ec2e7/1.jpg",
    "author": "Zoë Quillfeather",
}
SECRETS = ["2961/100", "5ec2e7", "Quillfeather", "Marlowe", "unpaid-invoice", "home-of-ann"]
# Any attempt to reach a host fails the program, even one that the library would have swallowed.
LOAD = """
import json, os, sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(9))
import datasets
for folder in sys.argv[1:]:
    loaded = {name: datasets.load_dataset(folder, name) for name in datasets.get_dataset_config_names(folder)}
    loaded[""] = datasets.load_dataset(folder)
    rows = lambda split: {row["__key__"]: [row["txt"], row["json"].get("metadata")] for row in split}
    print(json.dumps({name: {s: [len(each[s]), rows(each[s])] for s in each} for name, each in loaded.items()}))
"""


def send(cache, folder, **options):
    return lc.publish(cache, folder, progress=False, **options)


def everything_in(folder):
    """Every file's name and bytes, with what parquet holds under its compression."""
    for name, data in files(folder).items():
        yield name.encode() + data
        if name.endswith(".parquet"):
            table = pq.read_table(folder / name)
            yield f"{table.schema.metadata} {table.to_pylist()}".encode()


def found(secrets, folder):
    held = list(everything_in(folder))
    return [each for each in secrets if any(os.fsencode(each) in data for data in held)]


def assert_same_training_data(public, original):
    ours, theirs = contents(public), contents(original)
    assert ours.keys() == theirs.keys()
    for key, sample in theirs.items():
        apart = dict.fromkeys(["metadata", "id", "tensors"])
        assert ours[key] | apart == sample | apart
        np.testing.assert_equal(ours[key]["tensors"], sample["tensors"])
    assert faults(public) == []


@pytest.fixture
def private(tmp_path):
    """A source and its cache, with a secret in each place where a cache can hold one."""
    source, cache = tmp_path / "home-of-ann/photos", tmp_path / "home-of-ann/cache"
    for first, name in enumerate(["cat", "dog"]):
        make_folder(source / name, 3, first=3 * first)
    for number, image in enumerate(sorted(source.rglob("*.png"))):
        image.with_suffix(".json").write_text(json.dumps(PRIVATE | {"score": number, "frames": 7}))
    (source / "cat/unpaid-invoice.png").write_text("not a picture")
    encode(source, cache, labels="folders", where="author IS NULL OR author != 'Marlowe'", validation=0.3, flip=True)
    paths = lc.open(cache).table(["path"])["path"]
    lc.add_table(cache, pa.table({"path": paths, "reviewer": ["Ivo Marlowe"] * 6, "rank": range(6)}))
    return source, cache


def test_only_captions_labels_and_sizes_are_published(private, tmp_path):
    (_, cache), public = private, tmp_path / "public"
    before = files(cache)
    assert found(SECRETS, cache) == SECRETS
    summary = send(cache, public)
    assert found(SECRETS, public) == [] and files(cache) == before
    assert (summary.samples, summary.fields) == (6, ["class_name", "label"])
    assert set(summary.fields_left_out) == {"author", "exif", "score", "source_frames", "url", "reviewer", "rank"}
    assert_same_training_data(public, cache)
    labels = {path: sample["metadata"] for path, sample in by_path(public).items()}
    assert labels == {path: {"label": int(path[:3] == "dog"), "class_name": path[:3]} for path in by_path(cache)}
    assert next(iter(lc.LatentStream(public, 1, metadata=["label"])))["metadata"]["label"][0] in (0, 1)
    written = files(public)
    assert not send(cache, public).changed and files(public) == written


def test_named_fields_come_along_and_go_again(private, tmp_path):
    (_, cache), public = private, tmp_path / "public"
    arguments = ["publish", str(cache), str(public), "--fields", "url, source_frames", "--fields", "rank,reviewer"]
    assert "Left out, unless --fields names them: author, exif, score." in CliRunner().invoke(app, arguments).stdout
    names = ["key", "url", "source_frames", "rank", "reviewer"]
    assert lc.open(public).table(names).sort_by("key") == lc.open(cache).table(names).sort_by("key")
    assert found(SECRETS, public) == ["5ec2e7", "Marlowe"]
    send(cache, public, fields="rank")
    assert found(SECRETS, public) == []
    assert lc.open(public).table().column_names[9:] == ["class_name", "label", "rank"]
    with pytest.raises(lc.LatentCacheError, match="Did you mean 'score'"):
        send(cache, tmp_path / "never", fields=["scor"])
    assert not (tmp_path / "never").exists()


def test_publishing_again_removes_a_withdrawn_image_and_no_file_of_the_users(private, tmp_path):
    (source, cache), public = private, tmp_path / "public"
    mine = {".git/HEAD": b"ref", "LICENSE": b"MIT"}
    later = {"shards/notes.txt": b"a", "tags/vocabulary.json": b"[]", "tables/a.csv": b"b", "memo/todo.md": b"c"}

    def add(own):
        for name, data in own.items():
            (public / name).parent.mkdir(parents=True, exist_ok=True)
            (public / name).write_bytes(data)

    add(mine)
    send(cache, public)
    add(later)
    history.write_tag(open_storage(public), "v1", 1)
    sample = by_path(cache)["dog/004.png"]
    traces = ["004.png", "picture 4", sample["content"], sample["tensors"]["latent"].tobytes()]
    assert found(traces, public) == traces
    (source / "dog/004.png").unlink()
    encode(source, cache, unset="where")
    assert send(cache, public).samples == 5
    assert found(traces, public) == []
    assert (mine | later).items() <= files(public).items()
    assert [name for name in files(public) if name.startswith("snapshots/")] == ["snapshots/000002.json"]


def test_a_bucket_that_anyone_may_read_but_not_list_serves_the_latest_publication(private, minio):  # noqa: F811
    (source, cache), public = private, f"{minio.bucket()}/public"
    send(cache, public, fields=["author"])
    (source / "dog/004.png").unlink()
    encode(source, cache, unset="where")
    send(cache, public)
    storage, bucket = open_storage(public), public.split("/")[2]
    stored = [b"".join(storage.blocks(file.name)) for file in storage.entries()]
    assert [each for each in (b"Quillfeather", b"picture 4", b"picture 5") if each in b"".join(stored)] == [
        b"picture 5"
    ]

    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": f"arn:aws:s3:::{bucket}/*"}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    import_module("s3fs").S3FileSystem(skip_instance_cache=True).call_s3(
        "put_bucket_policy", Bucket=bucket, Policy=policy
    )
    assert_same_training_data(f"http://127.0.0.1:{minio.port}/{bucket}/public", cache)


def test_a_withdrawn_class_leaves_its_number_and_not_its_name(tmp_path):
    source, cache, public = tmp_path / "people", tmp_path / "cache", tmp_path / "public"
    for first, name in enumerate(["Ann", "Marlowe", "Zed"]):
        make_folder(source / name, 1, first=first)
    encode(source, cache, labels="folders")
    shutil.rmtree(source / "Marlowe")
    encode(source, cache)
    send(cache, public)
    assert found(SECRETS, cache) == ["Marlowe"] and found(SECRETS, public) == []
    assert lc.open(public).table(["label"]).sort_by("label")["label"].to_pylist() == [0, 2]


@pytest.mark.parametrize("first", [True, False])
def test_what_an_interrupted_run_left_is_removed(private, tmp_path, monkeypatch, first):
    (_, cache), public = private, tmp_path / "public"
    if not first:
        send(cache, public)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writing, "create_header", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        send(cache, public, fields=["author", "reviewer"])
    assert found(SECRETS, public) == ["Quillfeather", "Marlowe"]
    assert send(cache, public).changed
    assert found(SECRETS, public) == faults(public) == []


@pytest.mark.parametrize("frozen", ["format1", "format1-full", "format2"])
def test_frozen_caches_are_published_whole(frozen, tmp_path):
    cache, public = ROOT / "tests/cache" / frozen / "cache", tmp_path / "public"
    original = lc.open(cache)
    secrets = [skip.path.rpartition("/")[2] for skip in original.skipped()]
    secrets += ["a second look", "view 1"] * (frozen == "format2")
    assert secrets and found(secrets, cache) == secrets
    summary = send(cache, public)
    assert found(secrets, public) == []
    assert_same_training_data(public, cache)
    assert all(sample["metadata"] == {} for sample in contents(public).values())
    assert summary.columns_left_out == ["text of recaption"] * (frozen == "format2")

    def embeddings(location, **options):
        batches = lc.LatentStream(location, 1, **options)
        return {each["keys"][0]: each["prompt_embeds"].tolist() for each in batches}

    if frozen != "format1":
        assert embeddings(public) == embeddings(cache)
    if frozen == "format2":
        send(cache, public, fields=["recaption"])
        assert [column.label for column in lc.open(public).column_tables] == ["colour", "text", "text of recaption"]
        assert len(embeddings(public, captions="recaption")) == len(embeddings(cache, captions="recaption"))


def test_no_folder_of_this_machine_is_published(tmp_path, monkeypatch):
    home = shutil.copytree(FROZEN, tmp_path / "home-of-ann", ignore=shutil.ignore_patterns("cache"))
    model = (home / "model").rename(home / "Marlowe")
    # As earlier releases and users' own sources named some samples.
    names = {
        "0.png": f"{home.as_posix()}/0.png",
        "1.png": f"lists{home.as_posix()}/1.png",
        "2.png": "lists/C:/Users/Marlowe/2.png",
        "3.png": "ftp://ann:5ec2e7@example.org/3.png?5ec2e7",
        "4.png": "../../home-of-ann/4.png",
        "5.png": "home/kitchen/5.png",
    }
    of_image = Sample.of_image

    def renamed(*arguments, path_json, **keywords):
        return of_image(*arguments, path_json=json.dumps(names[json.loads(path_json)]), **keywords)

    monkeypatch.setattr(Sample, "of_image", renamed)
    places = {"vae": model, "text_encoder": model, "masks": home / "masks", "pairs": home / "pairs"}
    cache, public = tmp_path / "cache", tmp_path / "public"
    encode([home / "photos", home / "drawings"], cache, model="sd15", resolution=32, step=8, **places)
    copy(lc.open(cache), open_storage(tmp_path / "copy"))
    lc.merge([cache], tmp_path / "merged-by-Quillfeather", where="path != 'unpaid-invoice'", progress=False)
    for each in (tmp_path / "copy", tmp_path / "merged-by-Quillfeather", cache):
        send(each, public, force=True)
        assert found([*SECRETS, tmp_path.name], public) == []
    assert sorted(by_path(public)) == ["0.png", "1.png", "2.png", "3.png", "4.png", "home/kitchen/5.png"]
    latents = next(iter(lc.LatentStream(public, 1)))["latents"]
    assert lc.decode(public, latents)[0].tobytes() == lc.decode(cache, latents)[0].tobytes()


def test_nothing_but_an_earlier_publication_is_replaced(private, tmp_path):
    (source, cache), public = private, tmp_path / "public"
    copy(lc.open(cache), open_storage(tmp_path / "backup"))
    shutil.copytree(cache, tmp_path / "unfinished", ignore=shutil.ignore_patterns("snapshots"))
    causes = {source: "holds other files", cache: "both an input", source / "cat/000.png": "is a file"}
    send(cache, tmp_path / "theirs")
    lc.merge([tmp_path / "theirs"], tmp_path / "merged", progress=False)
    causes |= {tmp_path / name: "`publish` did not write" for name in ("backup", "unfinished", "merged")}
    before = files(tmp_path)
    for folder, cause in causes.items():
        with pytest.raises(lc.LatentCacheError, match=cause):
            send(cache, folder, force=True)
    assert files(tmp_path) == before

    send(cache, public)
    with pytest.raises(lc.LatentCacheError, match="holds another cache"):
        copy(lc.open(cache), open_storage(public))
    lc.add_table(public, pa.table({"path": ["cat/000.png"], "note": ["mine"]}))
    with pytest.raises(lc.LatentCacheError, match="has been changed"):
        send(cache, public)
    with pytest.raises(lc.LatentCacheError, match="from another cache"):
        send(FROZEN / "cache", public)
    with pytest.raises(lc.LatentCacheError, match="--allow replace,changes"):
        send(FROZEN / "cache", public, force=True)
    send(FROZEN / "cache", public, allow="replace,changes")
    assert_same_training_data(public, FROZEN / "cache")


def test_datasets_counts_each_sample_once_in_its_split(tmp_path):
    need("datasets")
    if not hasattr(import_module("datasets"), "Json"):
        pytest.skip("this datasets lacks the Json feature")
    source = make_folder(tmp_path / "photos", 12)
    rows = [{"file_name": f"{n:03}.png", **({"score": n} if n % 2 else {"tags": [{"a": "b"}]})} for n in range(12)]
    (source / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    encode(source, tmp_path / "cache", validation=0.3)
    send(tmp_path / "cache", tmp_path / "public", fields=["score", "tags"])
    picture(96, 64, 99).save(source / "000.png")
    encode(source, tmp_path / "cache")
    send(tmp_path / "cache", tmp_path / "public", fields=["score", "tags"])
    send(FROZEN / "cache", tmp_path / "with-text")
    shutil.copytree(tmp_path / "with-text", tmp_path / "edited")
    (tmp_path / "edited/README.md").write_text("---\nlicense: mit\n---\nMine.\n")
    assert send(FROZEN / "cache", tmp_path / "edited").card == ".huggingface.yaml"

    folders = [tmp_path / name for name in ("public", "with-text", "edited")]
    settings = {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    command = [sys.executable, "-c", LOAD, *folders]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    for folder, line in zip(folders, done.stdout.splitlines(), strict=True):
        loaded, expected = json.loads(line), {"train": {}, "validation": {}}
        for key, sample in contents(folder).items():
            split = "validation" if sample["subset"].endswith("/validation") else "train"
            expected[split][key] = [sample["caption"], sample["metadata"]]
        assert loaded[""] == loaded["default"] == {split: [len(rows), rows] for split, rows in expected.items()}
        if folder.name != "public":
            assert {split: rows.keys() for split, (_, rows) in loaded["text"].items()} == {
                split: rows.keys() for split, rows in expected.items()
            }


def test_the_card_follows_the_samples_until_somebody_edits_it(tmp_path):
    source, cache, readme = make_folder(tmp_path / "photos"), tmp_path / "cache", tmp_path / "public/README.md"
    encode(source, cache)
    assert send(cache, readme.parent).card == "README.md"
    encode(make_folder(source, 1, first=6), cache)
    send(cache, readme.parent)
    assert "7 samples" in readme.read_text()
    readme.write_text(mine := readme.read_text().replace("7 samples", "Seven samples"))
    configs = readme.with_name(send(cache, readme.parent).card)
    assert readme.read_text() == mine != configs.read_text()
    configs.write_text("configs: []\n")
    assert send(cache, readme.parent).card is None
    assert (readme.read_text(), configs.read_text()) == (mine, "configs: []\n")


@not_on_windows("forbids <, >, | and * in names")
def test_users_text_stays_text_in_the_card(tmp_path):
    name = "<img src=x onerror=a()> | [b](c) `d` *e* &amp; $f$"
    sources = [make_folder(tmp_path / name, 1), make_folder(tmp_path / "---", 1)]
    encode(sources, tmp_path / "cache")
    send(tmp_path / "cache", tmp_path / "public")
    _, _, page = (tmp_path / "public/README.md").read_text().split("---\n", 2)
    inlines = [token.children for token in MarkdownIt().enable("table").parse(page) if token.type == "inline"]
    texts = [children[0].content for children in inlines if [child.type for child in children] == ["text"]]
    assert {name, "---"} <= set(texts)
