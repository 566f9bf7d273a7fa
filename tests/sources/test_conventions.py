"""A dataset is read as the tools that made it would read it."""

import json
import os

import pyarrow
import pytest
from pyarrow import parquet as pq

import latentcache as lc
from latentcache.errors import LatentCacheError, MissingError
from latentcache.sources import SourceOptions, open_sources
from latentcache.storage.inputs import content
from tests.sources.datasets import IMAGES, PNG, lines, parquet, read, tar, write, zipped

MASK, OTHER = IMAGES[1], IMAGES[2]
DOG = {"a.png": PNG, "a.txt": "a dog"}


def samples(location, **options):
    """The captions of those that are neither skipped nor passed over."""
    return {name: item.caption for name, item in read(location, **options).items() if not item.problem}


def notes(items):
    return " | ".join(item.problem or item.warning or "" for item in items.values())


AUXILIARY = {
    "a-masklabel.png": "--masks masklabel",
    "a-condlabel.png": "--pairs condlabel",
    "_controls/a.depth.jpg": "ai-toolkit",
    "conditioning_images/a.png": "--pairs",
    "masks/a.png": "repeats the images' names",
    "model/sample/last_e000001_00.png": "previews",
    "model/sample/dog_000200_00_20240101120000_42.png": "previews",
    "out/samples/1700000000000__000000250_0.jpg": "previews",
    "run/samples/0 - a dog/2024-01-01_12-00-00-training-sample-10-0-10.jpg": "previews",
    "assets/my teaser.png": "README",
}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", AUXILIARY)
def test_an_auxiliary_picture_is_passed_over(tmp_path, name, packed):
    files = DOG | {name: OTHER, "README.md": '<img src="./assets/my%20teaser.png">'}
    location = write(tmp_path, {"set.zip": zipped(files)}) / "set.zip" if packed else write(tmp_path, files)
    item = read(location)[name]
    assert item.passed_over and AUXILIARY[name] in item.problem
    assert samples(location) == {"a.png": "a dog"}


def test_real_samples_that_only_look_auxiliary_stay(tmp_path):
    names = ["mask/1.png", "no_mask/1.png", "samples/000123_01.png", "cats/1.png", "cats/2.png", "0_real/1.png"]
    write(tmp_path, dict.fromkeys([*names, "1_fake/1.png"], PNG) | {"README.md": "![](cats/1.png)"})
    assert sorted(samples(tmp_path)) == sorted([*names, "1_fake/1.png"])


def test_loose_pictures_beside_shards_stop_the_run(tmp_path):
    write(tmp_path, {"data/train-0.parquet": parquet([{"image": PNG, "text": "a"}]), "logo.png": PNG})
    with pytest.raises(LatentCacheError, match=r"1 loose picture without a caption.*logo\.png"):
        read(tmp_path)
    assert (len(samples(tmp_path / "data")), len(samples(tmp_path, default_caption=""))) == (1, 2)


@pytest.mark.parametrize(("name", "pack"), [("masks.zip", zipped), ("conditioning_images-001.tar", tar)])
def test_an_archive_named_for_masks_is_passed_over_unless_it_is_asked_for(tmp_path, name, pack):
    data = write(tmp_path / "data", {"images.zip": zipped(DOG), name: pack({"a.png": MASK})})
    assert len(samples(data / name)) == 1
    for source in (data, data / "*"):
        assert samples(source) == {"images.zip/a.png": "a dog"} and read(source)[name].passed_over

    (data / name).unlink()
    (item,) = read(data, masks=write(tmp_path / "masks", {"a.png": MASK})).values()
    assert content(item.mask) == MASK


def test_kohya_folders_mark_regularisation_and_leave_out_zero_repeats(tmp_path):
    write(tmp_path, dict.fromkeys(["img/5_dog/a.png", "img/0_off/a.png", "reg/1_dog/a.png"], PNG))
    items = read(tmp_path)
    assert [item.metadata for item in items.values() if not item.problem] == [{}, {"is_reg": True}]
    assert items["img/0_off/a.png"].passed_over and items["img/5_dog/a.png"].warning is None
    assert read(tmp_path / "reg")["1_dog/a.png"].metadata == {"is_reg": True}


