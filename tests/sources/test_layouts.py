import json
import os
import pickle
import re
import subprocess
import sys
import unicodedata

import pytest

from latentcache.errors import BadInputError, LatentCacheError, MissingError, UsageError
from latentcache.media.images import parse_colour, probe
from latentcache.sources import Item, Source, SourceOptions, Unit, open_sources
from latentcache.storage.inputs import content
from tests.sources.datasets import IMAGES, PAIRS, PNG, layouts, lines, outcomes, pairs, parquet, read, tar, write
from tests.support import need_links, not_on_windows

LAYOUTS = layouts()


@pytest.fixture
def settled(monkeypatch):
    monkeypatch.setattr("latentcache.storage.inputs.SETTLE_NS", 0)


def stamps(location, **options):
    """What decides whether each unit is read again."""
    return {
        unit.name: unit.stamp and unit[1:] for unit in open_sources([location], SourceOptions(**options))[0].units()
    }


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_images_and_captions(tmp_path, layout):
    files, path = LAYOUTS[layout]
    assert pairs(read(write(tmp_path, files) / path)) == PAIRS
    (source,) = open_sources([tmp_path / path])
    units, copy = list(source.units()), pickle.loads(pickle.dumps(source))
    for unit in units:
        for item in source.read(unit):
            assert [one for one in copy.read(unit, {item.name}) if one.name == item.name] == [item]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_whatever_changes_an_item_changes_its_stamp(tmp_path, layout, settled):
    files, path = LAYOUTS[layout]
    location = write(tmp_path, files) / path
    before = stamps(location)
    assert None not in before.values()
    assert stamps(location) == before
    for name, data in files.items():
        if isinstance(data, str) and "plain" in data:
            write(tmp_path, {name: data.replace("plain", "plainer")})
        elif data == IMAGES[1] or name.endswith((".tar", ".tgz", ".zip", ".arrow", "1.parquet", "0.parquet")):
            os.utime(tmp_path / name, (1, 1))
        else:
            continue
        after = stamps(location)
        changed = {unit for unit in after if after[unit] != before[unit]}
        assert changed or name in ("00000.parquet", "00001.parquet", "00002.tar")
        assert len(changed) <= 2
        before = after


def test_a_file_that_has_only_just_changed_has_no_stamp(tmp_path):
    assert stamps(write(tmp_path, {"a.png": PNG})) == {"a.png": None}


def test_a_new_sidecar_changes_the_stamp(tmp_path, settled):
    before = stamps(write(tmp_path, {"a.png": PNG}))
    assert stamps(write(tmp_path, {"a.txt": ""})) != before


@pytest.mark.parametrize(
    "data",
    [
        "café “x”\nb".encode(),
        "café “x”\r\nb\r\n".encode("utf-8-sig"),
        "café “x”\r\nb".encode("utf-16"),
        "\ufeffcafé “x”\nb".encode("utf-16-be"),
        "café “x”\nb".encode("utf-32"),
        "café “x”\0\nb\0\0\0".encode(),
        "  café “x”\rb\n\n".encode(),
    ],
)
def test_caption_encodings(tmp_path, data):
    item = read(write(tmp_path, {"a.png": PNG, "a.txt": data}))["a.png"]
    assert (item.caption, item.warning) == ("café “x”\nb", None)


@pytest.mark.parametrize(
    "data",
    [
        "白い猫が寝ている".encode("shift_jis"),
        "1girl, solo, long hair, smile, outdoors, 一只白猫".encode("gbk"),
        "белая кошка".encode("cp1251"),
        "café and café".encode()[:-1],
        PNG,
        bytes(100),
        b"x" * (2**20 + 1),
        b"version https://git-lfs.github.com/spec/v1",
    ],
    ids=["Shift-JIS", "GBK", "Cyrillic", "cut off", "binary", "zeroed", "too long", "LFS"],
)
def test_a_caption_that_would_be_garbled_is_refused(tmp_path, data):
    assert outcomes(write(tmp_path, {"a.png": PNG, "a.txt": data}))["a.png"].startswith("!its caption file")


