"""Decoding and resizing 12-megapixel JPEGs on one core, in CPU time.

Targets: 4 times Pillow's open and Lanczos, and 2.5 times OpenCV's area resize (pip install opencv-python-headless).
The photographs in FOLDER are enlarged or reduced to 4032×3024 and saved as a camera would. Without one, they are made.

With --against PYTHON, FOLDER's photographs are instead taken as they are to their buckets at 1024, here and in that
interpreter, which has another torch. Target: 0.95 times the speed here.
"""

import argparse
import io
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from latentcache.buckets import Buckets
from latentcache.media.images import decode, probe, resize

CAMERA = (4032, 3024)
TARGET = (1195, 896)  # covers the 1152×896 bucket
TARGETS = {"Pillow": 4.0, "OpenCV": 2.5}


def photographs(folder: Path | None, count: int) -> list[Image.Image]:
    """The folder's largest photographs, or noise with the falling spectrum of one."""
    if folder is None:
        return [made_picture(np.random.default_rng(seed)) for seed in range(count)]
    images = [Image.open(path) for path in sorted(folder.glob("*.jpg"))]
    images.sort(key=lambda image: -image.width * image.height)
    return [image.convert("RGB").resize(CAMERA, Image.Resampling.LANCZOS) for image in images[:count]]


def made_picture(rng: np.random.Generator) -> Image.Image:
    planes = torch.zeros(1, 3, 3, 4)
    for octave in range(10):
        size = (CAMERA[1] >> (9 - octave), CAMERA[0] >> (9 - octave))
        planes = torch.nn.functional.interpolate(planes, size, mode="bilinear")
        planes += torch.from_numpy(rng.normal(0, 30 * 0.75**octave, (3 if octave < 4 else 1, *size)).astype("f"))
    return Image.fromarray((planes[0] + 128).clamp(0, 255).byte().permute(1, 2, 0).numpy())


def saved(image: Image.Image, progressive: bool) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=92, progressive=progressive)
    return buffer.getvalue()


def methods() -> dict[str, Callable[[bytes], object]]:
    def entropy_decoding(data: bytes) -> None:
        """At an eighth of the size, hardly anything is left but the Huffman decoding that every method needs."""
        image = Image.open(io.BytesIO(data))
        image.draft("L", (1, 1))
        image.load()

    found: dict[str, Callable[[bytes], object]] = {
        "latentcache": lambda data: resize(decode(data, at_least=TARGET), TARGET),
        "Pillow": lambda data: Image.open(io.BytesIO(data)).resize(TARGET, Image.Resampling.LANCZOS),
        "entropy decoding alone": entropy_decoding,
    }
    try:
        import cv2
    except ImportError:
        print("OpenCV is not installed, so it is left out.", file=sys.stderr)
        return found
    cv2.setNumThreads(1)

    def opencv(data: bytes) -> np.ndarray:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
        return cv2.resize(pixels, TARGET, interpolation=cv2.INTER_AREA)

    return found | {"OpenCV": opencv}


def measure(files: list[bytes], rounds: int) -> None:
    timed = methods()
    seconds = {name: np.zeros(rounds) for name in timed}
    for number in range(rounds):
        for data in files:
            for name, method in timed.items():
                started = time.process_time()
                method(data)
                seconds[name][number] += (time.process_time() - started) / len(files)
    for name, times in seconds.items():
        ratio = np.median(times / seconds["latentcache"])
        remark = f"  {ratio:.2f}× (target {TARGETS[name]}×)" if name in TARGETS else ""
        print(f"  {name:24}{1000 * np.median(times):6.1f} ms{remark}")
    errors = [np.mean((np.asarray(timed["latentcache"](f), "f") - np.asarray(timed["Pillow"](f))) ** 2) for f in files]
    print(f"  worst agreement with Pillow: {10 * np.log10(255**2 / max(errors)):.1f} dB (at least 45)")


def serve(folder: Path) -> None:
    """For each line of input, which names a photograph, print the processor time that it takes."""
    buckets = Buckets.generate(1024)
    print(f"torch {torch.__version__} and Pillow {Image.__version__}", flush=True)
    for name in sys.stdin:
        data = (folder / name.strip()).read_bytes()
        size = placement.resized if (placement := buckets.place(*probe(data))) else (64, 64)
        started = time.process_time()
        resize(decode(data, at_least=size), size)
        print(time.process_time() - started, flush=True)


def compare(folder: Path, python: str, rounds: int) -> None:
    """The two take turns at each photograph, so that a change in the machine's speed meets both."""
    names = [path.name for path in sorted(folder.iterdir()) if path.suffix.lower() in (".jpg", ".jpeg", ".png")]
    paths = [str(Path(__file__).resolve().parents[2]), *filter(None, [os.environ.get("OTHER_PYTHONPATH")])]
    with ExitStack() as stack:
        servers, pipe = [], subprocess.PIPE
        for program, path in (sys.executable, paths[0]), (python, os.pathsep.join(paths)):
            command, environment = [program, __file__, folder, "--serve"], os.environ | {"PYTHONPATH": path}
            servers.append(
                stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, text=True))
            )
        titles, seconds = [server.stdout.readline().strip() for server in servers], np.zeros((rounds, 2))
        for number, name, side in product(range(rounds), names, (0, 1)):
            print(name, file=servers[side].stdin, flush=True)
            seconds[number, side] += float(servers[side].stdout.readline())
    for title, median in zip(titles, np.median(seconds, axis=0), strict=True):
        print(f"{title:<40}{len(names) / median:6.1f} photographs a second")
    print(f"The second is {statistics.median(seconds[:, 0] / seconds[:, 1]):.2f}× as fast as the first (target 0.95×)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, metavar="FOLDER")
    parser.add_argument("--count", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", metavar="PYTHON", help="OTHER_PYTHONPATH is added to its path")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.serve:
        return serve(arguments.folder)
    if arguments.against:
        return compare(
            arguments.folder or parser.error("--against needs a FOLDER"), arguments.against, arguments.rounds
        )
    images = photographs(arguments.folder, arguments.count)
    for progressive, title in (False, "Baseline, as cameras write"), (True, "Progressive"):
        files = [saved(image, progressive) for image in images]
        print(f"{title}: {len(files)} JPEGs of {np.mean([len(data) for data in files]) / 1e6:.1f} MB")
        measure(files, arguments.rounds)
    return None


if __name__ == "__main__":
    main()