@pytest.mark.parametrize(
    ("names", "repeats"),
    [(["50_states/ohio", "50_states/utah"], [50, 50]), (["1_cat", "2_dog", "3_fox"], [1, 2, 3])],
)
def test_folders_that_may_be_kohyas_or_not_need_a_flag(tmp_path, names, repeats):
    write(tmp_path, {f"{name}/a.png": PNG for name in names})
    with pytest.raises(LatentCacheError, match=r"may be kohya's folder.*--folder-repeats.*--no-folder-repeats"):
        read(tmp_path)
    assert [item.repeats for item in read(tmp_path, folder_repeats=True).values()] == repeats
    plain = read(tmp_path, folder_repeats=False).values()
    assert {(item.repeats, item.caption, item.subset, item.warning) for item in plain} == {(1, None, "", None)}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("names", "options"),
    [
        ("0_cat 1_dog 2_emu 3_fish", {}),
        ("0_real 1_fake", {}),
        ("0_cat 1_dog 3_fish", {}),
        ("08_cat 09_dog 10_emu 11_fish", {}),
        ("1_cat 2_dog 3_fish", {"labels": "folders"}),
        ("0_cat 40_dog", {"labels": "folders"}),
    ],
)
def test_the_numbers_of_classes_are_no_repeats(tmp_path, names, options, packed):
    files = {f"{name}/a.png": PNG for name in names.split()}
    items = read(write(tmp_path, {"set.zip": zipped(files)} if packed else files), **options).values()
    assert [(item.problem, item.repeats, item.caption, item.subset) for item in items] == [(None, 1, None, "")] * len(
        files
    )


def test_two_caption_files_are_warned_of_and_either_can_be_chosen(tmp_path):
    item = read(write(tmp_path, DOG | {"a.png.txt": "raw"}))["a.png"]
    assert item.caption == "raw" and "--caption-ext .txt" in item.warning
    assert samples(tmp_path, caption_ext=".txt") == {"a.png": "a dog"}
    assert samples(tmp_path, caption_ext=".png.txt") == {"a.png": "raw"}


def test_a_caption_file_in_another_case_is_taken_unless_it_is_another_images(tmp_path):
    write(tmp_path, {"IMG_1.PNG": PNG, "img_1.txt": "sks, \ufeffa dog"})
    assert samples(tmp_path) == {"IMG_1.PNG": "sks, a dog"}
    if not (tmp_path / "img_1.png").exists():  # the file system tells cases apart
        assert samples(write(tmp_path, {"img_1.png": PNG})) == {"IMG_1.PNG": None, "img_1.png": "sks, a dog"}


ROW = {"file_name": "a.png", "text": "a dog"}
COCO = {"images": [{"id": 9, "file_name": "a.png"}], "annotations": [{"image_id": 9, "caption": "a\ndog "}]}
NAMED_ONLY = pyarrow.array([{"path": "img/a.png"}], pyarrow.struct([("bytes", "binary"), ("path", "string")]))
ELSEWHERE = {
    "beside a zip": ({"images.zip": zipped({"a.png": PNG})}, "metadata.jsonl", lines([ROW])),
    "beside tars": ({"0.tar": tar({"x/a.png": PNG})}, "metadata.csv", "file_name,text\nx/a.png,a dog\n"),
    "named for its zip": ({"img.zip": zipped({"a.png": PNG})}, "train.csv", "image,text\nimg/a.png,a dog\n"),
    "parquet beside a tar": ({"0.tar": tar({"a.png": PNG})}, "metadata.parquet", parquet([ROW])),
    "keyed": ({"a.png": PNG}, "captions.json", json.dumps({"a.png": ["a dog"]})),
    "another name": ({"a.png": PNG}, "train.jsonl", lines([ROW])),
    "flickr": ({"images/a.png": PNG}, "captions.txt", "image,caption\na.png,a dog\n"),
    "coco": ({"train2017/a.png": PNG}, "annotations/captions_train2017.json", json.dumps(COCO)),
    "paths only": ({"img/a.png": PNG}, "data/train-0.parquet", None),
    "another machine": ({"img/a.png": PNG}, "metadata.csv", "path,text\nD:\\set\\img\\a.png,a dog\n"),
    "one line": ({"a.png": PNG}, "metadata.jsonl", json.dumps(ROW) + " " + json.dumps(ROW)),
}


@pytest.mark.parametrize("as_source", [False, True])
@pytest.mark.parametrize("case", ELSEWHERE)
def test_captions_that_lie_elsewhere_are_read(tmp_path, case, as_source):
    files, name, table = ELSEWHERE[case]
    write(tmp_path, files | {name: table or ""})
    if table is None:
        pq.write_table(pyarrow.table({"image": NAMED_ONLY, "text": ["a dog"]}), tmp_path / name)
    items = read(tmp_path / name if as_source else tmp_path).values()
    assert [(content(item.image), item.caption) for item in items if not item.passed_over] == [(PNG, "a dog")]


