"""Tars of small captioned pictures, and a driver whose windows are a few of them."""

import io
import json
import tarfile
from functools import cache

from latentcache.pipeline import windows
from latentcache.storage import inputs
from tests.support import picture


@cache
def image(seed):
    picture(*[(64, 64), (128, 32)][seed % 2], seed).save(data := io.BytesIO(), "png")
    return data.getvalue()


def write_tar(path, seeds, caption="picture {}", metadata=None, more=None):
    """Members are numbered from 0 in every tar, as img2dataset's may be. `more` has further ones, by name."""
    members = {}
    for number, seed in enumerate(seeds):
        members |= {f"{number}.png": image(seed), f"{number}.txt": caption.format(seed).encode()}
        members |= {f"{number}.json": json.dumps(metadata(seed)).encode()} if metadata else {}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, data in (members | (more or {})).items():
            (member := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


def write_tars(folder, numbers, each=4, **options):
    for number in numbers:
        write_tar(folder / f"{number:02}.tar", range(each * number, each * (number + 1)), **options)
    return folder


def use_small_windows(monkeypatch):
    """Windows of 4 samples and then of 8. A file's fingerprint counts at once."""
    for name, value in {"SMALL_BYTES": 0, "SMALL_ROWS": 0, "FIRST_ROWS": 4, "MOST_ROWS": 8, "_PROBED_BYTES": 0}.items():
        monkeypatch.setattr(windows, name, value)
    monkeypatch.setattr(inputs, "SETTLE_NS", 0)
