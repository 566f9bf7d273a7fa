"""The keys and ids that fixed files get. If one changes, every user's next update encodes those tensors again.

`ids/ids.json` holds what release 0.1 gave, except for `revised`, which it misread. Never record it again.
"""

import json
import shutil
from pathlib import Path

import pytest

import latentcache as lc
from latentcache.cache.reader import read_samples
from tests.caches import encode

HERE = Path(__file__).parent / "ids"
FROZEN = HERE.parent.parent / "cache/format1-full"
COLOUR = {"colour": lc.Feature(lambda pixels: pixels.mean((2, 3)), 1)}
CASES = {
    "stills": (["photos"], {}),
    "two sources at two resolutions": (["photos", "drawings"], {"resolution": [32, 64]}),
    "crops and flips": (["drawings"], {"crops": 3, "flip": True, "buckets": ["64x16"], "max_crop": 0.95}),
    "masks and pairs": (["photos", "drawings"], {"masks": "masks", "pairs": "pairs", "logvar": True}),
    "alpha": (["drawings"], {"masks": "alpha", "background": (0, 0, 0), "dtype": "float32"}),
    "features": (["drawings"], {"features": COLOUR, "flip": True}),
    "text": (["drawings"], {"model": "sd15", "vae": "model", "text_encoder": "model"}),
    "clips": (["videos"], {"frames": (1, 5), "clips": "chunk", "flip": True, "features": COLOUR}),
    "conditions": (["videos"], {"frames": (1, 5), "fps": 8, "image_condition": True}),
    "revised": (["linear"], {"features": COLOUR}),
}


def lay_out(folder):
    shutil.copytree(FROZEN, folder, ignore=shutil.ignore_patterns("cache"))
    for name, files in {
        "videos": [HERE / "clip.mkv", FROZEN / "drawings/4.png"],
        "linear": [HERE / "linear.png"],
    }.items():
        (folder / name).mkdir()
        for file in files:
            shutil.copy(file, folder / name)
    return folder


def ids_of(case):
    """By key: the sample's id, its tensors' ids, and those of its slots in each column."""
    sources, options = CASES[case]
    encode(sources, "cache", **{"resolution": 32, **options})
    cache = lc.open("cache")
    ids = {sample.key.hex(): {"id": sample.id.hex(), "tensors": sample.tensor_ids.hex()} for sample in cache.samples()}
    for column in cache.snapshot.columns:
        for position in range(len(cache.shards)):
            for sample in read_samples(cache.storage, cache.column_shard(position, column)):
                ids[sample.key.hex()][column.name] = sample.tensor_ids.hex()
    return ids


@pytest.mark.parametrize("case", CASES)
def test_the_same_files_get_the_same_keys_and_ids(tmp_path, monkeypatch, case):
    monkeypatch.chdir(lay_out(tmp_path / "inputs"))
    assert ids_of(case) == json.loads((HERE / "ids.json").read_text())[case]
