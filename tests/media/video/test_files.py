import errno
import io
import socket
import subprocess
import sys

import numpy as np
import pytest

from latentcache import limits
from latentcache.errors import BadInputError, LatentCacheError
from latentcache.media import video
from latentcache.media.video import Clip
from latentcache.sizes import Size
from tests.media.video.films import SIZE, ffmpeg, film, numbers, played
from tests.support import picture

NOISE = list(np.random.default_rng(0).integers(0, 256, (30, 64, 96, 3), dtype=np.uint8))


class Watched(io.BytesIO):
    """Counts the bytes that are read, and fails once they pass `most`."""

    def __init__(self, data, most=None, error=None):
        super().__init__(data)
        self.count, self.most, self.error = 0, most, error

    def read(self, size=-1):
        data = super().read(size)
        self.count += len(data)
        if self.error and self.count > self.most:
            raise self.error
        return data


@pytest.mark.parametrize("kind", ["mov", "matroska"])
def test_a_probe_and_a_first_clip_read_little_of_a_long_file(kind):
    data = film(NOISE * 50, kind=kind, codec="mpeg4", options={"g": "1", "qmin": "8"})
    file = Watched(data)
    assert video.probe(file).duration == pytest.approx(50, abs=0.002)
    assert len(list(video.read_clips(file, [Clip(0, 17, SIZE)], 16))) == 1
    assert file.count < len(data) / 4 and not file.closed


@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), LatentCacheError("Cannot reach it")])
@pytest.mark.parametrize("share", [0.01, 0.3, 0.8])
def test_an_outage_is_not_taken_for_damage(error, share):
    data = film(NOISE * 4, kind="matroska", codec="mpeg4", options={"b": "4M"})
    with pytest.raises(LatentCacheError, match="Cannot rea") as raised:
        list(video.read_clips(Watched(data, share * len(data), error), [Clip(0, 120, SIZE)], 30))
    assert not isinstance(raised.value, BadInputError)


