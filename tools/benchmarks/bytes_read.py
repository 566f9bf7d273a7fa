"""The bytes and requests of one epoch, from a disk and from a real MinIO server, opening the cache included.

Variants: a cache as `--flip --crops 3 --logvar` makes it, against the bytes of the tensors shown. Target: 1.1×.
Filter: `where=` on an added field keeps a random tenth of the samples, against the cache's size. Target: 11%.

MinIO's bytes are counted on the wire, with their HTTP headers. Set MINIO to the server's program.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from stream_remote import relayed_minio, through

import latentcache as lc
from latentcache.storage import LocalStorage

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.synthetic import Part, real, write_cache

CAPTION = "photograph {} of a lighthouse on a rocky shore at dusk, long exposure, calm sea, warm light".format
SHARD_BYTES = 64 << 20


class LoggingDisk(LocalStorage):
    def __init__(self, root):
        super().__init__(root)
        self.received = []

    def read(self, name, start, stop):
        data = super().read(name, start, stop)
        self.received.append(len(data))
        return data

    def read_into(self, name, targets):
        for length in super().read_into(name, targets):
            self.received.append(length)
            yield length


def from_disk(root, **options):
    """The samples of an epoch, its bytes and its requests."""
    disk = LoggingDisk(root)
    return len(real(lc.LatentStream(lc.Cache(disk), 8, **options))), sum(disk.received), len(disk.received)


def from_minio(relay, root, **options):
    storage = through(relay, root)
    relay.sent.clear()
    relay.received.clear()
    return len(real(lc.LatentStream(lc.Cache(storage), 8, **options))), sum(relay.received), sum(relay.sent)


def measure(place, folder, epoch, options):
    side, channels = options.resolution, options.channels
    latent_bytes = 2 * channels * (side // 8) ** 2

    def write(name, count, kinds, variants):
        per_shard = SHARD_BYTES // (latent_bytes * len(kinds) * variants)
        shape = {"channels": channels, "kinds": kinds, "variants": variants, "shard_samples": per_shard}
        return write_cache(f"{folder}/{name}", [Part(count, (side, side))], caption=CAPTION, **shape).storage

    def report(case, figure, samples, requests):
        print(f"{place:6} {case:28} {figure:24} {requests:7,} requests, {requests / samples:.2f} a sample", flush=True)

    storage = write("variants", options.samples // 10, ("latent", "logvar"), 6)
    for posterior, tensors in (("mean", 1), ("sample", 2)):
        samples, received, requests = epoch(storage.root, posterior=posterior)
        ratio = received / (samples * tensors * latent_bytes)
        report(f"variants, posterior={posterior}", f"{ratio:.3f}× the bytes used", samples, requests)

    storage = write("filter", options.samples, ("latent",), 1)
    ranks = np.random.default_rng(0).permutation(options.samples)
    lc.add_table(storage.root, pa.table({"path": [f"{n}.png" for n in range(options.samples)], "place": ranks}))
    size = sum(entry.size for entry in storage.entries())
    samples, received, requests = epoch(storage.root, where=f"place < {options.samples // 10}")
    report(f"filter, keeping {samples / options.samples:.1%}", f"{received / size:.2%} of the cache", samples, requests)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=4000, help="of the filter's cache; the other has a tenth")
    parser.add_argument("--resolution", type=int, default=1024)
    parser.add_argument("--channels", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure("disk", folder, from_disk, options)
    with relayed_minio() as (minio, relay):
        measure("MinIO", minio.bucket(), lambda root, **given: from_minio(relay, root, **given), options)


if __name__ == "__main__":
    main()
