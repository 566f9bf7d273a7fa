import io
from fractions import Fraction
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from latentcache.errors import BadInputError
from latentcache.media import video
from latentcache.media.images import Window
from latentcache.media.video import Clip, decoding
from latentcache.media.video.timing import Ticks
from latentcache.sizes import Size
from tests.media.video.films import SIZE, ffmpeg, film, numbered, numbers, played

B_FRAMES = {"x264-params": "bframes=3:b-adapt=0:scenecut=0:keyint=30"}
LAYOUTS = {
    "mp4": {"options": B_FRAMES},
    "fragmented mp4": {"options": B_FRAMES, "muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "hevc mov": {"kind": "mov", "codec": "libx265", "options": {"g": "30", "preset": "ultrafast"}},
    "mkv": {"kind": "matroska", "options": B_FRAMES},
    "live mkv": {"kind": "matroska", "options": B_FRAMES, "muxing": {"live": "1"}},
    "webm": {"kind": "webm", "codec": "libvpx", "options": {"g": "30"}},
    "ts": {"kind": "mpegts", "options": B_FRAMES},
    "m2ts": {"kind": "mpegts", "options": B_FRAMES, "muxing": {"mpegts_m2ts_mode": "1"}},
    "h264 avi": {"kind": "avi", "options": B_FRAMES},
    "mpeg4 avi": {"kind": "avi", "codec": "mpeg4", "options": {"bf": "2"}},
    "flv": {"kind": "flv", "options": B_FRAMES},
    "wmv": {"kind": "asf", "codec": "wmv2"},
    "mpg": {"kind": "vob", "codec": "mpeg2video", "options": {"bf": "2"}},
    "ogv": {"kind": "ogg", "codec": "libvpx", "options": {"g": "30"}},
    "mxf": {"kind": "mxf", "codec": "mpeg2video"},
    "y4m": {"kind": "yuv4mpegpipe", "codec": "rawvideo"},
    "open groups": {"options": {"x264-params": "bframes=3:b-adapt=0:scenecut=0:keyint=30:open-gop=1"}},
    "intra refresh": {"options": {"x264-params": "bframes=0:ref=1:scenecut=0:keyint=30:intra-refresh=1"}},
}


def nearest(ticks, rate, fps):
    """In exact arithmetic, with a tie going to the earlier frame."""
    return [-((Fraction(1, 2) - tick * Fraction(rate) / fps) // 1) for tick in ticks]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_frames_of_the_moment(layout):
    data = film(210, **LAYOUTS[layout])
    info = video.probe(data)
    assert video.is_video(data[: video.START_BYTES])
    assert info == (SIZE, pytest.approx(7, abs=0.002), pytest.approx(30, abs=0.02), 0, False)
    assert numbers(played(data, 30)) == list(range(210))
    clips = [Clip(107, 5, SIZE), Clip(2, 9, SIZE), Clip(64, 9, SIZE)]
    found = {index: numbers(frames) for index, [frames] in video.read_clips(data, clips, 16)}
    assert found == {i: nearest(range(start, start + count), 30, 16) for i, (start, count, *_) in enumerate(clips)}


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if "groups" not in name and "refresh" not in name])
def test_a_file_that_is_cut_anywhere_is_truncated(layout):
    noise = np.random.default_rng(0).integers(0, 256, (12, 64, 96, 3), dtype=np.uint8)
    data = film(list(noise), **LAYOUTS[layout])
    for share in (0.31, 0.5, 0.77, 0.93):
        kept = data[: int(len(data) * share) | 1]
        for cut in kept, kept.ljust(len(data), b"\0"):  # a download may set its space aside
            with pytest.raises(BadInputError, match="truncated"):
                video.probe(cut)


@pytest.mark.parametrize("kind", ["mp4", "matroska"])
@pytest.mark.parametrize(
    ("rate", "fps"), [(16, 16), (24, 16), (60, 24), (Fraction(30000, 1001), 30), (Fraction(24000, 1001), 24)]
)
def test_rates(kind, rate, fps):
    assert numbers(played(film(81, rate, kind), fps)) == nearest(range(round(81 * fps / rate)), rate, fps)


def test_a_slow_video_repeats_frames_and_keeps_its_speed():
    assert numbers(played(film(4, 4), 12)) == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]