def test_playlists_are_not_followed(tmp_path):
    part = tmp_path / "part.ts"
    part.write_bytes(film(10, kind="mpegts"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for target in part, part.name, f"http://127.0.0.1:{server.getsockname()[1]}/part.ts":
            for text in (
                f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n",
                f"ffconcat version 1.0\nfile '{target}'\n",
                f'<?xml version="1.0"?>\n<MPD><BaseURL>{target}</BaseURL></MPD>',
            ):
                (tmp_path / "list.mp4").write_text(text)
                with pytest.raises(BadInputError, match="a playlist"):
                    video.probe(tmp_path / "list.mp4")
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_reference_movie_is_not_followed(tmp_path):
    """Its index is that of the file beside it, which its alias names."""
    whole = film(10, kind="mov")
    (tmp_path / "own.mov").write_bytes(whole)
    index = bytearray(whole[whole.rindex(b"moov") - 4 :])
    record = (bytes(50) + b"\x07own.mov").ljust(130, b"\0") + b"\0\1\0\1" + bytes(16)
    record += b"\0\2\0\x0a:a:own.mov\xff\xff\0\0"
    entry = index.index(b"dref") + 16
    index[entry : entry + 8] = b"alis" + bytes(4) + record
    for box in b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref", b"alis":
        place = index.index(box) - 4
        index[place : place + 4] = (int.from_bytes(index[place : place + 4]) + len(record)).to_bytes(4)
    (tmp_path / "reference.mov").write_bytes(index)
    assert ffmpeg("-enable_drefs", 1, "-i", tmp_path / "reference.mov", "-f", "rawvideo", "-")
    with pytest.raises(BadInputError, match="other files"):
        video.probe(tmp_path / "reference.mov")


def test_an_index_that_outruns_its_data_is_truncated(tmp_path):
    (tmp_path / "a.mp4").write_bytes(film(NOISE))
    ffmpeg("-i", tmp_path / "a.mp4", "-c", "copy", "-movflags", "faststart", tmp_path / "b.mp4")
    before, _, after = (tmp_path / "b.mp4").read_bytes().partition(b"mdat")
    open_ended = before[:-4] + bytes(4) + b"mdat" + after  # a length of 0 means to the end of the file
    assert video.probe(open_ended).duration == 1
    with pytest.raises(BadInputError, match="truncated"):
        video.probe(open_ended[: len(open_ended) // 2])


def test_what_is_no_video_says_what_it_is(tmp_path):
    picture(64, 64).save(tmp_path / "cover.png")
    cover = ["-i", tmp_path / "cover.png", "-map", 0, "-map", 1, "-c:v", "copy", "-disposition:v", "attached_pic"]
    ffmpeg("-f", "lavfi", "-i", "sine=d=0.2", *cover, tmp_path / "song.mp4")
    key = {"encryption_scheme": "cenc-aes-ctr", "encryption_key": "0" * 32, "encryption_kid": "1" * 32}
    for file, reason in (
        (film(3, muxing=key), "encrypted"),
        (tmp_path / "song.mp4", "no video stream"),
        (tmp_path / "cover.png", "a still picture"),
        (tmp_path / "absent.mp4", "missing"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<!DOCTYPE html><html>", "HTML"),
        (b"export const free = 1;\n" * 100, "not a video"),
        (film(3).replace(b"avc1", b"zzzz").replace(b"avcC", b"zzzC"), "codec is unknown"),
    ):
        with pytest.raises(BadInputError, match=reason):
            video.probe(file)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF"])
def test_stills_are_no_videos(kind):
    picture(64, 64).save(file := io.BytesIO(), kind)
    assert not video.is_video(file.getvalue()[: video.START_BYTES]) and not video.is_animated(file)


@pytest.mark.parametrize("kind", ["mp4", "matroska", "avi"])
def test_data_after_the_end_is_no_fault(kind):
    assert numbers(played(film(10, kind=kind) + b"\x7f\xff\xff\xffSEFH and a phone's notes", 30)) == list(range(10))


def test_a_title_need_not_be_utf8():
    titled = film(10, kind="matroska", setup=lambda stream: stream.metadata.update(title="a cafe"))
    assert titled.count(b"a cafe") == 1
    assert numbers(played(titled.replace(b"a cafe", "a café".encode("cp1252")), 30)) == list(range(10))


def test_a_broadcast_cut_between_packets_is_truncated():
    data = film(NOISE, kind="mpegts")
    with pytest.raises(BadInputError, match="truncated"):
        video.probe(data[: -188 * 3])


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg4"])
def test_a_hole_in_the_middle_is_not_painted_over(codec):
    data = bytearray(film(NOISE, codec=codec))
    data[len(data) // 2 : len(data) // 2 + 8192] = bytes(8192)
    with pytest.raises(BadInputError, match="damaged"):
        played(bytes(data), 30)


@pytest.mark.parametrize("kind", ["mp4", "matroska", "avi", "mpegts", "flv"])
def test_changed_bytes_give_frames_or_a_reason(kind):
    sound, rng, refused = film(12, kind=kind), np.random.default_rng(5), 0
    for _ in range(30):
        data = np.frombuffer(sound, np.uint8).copy()
        data[rng.integers(len(data), size=6)] = rng.integers(256, size=6)
        try:
            assert video.probe(data.tobytes(), 1 << 20).duration > 0
            list(video.read_clips(data.tobytes(), [Clip(0, 5, SIZE)], 16, max_pixels=1 << 20))
        except BadInputError:
            refused += 1
    assert 0 < refused < 30


def test_limits(monkeypatch):
    data = film(2)
    with pytest.raises(BadInputError, match="--max-pixels"):
        video.probe(data, max_pixels=96 * 64 - 1)
    with pytest.raises(BadInputError, match="--max-pixels"):
        video.probe(film([np.zeros((1440, 2560, 3), np.uint8)], options={"preset": "ultrafast"}), max_pixels=1000)
    with pytest.raises(BadInputError, match="24 hours"):
        video.probe(film(2, kind="matroska", times=[0, 25 * 3600 * 1000]))
    with pytest.raises(BadInputError, match="4,096 MiB"):
        next(video.read_clips(data, [Clip(0, 1000, Size(1920, 1080))], 16))
    monkeypatch.setattr(limits, "VIDEO_BYTES", len(data) - 1)
    with pytest.raises(BadInputError, match="larger than the limit"):
        video.probe(data)


def test_without_pyav_only_videos_need_the_extra(tmp_path):
    (tmp_path / "a.mp4").write_bytes(film(2))
    picture(32, 32).save(tmp_path / "a.gif", save_all=True, append_images=[picture(32, 32, 1)], duration=250)
    script = """
import pathlib, sys
sys.modules["av"] = sys.modules["torch"] = None
from latentcache.media import video
print(video.probe(pathlib.Path(sys.argv[1], "a.gif")).duration)
video.probe(pathlib.Path(sys.argv[1], "a.mp4"))
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.stdout == "0.5\n" and "pip install '.[video]'" in done.stderr.splitlines()[-1]