def test_a_table_outside_an_archive_is_part_of_its_stamp(tmp_path, monkeypatch):
    monkeypatch.setattr("latentcache.storage.inputs.SETTLE_NS", 0)
    write(tmp_path, {"0.tar": tar({"a.png": PNG, "b.png": PNG}), "metadata.jsonl": lines([ROW])})
    (source,) = open_sources([tmp_path], SourceOptions())
    (before,) = source.units()
    unlisted = list(source.read(before))[1]
    assert unlisted.caption is None and "metadata.jsonl" in unlisted.warning
    write(tmp_path, {"metadata.jsonl": lines([ROW | {"text": "a big dog"}])})
    (after,) = source.units()
    assert after.stamp != before.stamp and next(source.read(after)).caption == "a big dog"


def test_a_table_of_another_name_never_captions_a_namesake_or_overrules_a_caption_file(tmp_path):
    rows = {"a.png": "top", "b.png": "from the table", "1.png": "trained"}
    files = dict.fromkeys(["a.png", "deep/a.png", "b.png", "train/1.png", "val/1.png"], PNG) | {"b.txt": "own"}
    write(tmp_path, files | {"captions_train.json": json.dumps(rows)})
    expected = {"a.png": "top", "deep/a.png": None, "b.png": "own", "train/1.png": "trained", "val/1.png": None}
    assert samples(tmp_path) == expected


def test_the_table_of_a_split_holds_its_images_out(tmp_path):
    tables = {"train.jsonl": lines([ROW]), "val.jsonl": lines([ROW | {"file_name": "b.png"}])}
    items = read(write(tmp_path, {"a.png": PNG, "b.png": PNG} | tables))
    assert [item.validation for item in items.values()] == [False, True]


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"1.txt": "x"}, "1.txt"),
        ({"a.json": '{"alt": "x", "url": "y"}'}, "the columns 'alt';"),
        ({"export.csv": "number,text\n1,x"}, "export.csv"),
    ],
)
def test_what_might_hold_a_missing_caption_is_named(tmp_path, files, named):
    write(tmp_path, files | {"a.png": PNG})
    assert samples(tmp_path) == {"a.png": None}
    assert named in notes(read(tmp_path)) and named in notes(read(tmp_path, default_caption="a photo"))


@pytest.mark.parametrize("pack", [None, zipped, lambda files: tar(files, "w:gz")], ids=["loose", "zip", "tgz"])
@pytest.mark.parametrize(
    "files",
    [
        {"a.tags": "a dog"},
        {"a.png.TAGS": "a dog", "a.xml": "<box/>", "a.json": '{"id": 1}'},
        {"a_caption.txt": "a dog"},
        {"a.wd14.txt": "a dog"},
        {"a.tags": "dog, grass", "a.txt": "a dog"},
        {"a.tags": "dog, grass", "a.json": '{"caption": "a dog"}'},
        {"export.csv": "file,text\na.png,a dog", "sizes.csv": "file,width\na.png,96"},
    ],
    ids=" ".join,
)
def test_the_only_candidate_gives_the_caption(tmp_path, files, pack):
    files = files | {"a.png": PNG}
    write(tmp_path, {"a.zip" if pack is zipped else "a.tgz": pack(files)} if pack else files)
    assert list(samples(tmp_path).values()) == ["a dog"]


def test_the_only_table_beside_an_archive_gives_the_caption(tmp_path):
    write(tmp_path, {"a.zip": zipped({"a.png": PNG}), "export.csv": "file,text\na.png,a dog"})
    assert samples(tmp_path) == {"a.zip/a.png": "a dog"}


def test_an_edit_of_such_a_file_is_seen(tmp_path, monkeypatch):
    monkeypatch.setattr("latentcache.storage.inputs.SETTLE_NS", 0)
    for caption in ("a dog", "a big dog"):
        source = write(tmp_path / "data", {"a.tags": caption} | ({"a.png": PNG} if caption == "a dog" else {}))
        lc.encode(source, tmp_path / "cache", model="builtin", buckets="32x32", progress=False)
        assert lc.open(tmp_path / "cache").table()["caption"].to_pylist() == [caption]


