import json
import shutil
import tarfile
import threading
import weakref
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import latentcache as lc
from latentcache.cli import app
from latentcache.errors import BadInputError
from latentcache.media import video
from latentcache.models.vae_encoder import Encoder
from latentcache.pipeline import crop_encoder
from tests.caches import (
    SMALL_FLAGS,
    assert_fresh,
    assert_same,
    by_path,
    contents,
    copy_cache,
    encode,
    faults,
    flip_bit,
    mend,
    settle,
)
from tests.clips import latent_of, numbered_frame, numbers_of, write_video
from tests.support import make_folder, not_on_windows
from tests.tiny_pipelines import tiny_pipeline

FRAMES = (1, 5, 9)


@pytest.fixture
def source(tmp_path):
    folder = make_folder(tmp_path / "source", 2, sizes=[(64, 64)])
    for name, count in (("long", 30), ("middle", 8), ("short", 4)):
        write_video(folder / f"{name}.mkv", count, caption=name)
    return folder


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def clips_of(cache, path, tensor="latent"):
    """The numbers of each clip's frames, by its start."""
    own = (sample for sample in contents(cache).values() if sample["path"] == path)
    return {sample["frame_start"]: numbers_of(sample["tensors"][tensor]) for sample in own}


def spans(length, *starts):
    return {start: list(range(start, start + length)) for start in starts}


def reasons(summary):
    return {skip.path: skip.reason for skip in summary.skipped}


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_a_video_takes_the_longest_length_that_fits_beside_stills(source, cache):
    summary = encode(source, cache, frames=FRAMES)
    assert summary.buckets == lc.open(cache).buckets == {"64x64": 2, "64x64x5": 1, "64x64x9": 1}
    assert (clips_of(cache, "long.mkv"), clips_of(cache, "middle.mkv")) == (spans(9, 0), spans(5, 0))
    assert list(reasons(summary)) == ["short.mkv"] and "0.25 s is 4 frames at 16 fps" in reasons(summary)["short.mkv"]
    long, still = by_path(cache)["long.mkv"], by_path(cache)["000.png"]
    assert (long["fps"], long["caption"], long["tensors"]["latent"].shape) == (16, "long", (16, 9, 8, 8))
    assert "fps" not in still and still["tensors"]["latent"].shape == (16, 8, 8)
    np.testing.assert_allclose(long["tensors"]["latent"][:, 3], latent_of(numbered_frame(3)), atol=5e-3)
    assert faults(cache) == [] and not lc.encode(source, cache).published
    assert sorted(lc.open(cache).table()["frames"].to_pylist()) == [1, 1, 5, 9]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"clips": "chunk"}, spans(9, 0, 9, 18)),
        ({"clips": "uniform:4"}, spans(9, 0, 7, 14, 21)),
        ({"clips": "uniform:50", "frames": 29}, spans(29, 0, 1)),
        ({"clips": "uniform:2", "frames": 1}, spans(1, 0, 29)),
        ({"clips": "chunk", "frames": 5, "fps": 8}, {n: list(range(2 * n, 2 * n + 10, 2)) for n in (0, 5, 10)}),
    ],
)
def test_each_clip_has_the_frames_that_its_start_and_rate_say(source, cache, options, expected):
    encode(source, cache, **{"frames": FRAMES} | options)
    assert clips_of(cache, "long.mkv") == expected


def test_a_stream_shows_each_clip_at_its_moment(source, cache):
    encode(source, cache, frames=FRAMES, clips="chunk", fps=32, flip=True)
    shown = []
    for batch in lc.LatentStream(cache, token_budget=2 * 9 * 64):
        for path, fps, start, frames in zip(
            batch["paths"], batch["fps"], batch["frame_start"], lc.decode(cache, batch["latents"]), strict=True
        ):
            shown.append((path, len(frames)))
            if fps:
                seconds = np.array([np.asarray(frame)[..., 0].mean() / 3 / 16 for frame in frames])
                np.testing.assert_allclose(seconds, (int(start) + np.arange(len(frames))) / float(fps), atol=0.7 / 16)
    assert sorted(shown) == [
        ("000.png", 1),
        ("001.png", 1),
        *[("long.mkv", 9)] * 6,
        ("middle.mkv", 9),
        ("short.mkv", 5),
    ]


