"""The order of work between streams and threads, on a fake GPU."""

import threading
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import latentcache as lc
from latentcache.media.images import Cutting, Window, decode
from latentcache.media.images.device_resizing import DeviceResizer
from latentcache.models.devices import is_out_of_memory
from latentcache.models.vae.builtin import BuiltinVae
from latentcache.models.vae_encoder import Encoder, paths, transfer
from latentcache.stream.batches import prefetch
from tests.caches import contents, encode
from tests.fake_gpu import FakeGpu
from tests.models.features.tiny import save_vision_model
from tests.models.vae_encoder.oracle import error, images
from tests.sources.datasets import encoded
from tests.support import make_folder, picture
from tests.synthetic import Part, assert_same, write_cache
from tests.tiny import tiny_vae


@pytest.fixture(autouse=True)
def no_stream_of_another_gpu():
    prefetch._side_stream.cache_clear()
    yield
    prefetch._side_stream.cache_clear()


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """With tensors on both sides of the size at which they are stacked in pinned memory."""
    parts, kinds = [Part(6), Part(3, (1024, 512))], ("latent", "logvar", "mask")
    return write_cache(tmp_path_factory.mktemp("cache"), parts, kinds=kinds, text=True)


def on_host(batch):
    return {name: value.cpu() if torch.is_tensor(value) else value for name, value in batch.items()}


def encoding(gpu, cache):
    """Several batches are in flight at once, and their latents are taken in another order."""
    batches = [images(2), images(3)[1:], images(1, 64, 64)]
    encoder = Encoder(BuiltinVae(), gpu.device)
    encoder.submit(batches[0]).result()
    waits, pending = gpu.waits, [encoder.submit(batch) for batch in batches]
    assert gpu.waits == waits
    for batch, latents in reversed(list(zip(batches, pending, strict=True))):
        assert error(latents.result(), Encoder(BuiltinVae(), "cpu").submit(batch).result()) < 1e-3


def resizing(gpu, cache):
    resizer = DeviceResizer(gpu.device, is_out_of_memory)
    [crops] = resizer.cut([Cutting(decode(encoded(picture(120, 90))), (64, 48), [Window(), Window(flipped=True)])])
    resizer.hand_over(crops)
    assert transfer.Transfer(gpu.device).upload(crops).device == gpu.device and not gpu.waits


def streaming(gpu, cache):
    def transform(batch):
        return batch | {"nested": [{"scaled": batch["latents"] * gain}]}

    gain = torch.full((1,), 2.0, device=gpu.device)
    for batch in lc.LatentStream(cache, 2, device=gpu.device, posterior="sample", transform=transform):
        for tensor in (batch["latents"], batch["masks"], batch["prompt_embeds"], batch["nested"][0]["scaled"]):
            assert tensor.sum().device == gpu.device


GUARDS = {
    encoding: [
        ("Transfer._from_host", "wait_stream"),
        ("Transfer._from_host", "record_stream"),
        ("Transfer.download.<locals>.wait", "synchronize"),
    ],
    resizing: [("DeviceResizer.hand_over", "wait_stream"), ("DeviceResizer.hand_over", "record_stream")],
    streaming: [("_in_background", "wait_stream"), ("_in_background", "wait_event"), ("_hand_over", "record_stream")],
}


@pytest.mark.parametrize("work", GUARDS)
def test_nothing_is_read_early_or_freed_early(cache, work):
    with FakeGpu() as gpu:
        work(gpu, cache)
    assert gpu.hazards == [] and gpu.devices == {gpu.device}
    assert gpu.guards == set(GUARDS[work])


@pytest.mark.parametrize(
    ("work", "guard"), [pytest.param(work, each, id="-".join(each)) for work in GUARDS for each in GUARDS[work]]
)
def test_dropping_any_wait_or_record_stream_is_caught(cache, work, guard):
    with FakeGpu(drop=guard) as gpu:
        work(gpu, cache)
    sign = {"record_stream": "freed while another stream", "synchronize": "numpy"}.get(guard[1], "reads too early")
    assert any(sign in hazard for hazard in gpu.hazards)


def test_reusing_a_pinned_buffer_during_its_upload_is_caught(monkeypatch):
    with FakeGpu() as gpu:
        kept = torch.empty((2, 64, 96, 3), dtype=torch.uint8, pin_memory=True)
        monkeypatch.setattr(transfer, "stage", lambda images, pin: torch.stack(images, out=kept))
        mover = transfer.Transfer(gpu.device)
        mover.download(mover.upload(images(2)))()
        first = mover.upload(images(2))
        assert gpu.hazards == []
        mover.upload(images(2))
    assert gpu.hazards == ["stack writes what is in use"] and first.shape == kept.shape


def test_latents_do_not_stay_in_pinned_memory():
    with FakeGpu() as gpu:
        latents = Encoder(BuiltinVae(), gpu.device).submit(images(1)).result()
    assert latents.flags.owndata


