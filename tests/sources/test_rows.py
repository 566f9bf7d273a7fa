"""A row is a sample: its controls and its stretch of a video are its own."""

import itertools
import json

import numpy as np
import pytest
from PIL import Image

import latentcache as lc
from latentcache.errors import BadInputError
from latentcache.sources.tables.stretches import stretch
from latentcache.storage.inputs import content
from tests.caches import contents, encode
from tests.clips import latent_of, numbered_frame, numbers_of, write_frames, write_video
from tests.sources.datasets import encoded, lines, read, tar, write

FLAT = {name: Image.new("RGB", (64, 64), name) for name in ("red", "blue", "green")}
MASKED = ("masks", "captions", "frame_start", "flipped")
PICTURES = {f"{name}.png": encoded(image) for name, image in FLAT.items()}


def clips(cache):
    return sorted((each["caption"], numbers_of(each["tensors"]["latent"])) for each in contents(cache).values())


def frames(folder, numbers):
    return {f"{folder}/f{number}.png": encoded(Image.fromarray(numbered_frame(number))) for number in numbers}


def test_rows_with_one_target_are_a_sample_for_each_control_in_any_order(tmp_path):
    rows = ["red.png,blue.png,warm it", "red.png,green.png,ripen it", "red.png,green.png,redden it"]
    found = []
    for number, order in enumerate([rows, rows[::-1], rows[:1]]):
        write(tmp_path / "data", PICTURES | {"metadata.csv": "\n".join(["image,before,prompt", *order])})
        encode(tmp_path / "data", tmp_path / str(number), pairs="before")
        found.append(contents(tmp_path / str(number)))
    forward, backward, alone = found
    assert {key: each["tensor_ids"] for key, each in forward.items()} == {
        key: each["tensor_ids"] for key, each in backward.items()
    }
    by_caption = {each["caption"]: each for each in forward.values()}
    for caption, colour in ("warm it", "blue"), ("ripen it\nredden it", "green"):
        assert by_caption[caption]["path"] == "red.png"
        assert by_caption[caption]["tensors"]["pair"] == pytest.approx(latent_of(FLAT[colour]), abs=0.01)
    encode(write(tmp_path / "plain", {"red.png": PICTURES["red.png"]}), tmp_path / "of-the-file")
    assert alone.keys() == contents(tmp_path / "of-the-file").keys()


def test_a_value_stays_with_its_own_row_of_a_target(tmp_path):
    def save(*controls):
        rows = [f"red.png,{name}.png,from {name}" for name in controls]
        write(tmp_path / "data", PICTURES | {"metadata.csv": "\n".join(["image,before,prompt", *rows])})
        encode(tmp_path / "data", tmp_path / "cache", references="before")
        return lc.open(tmp_path / "cache").table()

    keys = save("blue", "green").select(["key", "caption"]).rename_columns(["key", "was"])
    lc.add_table(tmp_path / "cache", keys, on="key")
    found = save("red", "green", "blue").select(["caption", "was"]).to_pylist()
    assert {row["caption"]: row["was"] for row in found} == {
        "from red": None,
        "from green": "from green",
        "from blue": "from blue",
    }
    found = save("red", "green").select(["caption", "was"]).to_pylist()
    assert {row["caption"]: row["was"] for row in found} == {"from red": None, "from green": "from green"}


def test_a_column_of_pairs_may_hold_lists_of_one(tmp_path):
    rows = [{"image": "red.png", "before": ["blue.png"]}, {"image": "green.png", "before": ["red.png", "blue.png"]}]
    items = read(write(tmp_path, PICTURES | {"metadata.json": json.dumps(rows)}), pairs="before")
    assert content(items["red.png"].pair) == PICTURES["blue.png"] and "--references" in items["green.png"].problem


def test_each_row_takes_its_own_stretch_of_a_video(tmp_path):
    write_video(tmp_path / "data/a.mkv", 80, caption=None)
    rows = [(3, 3.4, "late"), (0, 0.7, "early"), (1, 1.2, "short"), (9, 10, "beyond")]
    table = [{"video": "a.mkv", "start_time": start, "end_time": end, "text": text} for start, end, text in rows]
    write(tmp_path / "data", {"metadata.jsonl": lines(table)})
    summary = encode(tmp_path / "data", tmp_path / "cache", frames=5, clips="chunk")
    assert clips(tmp_path / "cache") == [
        ("early", [0, 1, 2, 3, 4]),
        ("early", [5, 6, 7, 8, 9]),
        ("late", [48, 49, 50, 51, 52]),
    ]
    assert ["too short" in skip.reason for skip in summary.skipped] == [False, True]
    write(tmp_path / "data", {"metadata.jsonl": lines(table[::-1])})
    assert not encode(tmp_path / "data", tmp_path / "cache").published


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"Video Start": 3, "Video End": "5.5s"}, (3, 5.5)),
        ({"start": "00:00:02,5", "end": "0:04"}, (2.5, 4)),
        ({"start_frame": 50, "end_frame": 100}, (2, 4)),
        ({"start_ms": 1500, "end_ms": -1}, (1.5, 10)),
        ({"start_frame": 1, "start_time": 2, "end_time": None}, (2, 10)),
        ({"start": 8, "end": 10.3}, (8, 10)),
        ({"start": 130, "end": 140.1}, (0, 10)),  # it has been cut already
        ({"start_time": "2024-05-01 10:00", "start_frame": "first.png", "stop": True}, (0, 10)),
        ({"start": 0, "end": 120}, "start and end"),
        ({"start": 4, "end": 3}, "start and end"),
        ({"start": "１.５", "end": "n/a"}, (1.5, 10)),
        ({"start": "#VALUE!", "end": 3}, "start is no time"),
        ({"start": "3 min"}, "start is no time"),
    ],
)
def test_a_stretch_as_people_write_it(row, expected):
    if isinstance(expected, tuple):
        assert stretch(row, 10, 25) == expected
    else:
        with pytest.raises(BadInputError, match=expected):
            stretch(row, 10, 25)


