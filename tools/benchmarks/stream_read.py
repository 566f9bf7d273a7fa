"""Samples a second from a warm disk: LatentStream, checksums on, against each of the reading targets.

16x104x152 and 4x32x32 race webdataset, .npz files, Mosaic and litData. Every reader shuffles, and delivers normalised
latents, captions and six size numbers. The peers check nothing, store their latents as bare bytes where they can, and
run both in this process and in DataLoader workers. `extras` adds packs, text and a feature to small latents. `new`
makes a stream and reads a small cache once, here and in the checkout that --release names.

    pip install --target /tmp/peers --no-deps mosaicml-streaming catalogue zstd python-snappy cramjam brotli \\
        litdata boto3 s3transfer tifffile
    PYTHONPATH=/tmp/peers python tools/benchmarks/stream_read.py
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from types import ModuleType
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import webdataset
from torch.utils.data import DataLoader
from xxhash import xxh3_64_intdigest

import latentcache as lc
from latentcache.arrays import aligned
from latentcache.cache.reader import read_rows

CHECKOUT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(CHECKOUT))
from tests import synthetic  # noqa: E402
from tests.synthetic import NORMALISATION, Part, write_cache  # noqa: E402

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
for unused in ("multimodal", "text", "vision"):  # Mosaic's example datasets, which need torchvision
    sys.modules[f"streaming.{unused}"] = ModuleType(unused)

RACES = {"16x104x152": ((16, 104, 152), 768, 8), "4x32x32": ((4, 32, 32), 24_576, 64)}  # shape, samples, batch
TARGETS = {"16x104x152": "90% of the bare loop", "4x32x32": "2× litData"}
CAPTION = "photograph {} of a lighthouse on a rocky shore at dusk, long exposure, calm sea, warm light".format
PEERS = ("webdataset", ".npz", "Mosaic", "litData")
SHARD_BYTES = 64 << 20
OURS, FLOOR = "latentcache", "(bare read and hash)"
CLIP_TEXT, FEATURE = (77, 768), (768,)

# Runs in a checkout of any release. For each line of input it prints the seconds that a new stream's epoch takes.
NEW_STREAM = """
import sys, time, torch, latentcache as lc
from pathlib import Path
from tests.synthetic import Part, write_cache
torch.set_num_threads(1)
folder, dtype = Path(sys.argv[1]), getattr(torch, sys.argv[2])
if not folder.exists():
    write_cache(folder, [Part(1500, (512, 512))], shard_samples=500)
for batch_size in sys.stdin:
    wall, cpu = time.perf_counter(), time.process_time()
    assert sum(len(batch["latents"]) for batch in lc.LatentStream(folder, int(batch_size), dtype=dtype)) == 1500
    print(time.perf_counter() - wall, time.process_time() - cpu, flush=True)
"""


class Speed(NamedTuple):
    rate: float  # samples a second
    cpu: float  # microseconds a sample, in all threads of this process

    def __str__(self):
        return f"{self.rate:10,.0f} samples/s{self.cpu:9.1f} µs of processor time here"


def middle(speeds):
    return Speed(*map(median, zip(*speeds, strict=True)))


def write_ours(folder, shape, count, **columns):
    if not folder.exists():
        channels, height, width = shape
        parts, per_shard = [Part(count, (8 * width, 8 * height))], SHARD_BYTES // (2 * channels * height * width)
        write_cache(folder, parts, channels=channels, shard_samples=per_shard, caption=CAPTION, **columns)
    return lc.open(folder)


def write_peer(peer, folder, cache):
    """The same samples in a peer's format."""
    sizes = np.arange(6, dtype=np.float32).tobytes()
    rows = (
        {"latent": sample.arrays()["latent"].tobytes(), "caption": sample.caption.decode(), "sizes": sizes}
        for sample in cache.samples()
    )
    folder.mkdir()
    if peer == "litData":
        from litdata.streaming import Cache

        lit = Cache(str(folder), chunk_bytes=SHARD_BYTES)
        for number, row in enumerate(rows):
            lit[number] = row
        lit.done()
        lit.merge()
    elif peer == "Mosaic":
        from streaming import MDSWriter

        columns = {"latent": "bytes", "caption": "str", "sizes": "bytes"}
        with MDSWriter(out=str(folder), columns=columns, size_limit=SHARD_BYTES) as writer:
            for row in rows:
                writer.write(row)
    elif peer == "webdataset":
        with webdataset.ShardWriter(str(folder / "%03d.tar"), maxcount=cache.shard(0).count, verbose=0) as writer:
            for number, row in enumerate(rows):
                writer.write({"__key__": str(number), **row, "caption": row["caption"].encode()})
    else:
        for number, row in enumerate(rows):
            arrays = {name: np.frombuffer(row[name], np.uint8) for name in ("latent", "sizes")}
            np.savez(folder / f"{number}.npz", caption=row["caption"], **arrays)
    os.sync()