@pytest.mark.parametrize("kind", ["mp4", "matroska"])
def test_a_held_picture_stays_until_its_time_is_up(kind):
    data = film(6, 10, kind, times=[0, 100, 8000, 8100, 20_000, 20_100])
    assert numbers(played(data, 10)) == [0, *[1] * 79, 2, *[3] * 119, 4, 5]
    [(_, [frames])] = video.read_clips(data, [Clip(140, 3, SIZE)], 10)
    assert numbers(frames) == [3, 3, 3]


def test_joined_broadcasts_play_on_though_their_size_changes():
    later = [numbered(number, Size(192, 128)) for number in range(30, 60)]
    assert numbers(played(film(30, kind="mpegts") + film(later, kind="mpegts"), 30)) == list(range(60))
    narrow = [numbered(number, Size(64, 128)) for number in range(30)]
    with pytest.raises(BadInputError, match="shape changes"):
        played(film(30, kind="mpegts") + film(narrow, kind="mpegts"), 30)


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("libx264", LAYOUTS["open groups"]["options"]),
        ("libx265", {"g": "30", "preset": "ultrafast"}),
        ("mpeg2video", {"g": "30", "bf": "2"}),
    ],
)
def test_a_broadcast_begins_at_its_first_whole_picture(codec, options):
    data = film(91, kind="mpegts", codec=codec, options=options)
    shown = numbers(played(data[188 * 20 :], 30))
    assert 0 < shown[0] <= 30 and shown == list(range(shown[0], 91))


def test_files_trimmed_or_wrapped_without_encoding(tmp_path):
    (tmp_path / "whole.mp4").write_bytes(film(240, options=B_FRAMES))
    ffmpeg("-ss", 0.5, "-i", tmp_path / "whole.mp4", "-c", "copy", tmp_path / "trimmed.mp4")
    assert numbers(played(tmp_path / "trimmed.mp4", 30)) == list(range(15, 240))
    (tmp_path / "bare.h264").write_bytes(film(60, kind="h264", options=B_FRAMES))
    with pytest.raises(BadInputError, match="no timestamps"):
        video.probe(tmp_path / "bare.h264")
    copying = ["-c", "copy", "-avoid_negative_ts", "make_zero"]  # its times are then in the order of storage
    ffmpeg("-r", 30, "-i", tmp_path / "bare.h264", *copying, tmp_path / "wrapped.mp4")
    assert numbers(played(tmp_path / "wrapped.mp4", 30)) == list(range(60))


def test_a_longer_sound_track_does_not_lengthen_it(tmp_path):
    (tmp_path / "mute.mp4").write_bytes(film(180))
    for name in "loud.mkv", "loud.mp4":
        ffmpeg("-i", tmp_path / "mute.mp4", "-f", "lavfi", "-i", "sine=d=9:r=8000", "-c:v", "copy", tmp_path / name)
        assert video.probe(tmp_path / name).duration == pytest.approx(6, abs=0.002)


def test_clips_share_one_pass_and_do_not_depend_on_each_other():
    moving = np.random.default_rng(1).integers(0, 256, (64, 400, 3), dtype=np.uint8)
    data = film([moving[:, shift : shift + 96].copy() for shift in range(240)], options=B_FRAMES)
    small, windows = Size(48, 32), [Window(slice(2, 18), slice(8, 40)), Window(slice(2, 18), slice(8, 40), True)]
    whole = {size: played(data, 30, size)[::3] for size in (SIZE, small)}
    clips = [Clip(0, 9, SIZE), Clip(0, 5, small, windows), Clip(4, 9, SIZE), Clip(60, 20, small), Clip(60, 20, small)]
    found = dict(video.read_clips(data, clips, 10))
    assert list(found) == [1, 0, 2, 3, 4]
    for index in 0, 2, 3, 4:
        start, count, size, _ = clips[index]
        assert np.array_equal(found[index][0], whole[size][start : start + count])
    assert np.array_equal(found[1][0], whole[small][:5, 2:18, 8:40])
    assert np.array_equal(found[1][1], whole[small][:5, 2:18, 8:40][:, :, ::-1])