def test_a_clip_without_a_caption_streams_when_only_one_variant_is_read(tmp_path, cache):
    write_video(tmp_path / "source/bare.mkv", 33, caption=None)
    encode(tmp_path / "source", cache, frames=33, flip=True, logvar=True)
    for seed in range(2):
        assert [batch["captions"] for batch in lc.LatentStream(cache, 1, seed=seed)] == [[""]]


def test_stills_are_listed_where_one_frame_is_no_length(source, cache):
    assert "1 is not among --frames" in reasons(encode(source, cache, frames=5))["000.png"]


def test_without_frames_videos_get_a_hint_and_with_them_no_still_is_encoded_again(source, cache):
    before = encode(source, cache, strict=True)
    assert before.samples == 2 and [count for text, count in before.warnings.items() if "--frames" in text] == [3]
    assert lc.open(cache).snapshot.frame_factor == 0 and "frames" not in lc.open(cache).snapshot.options
    assert "--frames" in command("plan", source, *SMALL_FLAGS)
    stills, after = contents(cache), encode(source, cache, frames=FRAMES, image_condition=True, clips="uniform:1")
    assert (after.encoded, after.reused) == (2, 2)
    assert lc.encode(source, cache, unset="frames").removed == 2
    assert_same(contents(cache), stills)


def test_only_clips_that_no_donor_has_are_encoded(source, cache, tmp_path):
    encode(source, cache, frames=FRAMES)
    shutil.copy(source / "long.mkv", source / "copy.mkv")
    (source / "middle.mkv").rename(source / "renamed.mkv")
    (source / "long.txt").write_text("another caption")
    assert lc.encode(source, cache).encoded == 0
    assert lc.encode(source, cache, clips="chunk").encoded == 2
    assert_fresh(source, cache, frames=FRAMES, clips="chunk")
    assert lc.encode(source, tmp_path / "other", reuse=cache).encoded == 0
    shorter = lc.encode(source, cache, frames=(1, 5))
    assert (shorter.encoded, shorter.removed) == (6, 0)
    assert lc.encode(source, cache, fps=8, clips="head").encoded == 1
    assert_fresh(source, cache, frames=(1, 5), fps=8)


def test_an_edited_video_succeeds_all_its_clips_and_a_deleted_one_removes_them(source, cache):
    encode(source, cache, frames=(1, 3), clips="chunk")
    write_video(source / "long.mkv", 30, first=1)
    summary = encode(source, cache)
    assert (summary.encoded, summary.removed) == (10, 0)
    (source / "long.mkv").unlink()
    with pytest.raises(lc.LatentCacheError, match="remove 10 of the 15"):
        encode(source, cache)


def test_the_memo_spares_reading_a_video_at_another_rate(source, cache, monkeypatch):
    settle()
    encode(source, cache, frames=FRAMES)
    monkeypatch.setattr(video, "probe", None)
    assert lc.encode(source, cache, fps=32).buckets == {"64x64": 2, "64x64x5": 1, "64x64x9": 2}


def test_variants_and_resolutions_come_from_one_pass_and_equal_those_of_stills(tmp_path, cache, monkeypatch):
    source, passes, read = tmp_path / "source", [], video.read_clips
    write_video(source / "wide.mkv", 10, size=(80, 64))
    monkeypatch.setattr(video, "read_clips", lambda *arguments: passes.append(1) or read(*arguments))
    options = {"flip": True, "crops": 2, "resolution": (32, 64), "max_aspect": 1, "logvar": True}
    assert encode(source, cache, frames=5, clips="chunk", **options).buckets == {"32x32x5": 2, "64x64x5": 2}
    assert len(passes) == 1
    for sample in contents(cache).values():
        (height, width), (side, _) = sample["resized_size"], sample["target_size"]
        whole = np.asarray(Image.fromarray(numbered_frame(sample["frame_start"] + 4, (80, 64))).resize((width, height)))
        for variant, (top, left, flipped) in enumerate(sample["crops"]):
            expected = whole[:, :: -1 if flipped else 1][top : top + side, left : left + side]
            latent = sample["tensors"][f"latent.{variant}".removesuffix(".0")]
            np.testing.assert_allclose(latent[:, 4], latent_of(expected), atol=0.06)


