"""Feeds damaged files to the readers, in a process with capped memory and time.

Run it longer with `python -m tests.sources.fuzzing CASES SEED`. Any outcome but items or one clear line is printed.
"""

import json
import logging
import random
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

from PIL import Image, ImageCms

from latentcache.errors import BadInputError, LatentCacheError
from latentcache.media.images import decode, probe
from latentcache.sources import open_sources
from tests.sources import datasets
from tests.sources.datasets import PNG, ROWS, as_bytes, encoded, img2dataset, tar, write
from tests.support import picture

MEMORY_BYTES = 2 << 30
CPU_SECONDS_FOR_A_CASE = 5
SPLINTERS = [
    *(
        b"\0",
        b"\xff" * 8,
        b"\xff\xfe",
        b"\xef\xbb\xbf",
        b'"',
        b",",
        b"\n",
        b"\r",
        b"../",
        b"\\",
        b"/",
        b"-1",
        b"9" * 30,
    ),
    *(b"null", b"true", b"NaN", b"1e999", b"[]", b"{}", b"[" * 3000, b"\\ud800", b"\\u0000", b"7" * 11, b"x" * 5000),
]
VALUES = [
    None,
    True,
    -1,
    1.5,
    "",
    " ",
    ".",
    "..",
    "/",
    "\ud800",
    "\0",
    "x" * 5000,
    "0.png",
    "images",
    [],
    [None],
    [[]],
    {},
]


def mutate(data, rng):
    data = bytearray(as_bytes(data))
    for _ in range(rng.choice([1, 1, 2, 5])):
        # Most formats keep their structure at one end or the other.
        near = min(len(data), int(rng.expovariate(1 / 150)))
        at, splinter = rng.choice([near, len(data) - near, rng.randint(0, len(data))]), rng.choice(SPLINTERS)
        match rng.randrange(6):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + rng.randrange(40)]
            case 2:
                data[at:at] = splinter
            case 3:
                data[at : at + len(splinter)] = splinter
            case _:
                data[at : at + 1] = rng.randbytes(1)
    return bytes(data)


def tar_with_sound_checksums(rng):
    """A checksum would stop nearly every change before the parser saw it."""
    files = img2dataset(ROWS[:1]) | {"é" * 80 + ".png": PNG}
    data = bytearray(tar(files, format=rng.choice([1, 2])))
    at = rng.choice([at for at in range(0, len(data), 512) if data[at + 257 : at + 262] == b"ustar"])
    header = bytearray(mutate(data[at : at + 512], rng)[:512].ljust(512, b"\0"))
    header[156] = rng.choice([header[156], *b"0125xgLKS"])
    header[148:156] = b" " * 8
    header[148:156] = b"%06o\0 " % sum(header)
    data[at : at + 512] = header
    return bytes(data)


def odd_rows(rng):
    keys = ["file_name", "image_path", "file_names", "text", "caption", "tags", "", "\ud800", "0.png"]
    rows = [{rng.choice(keys): rng.choice([*VALUES, "0.png"]) for _ in range(3)} for _ in range(3)]
    if rng.random() < 0.5:
        return {"metadata.jsonl": "\n".join(map(json.dumps, rows))}
    return {rng.choice(["metadata.json", "0.json"]): json.dumps(rng.choice([rows, rows[0], {"0.png": rows[0]}]))}


def image_files():
    import pillow_heif
    import pillow_jxl  # noqa: F401

    pillow_heif.register_heif_opener()
    image, exif = picture(40, 24), Image.Exif()
    exif[0x0112] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    files = [
        encoded(image, kind, exif=exif.tobytes()) for kind in ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "HEIF", "JXL")
    ]
    files += [encoded(image, kind) for kind in ("BMP", "GIF", "PPM", "JXL")]
    return [*files, encoded(image, "JPEG", icc_profile=profile), encoded(image.convert("P"), transparency=0)]


def read_dataset(folder, files, path):
    location = write(folder, files) / path
    items = datasets.read(location)
    assert all("\n" not in item.problem for item in items.values() if item.problem)
    list(open_sources([location])[0].units())
    return "skipped" if any(item.problem for item in items.values()) else "read"


def read_image(data):
    try:
        size = probe(data, max_pixels=10**6)
        assert decode(data, at_least=(4, 4), max_pixels=10**6).size == size
    except BadInputError:
        return "skipped"
    return "read"


def run_case(rng, folder, layouts, images):
    kind = rng.choice(["image", "tar", "rows", *["layout"] * 4])
    if kind == "image":
        return read_image(mutate(rng.choice(images), rng))
    if kind == "tar":
        return read_dataset(folder, {"a.tar": tar_with_sound_checksums(rng)}, "")
    if kind == "rows":
        return read_dataset(folder, {"0.png": PNG, "images/0.png": PNG} | odd_rows(rng), "")
    files, path = rng.choice(layouts)
    name = path if path in files else rng.choice([name for name in files if not name.endswith((".png", ".jpg"))])
    return read_dataset(folder, files | {name: mutate(files[name], rng)}, path)


def main(cases, seed):
    warnings.simplefilter("ignore")
    logging.disable()
    layouts, images, tally = list(datasets.layouts().values()), image_files(), Counter()
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    for case in range(cases):
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_FOR_A_CASE)  # its signal ends the process
        with tempfile.TemporaryDirectory() as folder:
            try:
                tally[run_case(random.Random(f"{seed} {case}"), Path(folder), layouts, images)] += 1
            except Exception as error:
                clear = isinstance(error, LatentCacheError) and folder in str(error) and "\n" not in str(error)
                tally["refused" if clear else "crashed"] += 1
                if not clear:
                    print(f"Case {case}:", traceback.format_exc(-2), file=sys.stderr)
    print(json.dumps(tally))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
