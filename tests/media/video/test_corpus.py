"""Real files, against the ffmpeg program. The frames that it shows and their times are its own, not ours."""

import io

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import latentcache as lc
from latentcache.errors import BadInputError
from latentcache.media import video
from latentcache.models.vae.builtin import BuiltinVae
from latentcache.sizes import Size
from tests.clips import latent_of
from tests.media.video.films import ffmpeg, played
from tests.support import psnr, shared

FPS = 16
TONES = (
    "zscale=t=linear:npl=203:agamma=0,format=gbrpf32le,zscale=p=bt709,"
    "tonemap=mobius:param=0.5:desat=0:peak={},zscale=t=iec61966-2-1,"
)
# The displayed size, the frames at 16 a second, and what ffmpeg does not do unasked.
FILES = {
    "10bit-roadtrip.webm": ((426, 240), 48, ""),
    "15fps-h263-bunny.3gp": ((176, 144), 16, ""),
    "60fps-station.mp4": ((320, 240), 80, ""),
    "android-hlg-colour-chart.mp4": ((1920, 1080), 5, TONES.format(1000 / 203)),
    "android-rotated-full-range.mp4": ((1080, 1920), 2, ""),
    "android-slow-motion-floor.mp4": ((320, 240), 34, ""),
    "android-variable-rate.mp4": ((1280, 720), 8, ""),
    "edit-list-rooftops.mp4": ((640, 360), 9, ""),
    "iphone-rotated-dolby-vision.mov": ((720, 1280), 2, TONES.format(1000 / 203)),
    "made-animated-station.webp": ((160, 120), 54, ""),
    "made-interlaced-station.ts": ((320, 240), 48, ""),
    "made-variable-rate-station.mkv": ((320, 240), 80, ""),
    "odd-size-bear.webm": ((161, 121), 16, ""),
    "pq-av1-portrait.mp4": ((720, 1280), 68, TONES.format(10_000 / 203)),
    "two-streams-nasa.mp4": ((480, 270), 208, ""),
    "uneven-delays-cradle.gif": ((200, 150), 13, ""),
    "wide-pixels-late-start-bunny.mp4": ((1137, 640), 64, ""),
}


def corpus(name):
    return shared(f"corpus/videos/{name}")


def shown(name, size, ticks):
    """The times and pictures of its first seconds."""
    if name.endswith(".webp"):  # which the ffmpeg program cannot read
        frames = [frame.convert("RGB") for frame in ImageSequence.Iterator(Image.open(corpus(name)))]
        return np.arange(len(frames)) / 10, np.stack([one.resize(size, Image.Resampling.LANCZOS) for one in frames])
    scale = f"scale={size[0]}:{size[1]}:flags=lanczos+accurate_rnd+full_chroma_int"
    tones = f"format=yuv444p10le,{FILES[name][2]}" if FILES[name][2] else ""
    comb = "bwdif=send_frame," if "interlaced" in name else ""
    output = ["-vf", f"{comb}{scale},{tones}format=rgb24", "-vsync", "passthrough", "-enc_time_base", "-1"]
    data = ffmpeg("-t", ticks / FPS + 0.2, "-i", corpus(name), "-an", *output, "-c:v", "rawvideo", "-f", "nut", "-")
    with av.open(io.BytesIO(data)) as container:
        frames = list(container.decode(video=0))
    return np.array([one.time - frames[0].time for one in frames]), np.stack([one.to_ndarray() for one in frames])


def agreement(name, frames, size, through=np.asarray):
    """The worst, in decibels, between a frame and the one that was nearest in time (or a held one that was on)."""
    times, pictures = shown(name, size, len(frames))
    found = []
    for tick, frame in enumerate(frames):
        away = np.where(times - tick / FPS > 0.5 / FPS, np.inf, np.abs(times - tick / FPS))
        found.append(max(psnr(frame, through(picture)) for picture in pictures[away <= away.min() + 0.0021]))
    return min(found)


def test_no_file_is_left_out():
    names = {path.name for path in corpus("").iterdir() if not path.name.startswith(("LICENSE", "SOURCE"))}
    assert names == {*FILES, "audio-only.mp4"}
    with pytest.raises(BadInputError, match="no video stream"):
        video.probe(corpus("audio-only.mp4"))


@pytest.mark.parametrize("name", [name for name in FILES if name.startswith(("made", "60fps", "uneven", "odd"))])
def test_fast_motion_is_timed_as_ffmpeg_times_it_to_the_end(name):
    size = Size(80, 64)
    assert agreement(name, played(corpus(name), FPS, size), size) > 40


def test_each_file_comes_back_from_a_cache(tmp_path):
    """ffmpeg's frames take the same round trip, so what is left between the two is the pipeline's doing."""
    vae = BuiltinVae()

    def round_trip(picture):
        latent = torch.from_numpy(latent_of(picture[top : top + height, left : left + width]))
        return (vae.decode(latent[None]).sample[0].permute(1, 2, 0).numpy().clip(-1, 1) + 1) * 127.5

    summary = lc.encode(corpus(""), tmp_path, model="builtin", frames=[2, 5, 9], buckets="128x96,96x160")
    assert [(skip.path, skip.reason) for skip in summary.skipped] == [
        ("audio-only.mp4", "the file has no video stream")
    ]
    cache = lc.open(tmp_path)
    described = {one.path: one for one in (sample.described() for sample in cache.samples())}
    assert described.keys() == FILES.keys()
    for batch in lc.LatentStream(cache, 1):
        [name], [frames] = batch["paths"], lc.decode(cache, batch["latents"])
        size, count, _ = FILES[name]
        sample = described[name]
        (left, top), (width, height) = sample.crops[0].corner, sample.bucket
        assert (sample.original, len(frames)) == (size, max(length for length in (2, 5, 9) if length <= count))
        assert agreement(name, frames, sample.resized, round_trip) > 40, name


@pytest.mark.parametrize("name", FILES)
def test_each_file_has_its_length_and_is_truncated_when_cut(name):
    data = corpus(name).read_bytes()
    assert video.frame_count(video.probe(data).duration, FPS) == FILES[name][1]
    for share in 0.5, 0.9:
        with pytest.raises(BadInputError, match="truncated"):
            video.probe(data[: int(len(data) * share)])
