"""How the cache and the stream beside this file were made, from a copy of ../format1-full's inputs. Never run again."""

import json
import os
import shutil
from itertools import islice
from pathlib import Path

import pyarrow as pa

import latentcache as lc

HERE = Path(__file__).parent
INPUTS = HERE.parent / "format1-full"
SOURCES = ["photos", "drawings"]
COLOUR = lc.Feature(lambda pixels: pixels.mean((2, 3)), 1)
STREAM = {
    "seed": 4,
    "endless": True,
    "where": "rank > 0",
    "captions": {"caption": 0.4, "recaption": 0.6},
    "features": ["colour"],
    "metadata": ["rank"],
}
STEPS_BEFORE, STEPS_AFTER = 2, 12


def summarise(batches):
    return [
        {name: batch[name] for name in ("keys", "ids", "sources", "captions", "metadata")}
        | {"flipped": batch["flipped"].tolist()}
        | {"sums": [float(t.sum()) for t in (batch["latents"], batch["prompt_embeds"], batch["features"]["colour"])]}
        for batch in batches
    ]


def record(scratch):
    from latentcache.cache.maintenance.gc import collect, find_garbage
    from latentcache.cache.sealed import seal

    os.chdir(shutil.copytree(INPUTS, scratch, ignore=shutil.ignore_patterns("cache")))
    stored = {"masks": "masks", "flip": True, "logvar": True, "validation": 0.3, "features": {"colour": COLOUR}}
    lc.encode(
        SOURCES, "cache", "sd15", vae="model", text_encoder="model", resolution=32, step=8, max_buckets=2, **stored
    )
    keys = lc.open("cache").table(["key", "path"]).sort_by("path")["key"]
    recaptions = [[f"view {number}", "a second look"] if number % 3 else None for number in range(len(keys))]
    lc.add_table("cache", pa.table({"key": keys, "rank": range(len(keys)), "recaption": recaptions}))
    lc.add_text("cache", "text", of="recaption")
    collect(storage := lc.open("cache").storage, find_garbage(storage, grace_days=0))
    shutil.rmtree("cache/memo")
    [file] = Path("cache/snapshots").iterdir()
    header = json.loads(file.read_text().replace(f"{scratch}/", ""))
    del header["checksum"]
    file.write_bytes(seal(header))

    stream = lc.LatentStream(shutil.copytree("cache", HERE / "cache"), **STREAM)
    list(islice(stream, STEPS_BEFORE))
    saved = {"state": stream.state_dict(), "following": summarise(islice(stream, STEPS_AFTER))}
    (HERE / "stream.json").write_text(json.dumps(saved) + "\n")