def test_sidecars_are_found_under_awkward_names(tmp_path):
    decomposed, long = unicodedata.normalize("NFD", "café"), "x" * 250
    sidecars = {
        "v1.2 final.JPG": "v1.2 final.txt",
        "upper.jpeg": "upper.TXT",
        "both.jpg": "both.jpg.txt",
        f"{decomposed}.png": "café.txt",
        "猫/ねこ.webp": "猫/ねこ.caption",
        f"{long}.png": f"{long}.txt",
        "twin.jpg": "twin.txt",
        "twin.png": "twin.txt",
    }
    write(tmp_path, dict.fromkeys(sidecars, PNG) | {name: name for name in sidecars.values()})
    write(tmp_path, {"both.txt": "second", "v1.txt": "no", "stray.txt": "", "bare.png": PNG, "blank.png": PNG})
    assert outcomes(write(tmp_path, {"blank.txt": " \n"})) == sidecars | {"bare.png": None, "blank.png": ""}
    defaults = outcomes(tmp_path, default_caption="a photo")
    assert defaults == sidecars | {"bare.png": "a photo", "blank.png": "a photo"}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_utf8(tmp_path):
    items = read(write(tmp_path, {"caf\udce9.png": PNG, "caf\udce9.txt": "found"}))
    assert list(items) == ["caf\\xe9.png"]
    assert pairs(items) == [(PNG, "found")]


def test_caption_ext_chooses_between_sidecars(tmp_path):
    write(tmp_path, {"a.png": PNG, "a.txt": "txt", "a.caption": "caption", "a.tags": "tags"})
    item = read(tmp_path)["a.png"]
    assert item.caption == "txt" and "--caption-ext" in item.warning
    assert outcomes(tmp_path, caption_ext="caption") == {"a.png": "caption"}
    assert outcomes(tmp_path, caption_ext=".TAGS") == {"a.png": "tags"}


def test_json_sidecars(tmp_path):
    files = {"a.json": '{"caption": "json", "score": NaN, "alt": "other"}', "b.json": "{", "c.json": "{", "c.txt": "c"}
    items = read(write(tmp_path, files | {f"{name}.png": PNG for name in "abc"}))
    assert (items["a.png"].caption, items["a.png"].metadata) == ("json", {"score": None, "alt": "other"})
    assert "not valid JSON" in items["b.png"].problem
    assert items["c.png"].caption == "c" and "not valid JSON" in items["c.png"].warning
    write(tmp_path, {"a.txt": "txt"})
    assert outcomes(tmp_path)["a.png"] == "txt"
    assert outcomes(tmp_path, caption_column="alt")["a.png"] == "other"


def test_litter_and_caches_are_ignored(tmp_path):
    litter = ["._a.png", ".DS_Store", "Thumbs.db", ".ipynb_checkpoints/a.png", "__MACOSX/a.png", "a.npz", "a.pdf"]
    cache = {"cache/latentcache.json": "{}", "cache/shards/a.tar": tar({"a.png": PNG}), "metadata_cache.json": "{}"}
    assert outcomes(write(tmp_path, dict.fromkeys(["a.png", *litter], PNG) | cache)) == {"a.png": None}
    with pytest.raises(UsageError, match="is a cache"):
        read(tmp_path / "cache")


def test_what_is_not_read_is_listed(tmp_path):
    found = outcomes(write(tmp_path, {"a.CR2": "x", "b.rar": "x", "d/" * 70 + "a.png": PNG}))
    assert [reason.split()[-1] for reason in found.values()] == ["TIFF", "it", "deep"]