def test_a_tensor_left_on_the_host_is_caught():
    with FakeGpu() as gpu, pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=gpu.device) + torch.ones(2)


@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.parametrize("options", [{}, {"pack": True, "token_budget": 4096}])
def test_batches_are_the_same_as_on_the_cpu(cache, kind, options):
    with FakeGpu(kind) as gpu:
        batches = [on_host(batch) for batch in lc.LatentStream(cache, 2, device=gpu.device, **options)]
    assert_same(batches, lc.LatentStream(cache, 2, **options))
    assert gpu.hazards == [] and gpu.devices == {gpu.device}


def test_every_epoch_and_every_loader_shares_one_cuda_stream(cache):
    with FakeGpu() as gpu:
        for stream in [lc.LatentStream(cache, 2, device=gpu.device) for _ in range(2)] * 2:
            assert len(list(stream)) == 5
        with closing(iter(stream)) as loop:
            next(loop)
    assert len(gpu.streams) == 1 and gpu.hazards == []


def test_on_apples_gpu_only_the_trainers_thread_makes_batches(cache):
    with FakeGpu("mps") as gpu:
        stream = lc.LatentStream(cache, 2, device="mps", transform=lambda batch: batch["latents"] * 2)
        assert {latents.device.type for latents in stream} == {"mps"}
    assert gpu.threads == {threading.current_thread().name}


@pytest.mark.parametrize("rates", [(24.0, 24.0), (8.0, 60.0)])
def test_ltxs_rates_do_not_wait_for_the_device(tmp_path, rates):
    cache = write_cache(tmp_path, [Part(2, (32, 32, 5))], text=True)
    denoiser = SimpleNamespace(config={}, dtype=torch.float32)
    with FakeGpu() as gpu:
        [batch] = lc.LatentStream(cache, 2, device=gpu.device)
        batch["fps"][:], waits = torch.tensor(rates), gpu.waits
        inputs = lc.denoiser_inputs(denoiser, batch | {"model": "ltx-video"}, batch["latents"], 500)
        assert gpu.waits == waits
        steps = torch.as_tensor(inputs["rope_interpolation_scale"][0]).flatten().expand(2).tolist()
    assert steps == pytest.approx([8 / rate for rate in rates])


def latents_of(cache):
    return np.concatenate([sample["tensors"]["latent"].ravel() for _, sample in sorted(contents(cache).items())])


@pytest.mark.parametrize("resize_on", ["cpu", "device"])
def test_from_files_to_shards_on_the_second_gpu(tmp_path, resize_on):
    source, options = make_folder(tmp_path / "photos", 12), {"model": "sdxl", "vae": tiny_vae("sdxl"), "flip": True}
    with FakeGpu(architecture=61) as gpu:  # too old for Triton
        summary = encode(source, tmp_path / "gpu", device="cuda:1", resize_on=resize_on, batch_size=4, **options)
    assert summary.encoder == {"device": "cuda:1", "precision": "float16", "path": "fused"}
    assert gpu.hazards == [] and gpu.devices == {gpu.device} and gpu.fraction == 1
    assert (("DeviceResizer.hand_over", "wait_stream") in gpu.guards) == (resize_on == "device")
    encode(source, tmp_path / "cpu", device="cpu", **options)
    assert error(latents_of(tmp_path / "gpu"), latents_of(tmp_path / "cpu")) < 0.01


def test_features_share_the_crops_that_were_resized_on_the_gpu(tmp_path):
    source, module = make_folder(tmp_path / "photos", 4), torch.nn.Conv2d(3, 2, 8, 8)
    features = {"dino": save_vision_model(tmp_path / "dino"), "own": lc.Feature(module, version="1")}
    with FakeGpu() as gpu:
        encode(source, tmp_path / "gpu", device=1, resize_on="device", precision="float32", features=features)
    assert gpu.hazards == [] and gpu.devices == {gpu.device}
    encode(source, tmp_path / "cpu", device="cpu", features=features)
    streams = (lc.LatentStream(tmp_path / name, features=list(features)) for name in ("gpu", "cpu"))
    for ours, theirs in zip(*streams, strict=True):
        assert all(error(ours["features"][name], theirs["features"][name]) < 0.01 for name in features)


def test_on_apples_gpu_one_thread_encodes_even_what_overflows(monkeypatch, tmp_path, caplog):
    run = paths.Fused.__call__

    def overflows(self, batch):
        return run(self, batch) * (torch.inf if self.dtype == torch.float16 and batch.shape[1] < 160 else 1)

    monkeypatch.setattr(paths.Fused, "__call__", overflows)
    source, vae = make_folder(tmp_path / "photos", 4), tiny_vae("sdxl")
    with FakeGpu("mps") as gpu:
        summary = encode(source, tmp_path / "cache", model="sdxl", vae=vae, device="mps", resize_on="device")
    assert summary.encoded == 4 and "redone in float32" in caplog.text and "Resizing on the CPU" in caplog.text
    assert gpu.threads == {"latentcache-device"}