def test_a_folder_of_frames_is_a_video(tmp_path):
    rows = [{"video": "slow", "text": "own"}, {"video": "fast/", "text": "stated", "fps": 32}]
    write(tmp_path / "data", frames("slow", range(7, 12)) | frames("fast", range(10)) | {"metadata.jsonl": lines(rows)})
    assert not encode(tmp_path / "data", tmp_path / "cache", frames=5).skipped
    assert clips(tmp_path / "cache") == [("own", [7, 8, 9, 10, 11]), ("stated", [0, 2, 4, 6, 8])]
    write(tmp_path / "data", {"slow/f9.png": frames("", [30])["/f30.png"], "fast/f4.png": b"damaged"})
    (skip,) = encode(tmp_path / "data", tmp_path / "cache").skipped
    assert "its frame 5 cannot be used" in skip.reason and clips(tmp_path / "cache") == [("own", [7, 8, 30, 10, 11])]


def test_a_mask_may_be_a_video(tmp_path):
    for name in "ab":
        write_video(tmp_path / f"data/{name}.mkv", 10, caption=name)
    shown = [Image.new("L", (64, 64)) for _ in range(10)]
    for number, frame in enumerate(shown):
        frame.paste(25 * number, (0, 0, 16, 64))
    write(tmp_path / "masks", {"b.png": encoded(shown[4])})
    write_frames(tmp_path / "masks/a.mkv", [np.array(frame.convert("RGB")) for frame in shown])
    encode(tmp_path / "data", tmp_path / "cache", frames=5, clips="chunk", masks=tmp_path / "masks", flip=True)
    (batch,) = itertools.islice(lc.LatentStream(tmp_path / "cache", 4), 1)
    assert batch["masks"].shape == (4, 1, 5, 8, 8)
    for mask, caption, start, flipped in zip(*(batch[key] for key in MASKED), strict=True):
        levels = 25 * (np.arange(5) + int(start)) if caption == "a" else [100] * 5
        inside, outside = (mask[0, :, 3, column] * 255 for column in ((7, 0) if flipped else (0, 7)))
        assert inside.tolist() == pytest.approx(levels, abs=1) and not outside.any()
    write_video(tmp_path / "more/b.mkv", 5, first=20)
    assert encode(tmp_path / "more", tmp_path / "cache", append=True, masks=tmp_path / "masks").encoded == 1
    write_frames(tmp_path / "masks/a.mkv", [np.array(shown[0].convert("RGB"))] * 3)
    (skip,) = encode([tmp_path / "data", tmp_path / "more"], tmp_path / "cache").skipped
    assert "cut the two alike" in skip.reason


@pytest.mark.parametrize(("source", "end"), [("", "\n"), ("videos.txt", "\r\n\r\n")])
def test_a_list_of_videos_beside_a_list_of_prompts(tmp_path, source, end):
    lists = {"videos.txt": f"v/b.mp4{end}v/a.mp4{end}", "prompt.txt": f'\ufeffa heron, "wading"{end}a fox'}
    write(tmp_path, lists | {"v/a.mp4": b"", "v/b.mp4": b""})
    found = {name: item.caption for name, item in read(tmp_path / source, videos=True).items()}
    assert found == {"v/a.mp4": "a fox", "v/b.mp4": 'a heron, "wading"'}
    write(tmp_path, {"prompt.txt": "a heron"})
    with pytest.raises(lc.LatentCacheError, match=r"lists 2 files, and prompt\.txt has 1"):
        read(tmp_path / source, videos=True)


def test_a_table_finds_its_videos_next_door(tmp_path):
    write(tmp_path, {"video/a.mp4": b"", "clips.csv": "video,caption\na.mp4,a fox"})
    assert read(tmp_path / "clips.csv", videos=True)["video/a.mp4"].caption == "a fox"


def test_several_stretches_of_a_packed_video_are_not_taken_for_one(tmp_path):
    rows = [{"video": "a.mp4", "start": start, "text": str(start)} for start in (1, 2)]
    write(tmp_path, {"0.tar": tar({"a.mp4": b""}), "metadata.json": json.dumps(rows)})
    assert "unpacked" in read(tmp_path, videos=True)["0.tar/a.mp4"].problem