def test_a_mask_serves_all_frames_and_a_pair_moves_in_step(tmp_path, cache):
    source, masks, pairs = (tmp_path / name for name in ("source", "masks", "pairs"))
    for name in ("both", "uneven"):
        write_video(source / f"{name}.mkv", 10)
        write_video(pairs / f"{name}.mkv", 30 if name == "uneven" else 10, first=40, caption=None)
    masks.mkdir()
    for name in ("both.png", "uneven.png"):
        Image.fromarray(np.repeat([[0, 255]], 32, axis=1).repeat(64, axis=0).astype(np.uint8)).save(masks / name)
    summary = encode(source, cache, frames=5, clips="chunk", masks=masks, pairs=pairs, flip=True)
    assert list(reasons(summary)) == ["uneven.mkv"] and "cut the two alike" in reasons(summary)["uneven.mkv"]
    assert clips_of(cache, "both.mkv", "pair") == {0: [40, 41, 42, 43, 44], 5: [45, 46, 47, 48, 49]}
    assert clips_of(cache, "both.mkv") == spans(5, 0, 5)
    tensors = by_path(cache)["both.mkv"]["tensors"]
    assert tensors["mask"].tolist() == [[[0] * 4 + [255] * 4] * 8] == tensors["mask.1"][..., ::-1].tolist()


def test_alpha_masks_are_refused_for_videos_alone(source, cache):
    summary = encode(source, cache, frames=FRAMES, masks="alpha")
    assert summary.samples == 2 and "does not read videos" in reasons(summary)["long.mkv"]


def test_features_and_the_condition_are_those_of_the_first_frame(source, cache):
    encode(source, cache, frames=FRAMES, clips="chunk")
    redness = lc.Feature(lambda images: images[:, 0].mean((1, 2)) * 255 / 3, 1)
    summary = lc.encode(source, cache, features={"number": redness}, image_condition=True)
    assert (summary.encoded, summary.features_encoded) == (4, {"number": 6})
    opened = lc.open(cache)
    for key, sample in contents(cache).items():
        condition, latent = sample["tensors"]["condition"], sample["tensors"]["latent"]
        if "fps" in sample:
            np.testing.assert_allclose(condition[:, 0], latent[:, 0], atol=2e-3)
            np.testing.assert_allclose(condition[:, 1:], 0, atol=1e-4)
            assert round(float(opened[key].column("number")["feature"])) == sample["frame_start"]
        else:
            assert np.array_equal(condition, latent)


def test_the_last_frame_joins_the_condition_of_every_variant_and_leaves_the_latents(source, cache, tmp_path):
    encode(source, cache, frames=FRAMES, clips="uniform:2", flip=True, image_condition=True)
    shutil.copytree(cache, tmp_path / "first")
    before = contents(cache)
    lc.encode(source, cache, last_frame=True)
    after = contents(cache)
    assert after.keys() == before.keys()
    for key, sample in after.items():
        for variant in ("", ".1"):
            latent, found = (sample["tensors"][name + variant] for name in ("latent", "ends_condition"))
            np.testing.assert_array_equal(latent, before[key]["tensors"]["latent" + variant])
            expected = latent.copy()
            if expected.ndim == 4:  # the builtin VAE takes each frame alone, and gives 0 for grey
                expected[:, 1:-1] = 0
            np.testing.assert_allclose(found, expected, atol=1e-3)
    for batch in lc.LatentStream(cache, 2):
        is_given = batch["image_condition"][0, :4, :, 0, 0].T.flatten().tolist()
        assert is_given[:4] == [1] * 4 and is_given[-1] == 1 and not any(is_given[4:-1])
    with pytest.raises(lc.LatentCacheError, match="last frames"):
        lc.LatentStream([cache, tmp_path / "first"], 2)
    assert_fresh(source, cache, frames=FRAMES, clips="uniform:2", flip=True, last_frame=True)


