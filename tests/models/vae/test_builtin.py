import subprocess
import sys

import numpy as np
import torch
from PIL import Image, ImageOps

from latentcache.buckets import Buckets
from latentcache.models.vae.builtin import BuiltinVae
from latentcache.models.vae_encoder import Encoder
from tests.support import psnr, shared


def test_photographs_come_back_at_30_db_from_latents_of_about_unit_variance():
    vae, buckets = BuiltinVae(), Buckets.generate(resolution=512)  # larger buckets have less detail in a block
    encoder, scores, powers = Encoder(vae, "cpu"), [], []
    for file in sorted(shared("corpus/photos").glob("*.jpg")):
        photo = Image.open(file).convert("RGB")
        pixels = np.array(ImageOps.fit(photo, buckets.place(*photo.size).bucket, Image.Resampling.LANCZOS))
        latents = torch.from_numpy(encoder.submit([torch.from_numpy(pixels)]).result()).float()
        decoded = (vae.decode(latents).sample[0].permute(1, 2, 0) * 127.5 + 127.5).round().clamp(0, 255)
        scores.append(psnr(decoded.numpy(), pixels))
        powers.append(latents.square().mean((0, 2, 3)))
    assert np.mean(scores) >= 30
    assert all(0.6 < rms < 1.4 for rms in torch.stack(powers).mean(0).sqrt())


def test_the_encoder_equals_the_module_with_the_same_bits_in_any_batch_and_layout():
    rgbx = torch.randint(256, (5, 264, 200, 4), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    batch = rgbx[..., :3]
    encoder = Encoder(BuiltinVae(), "cpu", logvar=True, dtype="float32")
    latents = encoder.submit(list(batch)).result()
    expected = BuiltinVae().encode(batch.permute(0, 3, 1, 2) / 127.5 - 1).latent_dist.parameters
    np.testing.assert_allclose(latents, expected, atol=2e-5)
    planar = batch[3].permute(2, 0, 1).contiguous().permute(1, 2, 0)
    for image in (batch[3], batch[3].contiguous(), planar):
        assert np.array_equal(encoder.submit([image]).result()[0], latents[3])


def test_decoding_then_encoding_gives_the_latent_back():
    vae, generator = BuiltinVae(), torch.Generator().manual_seed(0)
    latents = torch.randn(2, 16, 3, 5, generator=generator)
    posterior = vae.encode(vae.decode(latents).sample).latent_dist
    torch.testing.assert_close(posterior.mode(), latents)
    assert 0 < (posterior.sample(generator) - posterior.mean).abs().max() < 1e-3


def test_it_needs_no_diffusers():
    code = """
import sys
from latentcache.models.vae_encoder import PRECISIONS
assert "torch" not in sys.modules
import torch
from latentcache.models.vae.builtin import BuiltinVae
from latentcache.models.vae_encoder import Encoder
Encoder(BuiltinVae()).submit([torch.zeros(8, 8, 3, dtype=torch.uint8)]).result()
assert "diffusers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
