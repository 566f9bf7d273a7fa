import os
import re
import subprocess
import sys

import pytest
from huggingface_hub import constants
from PIL import Image

import latentcache as lc
from latentcache.demo import run_demo
from latentcache.models.files import HubUnreachableError
from tests.support import make_folder
from tests.tiny import tiny_vae

# As if no extra were installed.
BASE_INSTALL = (
    "import sys; sys.modules.update(dict.fromkeys(['transformers', 'accelerate', 'peft', 'ftfy', 'av']));"
    "from latentcache.cli import main; main()"
)


def test_offline_the_demo_says_so_and_runs_on_builtin(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "nothing")}
    command = [sys.executable, "-c", BASE_INSTALL, "demo", "--steps", "20", "--device", "cpu"]
    done = subprocess.run(command, cwd=tmp_path, env=offline, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "pip install '.[video]'" in done.stdout
    assert "Could not get stabilityai/sdxl-vae" in done.stdout
    losses = re.findall(r"(\w+) loss: ([\d.]+) -> ([\d.]+)", done.stdout)
    assert [name for name, first, last in losses if float(last) < 0.95 * float(first)] == ["UNet", "DiT"]
    assert float(re.search(r"([\d.]+) dB", done.stdout)[1]) > 28
    assert len(lc.open(tmp_path / "latentcache-demo/cache-builtin").buckets) == 4
    assert len(Image.open(tmp_path / "latentcache-demo/comparison.png").getcolors(1 << 24)) > 1000


def test_a_folder_is_sampled_and_a_second_run_encodes_nothing(tmp_path):
    photos, said = make_folder(tmp_path / "photos", 3), []
    (photos / "broken.png").write_bytes(b"not a picture")
    tiny_vae("sdxl").save_pretrained(tmp_path / "vae")
    for _ in range(2):
        run_demo(str(photos), photos / "demo", vae=str(tmp_path / "vae"), device="cpu", steps=1, say=said.append)
    assert re.findall(r"(\d+) encoded, (\d+) reused", "\n".join(said)) == [("3", "0"), ("0", "3")]
    assert lc.open(photos / "demo/cache-sdxl").snapshot.model == "sdxl"
    assert list(lc.open(photos / "demo/clips-builtin").buckets) == ["224x288x33"]  # upright
    assert Image.open(photos / "demo/clip-moving.webp").n_frames == 33


def test_a_model_that_was_asked_for_is_never_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(HubUnreachableError):
        run_demo(None, tmp_path / "out", model="sdxl", device="cpu", steps=1)


def test_a_folder_without_images_is_an_error(tmp_path):
    with pytest.raises(lc.LatentCacheError, match="no readable image"):
        run_demo(str(tmp_path), tmp_path / "out", model="builtin", steps=1)
