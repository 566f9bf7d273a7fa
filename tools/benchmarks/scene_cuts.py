"""Finding the scene cuts of one video, against PySceneDetect's own command, in CPU time and in wall time.

Target: under half its time. Both sides are whole programs, with their start. The FILEs are joined into one H.264 video,
so the cuts between them are known. It needs `ffmpeg`, and `scenedetect` with OpenCV.
"""

import argparse
import csv
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np

RATE, TARGET = 30, 0.5
TAGS = "setparams=range=tv:color_primaries=bt709:color_trc=bt709:colorspace=bt709"  # HDR would slow OpenCV down
OURS = """
import json, pathlib, sys
from latentcache.media import video
file = pathlib.Path(sys.argv[1])
print(json.dumps([time for _, time in video.find_cuts(file, [(0, video.probe(file).duration)])]))
"""


def joined(files: list[Path], size: str, times: int, folder: Path) -> tuple[Path, set[int]]:
    """Return the video, and the frames at which one file follows another."""
    parts, counts = [folder / f"{number}.mp4" for number in range(len(files))], []
    for file, part in zip(files, parts, strict=True):
        filters = f"fps={RATE},scale={size.replace('x', ':')},setsar=1,format=yuv420p,{TAGS}"
        ffmpeg("-i", file, "-an", "-vf", filters, "-c:v", "libx264", "-preset", "veryfast", part)
        with av.open(part) as container:
            counts.append(container.streams.video[0].frames)
    (folder / "list.txt").write_text("".join(f"file '{part.name}'\n" for part in parts * times))
    ffmpeg("-f", "concat", "-i", folder / "list.txt", "-c", "copy", folder / "joined.mp4")
    return folder / "joined.mp4", set(np.cumsum(counts * times)[:-1].tolist())


def ffmpeg(*arguments: object) -> None:
    subprocess.run(["ffmpeg", "-v", "error", *map(str, arguments)], check=True)


def timed(*command: object) -> tuple[str, tuple[float, float]]:
    """Run Python, and return what it prints with its CPU time and its wall time."""
    before, started = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    printed = subprocess.run([sys.executable, *map(str, command)], check=True, capture_output=True, text=True).stdout
    return printed, (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--size", default="1280x720")
    parser.add_argument("--times", type=int, default=2, help="how often the files are played")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        file, joins = joined(arguments.files, arguments.size, arguments.times, Path(scratch))
        peer = "-m", "scenedetect", "-q", "-i", file, "-o", scratch, "detect-content", "list-scenes", "-s", "-f", "s"
        rounds = [(timed("-c", OURS, file), timed(*peer)) for _ in range(arguments.rounds)]
        with Path(scratch, "s.csv").open() as listed:
            theirs = {int(row["Start Frame"]) - 1 for row in csv.DictReader(listed)} - {0}
    ours = {round(seconds * RATE) for seconds in json.loads(rounds[0][0][0])}
    seconds = np.median([[side[1] for side in sides] for sides in rounds], axis=0)
    for name, found, (cpu, wall) in zip(("latentcache", "PySceneDetect"), (ours, theirs), seconds, strict=True):
        counts = f"{len(found & joins)} of {len(joins)} joins and {len(found - joins)} other cuts"
        print(f"{name:<15}{cpu:.2f} s of CPU, {wall:.2f} s in all; {counts}")
    cpu, wall = seconds[0] / seconds[1]
    print(f"{cpu:.2f} of its CPU time and {wall:.2f} of its wall time (target: under {TARGET})")


if __name__ == "__main__":
    main()