def open_peer(peer, folder, batch_size):
    if peer == "litData":
        import litdata

        return litdata.StreamingDataset(str(folder), shuffle=True)
    if peer == "Mosaic":
        import streaming

        tuning = {"shuffle_algo": "py1s", "num_canonical_nodes": 1, "predownload": 16 * batch_size}
        return streaming.StreamingDataset(local=str(folder), batch_size=batch_size, shuffle=True, **tuning)
    if peer == "webdataset":
        return webdataset.WebDataset(sorted(map(str, folder.iterdir())), shardshuffle=100).shuffle(100)
    return NpzFiles(folder)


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


def floor(cache, shape, batch_size, dtype, column=None):
    """The least that one thread must do: read, hash, convert, normalise. No shuffle, index check, JSON or caption.

    With a column, it reads that instead of the latents. Its values must be float16 too.
    """
    scratch, length = aligned(1 << 20), 2 * int(np.prod(shape))
    for position in range(len(cache.shards)):
        shard = cache.column_shard(position, cache.snapshot.column(column)) if column else cache.shard(position)
        rows = read_rows(cache.storage, shard)
        size, count = int(rows["length"][0]), len(rows)
        assert (rows["length"] == size).all()
        start, per_read = 512 + int(rows["tensors_length"][0]) - length, min(max((512 << 10) // size, 1), batch_size)
        stored = np.ndarray((per_read, length // 2), np.float16, scratch, start, (size, 2))
        with open(cache.storage.url(shard.tar), "rb", buffering=0) as file:
            for first in range(0, count, batch_size):
                batch = torch.empty(min(batch_size, count - first), length // 2, dtype=dtype)
                for part in batch.split(per_read):
                    xxh3_64_intdigest(scratch.data[: file.readinto(scratch.data[: len(part) * size])])
                    part.copy_(torch.from_numpy(stored[: len(part)]))
                    if not column:
                        part.sub_(NORMALISATION.shift[0]).mul_(NORMALISATION.scale[0])
                yield {"latents": batch}


def floor_with(column, column_shape, cache, shape, batch_size, dtype):
    values = floor(cache, column_shape, batch_size, dtype, column)
    for batch, own in zip(floor(cache, shape, batch_size, dtype), values, strict=True):
        yield batch | {column: own["latents"]}


def next_epoch(stream):
    """A loop that was left early would otherwise carry on where it stopped."""
    stream.set_epoch(stream.epoch + 1)
    return iter(stream)


def timed(reader, seconds=None):
    """A whole epoch. With `seconds`, at most so long from the first batch on, so that starting workers is left out."""
    batches, count = reader(), 0
    if seconds:
        next(batches)
    started, cpu = time.perf_counter(), time.process_time()
    for batch in batches:
        count += len(batch["keys"] if "tokens" in batch else batch["latents"])
        if seconds and time.perf_counter() - started > seconds:
            break
    return count, Speed(count / (time.perf_counter() - started), 1e6 * (time.process_time() - cpu) / count)


def race(readers, count, rounds):
    """Each reader's median over whole epochs, interleaved."""
    speeds = {name: [] for name in readers}
    for _ in range(rounds):
        for name, reader in readers.items():
            seen, speed = timed(reader)
            assert seen == count, f"{name} gave {seen} of {count} samples"
            speeds[name].append(speed)
    return {name: middle(each) for name, each in speeds.items()}


def against_peers(case, folder, dtype, options):
    """Try every reader briefly, then race those that are near the best."""
    shape, count, batch_size = RACES[case]
    cache = write_ours(folder / "ours", shape, count)
    readers = {OURS: partial(next_epoch, lc.LatentStream(cache, batch_size, dtype=dtype))}
    readers[FLOOR] = partial(floor, cache, shape, batch_size, dtype)
    for peer in options.peer or PEERS:
        if not (folder / peer).exists():
            write_peer(peer, folder / peer, cache)
        dataset = open_peer(peer, folder / peer, batch_size)
        loader = DataLoader(dataset, batch_size, num_workers=options.workers, collate_fn=partial(collate, shape))
        readers[f"{peer}, {options.workers} workers"] = partial(finished, loader.__iter__, dtype)
        readers[peer] = partial(finished, partial(in_process, dataset, shape, batch_size), dtype)

    # Mosaic's threads keep polling after an unfinished pass.
    speeds = {name: timed(reader, 60 if name == "Mosaic" else 1.5)[1] for name, reader in readers.items()}
    peers = speeds.keys() - {OURS, FLOOR}
    least = max(speeds[name].rate for name in peers) / 2
    racing = {name: reader for name, reader in readers.items() if name not in peers or speeds[name].rate > least}
    speeds |= race(racing, count, options.rounds)

    print(f"\n{case}: {count:,} samples in batches of {batch_size}")
    for name, speed in sorted(speeds.items(), key=lambda item: -item[1].rate):
        print(f"  {name:24}{speed}")
    lead, share = speeds[OURS].rate / max(speeds[name].rate for name in peers), speeds[OURS].rate / speeds[FLOOR].rate
    print(f"  {lead:.2f}× the fastest peer, {share:.0%} of the bare loop (target: {TARGETS[case]})")


def with_extras(folder, dtype, options):
    """Small latents with more to deliver. Tiny values show the work for each sample, and real ones that for a byte."""
    shape, _, batch_size = RACES["4x32x32"]
    count, columns = 16_384, {"text": True, "features": ["feature"]}
    tiny = write_ours(folder / "tiny", shape, count, **columns)
    with (
        patch.object(synthetic, "embedding", lambda n: {"prompt_embeds": torch.full(CLIP_TEXT, n % 99).half()}),
        patch.object(synthetic, "feature", lambda n, _: np.full(FEATURE, n % 99, np.float16)),
    ):
        real = write_ours(folder / "real", shape, count, **columns)

    def stream(cache, batch_size=batch_size, text_embeddings=False, **extra):
        return lc.LatentStream(cache, batch_size, dtype=dtype, text_embeddings=text_embeddings, **extra).__iter__

    readers = {
        "plain": stream(tiny),
        "packs": stream(tiny, None, pack=True, token_budget=16_384),
        "text, 2 to 4 tokens of 6": stream(tiny, text_embeddings=True),
        "text, 77 tokens of 768": stream(real, text_embeddings=True),
        "feature of 3": stream(tiny, features="feature"),
        "feature of 768": stream(real, features="feature"),
    }
    floors = {
        "packs": partial(floor, tiny, shape, batch_size, dtype),
        "text, 77 tokens of 768": partial(floor_with, "text", CLIP_TEXT, real, shape, batch_size, dtype),
        "feature of 768": partial(floor_with, "feature", FEATURE, real, shape, batch_size, dtype),
    }
    speeds = race(readers | {(name, FLOOR): reader for name, reader in floors.items()}, count, options.rounds)
    print(f"\nextras: {count:,} of 4x32x32 in batches of {batch_size} (target: 0.6× plain, or 80% of the bare loop)")
    for name in readers:
        rate = speeds[name].rate
        share = f", {rate / speeds[name, FLOOR].rate:.0%} of the bare loop" if name in floors else ""
        print(f"  {name:24}{speeds[name]}  {rate / speeds['plain'].rate:.2f}× plain{share}")


def new_streams(folder, options):
    """Each checkout reads a cache that it wrote itself, in a process of its own, and they take turns."""
    checkouts = {OURS: CHECKOUT} | ({"release": options.release.resolve()} if options.release else {})
    with ExitStack() as stack:
        servers = {}
        for name, checkout in checkouts.items():
            command = [sys.executable, "-c", NEW_STREAM, folder / name, options.dtype]  # -c imports from its folder
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            servers[name] = stack.enter_context(subprocess.Popen(command, cwd=checkout, **pipes))
        for batch_size in (4, 32):
            speeds = {name: [] for name in servers}
            for _ in range(1 + 3 * options.rounds):
                for name, server in servers.items():
                    print(batch_size, file=server.stdin, flush=True)
                    wall, cpu = map(float, server.stdout.readline().split())
                    speeds[name].append(Speed(1500 / wall, 1e6 * cpu / 1500))
            speeds = {name: middle(each[1:]) for name, each in speeds.items()}  # the first warms the disk's cache
            print(f"\nnew: a new stream over 1,500 samples of 32 KB, in batches of {batch_size}")
            for name, speed in speeds.items():
                print(f"  {name:24}{speed}")
            if options.release:
                print(f"  {speeds[OURS].rate / speeds['release'].rate:.2f}× the release (target: 1.2× eb4d640)")


def main():
    cases = [*RACES, "extras", "new"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", choices=cases, action="append")
    parser.add_argument("--dtype", choices=["float32", "float16"], default="float32")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--peer", choices=PEERS, action="append")
    parser.add_argument("--release", type=Path, help="a checkout of an earlier release, with its tests")
    parser.add_argument("--data", type=Path, help="keep the samples in this folder, and use those that it has")
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype)
    torch.set_num_threads(1)  # as under torchrun
    for case in options.case or cases:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (options.data or Path(scratch)).resolve() / case
            if case == "extras":
                with_extras(folder, dtype, options)
            elif case == "new":
                new_streams(folder, options)
            else:
                against_peers(case, folder, dtype, options)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