def test_wan_clips_equal_diffusers_and_share_their_captions_embedding(tmp_path, cache):
    pipe, source = tiny_pipeline("wan21"), tmp_path / "source"
    write_video(source / "wide.mkv", 10, size=(48, 32))
    options = {"model": "wan21", "vae": pipe.vae, "text_encoder": pipe, "buckets": "48x32", "dtype": "float32"}
    summary = encode(source, cache, frames=5, clips="chunk", image_condition=True, **options)
    assert (summary.buckets, summary.captions_encoded) == ({"48x32x5": 2}, 1)
    later = next(sample for sample in contents(cache).values() if sample["frame_start"])
    pixels = torch.from_numpy(np.stack([numbered_frame(n, (48, 32)) for n in range(5, 10)])).permute(3, 0, 1, 2)
    clip = pixels[None] / 127.5 - 1
    for name, given in (("latent", clip), ("condition", torch.cat([clip[:, :, :1], 0 * clip[:, :, 1:]], 2))):
        with torch.no_grad():
            expected = pipe.vae.encode(given).latent_dist.mode()[0]
        np.testing.assert_allclose(later["tensors"][name], expected, atol=2e-4)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"model": "wan21", "frames": (1, 80)}, r"4k\+1.*77 or 81"),
        ({"model": "sdxl", "frames": 5}, "only stills"),
        ({"fps": 8}, "--fps is for videos"),
        ({"image_condition": True}, "--frames"),
        ({"last_frame": True, "frames": 5, "model": "wan22"}, "--last-frame is for"),
        ({"frames": 0}, "--frames must be a whole number"),
        ({"frames": "5"}, "--frames must be a whole number"),
        ({"frames": 5, "fps": 0}, "--fps must be"),
        ({"frames": 5, "clips": "slide"}, "head, chunk, scenes, uniform:N or slide:N"),
        ({"frames": 5, "clips": "uniform:0"}, "uniform:N must be"),
        ({"frames": 29, "resolution": 4096, "crops": 16}, "4096x4096x29 would take"),
    ],
)
def test_wrong_options_are_refused(source, cache, options, says):
    with pytest.raises(lc.LatentCacheError, match=says):
        encode(source, cache, **options)


