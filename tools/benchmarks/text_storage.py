"""Compact text storage against exact: its error, its size, and the speed of streaming it from MinIO.

    OMP_NUM_THREADS=1 PYTHONPATH=. python tools/benchmarks/text_storage.py bound|size|stream [REPO]... [--captions N]

Small pretrained encoders stand in for the large ones, under FLUX.1's recipe (the T5s) and FLUX.2's (SmolLM2).

bound: the worst row of captions of 0 to 500 tokens.
size: the bytes of column shards for varied captions of 25 to 75 tokens. "At the real width" first turns the states into
the large encoder's width by a rotation, which keeps their rank; that of the large encoder itself may be higher.
stream: epochs of those wide columns with their 1024² latents, on the CPU. Set MINIO to the server's program.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import transformers

import latentcache as lc
from latentcache.cache.compact import compress, expand
from tests.minio import find_minio, running_minio
from tests.models.pretrained_text import FAMILY_OF, caption_of, pretrained_encoder, worst_error
from tests.stream.batches.handmade import add_text
from tests.synthetic import Part, write_cache

LENGTHS = (0, 1, 5, 20, 50, 100, 200, 350, 450, 500)
REAL_WIDTH = {"flux1": 4096, "flux2": 3 * 5120}
TARGET = {"flux1": 8, "flux2": 4}
ROUNDS, EPOCHS = 5, 3


def measure_bound(repo: str) -> None:
    encoder, tokenizer = pretrained_encoder(repo)
    embeddings = encoder.encode([caption_of(tokenizer, count, start=count) for count in LENGTHS])
    for count, embedding in zip(LENGTHS, embeddings, strict=True):
        exact = embedding.tensors["prompt_embeds"]
        stored = compress({"states": exact})
        error, size = worst_error(expand(stored)["states"], exact), sum(part.nbytes for part in stored.values())
        print(f"{repo}, {count:3} tokens: worst row {error:.2%} off (bound: 1%), 1/{exact.nbytes / size:.1f} the size")


def embed(repo: str, count: int) -> dict[str, torch.Tensor]:
    encoder, tokenizer = pretrained_encoder(repo)
    captions = [caption_of(tokenizer, 25 + 50 * number // max(count - 1, 1), 37 * number) for number in range(count)]
    embeddings = encoder.encode(["", *captions])
    return {text: each.tensors["prompt_embeds"] for text, each in zip(["", *captions], embeddings, strict=True)}


def write_both(root: str, states: dict[str, torch.Tensor], width: int | None) -> tuple[lc.Cache, lc.Cache]:
    """Return a cache's snapshot with the exact column, and the one after its conversion."""
    _, *captions = states
    own_width = states[""].shape[1]
    rotation = torch.linalg.qr(torch.randn(width, own_width)).Q.T if width else torch.eye(own_width)

    def tensors(text: str) -> dict[str, object]:
        return {"prompt_embeds": (states[text].float() @ rotation).half().numpy()}

    cache = write_cache(root, [Part(len(captions), (1024, 1024))], shard_samples=16, caption=captions.__getitem__)
    exact = add_text(cache, "text", "caption", captions.__getitem__, tensors_of=tensors)
    lc.add_text(root, "text", text_storage="compact", device="cpu", executor="inline", progress=False)
    return exact, lc.open(root)


def caption_bytes(cache: lc.Cache) -> float:
    return cache.column_tables[cache.snapshot.column("text")]["size"].sum() / len(cache)


def measure_size(repo: str, count: int) -> None:
    family, states = FAMILY_OF[repo], embed(repo, count)
    for label, width in (("at its own width", None), ("at the real width", REAL_WIDTH[family])):
        with tempfile.TemporaryDirectory() as folder:
            exact, compact = map(caption_bytes, write_both(folder, states, width))
        print(
            f"{repo} as {family}, {label}: {compact / 1e6:.3f} MB a caption against {exact / 1e6:.2f}, "
            f"1/{exact / compact:.2f} (target: 1/{TARGET[family]})",
            flush=True,
        )


def epoch_seconds(cache: lc.Cache) -> tuple[float, float]:
    """Return the wall time of a few epochs, and this process's CPU time, which leaves out the server's."""
    wall, cpu = time.perf_counter(), time.process_time()
    with lc.LatentStream(cache, 4) as stream:
        assert sum(len(batch["prompt_embeds"]) for _ in range(EPOCHS) for batch in stream) >= EPOCHS * len(cache)
    return time.perf_counter() - wall, time.process_time() - cpu


def measure_stream(repo: str, count: int) -> None:
    family, states = FAMILY_OF[repo], embed(repo, count)
    program = find_minio() or sys.exit("MinIO was not found. Set MINIO to its program.")
    with tempfile.TemporaryDirectory() as folder, running_minio(program, Path(folder)) as minio:
        caches = write_both(f"{minio.bucket()}/cache", states, REAL_WIDTH[family])
        rounds = [[seconds for cache in caches for seconds in epoch_seconds(cache)] for _ in range(ROUNDS)]
    exact_wall, exact_cpu, wall, cpu = map(median, zip(*rounds, strict=True))
    print(
        f"{family} from MinIO: compact gives {EPOCHS * count / wall:.0f} samples a second, {exact_wall / wall:.2f}x "
        f"exact; {exact_cpu / cpu:.2f}x by the reader's CPU time (target: 1x)",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["bound", "size", "stream"])
    parser.add_argument("repos", nargs="*", default=list(FAMILY_OF), help=f"among {', '.join(FAMILY_OF)}")
    parser.add_argument("--captions", type=int, default=64)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    for repo in arguments.repos:
        if arguments.measure == "bound":
            measure_bound(repo)
        else:
            (measure_size if arguments.measure == "size" else measure_stream)(repo, arguments.captions)


if __name__ == "__main__":
    main()
