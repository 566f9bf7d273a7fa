"""Large text encoders, layer by layer. Here every encoder counts as large."""

import gc
import threading
from collections import Counter

import pytest
import torch

from latentcache.errors import LatentCacheError
from latentcache.models import get_family
from latentcache.models.quantised_weight import QuantisedWeight
from latentcache.models.text import TextEncoder, identify_loaded, placement
from tests.checkpoint_files import outline, quantised, save
from tests.fake_gpu import FakeGpu
from tests.models.oracle import assert_same_embeddings, encode_prompt, pipeline_for, stacked
from tests.models.test_text import CPU, ONE_OF_EACH, edit_json
from tests.support import picture
from tests.tiny_pipelines import tiny_pipeline

CAPTIONS = ["A red fox", "a heron in the reeds, " * 3, "an owl"]
Z_IMAGE = get_family("z-image")


@pytest.fixture(autouse=True)
def all_are_large(monkeypatch):
    monkeypatch.setattr("latentcache.models.weights.LARGE", 0)
    monkeypatch.setattr("latentcache.models.text.encoder._CPU_BATCH_TOKENS", 64)
    monkeypatch.setattr("latentcache.models.text.encoder._GPU_BATCH_TOKENS", 64)
    monkeypatch.setattr("latentcache.models.text.encoder._GROUP_BATCHES", 64)


@pytest.fixture
def sent(monkeypatch):
    """How often each weight is read from its file."""
    counts, send = Counter(), placement._Layer._send
    monkeypatch.setattr(placement._Layer, "_send", lambda self, each: counts.update([id(each)]) or send(self, each))
    return counts


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("z-image")
    pipeline_for("z-image").save_pretrained(folder)
    return folder


def embedded(encoder, captions=CAPTIONS):
    return stacked([each.tensors for each in encoder.encode(captions)])


def assert_near(found, expected):
    """As near as a run in bfloat16 comes."""
    assert (found["prompt_embeds"] - expected["prompt_embeds"]).norm() < 0.05 * expected["prompt_embeds"].norm()


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_every_family_equals_its_pipeline_layer_by_layer(name, tmp_path):
    pipe = pipeline_for(name)
    pipe.save_pretrained(tmp_path)
    encoder = TextEncoder(get_family(name.removesuffix("-klein")), tmp_path, CPU)
    assert encoder.by_layer
    assert_same_embeddings(embedded(encoder), encode_prompt(name, pipe, CAPTIONS))


def test_batches_with_and_without_pictures_take_their_turns(tmp_path):
    family, pipe = get_family("qwen-image-edit"), pipeline_for("qwen-image-edit")
    pipe.save_pretrained(tmp_path)
    captions, references = [*CAPTIONS, ""], [[picture(64, 96)], [], [picture(96, 64, 1), picture(64, 64, 2)], []]
    found = TextEncoder(family, tmp_path, CPU).encode(captions, references=references)
    for caption, own, embedding in zip(captions, references, found, strict=True):
        [whole] = TextEncoder(family, pipe, CPU).encode([caption], references=[own])
        torch.testing.assert_close(embedding.tensors, whole.tensors)


def test_a_layer_is_read_once_for_all_batches_and_an_unread_one_never(folder, sent):
    encoder = TextEncoder(Z_IMAGE, folder, CPU)
    model, seen = encoder._towers[0].model, []

    def note_open_layers(*_):
        seen.append([not layer.mlp.up_proj.weight.isnan().any() for layer in model.layers])

    for layer in model.layers:
        layer.mlp.register_forward_hook(note_open_layers)
    sent.clear()
    encoder.encode([f"{number} " * 20 for number in range(5)])
    assert seen == [[True, False, False]] * 5 + [[False, True, False]] * 5
    assert list(sent.values()) == [1] * (1 + 2 * len([*model.layers[0].parameters()]))


@pytest.mark.parametrize("stated", ["bfloat16", "float32"])
def test_a_cpu_widens_only_the_layer_in_use(tmp_path, stated):
    pipe = tiny_pipeline("pixart-sigma")
    pipe.text_encoder.bfloat16()
    pipe.save_pretrained(tmp_path)
    pipe.text_encoder.float()
    edit_json(tmp_path / "text_encoder/config.json", lambda config: config.update(dtype=stated))
    encoder = TextEncoder(get_family("pixart-sigma"), tmp_path, CPU)
    assert_same_embeddings(embedded(encoder), encode_prompt("pixart-sigma", pipe, CAPTIONS))
    for layer in encoder._placement._layers:
        assert {weight.dtype for weight in layer._in_file} == {torch.bfloat16}
        assert not layer.is_open and layer._on_device is None


