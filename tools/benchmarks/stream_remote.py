"""What all ranks together download in an epoch from a real MinIO server, counted by a relay in front of it.

The ranks run one after another in this process, each opening the snapshot for itself.
Set MINIO to the server's program.
"""

import argparse
import os
import socket
import socketserver
import sys
import tempfile
import threading
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import latentcache as lc
from latentcache.storage import open_storage

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.minio import find_minio, running_minio
from tests.synthetic import Part, real, write_cache

PARTS = [Part(7000, (512, 512)), Part(3000, (640, 384))]  # 4×64×64 and 4×48×80


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(self.server.target) as upstream:
            threading.Thread(target=self.pump, args=(self.request, upstream, self.server.sent), daemon=True).start()
            self.pump(upstream, self.request, self.server.received)

    def pump(self, source, destination, log):
        with suppress(OSError):
            destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 20):
                log.append(data.count(b" HTTP/1.1\r\n") if log is self.server.sent else len(data))
                destination.sendall(data)


class Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 128


@contextmanager
def relayed_minio():
    """A MinIO server, and a relay before it that logs the requests `sent` and the bytes `received`."""
    program = find_minio() or sys.exit("MinIO was not found. Set MINIO to its program.")
    with tempfile.TemporaryDirectory() as folder, running_minio(program, Path(folder)) as minio:
        relay = Server(("127.0.0.1", 0), Relay)
        relay.target, relay.sent, relay.received = ("127.0.0.1", minio.port), [], []
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield minio, relay


def through(relay, root):
    with patch.dict(os.environ, AWS_ENDPOINT_URL_S3=f"http://127.0.0.1:{relay.server_address[1]}"):
        storage = open_storage(root)
        storage.exists("latentcache.json")  # which connects
    return storage


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 256])
    parser.add_argument("--batch-size", type=int, default=2)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*padding")
    with relayed_minio() as (minio, relay):
        cache = write_cache(f"{minio.bucket()}/cache", PARTS, shard_samples=2000)
        size = sum(entry.size for entry in cache.storage.entries())
        storage = through(relay, cache.storage.root)
        print(f"{len(cache):,} samples, {size / 1e6:.0f} MB, batches of {options.batch_size} (target: 1.1×)")
        for ranks in options.ranks:
            relay.sent.clear()
            relay.received.clear()
            seen = []
            for rank in range(ranks):
                seen += real(lc.LatentStream(lc.Cache(storage), options.batch_size, rank=rank, world_size=ranks))
            assert sorted(seen) == list(range(len(cache)))
            requests, ratio = sum(relay.sent), sum(relay.received) / size
            print(f"{ranks:5} ranks: {ratio:.3f}× the cache with HTTP headers, {requests:,} requests", flush=True)


if __name__ == "__main__":
    main()