@pytest.mark.parametrize(
    ("files", "named", "remedy"),
    [
        ({"a.tags": "x", "a_prompt.txt": "a dog"}, ".tags and _prompt.txt", {"caption_ext": "_prompt.txt"}),
        ({"a.en": "a dog"}, "--caption-ext .en", {"caption_ext": ".en"}),
        ({"captions.csv": "file,text\na.png,a dog\nb.png,ł".encode("cp1250")}, "--text", {"text_encoding": "cp1250"}),
        ({"captions.json": "{"}, "captions.json", None),
        ({"captions.txt": "a.png#0\ta dog"}, "captions.txt", None),
        ({"captions.xlsx": "?"}, "captions.xlsx", None),
        ({"videos.txt": "a.mp4", "prompt.txt": "a dog"}, "prompt.txt", None),
        ({"long.csv": "file,text\na.png,x", "short.csv": "file,text\na.png,y"}, "long.csv and short.csv", None),
    ],
)
def test_the_run_stops_rather_than_lose_captions_that_are_there(tmp_path, files, named, remedy):
    write(tmp_path, files | {"a.png": PNG})
    with pytest.raises(LatentCacheError, match=f"a.png has no caption.*{named}.*--default-caption"):
        read(tmp_path)
    assert samples(tmp_path, default_caption="") == {"a.png": ""}
    assert remedy is None or samples(tmp_path, **remedy) == {"a.png": "a dog"}


def test_sentences_under_an_unknown_name_stop_a_run_without_captions(tmp_path):
    row = {"file_name": "a.png", "author": "Ann Lee", "story": "a dog runs on the grass"}
    source = write(tmp_path / "data", {"a.png": PNG, "metadata.jsonl": lines([row])})
    options = {"model": "builtin", "buckets": "32x32", "progress": False}
    with pytest.raises(LatentCacheError, match="sentences in 'story'; --caption-column"):
        lc.encode(source, tmp_path / "cache", **options)
    assert lc.encode(source, tmp_path / "bare", default_caption="", **options).missing_captions == 1
    assert lc.encode(source, tmp_path / "cache", caption_column="story", **options).missing_captions == 0
    assert samples(write(source, {"metadata.jsonl": lines([row | {"cap": ["a dog"]}])})) == {"a.png": "a dog"}


def test_other_files_beside_captioned_images_stop_nothing(tmp_path):
    write(tmp_path, DOG | {"b.png": PNG, "a.foo": "?", "b.foo": "?", "b_1.txt": "of an image that is gone"})
    assert samples(tmp_path) == {"a.png": "a dog", "b.png": None}


def test_a_row_without_a_caption_is_not_said_to_fit_several_images(tmp_path):
    write(tmp_path, {"img/a.png": PNG, "captions.json": json.dumps([{"path": "a.png", "alt": "a dog"}])})
    assert notes(read(tmp_path)) == "no caption among the columns 'alt'; --caption-column names one"
    assert samples(tmp_path, caption_column="alt") == {"img/a.png": "a dog"}


def test_the_numbers_of_classes_become_their_names(tmp_path):
    features = {"label": {"names": ["cat", "dog"], "_type": "ClassLabel"}}
    table = pyarrow.Table.from_pylist([{"image": PNG, "label": label} for label in (1, -1)])
    described = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(described), tmp_path / "a.parquet")
    assert list(samples(tmp_path, caption_column="label").values()) == ["dog", None]
    assert "'label'; --caption-column" in notes(read(tmp_path))


def test_points_beside_decimal_commas_are_not_guessed(tmp_path):
    table = "file_name;score;likes;ratio\na.png;6,5;1.200;0.500\nb.png;1.000,25;15;1.250\n"
    write(tmp_path, {"a.png": PNG, "b.png": PNG, "metadata.csv": table})
    item = read(tmp_path)["a.png"]
    assert item.metadata == {"score": "6,5", "likes": "1.200", "ratio": 0.5}
    numbers = [
        (item.metadata["score"], item.metadata["likes"]) for item in read(tmp_path, decimal_mark="comma").values()
    ]
    assert numbers == [(6.5, 1200), (1000.25, 15)]
    assert read(tmp_path, decimal_mark="point")["a.png"].metadata["likes"] == 1.2


def test_names_in_a_zip_in_an_unknown_encoding_are_listed(tmp_path):
    write(tmp_path, {"a.zip": zipped({"10_XXXX/a.png": PNG}).replace(b"XXXX", "女孩".encode("gbk"))})
    (item,) = read(tmp_path).values()
    assert "its name in the zip" in item.problem and "--text-encoding" in item.problem
    (item,) = read(tmp_path, text_encoding="gbk").values()
    assert (item.caption, item.warning) == ("女孩", None)


