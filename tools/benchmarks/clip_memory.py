"""The peak memory of `encode --frames 81 --clips chunk` on a video of ten minutes, against one of a minute.

Target: at most 1.2 times as much. The clips are 832×480, and the model is builtin, so that the pipeline is what counts.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import av
import numpy as np
from decode_resize import made_picture

WIDTH, HEIGHT, FPS, LOOP_FRAMES = 854, 480, 16, 80
# ru_maxrss would start at the parent's peak.
ENCODE = """
import json, re, sys, latentcache as lc
summary = lc.encode(*sys.argv[1:], "builtin", resolution=640, frames=81, clips="chunk", executor="inline")
print(json.dumps([summary.buckets, 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])]))
"""
TARGET = 1.2


def write_video(path: Path, minutes: int) -> None:
    """A pan of five seconds, whose packets are repeated."""
    scene = np.asarray(made_picture(np.random.default_rng(0)))
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FPS, {"preset": "veryfast", "bf": "0"}, width=WIDTH, height=HEIGHT)
        views = (np.ascontiguousarray(scene[n : n + HEIGHT, 3 * n : 3 * n + WIDTH]) for n in range(LOOP_FRAMES))
        frames = [av.VideoFrame.from_ndarray(view, "rgb24") for view in views]
        loop = [packet for frame in [*frames, None] for packet in stream.encode(frame)]
        for number in range(minutes * 60 * FPS):
            model = loop[number % LOOP_FRAMES]
            packet = av.Packet(bytes(model))
            packet.stream, packet.time_base, packet.is_keyframe = stream, model.time_base, model.is_keyframe
            packet.pts = packet.dts = number
            container.mux(packet)


def peak(minutes: int) -> int:
    """In bytes, of a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "source")).mkdir()
        write_video(source / "video.mp4", minutes)
        command = [sys.executable, "-c", ENCODE, source, Path(folder, "cache")]
        buckets, size = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    print(f"{minutes:>2} min: {buckets}, {size / 1e6:,.0f} MB", flush=True)
    return size


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    short, long = peak(1), peak(10)
    print(f"{long / short:.2f}× (target: at most {TARGET}×)")


if __name__ == "__main__":
    main()