def test_what_no_clip_needs_is_not_decoded(monkeypatch):
    data, decoded, check = film(900, options=B_FRAMES), [], decoding.VideoDecoder._check_shape
    monkeypatch.setattr(
        decoding.VideoDecoder, "_check_shape", lambda *call: (decoded.append(call[1].pts), check(*call))
    )
    assert len(list(video.read_clips(data, [Clip(0, 16, SIZE), Clip(400, 16, SIZE)], 16))) == 2
    assert len(decoded) == len(set(decoded)) < 130


def test_a_clip_past_the_end_is_never_padded():
    with pytest.raises(BadInputError, match="ends before the clip"):
        list(video.read_clips(film(30), [Clip(0, 17, SIZE)], 16))


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG"])
def test_animations_keep_their_delays(kind):
    first, *rest = [Image.fromarray(numbered(number)) for number in range(4)]
    file = io.BytesIO()
    first.save(file, kind, save_all=True, append_images=rest, duration=[50, 200, 0, 100], lossless=True)
    data = file.getvalue()
    assert video.is_animated(data) and not video.is_video(data[: video.START_BYTES])
    assert numbers(played(data, 20)) == [0, 1, 1, 1, 1, 2, 2, 3, 3]  # no delay means 100 ms
    for length in range(len(data) * 3 // 4, len(data) - 4, 5):
        assert video.is_animated(data[:length])
        with pytest.raises(BadInputError, match="truncated"):
            video.probe(data[:length])
    first.save(file := io.BytesIO(), kind)
    assert not video.is_animated(file.getvalue())


def animation(kind, count, duration):
    first, *rest = [Image.fromarray(numbered(number)) for number in range(count)]
    first.save(file := io.BytesIO(), kind, save_all=True, append_images=rest, duration=duration, lossless=True)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "mp4", "matroska", "flv"])
@pytest.mark.parametrize(("fps", "count", "delay"), [(16, 81, 62), (16, 81, 63), (24, 129, 41), (30, 121, 33)])
def test_a_rounded_delay_loses_and_repeats_no_frame(kind, fps, count, delay):
    times = [number * delay for number in range(count)]
    data = animation(kind, count, delay) if kind.isupper() else film(count, fps, kind, times=times, options=B_FRAMES)
    assert numbers(played(data, fps)) == list(range(count))
    assert video.probe(data, fps=fps).revision == 1


def test_a_rounded_delay_is_found_among_held_and_interpolated_frames():
    assert numbers(played(animation("WEBP", 80, [124] + [62] * 79), 16)) == [0, *range(80)]
    assert numbers(played(animation("WEBP", 161, 31), 16)) == list(range(0, 161, 2))


def test_times_that_are_meant_stay():
    dithered = np.diff(np.round(np.arange(82) * 62.5 / 10) * 10).tolist()  # as FFmpeg writes a GIF
    files = [(animation("GIF", 81, dithered), 16), (animation("GIF", 9, 70), 16), (animation("GIF", 9, 40), 25)]
    files += [(animation("WEBP", 9, 40), 24), (animation("GIF", 9, 20), 16), (film(20, 50), 16), (film(20, 50), 48)]
    files += [(film(20, 25, "avi"), 24), (film(20, 16, "matroska"), 16), (film(20, Fraction(30000, 1001), "flv"), 30)]
    for data, fps in files:
        assert video.probe(data, fps=fps)[:4] == (*video.probe(data)[:3], 0)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 400), min_size=1, max_size=30), st.sampled_from([8, 16, 23.976, 60]))
def test_any_timing(gaps, fps):
    *times, duration = [time / 1000 for time in accumulate(gaps, initial=0)]
    count = video.frame_count(duration, fps)
    ticks, frames = Ticks([range(count + 5)], fps), [*zip(times, range(len(times)), strict=True), (duration, None)]
    shown = list(ticks.assign(frames))
    assert [tick for tick, _ in shown] in (list(range(count)), list(range(count + 1)))  # the count is rounded
    for tick, number in shown:
        assert times[number] - 0.5 / fps <= tick / fps < frames[number + 1][0] + 1e-9
    seen = [frame for i, frame in enumerate(frames) if not 0 < i < len(times) - 1 or ticks.take(*times[i - 1 : i + 2])]
    assert list(ticks.assign(seen)) == shown
