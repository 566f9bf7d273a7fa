"""How `merged` was made, by the release that wrote format 2. Never run again."""

import json
import os
import shutil
from pathlib import Path

import pyarrow as pa
from PIL import Image

import latentcache as lc

HERE = Path(__file__).parent


def write_source(folder, stars):
    """Write a BMP, whose bytes no library version changes, and a sidecar for each of these names."""
    folder.mkdir(exist_ok=True)
    for name, value in stars.items():
        Image.new("RGB", (16, 16), name).save(folder / f"{name}.bmp")
        (folder / f"{name}.json").write_text(json.dumps({"stars": value}))
    return folder


def record(scratch):
    from latentcache.cache.sealed import seal

    os.chdir(scratch)
    for name, stars in (("rated", {"red": 1, "blue": 2}), ("other", {"green": 3})):
        lc.encode(write_source(Path(name), stars), f"{name}-cache", "builtin", resolution=16, step=16, min_side=16)
    lc.add_table("rated-cache", pa.table({"path": ["red.bmp", "blue.bmp"], "stars": [9, 2]}))
    lc.merge(["rated-cache", "other-cache"], "merged")
    [file] = Path("merged/snapshots").iterdir()
    header = json.loads(file.read_text().replace(f"{scratch}/", ""))
    del header["checksum"]
    file.write_bytes(seal(header))
    shutil.copytree("merged", HERE / "merged")
