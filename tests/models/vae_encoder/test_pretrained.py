"""The real SD and SDXL weights, at a small size. Skipped without the hub."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from latentcache.models.vae_encoder import Encoder
from latentcache.models.vae_encoder.fused import Fused
from latentcache.models.vae_encoder.operators import Operators
from tests.models.vae_encoder.oracle import TensorCores, error, pretrained, stock_latents
from tests.support import shared


def photos(every):
    files = sorted(shared("corpus/photos").glob("*.jpg"))[::every]
    return [torch.from_numpy(np.array(ImageOps.fit(Image.open(file).convert("RGB"), (128, 96)))) for file in files]


@pytest.mark.parametrize("repo", ["stabilityai/sdxl-vae", "stabilityai/sd-vae-ft-mse"])
def test_float32_equals_stock_with_and_without_rescaling(repo):
    vae, batch = pretrained(repo), photos(99)
    expected = stock_latents(vae, batch)
    encoder = Encoder(vae, "cpu", "float32", dtype="float32")
    assert error(encoder.submit(batch).result(), expected) < 5e-4
    assert encoder.describe()["path"] == "fused"
    rescaled = Fused(vae, Operators(), torch.device("cpu"), torch.float32, logvar=False, scale=1 / 32)
    assert error(rescaled(torch.stack(batch)), expected) < 5e-4


def test_sdxl_in_float16_is_finite_and_within_two_percent(caplog):
    vae, batch = pretrained("stabilityai/sdxl-vae"), photos(12)
    encoder = Encoder(vae, "cpu", "float16")
    with TensorCores():
        latents = encoder.submit(batch).result()
    assert encoder.describe() == {"device": "cpu", "precision": "float16", "path": "fused"}
    assert "redone" not in caplog.text
    assert np.mean(list(map(error, latents, stock_latents(vae, batch)))) < 0.02
