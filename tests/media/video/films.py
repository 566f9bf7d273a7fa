"""Videos of known content, and the ffmpeg program as an oracle."""

import io
import shutil
import subprocess
from fractions import Fraction

import av
import numpy as np

from latentcache.media import video
from latentcache.sizes import Size
from tests.clips import SAME_BYTES
from tests.support import unavailable

SIZE = Size(96, 64)
_BITS = 12


def numbered(number, size=SIZE):
    """A picture whose bars spell its number, in a way that survives any codec."""
    bits = number >> (np.arange(size[0]) * _BITS // size[0]) & 1
    return np.broadcast_to((32 + 192 * bits).astype(np.uint8)[None, :, None], (size[1], size[0], 3)).copy()


def numbers(frames):
    frames = np.asarray(frames)
    middles = ((np.arange(_BITS) + 0.5) * frames.shape[2] / _BITS).astype(int)
    return ((frames[:, frames.shape[1] // 2, middles, 1] > 128) @ (1 << np.arange(_BITS))).tolist()


def film(pictures, rate=30, kind="mp4", codec="libx264", *, times=None, options=None, muxing=None, setup=None):
    """A file's bytes. `pictures` may be a count of numbered ones, and `times` are in milliseconds."""
    pictures = [numbered(number) for number in range(pictures)] if isinstance(pictures, int) else pictures
    frames = [av.VideoFrame.from_ndarray(one, "rgb24") if isinstance(one, np.ndarray) else one for one in pictures]
    quiet = {"x265-params": "log-level=none:pools=none"} if codec == "libx265" else {}
    file = io.BytesIO()
    with av.open(file, "w", format=kind, options=muxing, container_options=SAME_BYTES) as container:
        stream = container.add_stream(codec, rate=rate, options={"threads": "1"} | quiet | (options or {}))
        stream.width, stream.height = frames[0].width, frames[0].height
        stream.pix_fmt = "yuv420p" if frames[0].format.name == "rgb24" else frames[0].format.name
        stream.codec_context.time_base = unit = Fraction(1, 1000) if times else 1 / Fraction(rate)
        if setup:
            setup(stream)
        for number, frame in enumerate(frames):
            frame.pts, frame.time_base = times[number] if times else number, unit
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def played(file, fps, size=None, **options):
    """All of a video's frames at this rate, as (T, H, W, 3)."""
    info = video.probe(file, fps=fps)
    clip = video.Clip(0, video.frame_count(info.duration, fps), size or info.size)
    [(_, [frames])] = video.read_clips(file, [clip], fps, **options)
    return frames.numpy()


def ffmpeg(*arguments, program="ffmpeg"):
    """What the program writes to its output."""
    if not shutil.which(program):
        unavailable(program)
    return subprocess.run([program, "-v", "error", *map(str, arguments)], check=True, stdout=subprocess.PIPE).stdout
