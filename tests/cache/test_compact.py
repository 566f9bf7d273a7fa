"""The compact form of one embedding, against its bound and against the lines in docs/format.md."""

import re

import pytest
import torch
from safetensors.torch import load, save

import latentcache as lc
from latentcache import LatentStream
from latentcache.cache.compact import compress, expand, expanded_layout, load_expanded
from latentcache.cache.tensors import header_size, parse_layout
from tests.fake_gpu import FakeGpu
from tests.stream.batches.handmade import add_text
from tests.support import ROOT
from tests.synthetic import Part, write_cache


def documented(tensors, name="prompt_embeds"):
    [lines] = re.findall(r"```python\n(def expand.*?)```", (ROOT / "docs/format.md").read_text("utf-8"), re.DOTALL)
    exec(lines, scope := {"torch": torch})
    return scope["expand"](tensors, name)


def assert_within_bound(actual, exact):
    """Each token by itself, which bounds any set of them."""
    actual, exact = actual.flatten(1).double(), exact.flatten(1).double()
    assert actual.shape == exact.shape and ((actual - exact).norm(dim=1) <= 0.01 * exact.norm(dim=1)).all()


def padded(tokens=20, padding=236, width=256, rank=6):
    weights = (torch.randn(padding, rank) + 3 * (torch.arange(rank) == 0)) / torch.arange(1, rank + 1)
    return torch.cat([torch.randn(tokens, width), weights @ torch.randn(rank, width) / 3])


def with_outliers():
    rows = torch.randn(40, 256)
    rows[0, 3] = rows[7, 5] = 30_000
    return rows


# How to make each, and the share of its size that it may take.
CASES = {
    "padded": (lambda: padded().half(), 1 / 8),
    "padded in front": (lambda: padded().flip(0).bfloat16(), 1 / 8),
    "two encoders": (lambda: torch.cat([30 * padded(8, 69) * (torch.arange(256) < 128), padded()]).half(), 1 / 5),
    "padding of high rank": (lambda: padded(rank=60, width=1024).bfloat16(), 1 / 4),
    "padding of zeros": (lambda: torch.cat([torch.randn(20, 256), torch.zeros(236, 256)]).half(), 1 / 15),
    "no padding": (lambda: torch.randn(50, 256).bfloat16(), 0.6),
    "three axes": (lambda: torch.randn(50, 12, 32).bfloat16(), 0.6),
    "interleaved layers": (lambda: (torch.randn(50, 64, 13) * 3.0 ** torch.arange(13)).flatten(1).bfloat16(), 0.6),
    "outliers": (lambda: with_outliers().bfloat16(), 0.65),
    "heavy tails": (lambda: torch.empty(200, 512).cauchy_().bfloat16(), 1),
    "huge": (lambda: (1e15 * padded()).bfloat16(), 1 / 8),
    "beyond float32's squares": (lambda: (1e30 * padded()).bfloat16(), 1),
    "tiny": (lambda: (1e-6 * padded()).half(), 1),
    "below float32's squares": (lambda: (1e-30 * padded()).bfloat16(), 1),
    "zeros": (lambda: torch.zeros(64, 64).half(), 1),
    "one token": (lambda: torch.randn(1, 64).half(), 1),
}


@pytest.mark.parametrize("case", CASES)
def test_every_token_is_within_the_bound(case):
    make, share = CASES[case]
    others = {"pooled": torch.randn(64).half(), "ids": torch.arange(12).view(4, 3), "mask": torch.ones(5, dtype=bool)}
    exact = make()
    stored = load(file := save(compress({"prompt_embeds": exact, **others})))
    assert sum(each.nbytes for name, each in stored.items() if name not in others) <= share * exact.nbytes
    expanded = load_expanded(file)
    ours, theirs = expanded.pop("prompt_embeds"), documented(stored)
    assert ours.dtype == theirs.dtype == exact.dtype and ours.shape == theirs.shape == exact.shape
    assert_within_bound(ours, exact)
    assert_within_bound(theirs, exact)
    torch.testing.assert_close(expanded, others, rtol=0, atol=0)
    assert expanded_layout(parse_layout(file[: header_size(file)], len(file)))["prompt_embeds"].shape == exact.shape


def test_small_channels_and_those_beside_an_outlier_keep_their_precision():
    layers = CASES["interleaved layers"][0]()
    smallest = expand(compress({"x": layers}))["x"][:, ::13].float()
    assert (smallest - layers[:, ::13]).norm() < 0.015 * layers[:, ::13].float().norm()
    rows = with_outliers().bfloat16()
    assert torch.equal(expand(compress({"x": rows}))["x"][[0, 7]], rows[[0, 7]])


@pytest.mark.parametrize("part", ["kinds", "exact", "vectors", "scales", "channels", "weights", "norms"])
def test_parts_that_do_not_fit_are_no_embedding(part):
    stored = compress({"x": padded().half()})
    whole = stored.pop(f"x:{part}")
    for changed in ({}, {f"x:{part}": torch.cat([whole, whole])}, {f"x:{part}": whole.double()}):
        file = save(stored | changed)
        assert expanded_layout(parse_layout(file[: header_size(file)], len(file))) is None


def test_a_stream_expands_on_its_device_without_waiting_for_it(tmp_path):
    exact = {"": torch.randn(1, 256).half()} | {f"caption {n}": padded(padding=60 * n).half() for n in range(4)}
    cache = write_cache(tmp_path, [Part(4)])
    add_text(cache, "text", "caption", "caption {}".format, tensors_of=lambda text: {"states": exact[text].numpy()})
    lc.add_text(tmp_path, "text", text_storage="compact", progress=False)
    with FakeGpu() as gpu:
        [_] = LatentStream(tmp_path, 4, device=gpu.device, text_embeddings=False)
        waits = gpu.waits
        [batch] = LatentStream(tmp_path, 4, device=gpu.device, caption_dropout=0.6)
        assert batch["states"].device == gpu.device and gpu.waits == 2 * waits
        states = batch["states"].cpu()
    assert gpu.hazards == [] and "" in batch["captions"] and any(batch["captions"])
    for caption, rows in zip(batch["captions"], states, strict=True):
        assert_within_bound(rows[: len(exact[caption])], exact[caption])
        assert not rows[len(exact[caption]) :].any()


@pytest.mark.gpu
def test_on_a_gpu():
    exact = padded().half()
    stored = compress({"x": exact.cuda()})
    assert all(part.is_cuda for part in stored.values()) and sum(part.nbytes for part in stored.values()) < 2**14
    assert_within_bound(expand(stored)["x"].cpu(), exact)
    assert_within_bound(expand({name: part.cpu() for name, part in stored.items()})["x"], exact)
