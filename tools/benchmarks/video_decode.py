"""From 1080p at 30 frames a second to a clip of 81×480×832 at 16, on one core, in CPU time.

Target: twice the speed of PyAV's conversion to RGB and then Pillow's Lanczos. That too converts only the frames kept.
Without a FILE, a pan over a made picture, with grain, is encoded as H.264 at 8 Mbit/s: with B-frames, as editors and
websites write it, and without, as many phones do.
"""

import argparse
import io
import math
import time
from pathlib import Path

import av
import numpy as np
import torch
from decode_resize import made_picture
from PIL import Image

from latentcache.media import video
from latentcache.media.images import Window
from latentcache.sizes import Size

FRAMES, FPS, RATE = 81, 16, 30
RESIZED, COLUMNS = Size(853, 480), slice(10, 842)
TARGET = 2.0


def made_video(b_frames: int) -> bytes:
    rng, file = np.random.default_rng(0), io.BytesIO()
    scene = np.asarray(made_picture(rng))
    grains = rng.integers(0, 4, (7, 1080, 1920, 1), dtype=np.uint8)
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", RATE, {"preset": "veryfast", "b": "8M", "bf": str(b_frames)})
        stream.width, stream.height, stream.codec_context.colorspace = 1920, 1080, 1
        for number in range(160):
            view = np.minimum(scene[3 * number :, 7 * number :][:1080, :1920], 252) + grains[number % 7]
            frame = av.VideoFrame.from_ndarray(view, "rgb24").reformat(format="yuv420p", dst_colorspace="ITU709")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def ours(data: bytes) -> np.ndarray:
    [(_, [frames])] = video.read_clips(data, [video.Clip(0, FRAMES, RESIZED, [Window(columns=COLUMNS)])], FPS)
    return frames.numpy()


def pillow(data: bytes) -> np.ndarray:
    kept, converter = [], av.video.reformatter.VideoReformatter()
    with av.open(io.BytesIO(data)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        for number, frame in enumerate(container.decode(video=0)):
            if number == math.ceil(len(kept) * RATE / FPS - 0.5):
                image = Image.fromarray(converter.reformat(frame, format="rgb24", threads=1).to_ndarray())
                kept.append(np.asarray(image.resize(RESIZED, Image.Resampling.LANCZOS))[:, COLUMNS])
            if len(kept) == FRAMES:
                break
    return np.stack(kept)


def measure(title: str, data: bytes, rounds: int) -> None:
    seconds, clips = np.zeros((rounds, 2)), {}
    for number in range(rounds):
        for side, method in enumerate((ours, pillow)):
            started = time.process_time()
            clips[side] = method(data)
            seconds[number, side] = time.process_time() - started
    error = np.mean([np.mean((a.astype("f") - b) ** 2) for a, b in zip(*clips.values(), strict=True)])
    own, theirs = np.median(seconds, axis=0)
    print(
        f"{title:<18}latentcache {own:.2f} s, PyAV and Pillow {theirs:.2f} s: "
        f"{np.median(seconds[:, 1] / seconds[:, 0]):.2f}× (target {TARGET}×); "
        f"they agree to {10 * np.log10(255**2 / error):.1f} dB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE", help="1080p at 30 fps, 5.1 s or longer")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.file:
        return measure(arguments.file.name, arguments.file.read_bytes(), arguments.rounds)
    for title, b_frames in ("With B-frames", 3), ("Without", 0):
        measure(title, made_video(b_frames), arguments.rounds)
    return None


if __name__ == "__main__":
    main()