def test_links_are_followed_once(tmp_path):
    need_links(tmp_path)
    root = write(tmp_path, {"root/real/a.png": PNG, "outside/b.png": PNG}) / "root"
    links = {"real/loop": "..", "up": "..", "again": "real", "out": "../outside", "out2": "../outside", "self": "self"}
    links |= {"../outside/back": "../root", "../outside/here": ".", "c.png": "real/a.png"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    assert sorted(read(root)) == ["c.png", "out/b.png", "real/a.png"]
    assert sorted(read(root / "**" / "*.png")) == ["c.png", "out/b.png", "real/a.png"]


@not_on_windows("has no pipes among its files")
def test_files_that_cannot_be_read_have_their_own_reasons(tmp_path):
    (tmp_path / "broken.png").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.png")
    with open(tmp_path / "huge.png", "wb") as file:
        file.truncate(2**32)
    reasons = {"broken.png": "broken link", "pipe.png": "not a regular file", "huge.png": "limit of 512 MiB"}
    if os.geteuid():
        write(tmp_path, {"locked.png": PNG}).joinpath("locked.png").chmod(0)
        reasons["locked.png"] = "permission"
    items = read(tmp_path)
    for name, reason in reasons.items():
        for use in (content, probe):
            with pytest.raises(BadInputError, match=reason):
                use(items[name].image)


def test_kohya_folders_are_subsets(tmp_path):
    names = ["img/10_sks dog/a", "img/10_sks dog/b", "img/10_sks dog/deep/c", "reg/1_dog/a", "2023_trip/a", "01_a/a"]
    items = read(write(tmp_path, {f"{name}.png": PNG for name in names} | {"img/10_sks dog/b.txt": "own"}))
    assert [(item.subset, item.repeats, item.caption) for item in (items[f"{name}.png"] for name in names)] == [
        ("img/10_sks dog", 10, "sks dog"),
        ("img/10_sks dog", 10, "own"),
        ("img/10_sks dog", 10, "sks dog"),
        ("reg/1_dog", 1, "dog"),
        ("", 1, None),
        ("", 1, None),
    ]


def test_kohya_toml(tmp_path, caplog):
    config = f"""
        [general]
        num_repeats = 2
        flip_aug = true
        [[datasets]]
        num_repeats = 3
          [[datasets.subsets]]
          image_dir = '{tmp_path}/10_a'
          class_tokens = "sks dog"
          caption_prefix = "photo of"
          [[datasets.subsets]]
          image_dir = 'sets\\reg'
          is_reg = true
          num_repeats = 1
        [[datasets]]
          [[datasets.subsets]]
          image_dir = "tuning"
          metadata_file = "tags.json"
          caption_separator = ", "
          [[datasets.subsets]]
          image_dir = "sets/reg"
    """
    tags = json.dumps({str(tmp_path / "tuning/a.png"): {"caption": "a cat", "tags": "indoors, sofa"}})
    names = ["10_a/a.png", "10_a/deeper/a.png", "sets/reg/a.png", "tuning/a.png"]
    items = read(write(tmp_path, dict.fromkeys(names, PNG) | {"a.toml": config, "tags.json": tags}) / "a.toml")
    assert {name: (item.subset, item.repeats, item.caption) for name, item in items.items()} == {
        "10_a/a.png": ("10_a", 3, "photo of sks dog"),
        "sets/reg/a.png": ("sets/reg", 1, None),
        "tuning/a.png": ("tuning", 2, "a cat, indoors, sofa"),
    }
    assert items["sets/reg/a.png"].metadata == {"is_reg": True}
    read(tmp_path)
    assert "a.toml as the source" in caplog.text


@pytest.mark.parametrize(
    ("subset", "reason"),
    [
        ("image_dir = 'gone'", "'gone' does not exist"),
        ("image_dir = 'a.toml'", "is not a folder"),
        ("image_dir = '.'\nnum_repeats = -1", "num_repeats"),
        ("image_dir = 3", "image_dir must be text"),
        ("num_repeats = 1", "neither image_dir nor"),
        ('image_dir = "C:\\data"', "not valid TOML"),
    ],
)
def test_a_bad_toml_is_named(tmp_path, subset, reason):
    write(tmp_path, {"a.toml": f"[[datasets]]\n[[datasets.subsets]]\n{subset}"})
    with pytest.raises(LatentCacheError, match=f"a.toml: .*{reason}"):
        read(tmp_path / "a.toml")


def test_splits_beside_train_are_held_out(tmp_path):
    shard = parquet([{"image": PNG}])
    files = {"train/a.png": PNG, "val/a.png": PNG, "test/deep/a.png": PNG, "other/test/a.png": PNG, "train/a.txt": "a"}
    files |= {"data/train-00000-of-00001.parquet": shard, "data/test-00000-of-00001.parquet": shard}
    assert {name: item.subset for name, item in read(write(tmp_path, files)).items() if item.validation} == {
        "val/a.png": "validation",
        "test/deep/a.png": "test",
        "data/test-00000-of-00001.parquet/0": "test",
    }
    for alone in ("val", "data/test-*"):
        assert [item.validation for item in read(tmp_path / alone).values()] == [False]


def test_labels_tell_sources_apart_wherever_they_lie(tmp_path):
    write(tmp_path, {f"{name}/a.png": PNG for name in ("cats", "x/train", "y/train")})
    sources = open_sources([tmp_path / name for name in ("cats", "x/train", "y/train", "x/*")])
    assert [source.label for source in sources] == ["cats", "x/train", "y/train", "x/*"]
    assert open_sources([tmp_path / "cats"])[0].label == ""
    with pytest.raises(UsageError, match="twice"):
        open_sources([tmp_path / "cats", f"{tmp_path}/cats/"])


@pytest.mark.parametrize("path", ["gone", "gone/*.tar", "*.zip", "{0..1}.tar"])
def test_a_missing_source_is_an_error(tmp_path, path):
    with pytest.raises(MissingError, match=re.escape(tmp_path.as_posix())):
        open_sources([write(tmp_path, {"0.tar": tar({"a.png": PNG})}) / path])


def test_masks_and_pairs_are_found_by_relative_path(tmp_path, settled):
    files = {"x/a.jpg": PNG, "b.png": PNG, "c.png": PNG, "d.png": PNG, "s.tar": tar({"e.jpg": PNG}), "b.txt": "b"}
    masks = {
        "x/a.PNG": IMAGES[1],
        "b.png": IMAGES[2],
        "b.jpg": PNG,
        "d.jpg": PNG,
        "d.webp": PNG,
        "e.jpg.png": IMAGES[3],
    }
    write(write(tmp_path, files) / "masks", masks)
    for option, field in ("masks", "mask"), ("pairs", "pair"):
        items = read(tmp_path, **{option: tmp_path / "masks"})
        partners = {name: content(getattr(item, field)) for name, item in items.items() if not item.problem}
        assert partners == {"x/a.jpg": IMAGES[1], "b.png": IMAGES[2], "s.tar/e.jpg": IMAGES[3]}
        assert "it has no" in items["c.png"].problem and "several files" in items["d.png"].problem
    before = stamps(tmp_path, masks=tmp_path / "masks")
    after = stamps(write(tmp_path, {"masks/c.png": PNG}), masks=tmp_path / "masks")
    assert {name for name in after if after[name] != before[name]} == {"c.png", "s.tar"}
    assert read(tmp_path, masks="alpha")["c.png"].mask is None
    with pytest.raises(MissingError, match="nowhere"):
        read(tmp_path, pairs=tmp_path / "nowhere")


def test_sources_that_share_names_do_not_share_masks(tmp_path):
    write(tmp_path, {"x/a.png": PNG, "y/a.png": PNG, "masks/x/a.png": IMAGES[1], "masks/y/a.png": IMAGES[2]})
    sources = open_sources([tmp_path / "x", tmp_path / "y"], SourceOptions(masks=tmp_path / "masks"))
    assert [content(item.mask) for s in sources for unit in s.units() for item in s.read(unit)] == IMAGES[1:3]


def test_images_named_by_other_columns_serve_as_pairs(tmp_path):
    rows = [{"file_name": "img/a.png", "conditioning_file_name": "edges/img/a.png", "text": "a"}]
    write(tmp_path, {"metadata.jsonl": lines(rows), "img/a.png": PNG, "edges/img/a.png": IMAGES[1]})
    assert {name: content(item.pair) for name, item in read(tmp_path, pairs=tmp_path / "edges").items()} == {
        "img/a.png": IMAGES[1]
    }


def test_a_source_of_ones_own_gets_the_options_too():
    class Mine(Source):
        def units(self):
            return [Unit("all")]

        def read(self, unit, names=None):
            return [Item("a", PNG), Item("b", PNG, "own")]

    assert outcomes(Mine(), default_caption="default") == {"a": "default", "b": "own"}


def test_colours_and_options_check_themselves():
    assert [parse_colour(text) for text in ("white", "#808080", "1, 2,3")] == [(255,) * 3, (128,) * 3, (1, 2, 3)]
    for text in ("", "whitish", "#80808080", "300,0,0", "1,2"):
        with pytest.raises(UsageError, match="not an opaque colour"):
            parse_colour(text)
    for options in ({"caption_ext": "."}, {"caption_column": 3}, {"masks": ""}):
        with pytest.raises(UsageError):
            SourceOptions(**options)


def test_listing_and_probing_import_nothing_heavy(tmp_path):
    code = (
        "import sys; from latentcache.media.images import probe; from latentcache.sources import open_sources;"
        "(s,) = open_sources([sys.argv[1]]);"
        "print([(*probe(i.image),) for u in s.units() for i in s.read(u)], {'torch', 'pyarrow'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", code, write(tmp_path, {"a.png": PNG})], capture_output=True)
    assert result.stdout.decode().strip() == "[(96, 64)] set()"
