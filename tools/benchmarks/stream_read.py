"""Samples a second from a warm disk: LatentStream, checksums on, beside webdataset, .npz files, Mosaic and litData.

Every reader shuffles, and delivers the same batches: normalised latents, captions and six size numbers. The peers
check nothing, store their latents as bare bytes where they can, and run both in this process and in DataLoader workers.

    pip install --target /tmp/peers --no-deps mosaicml-streaming catalogue zstd python-snappy cramjam brotli \\
        litdata boto3 s3transfer tifffile
    PYTHONPATH=/tmp/peers python tools/benchmarks/stream_read.py
"""

import argparse
import os
import random
import sys
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from types import ModuleType

import numpy as np
import torch
import webdataset
from torch.utils.data import DataLoader

import latentcache as lc

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.synthetic import NORMALISATION, Part, write_cache

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
for unused in ("multimodal", "text", "vision"):  # Mosaic's example datasets, which need torchvision
    sys.modules[f"streaming.{unused}"] = ModuleType(unused)
import litdata  # noqa: E402
import streaming  # noqa: E402

CASES = {"16x104x152": ((16, 104, 152), 1024, 8), "4x32x32": ((4, 32, 32), 32_768, 64)}  # shape, samples, batch
CAPTION = "photograph {} of a lighthouse on a rocky shore at dusk, long exposure, calm sea, warm light".format
SHARD_BYTES = 64 << 20


def write_all(folder, shape, count):
    channels, height, width = shape
    per_shard = SHARD_BYTES // (2 * channels * height * width)
    parts = [Part(count, (8 * width, 8 * height))]
    cache = write_cache(folder / "ours", parts, channels=channels, shard_samples=per_shard, caption=CAPTION)
    (folder / "npz").mkdir()
    (folder / "wds").mkdir()
    columns = {"latent": "bytes", "caption": "str", "sizes": "bytes"}
    lit = litdata.streaming.Cache(str(folder / "lit"), chunk_bytes=SHARD_BYTES)
    with (
        streaming.MDSWriter(out=str(folder / "mds"), columns=columns, size_limit=SHARD_BYTES) as mds,
        webdataset.ShardWriter(str(folder / "wds/%03d.tar"), maxcount=per_shard, verbose=0) as wds,
    ):
        for number, sample in enumerate(cache.samples()):
            latent, sizes = sample.arrays()["latent"], np.arange(6, dtype=np.float32)
            row = {"latent": latent.tobytes(), "caption": sample.caption.decode(), "sizes": sizes.tobytes()}
            mds.write(row)
            lit[number] = row
            wds.write({"__key__": str(number), **row, "caption": sample.caption})
            np.savez(folder / f"npz/{number}.npz", latent=latent, caption=row["caption"], sizes=sizes)
    lit.done()
    lit.merge()
    os.sync()


class NpzFiles:
    def __init__(self, folder):
        self.files = list(folder.iterdir())
        random.Random(0).shuffle(self.files)

    def __len__(self):
        return len(self.files)

    def __getitem__(self, position):
        with np.load(self.files[position]) as file:
            return {"latent": file["latent"].data, "caption": str(file["caption"]), "sizes": file["sizes"].data}


def collate(shape, rows):
    """One copy for each column, which is far quicker than torch's default."""
    latents, sizes = (bytearray().join([row[name] for row in rows]) for name in ("latent", "sizes"))
    return {
        "latents": torch.frombuffer(latents, dtype=torch.float16).view(-1, *shape),
        "captions": [row["caption"] for row in rows],
        "time_ids": torch.frombuffer(sizes, dtype=torch.float32).view(-1, 6),
    }


def in_process(dataset, shape, batch_size):
    rows = (row for row in dataset)  # islice would restart litData, which is its own iterator
    while batch := list(islice(rows, batch_size)):
        yield collate(shape, batch)


def finished(batches, dtype):
    for batch in batches():
        batch["latents"] = batch["latents"].to(dtype).sub_(NORMALISATION.shift[0]).mul_(NORMALISATION.scale[0])
        yield batch


def readers(folder, shape, batch_size, dtype, workers):
    tars = sorted(map(str, (folder / "wds").iterdir()))
    mosaic = partial(streaming.StreamingDataset, local=str(folder / "mds"), batch_size=batch_size, shuffle=True)
    datasets = {
        "webdataset": lambda: webdataset.WebDataset(tars, shardshuffle=100).shuffle(100),
        ".npz": lambda: NpzFiles(folder / "npz"),
        "Mosaic": lambda: mosaic(shuffle_algo="py1s", num_canonical_nodes=1, predownload=16 * batch_size),
        "litData": lambda: litdata.StreamingDataset(str(folder / "lit"), shuffle=True),
    }
    found = {"latentcache": lc.LatentStream(folder / "ours", batch_size, dtype=dtype).__iter__}
    for name, make in datasets.items():
        dataset = make()
        loader = DataLoader(
            dataset, batch_size, num_workers=workers, collate_fn=partial(collate, shape), persistent_workers=True
        )
        found[f"{name}, {workers} workers"] = partial(finished, loader.__iter__, dtype)
        one_pass(found[f"{name}, {workers} workers"])  # forks the workers before this process reads the dataset
        found[name] = partial(finished, partial(in_process, dataset, shape, batch_size), dtype)
    return found


def one_pass(reader):
    started = time.perf_counter()
    count = sum(len(batch["latents"]) for batch in reader())
    return count, time.perf_counter() - started


def measure(found, count, rounds):
    rates = {name: [] for name in found}
    for round_ in range(rounds + 1):
        for name, reader in found.items():
            best_peer = max((max(each, default=0) for peer, each in rates.items() if peer != "latentcache"))
            if round_ > 1 and max(rates[name]) < best_peer / 2:  # out of the race
                continue
            seen, seconds = one_pass(reader)
            assert seen == count, f"{name} gave {seen} of {count} samples"
            rates[name].append(count / seconds)
    return {name: median(each[1:]) for name, each in rates.items()}  # the first pass warms up


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", choices=CASES, action="append")
    parser.add_argument("--dtype", choices=["float32", "float16"], default="float32")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(1)  # as under torchrun
    for case in options.case or CASES:
        shape, count, batch_size = CASES[case]
        with tempfile.TemporaryDirectory() as name:
            write_all(Path(name), shape, count)
            found = readers(Path(name), shape, batch_size, getattr(torch, options.dtype), options.workers)
            rates = measure(found, count, options.rounds)
            del found
        print(f"\n{case}: {count:,} samples in batches of {batch_size}, delivered as {options.dtype}")
        for reader, rate in sorted(rates.items(), key=lambda item: -item[1]):
            print(f"  {reader:24}{rate:10,.0f} samples/s")
        ours = rates.pop("latentcache")
        print(f"  {ours / max(rates.values()):.2f}× the fastest peer (target: 2×)")


if __name__ == "__main__":
    main()