@pytest.mark.parametrize("form", ["scale_weight", "int8"])
def test_eight_bit_weights_stay_so_and_keep_their_identity(form, tmp_path):
    pipe, family = tiny_pipeline("wan21"), get_family("wan21")
    tensors, restored = quantised(pipe.text_encoder.state_dict(), form)
    tensors |= {name: each.bfloat16() for name, each in tensors.items() if name in restored and each.itemsize == 4}
    pipe.text_encoder.load_state_dict(restored)
    pipe.text_encoder.bfloat16().float()
    folder = outline(pipe, tmp_path / "outline")
    file, expected = save(folder / "text_encoder/model.safetensors", tensors), encode_prompt("wan21", pipe, CAPTIONS)
    for places in ([file, folder], folder):
        encoder = TextEncoder(family, places, CPU)
        assert_near(embedded(encoder), expected)
        assert any(isinstance(weight, QuantisedWeight) for weight in encoder._placement._layers[-1]._in_file)
    assert (
        identify_loaded(family, folder).encoders[0]["weights"] == identify_loaded(family, pipe).encoders[0]["weights"]
    )

    with FakeGpu() as gpu:
        encoder = TextEncoder(family, folder, gpu.device)
        assert_near(embedded(encoder), expected)
        block = encoder._placement._layers[-1]
        assert not encoder.by_layer and not block.is_open
        assert {weight.itemsize for weight in block._on_device if weight.ndim > 1} >= {1}


@pytest.mark.parametrize(("memory", "by_layer"), [(80 << 30, False), (1 << 30, True)])
def test_weights_stay_on_a_gpu_only_if_they_fit(folder, sent, memory, by_layer):
    expected = encode_prompt("z-image", pipeline_for("z-image"), CAPTIONS)
    with FakeGpu(memory=memory) as gpu:
        encoder = TextEncoder(Z_IMAGE, folder, gpu.device)
        sent.clear()
        for _ in range(2):
            assert_near(embedded(encoder), expected)
        assert encoder.by_layer == by_layer and set(sent.values()) == {2 if by_layer else 1}
        assert gpu.devices == {gpu.device} and not gpu.hazards
        del encoder
        gc.collect()
        assert gpu.allocated == 0


def test_a_gpu_that_fills_up_goes_on_layer_by_layer(folder):
    expected = encode_prompt("z-image", pipeline_for("z-image"), CAPTIONS)
    with FakeGpu() as gpu:
        encoder = TextEncoder(Z_IMAGE, folder, gpu.device)
        layers = encoder._placement._layers

        def allocate(*_):
            if sum(layer.is_open for layer in layers) > 1 or encoder._placement._calls > 1:
                raise torch.OutOfMemoryError("CUDA out of memory")

        encoder._towers[0].model.layers[1].mlp.register_forward_hook(allocate)
        assert_near(embedded(encoder), expected)
        assert encoder.by_layer


def test_a_driver_that_would_lend_the_hosts_memory_is_not_asked_to(folder, monkeypatch):
    monkeypatch.setattr("latentcache.models.devices._SPARE_BYTES", 1)
    captions = [f"{number} " * 20 for number in range(8)]
    with FakeGpu(memory=1 << 30) as roomy:
        TextEncoder(Z_IMAGE, folder, roomy.device).encode(captions)
    with FakeGpu(memory=roomy.peak_allocated * 3 // 4) as gpu:
        gpu.callback(gc.enable)
        gc.disable()  # so that no chance collection frees what a failed attempt held
        found = embedded(TextEncoder(Z_IMAGE, folder, gpu.device), captions)
    assert gpu.peak_reserved <= gpu.memory and gpu.fraction == 1
    assert_near(found, encode_prompt("z-image", pipeline_for("z-image"), captions))


@pytest.mark.parametrize("calls", range(6))
def test_a_stop_or_a_failure_ends_every_thread(folder, calls):
    left = iter(range(calls))

    def check_stop():
        if next(left, None) is None:
            raise LatentCacheError("stopped")

    with pytest.raises(LatentCacheError, match="stopped"):
        TextEncoder(Z_IMAGE, folder, CPU, check_stop=check_stop).encode([f"{number} " * 20 for number in range(3)])
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("latentcache-layers")]


@pytest.mark.gpu
@pytest.mark.parametrize("spare", [0, 1 << 50])
def test_on_a_real_gpu(folder, monkeypatch, spare):
    monkeypatch.setattr(placement, "_WORKING_BYTES", spare)
    encoder = TextEncoder(Z_IMAGE, folder, torch.device("cuda", 0))
    assert encoder.by_layer == bool(spare)
    assert_near(embedded(encoder), encode_prompt("z-image", pipeline_for("z-image"), CAPTIONS))
