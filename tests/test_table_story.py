"""One cache's life after its source is gone: scores, recaptions, embeddings, and training that changes its ranks."""

import hashlib
import io
import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image

import latentcache as lc
from tests import warm
from tests.minio import free_port
from tests.support import ROOT, needs_gloo, picture, run

DINO, T5 = "facebook/dinov2-small", "google-t5/t5-small"
SAMPLES, SIDE, GLOBAL_BATCH, STEPS_ON_TWO = 36, 64, 6, 2
KEPT = [number for number in range(SAMPLES) if number % 3]
STREAM = {
    "where": "score > 0",
    "captions": {"caption": 0.3, "recaption": 0.7},
    "text": "t5",
    "features": ["dino"],
    "metadata": ["number"],
    "seed": 5,
}


def captions_of(number):
    return f"picture {number}", f"a long look at {'very ' * (number % 4)}smooth colours, the {number}th of them"


def write_tars(folder):
    folder.mkdir()
    for shard, numbers in enumerate(np.array_split(range(SAMPLES), 3)):
        with tarfile.open(folder / f"{shard:05}.tar", "w") as tar:
            for number in numbers.tolist():
                picture(SIDE, SIDE, number).save(image := io.BytesIO(), "png")
                texts = {"txt": captions_of(number)[0], "json": json.dumps({"number": number})}
                for extension, data in {"png": image.getvalue(), **{e: t.encode() for e, t in texts.items()}}.items():
                    member = tarfile.TarInfo(f"{number:09}.{extension}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))


class SmallDit(torch.nn.Module):
    """Patches that attend to the text, with a head that predicts DINO's features as REPA does."""

    def __init__(self, channels, width=32):
        super().__init__()
        self.patches, self.text = torch.nn.Linear(4 * channels, width), torch.nn.Linear(512, width)
        self.block = torch.nn.TransformerDecoderLayer(width, 2, width, dropout=0, batch_first=True)
        self.velocity, self.features = torch.nn.Linear(width, 4 * channels), torch.nn.Linear(width, 384)

    def forward(self, batch):
        """Each sample's loss. Its noise depends on the sample alone, and so not on the rank."""
        latents = torch.nn.functional.pixel_unshuffle(batch["latents"].float(), 2).flatten(2).mT
        seeds = [torch.Generator().manual_seed(int(key[:8], 16)) for key in batch["keys"]]
        noise = torch.stack([torch.randn(latents.shape[1:], generator=seed) for seed in seeds])
        text, padding = self.text(batch["prompt_embeds"].float()), ~batch["prompt_mask"].bool()
        hidden = self.block(self.patches((latents + noise) / 2), text, memory_key_padding_mask=padding)
        likeness = torch.cosine_similarity(self.features(hidden), batch["features"]["dino"][:, 1:].float(), dim=-1)
        return (self.velocity(hidden) - (noise - latents)).square().mean((1, 2)) - likeness.mean(1)


def train(cache, checkpoint, steps=None):
    """From the checkpoint, if there is one. Gives the batches and the next checkpoint."""
    world = dist.get_world_size() if dist.is_initialized() else 1
    stream = lc.LatentStream(cache, GLOBAL_BATCH // world, **STREAM)
    torch.manual_seed(0)
    model = SmallDit(lc.open(cache).snapshot.recipe["channels"])
    if checkpoint:
        model.load_state_dict(checkpoint["model"])
        stream.load_state_dict(checkpoint["stream"])
    parallel = torch.nn.parallel.DistributedDataParallel(model) if world > 1 else model
    optimiser, batches = torch.optim.SGD(model.parameters(), lr=0.05), []
    for batch in islice(stream, steps):
        parallel(batch).mean().backward()
        optimiser.step()
        optimiser.zero_grad()
        batches.append(batch)
    return batches, {"model": model.state_dict(), "stream": stream.state_dict()}


def train_on_ranks(world, cache, folder, checkpoint, steps):
    """Each step's batches, one from each rank, and the checkpoint."""
    torch.save((checkpoint, steps), folder / "start.pt")
    settings = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(world)}
    settings |= {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [warm.python(), "-m", "tests.test_table_story", cache, folder]
    ranks = [subprocess.Popen(command, cwd=ROOT, env=os.environ | settings | {"RANK": str(n)}) for n in range(world)]
    try:
        assert [rank.wait(400) for rank in ranks] == [0] * world
    finally:
        for rank in ranks:
            rank.kill()
    batches, checkpoints = zip(*(torch.load(folder / f"{n}.pt", weights_only=False) for n in range(world)), strict=True)
    return list(zip(*batches, strict=True)), checkpoints[0]


@torch.no_grad()
def assert_equal_to_transformers(batches):
    from transformers import AutoModel, AutoTokenizer, T5EncoderModel

    dino, t5, tokenizer = (
        AutoModel.from_pretrained(DINO),
        T5EncoderModel.from_pretrained(T5),
        AutoTokenizer.from_pretrained(T5),
    )
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    for batch in batches:
        for row, (number, caption) in enumerate(zip(batch["metadata"]["number"], batch["captions"], strict=True)):
            assert caption in captions_of(int(number))
            image = picture(SIDE, SIDE, int(number)).resize((SIDE * 14 // 16,) * 2, Image.Resampling.BICUBIC)
            pixels = (torch.tensor(np.array(image)).permute(2, 0, 1) / 255 - mean) / deviation
            features = dino(pixels[None]).last_hidden_state[0]
            # Pillow and torch round a few pixels of the scaled crop differently.
            assert (batch["features"]["dino"][row] - features).norm() < 0.02 * features.norm()
            embeddings = t5(**tokenizer(caption, return_tensors="pt")).last_hidden_state[0]
            served = batch["prompt_embeds"][row][batch["prompt_mask"][row].bool()]
            torch.testing.assert_close(served.float(), embeddings, rtol=2e-3, atol=2e-3)


def latent_files(cache):
    paths = [path for path in (cache / "shards").rglob("*") if path.is_file()]
    return {path: (hashlib.sha256(path.read_bytes()).digest(), path.stat().st_mtime_ns) for path in paths}


def shown(batches):
    return sorted(pair for batch in batches for pair in zip(batch["keys"], batch["captions"], strict=True))


@needs_gloo
def test_a_cache_is_scored_recaptioned_and_trained_on_without_its_source(tmp_path):
    from tests.models.oracle import downloaded

    write_tars(source := tmp_path / "tars")
    cache, features = tmp_path / "cache", {"dino": downloaded(DINO)}
    downloaded(T5)
    lc.encode(source, cache, "builtin", resolution=SIDE, step=16, features=features, progress=False)
    shutil.rmtree(source)
    latents, listed = latent_files(cache), lc.open(cache).shard_urls()

    samples = lc.open(cache).table(["id", "path", "number"]).to_pylist()
    scores = "".join(f"{row['path']},{row['number'] % 3 / 2}\n" for row in reversed(samples))
    (tmp_path / "scores.csv").write_text(f"path,score\n{scores}")
    recaptions = [{"id": row["id"], "recaption": captions_of(row["number"])[1]} for row in samples]
    (tmp_path / "recaptions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in recaptions))
    assert run("add-table", cache, tmp_path / "scores.csv", "--on", "path").returncode == 0
    lc.add_table(cache, tmp_path / "recaptions.jsonl", on="id")
    for field in ("recaption", "caption"):
        lc.add_text(cache, "t5", text_encoder=T5, of=field)

    on_two, checkpoint = train_on_ranks(2, cache, tmp_path, None, STEPS_ON_TWO)
    on_three, checkpoint = train_on_ranks(3, cache, tmp_path, checkpoint, None)
    steps = on_two + on_three
    batches = [batch for step in steps for batch in step]
    assert [len(step) for step in steps] == [2] * STEPS_ON_TWO + [3] * (len(KEPT) // GLOBAL_BATCH - STEPS_ON_TWO)
    assert sorted(int(number) for batch in batches for number in batch["metadata"]["number"]) == KEPT
    fields = Counter(caption.startswith("picture") for _, caption in shown(batches))
    assert 0 < fields[True] < fields[False]
    assert_equal_to_transformers(batches)

    alone, uninterrupted = train(cache, None)
    assert [shown(step) for step in steps] == [shown([batch]) for batch in alone]
    torch.testing.assert_close(checkpoint["model"], uninterrupted["model"], rtol=1e-4, atol=1e-5)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(checkpoint["model"], train(cache, None, 0)[1]["model"], rtol=1e-4, atol=1e-5)
    assert (latent_files(cache), lc.open(cache).shard_urls()) == (latents, listed)
    assert run("verify", cache).returncode == 0


if __name__ == "__main__":
    dist.init_process_group("gloo")
    folder = Path(sys.argv[2])
    result = train(sys.argv[1], *torch.load(folder / "start.pt", weights_only=False))
    torch.save(result, folder / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()