def test_damaged_files_are_listed_and_the_rest_goes_on(source, cache):
    whole = (source / "long.mkv").read_bytes()
    for name, data in (("cut.mkv", whole[: len(whole) * 2 // 3]), ("empty.mp4", b""), ("page.mp4", b"<html>" * 99)):
        (source / name).write_bytes(data)
    shutil.copy(source / "000.png", source / "still.mp4")
    summary = encode(source, cache, frames=FRAMES)
    assert set(reasons(summary)) == {"cut.mkv", "empty.mp4", "page.mp4", "short.mkv"} and summary.samples == 5


def test_a_video_that_fails_midway_leaves_no_clip_and_is_tried_again_for_other_clips(source, cache, monkeypatch):
    def first_only(*arguments, read=video.read_clips):
        for count, clip in enumerate(read(*arguments)):
            if count:
                raise BadInputError("the video is damaged")
            yield clip

    monkeypatch.setattr(video, "read_clips", first_only)
    assert reasons(encode(source, cache, frames=FRAMES, clips="chunk"))["long.mkv"] == "the video is damaged"
    assert clips_of(cache, "long.mkv") == {}
    assert lc.encode(source, cache, dry_run=True).encoded == 0
    lc.encode(source, cache, clips="head")
    assert clips_of(cache, "long.mkv") == spans(9, 0)


def test_a_video_that_changes_after_the_scan_is_not_stored_under_its_old_hash(source, cache, monkeypatch):
    start = crop_encoder.CropEncoder.__init__

    def change_first(*arguments):
        write_video(source / "long.mkv", 30, first=7)
        start(*arguments)

    monkeypatch.setattr(crop_encoder.CropEncoder, "__init__", change_first)
    assert "changed" in reasons(encode(source, cache, frames=FRAMES))["long.mkv"]


def test_a_run_that_fails_goes_on_from_its_last_clip(source, cache, monkeypatch):
    submit, left = Encoder.submit, iter(range(3))

    def failing(self, clips):
        if next(left, None) is None:
            threading.Event().wait(0.3)  # for the writer
            raise RuntimeError("the device is lost")
        return submit(self, clips)

    options = {"frames": 2, "clips": "chunk"}
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="device is lost"):
        patch.setattr(Encoder, "submit", failing)
        patch.setattr(crop_encoder, "_QUEUED_CLIP_BYTES", 1)
        encode(source, cache, checkpoint_seconds=0, **options)
    assert encode(source, cache, **options).reused >= 3
    assert_fresh(source, cache, **options)


def test_waiting_clips_stay_within_their_bytes(tmp_path, cache, monkeypatch):
    alive, most, read, submit = [], [], video.read_clips, Encoder.submit

    def watched(*arguments):
        for number, crops in read(*arguments):
            alive.append(weakref.ref(crops[0]))
            most.append(sum(clip() is not None for clip in alive))
            yield number, crops

    write_video(tmp_path / "source/long.mkv", 60)
    monkeypatch.setattr(video, "read_clips", watched)
    monkeypatch.setattr(Encoder, "submit", lambda *arguments: threading.Event().wait(0.02) or submit(*arguments))
    monkeypatch.setattr(crop_encoder, "_QUEUED_CLIP_BYTES", 4 * 64 * 64 * 5)
    encode(tmp_path / "source", cache, frames=5, clips="chunk")
    assert len(most) == 12 and max(most) == 2


class Temporary(lc.Source):
    """Each item is a file that is gone once the next is asked for."""

    def __init__(self, folder):
        self.folder = folder

    def units(self):
        return [lc.Unit("all")]

    def read(self, unit, names=None):
        for name in ("long.mkv", "middle.mkv"):
            path = self.folder / "temporary"
            shutil.copy(self.folder / name, path)
            yield lc.Item(name, path, mask=self.folder / "000.png" if name == "middle.mkv" else None)
            path.unlink()


@pytest.mark.parametrize(
    "layout", ["tar", "zip", pytest.param("custom", marks=not_on_windows("does not delete an open file")), "processes"]
)
def test_other_layouts_and_executors_give_the_same_clips(source, cache, tmp_path, layout):
    given, options = tmp_path / f"all.{layout}", {}
    if layout == "tar":
        with tarfile.open(given, "w") as archive:
            for file in sorted(source.iterdir()):
                archive.add(file, file.name)
    elif layout == "zip":
        with zipfile.ZipFile(given, "w", zipfile.ZIP_DEFLATED) as archive:
            for file in source.iterdir():
                archive.write(file, file.name)
    elif layout == "custom":
        given = Temporary(source)
    else:
        given, options = source, {"executor": "processes", "device": "cpu"}
    encode(given, cache, frames=FRAMES, clips="chunk", **options)
    (path,) = {path for path in by_path(cache) if "long" in path}
    assert clips_of(cache, path) == spans(9, 0, 9, 18)
    if layout == "custom":  # beside a video with a mask, one without counts in full
        assert by_path(cache)[path]["tensors"]["mask"].min() == 255


def test_an_animation_is_a_still_until_frames_are_asked_for(tmp_path, cache):
    first, *others = (Image.fromarray(numbered_frame(number)) for number in range(5))
    (source := tmp_path / "source").mkdir()
    first.save(source / "moving.webp", save_all=True, append_images=others, duration=125, lossless=True)
    assert encode(source, cache).buckets == {"64x64": 1}
    encode(source, cache, frames=FRAMES, fps=8)
    assert clips_of(cache, "moving.webp") == spans(5, 0)


def test_where_and_validation_take_a_video_with_all_its_clips(tmp_path, cache):
    for number in range(8):
        write_video(tmp_path / f"source/{number}.mkv", 6, first=number, caption=f"video {number}")
    summary = encode(tmp_path / "source", cache, frames=2, clips="chunk", validation=0.5, where="caption <> 'video 3'")
    sides = {(sample["path"], sample["subset"]) for sample in contents(cache).values()}
    assert (summary.samples, summary.left_out, len(sides), len({subset for _, subset in sides})) == (21, 1, 7, 2)


def test_plan_counts_what_encode_makes_and_info_names_the_lengths(source, cache):
    flags = [*SMALL_FLAGS, "--frames", "1,5,9", "--clips", "chunk", "--resolution", "32,64", "--image-condition"]
    plan = json.loads(command("plan", source, *flags, "--compare", "--json"))
    made = json.loads(command("encode", source, cache, *flags, "--json"))
    assert (plan["buckets"], plan["skipped"], plan["duplicates"]) == (made["buckets"], made["skipped"], 0)
    assert plan["bucket_details"]["64x64x9"]["latent_shape"] == [16, 9, 8, 8]
    assert plan["bytes"] == pytest.approx(lc.open(cache).shards["size"].sum(), rel=0.05)
    assert "1, 5, 9 frames" in command("info", cache) and "64x64x9" in command("plan", source, *flags)


def test_a_new_cache_gives_widescreen_video_the_sizes_that_wan_knows(tmp_path):
    write_video(tmp_path / "wide.mkv", 5, size=(160, 90))
    for model, bucket in (("wan21", "832x480x5"), ("wan22", "1280x704x5")):
        assert json.loads(command("plan", tmp_path, "--model", model, "--frames", 5, "--json"))["buckets"] == {
            bucket: 1
        }


def test_added_fields_follow_each_clip_and_a_new_clip_takes_only_its_videos(source, cache):
    def values():
        opened = lc.open(cache)
        clips = (row for row in opened.table().to_pylist() if row["caption"] == "long")
        return {opened[row["key"]].description()["frame_start"]: (row["own"], row["score"]) for row in clips}

    encode(source, cache, frames=FRAMES, clips="chunk")
    keys = lc.open(cache).table()["key"].to_pylist()
    starts = [[lc.open(cache)[key].description().get("frame_start")] for key in keys]
    lc.add_table(cache, pa.table({"key": keys, "own": starts}))
    lc.add_table(cache, pa.table({"path": ["long.mkv", "middle.mkv"], "score": [7, 3]}))
    for suffix in (".mkv", ".txt"):
        (source / f"long{suffix}").rename(source / f"renamed{suffix}")
    encode(source, cache)
    expected = {start: ([start], 7) for start in (0, 9, 18)}
    assert values() == expected

    for kept, lost in (((".tar", ".idx"), 1), ((".tar",), 3)):
        (tar,) = map(Path, lc.open(cache).shard_urls(bucket="64x64x9"))
        for file in set(tar.parent.iterdir()) - set(map(tar.with_suffix, kept)):
            file.unlink()
        flip_bit(tar, tar.stat().st_size // 2)
        mend(cache)
        assert encode(source, cache).encoded == lost and values() == expected

    summary = encode(source, cache, clips="uniform:3")
    assert values() == {0: ([0], 7), 10: (None, 7), 21: (None, 7)}
    assert [(gap.column, gap.count) for gap in summary.gaps] == [("own", 4)]
    lacking = [row["caption"] for row in lc.open(cache).table().to_pylist() if row["own"] is None]
    assert sorted(lacking) == ["long", "long", "middle", "middle"]
    encode(source, cache, fps=12, clips="head")  # the same key, for other frames
    assert values() == {0: (None, 7)}


def test_clips_survive_merge_copy_and_repair(source, cache, tmp_path):
    encode(source, cache, frames=5, clips="chunk", logvar=True, image_condition=True)
    encode(source, tmp_path / "means", frames=5, clips="chunk", image_condition=True)
    encode(make_folder(tmp_path / "photos", 2, sizes=[(64, 64)]), tmp_path / "stills")
    with pytest.raises(lc.LatentCacheError, match="image condition"):
        lc.merge([tmp_path / "stills", cache], tmp_path / "refused")
    lc.merge(cache, tmp_path / "plain", logvar=False)
    assert encode(source, tmp_path / "plain").encoded == 0
    encode(source, tmp_path / "means", image_condition=False)
    assert lc.merge([tmp_path / "stills", tmp_path / "means"], tmp_path / "both").buckets == {"64x64": 2, "64x64x5": 7}
    copied = tmp_path / "copy"
    copy_cache(tmp_path / "both", copied)
    assert (lc.open(copied).snapshot.frame_factor, lc.open(copied).snapshot.options["frames"]) == (1, [1, 5])
    shapes = {tuple(sample["latents"].shape) for sample in lc.open(copied).webdataset()}
    assert shapes == {(16, 1, 8, 8), (16, 5, 8, 8)}

    (tar,) = (tmp_path / "means").glob(f"**/{lc.open(tmp_path / 'means').shard(0).name}.tar")
    for other in set(tar.parent.glob("*.tar")) - {tar}:
        other.unlink(), other.with_suffix(".idx").unlink()
    flip_bit(tar, 1000)
    mend(tmp_path / "means")
    assert (len(lc.open(tmp_path / "means")), lc.open(tmp_path / "means").snapshot.frame_factor) == (6, 1)
    assert encode(source, tmp_path / "means").encoded == 1


def test_a_table_names_videos_and_stills_in_the_columns_that_a_source_would(source, cache):
    encode(source, cache, frames=FRAMES)
    rows = {"image": ["poster.png", "000.png"], "video": ["long.mkv", None], "score": [7, 3]}
    assert lc.add_table(cache, pa.table(rows)).fields == {"score": "int64"}
    scored = lc.open(cache).table(["path", "score"]).drop_null().sort_by("path")
    assert scored.to_pydict() == {"path": ["000.png", "long.mkv"], "score": [3, 7]}