CONTROL_ROWS = lines([{"source": "source/a.png", "target": "target/a.png", "prompt": "a dog"}])
PARTNERS = {
    "suffix": (DOG | {"a_depth.png": MASK}, "depth"),
    "ai-toolkit": (DOG | {"_controls/a.depth.png": MASK}, "depth"),
    "field": ({"0.tgz": tar({"7.depth.png": MASK, "7.png": PNG, "7.txt": "a dog"}, "w:gz")}, "depth"),
    "column": ({"source/a.png": MASK, "target/a.png": PNG, "prompt.json": CONTROL_ROWS}, "source"),
    "embedded": ({"a.parquet": parquet([{"image": PNG, "image_edges": MASK, "text": "a dog"}])}, "image_edges"),
    "next door": ({"images/a.png": PNG, "images/a.txt": "a dog", "edges/a.jpg": MASK}, "{}/edges"),
    "suffix in a folder": (DOG | {"more/a-masklabel.png": MASK, "more/a-condlabel.png": MASK}, "{}/more"),
    "the source itself": (DOG | {"a-masklabel.png": MASK, "a-condlabel.png": MASK}, "{}"),
}


@pytest.mark.parametrize("role", ["mask", "pair"])
@pytest.mark.parametrize("case", PARTNERS)
def test_masks_and_pairs_are_found_where_tools_put_them(tmp_path, case, role):
    files, given = PARTNERS[case]
    items = read(write(tmp_path, files), **{f"{role}s": given.format(tmp_path)}).values()
    (item,) = (item for item in items if not item.passed_over)
    assert (content(item.image), content(getattr(item, role)), item.caption) == (PNG, MASK, "a dog")


def test_two_images_never_share_a_mask_by_their_ending_and_the_path_tried_is_told(tmp_path, caplog):
    write(tmp_path, {"data/cats/1.png": PNG, "data/dogs/1.png": PNG, "masks/1.png": MASK})
    assert notes(read(tmp_path / "data", masks=tmp_path / "masks")).count("no file of its name is in masks/") == 2
    assert f"{tmp_path.as_posix()}/masks/cats/1.*" in caplog.text
    with pytest.raises(MissingError, match="maks is no folder"):
        read(tmp_path / "data", masks="maks")


def test_a_videos_pair_is_a_video(tmp_path):
    write(tmp_path, {"data/a.mp4": b"film", "data/a.png": PNG, "edges/a.mkv": b"edges", "edges/a.jpg": MASK})
    write(tmp_path, {"data/a.png.txt": "a still of its own"})
    items = read(tmp_path / "data", pairs=tmp_path / "edges", videos=True)
    assert [content(item.pair) for item in items.values()] == [b"edges", MASK]


def test_lists_of_embedded_images_are_read_when_named(tmp_path):
    write(tmp_path, {"a.parquet": parquet([{"images": [{"bytes": PNG}, {"bytes": MASK}], "text": "a"}])})
    assert "--image-column images" in notes(read(tmp_path))
    assert samples(tmp_path, image_column="images") == {"a.parquet/0/0": "a", "a.parquet/0/1": "a"}


def test_an_absolute_path_in_a_row_is_absolute_on_every_system(tmp_path):
    rows = [{"image": str(tmp_path / "far/a.png"), "text": "far"}, {"image": "Q:/gone/b.png", "text": "gone"}]
    write(tmp_path, {"far/a.png": PNG, "lists/rows.jsonl": lines(rows)})
    far, gone = read(tmp_path / "lists/rows.jsonl").values()
    assert content(far.image) == PNG
    assert ("but missing" if os.name == "nt" else "Windows drive") in gone.problem


def test_a_file_of_broken_rows_is_not_blamed_on_its_columns(tmp_path):
    with pytest.raises(LatentCacheError, match=r"metadata\.jsonl:1, the line is not a JSON object"):
        read(write(tmp_path, {"a.png": PNG, "metadata.jsonl": "{'file_name': 'a.png'}\n{'file_name': 'b.png'}"}))


@pytest.mark.parametrize(
    ("image", "partner", "options"),
    [
        ("images/cats/a.png", "masks/cats/a.png", {"masks": "masks"}),
        ("cats/a.png", "masks/cats/a.png", {"masks": "masks"}),
        ("img/10_dog/a.png", "mask/a.png", {"masks": "mask"}),
        ("images/a.png", "masks/a_mask.png", {"masks": "masks"}),
        ("dataset/a.png", "control_images/a.png", {"pairs": "control_images"}),
        ("a.png", "a_mask.png", {"masks": "mask"}),
        ("a.png", "a.depth.png", {"pairs": "depth"}),
    ],
)
def test_a_partner_is_no_sample_and_the_remedy_stores_it(tmp_path, monkeypatch, image, partner, options):
    monkeypatch.chdir(write(tmp_path, {image: PNG, partner: MASK}))
    assert list(samples(tmp_path)) == [image] and read(tmp_path)[partner].passed_over
    item = read(tmp_path, **options)[image]
    assert content(item.mask or item.pair) == MASK


def test_a_mask_that_outlived_its_image_does_not_make_samples_of_the_others(tmp_path):
    write(tmp_path, {f"{name}.png": PNG for name in ("images/a", "images/b", "masks/a", "masks/b", "masks/gone")})
    assert list(samples(tmp_path)) == ["images/a.png", "images/b.png"]


def test_pictures_of_masks_stay_samples(tmp_path):
    names = ["masks/venice/1.png", "hats/1.png", "gas_mask.png", "man.png", "man_mask.png", "boy.png", "boy_mask.png"]
    texts = {"masks/notes.md": "", "man_mask.txt": "masked", "captions.csv": "image,caption\nboy_mask.png,masked\n"}
    assert sorted(samples(write(tmp_path, dict.fromkeys(names, PNG) | texts))) == sorted(names)


def test_a_folder_of_captions_is_read_and_a_list_of_prompts_is_named(tmp_path):
    files = {"images/a.png": PNG, "captions/a.txt": "a dog", "val/a.png": PNG}
    assert samples(write(tmp_path / "one", files)) == {"images/a.png": "a dog", "val/a.png": None}
    assert "prompts.txt may hold" in notes(read(write(tmp_path / "two", {"a.png": PNG, "prompts.txt": "?"})))


@pytest.mark.parametrize("table", ["metadata.csv", "captions.csv"])
def test_a_row_that_fits_several_images_stops_the_run(tmp_path, table):
    write(tmp_path, {table: "file_name,text\n1.png,a cat\n", "cats/1.png": PNG, "dogs/1.png": PNG})
    with pytest.raises(LatentCacheError, match=r"fits several images, such as cats/1\.png and dogs/1\.png"):
        read(tmp_path)


def test_so_does_one_that_fits_members_of_several_archives(tmp_path):
    files = {"metadata.csv": "file_name,text\n1.png,a cat\n"} | dict.fromkeys(
        ["a.zip", "b.zip"], zipped({"1.png": PNG})
    )
    with pytest.raises(LatentCacheError, match=r"fits several images, such as a\.zip/1\.png and b\.zip/1\.png"):
        lc.encode(write(tmp_path / "data", files), tmp_path / "cache", model="builtin", progress=False)


def test_members_that_a_table_outside_names_in_another_column_are_no_samples(tmp_path):
    table = "file_name,edges,text\nin/a.png,lines/a.png,a dog\n"
    write(tmp_path, {"metadata.csv": table, "set.zip": zipped({"in/a.png": PNG, "lines/a.png": MASK})})
    assert samples(tmp_path) == {"set.zip/in/a.png": "a dog"}
    assert "unpack" in read(tmp_path, pairs="edges")["set.zip/in/a.png"].problem


@pytest.mark.parametrize(("source", "loose"), [("", False), ("", True), ("metadata.csv", False), ("set.toml", False)])
def test_a_row_that_matches_no_member_of_any_archive_is_skipped(tmp_path, source, loose):
    table = "file_name,text\na.png,A\nb.png,B\ngone.png,G\n" + "c.png,C\n" * loose
    files = {"metadata.csv": table, "0.zip": zipped({"x/a.png": PNG}), "1.tar": tar({"b.png": MASK})}
    files["set.toml"] = "[[datasets]]\n[[datasets.subsets]]\nmetadata_file = 'metadata.csv'\n"
    root = write(tmp_path / "set", files | ({"c.png": OTHER} if loose else {}))

    def skipped(**options):
        lc.encode(root / source, tmp_path / "cache", model="builtin", buckets="32x32", progress=False, **options)
        cache = lc.open(tmp_path / "cache")
        return len(cache), [skip.path.removeprefix("set/") for skip in cache.skipped()]

    assert skipped() == skipped(rehash=True) == skipped() == (2 + loose, ["gone.png"])
    write(root, {"2.zip": zipped({"gone.png": IMAGES[3]})})
    assert skipped() == (3 + loose, [])
