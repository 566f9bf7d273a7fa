"""Crops as the encoder gets them: their pixels, their layout in memory, and the way to the device."""

import logging
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps

from latentcache.media.images import Cutting, Window, cut, decode, device_resizing, resize, resizing
from latentcache.media.images.device_resizing import DeviceResizer
from latentcache.models.devices import is_out_of_memory
from latentcache.models.vae_encoder.transfer import Transfer, stage
from tests.sources.datasets import encoded
from tests.support import ROOT, picture, psnr

LANCZOS = Image.Resampling.LANCZOS
WINDOWS = [Window(slice(3, 35), slice(5, 45), flipped) for flipped in (False, True)]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
needs_simd = pytest.mark.skipif(not resizing.HAS_SIMD, reason="cykooz_resizer is not installed")


def every_kind():
    """Cuttings of grey and colour pictures in each orientation, and the crops that Pillow makes of them."""
    cuttings, expected = [], []
    for mode in ("RGB", "L"):
        for orientation in range(1, 9):
            image = picture(120, 90, orientation).convert(mode)
            image.getexif()[0x0112] = orientation
            cuttings.append(Cutting(decode(encoded(image, exif=image.getexif())), (60, 50), WINDOWS))
            crop = ImageOps.exif_transpose(image).resize((60, 50), LANCZOS).crop((5, 3, 45, 35)).convert("RGB")
            expected += [crop, ImageOps.mirror(crop)]
    return cuttings, expected


def flat(crops):
    return [crop for windows in crops for crop in windows]


def test_flipped_turned_and_grey_crops_are_staged_as_whole_rows():
    cuttings, expected = every_kind()
    block = stage(flat(cut(cuttings)), pin=False)
    assert block.shape == (32, 32, 40, 4)
    assert min(psnr(got[..., :3], wanted) for got, wanted in zip(block, expected, strict=True)) > 50


@pytest.mark.parametrize("scale", [0.2, 0.6, 0.9, 2.5])
def test_text_is_resized_as_pillow_does_it(scale):
    image = Image.new("RGB", (300, 200), "white")
    draw = ImageDraw.Draw(image)
    draw.fontmode = "1"
    for top in range(0, 200, 11):
        draw.text((0, top), "The quick brown fox jumps over the lazy dog " * 2, fill="black")
    size = (int(300 * scale), int(200 * scale))
    assert psnr(resize(decode(encoded(image)), size), image.resize(size, LANCZOS)) > 55


@needs_simd
def test_resizing_lets_other_threads_run():
    cutting, interval, ticks = Cutting(decode(encoded(picture(9, 9))), (2000, 2000), []), sys.getswitchinterval(), 0
    cut([cutting._replace(size=(4, 4))])
    thread = threading.Thread(target=cut, args=([cutting] * 3,))
    sys.setswitchinterval(100)  # the thread now gives up the GIL only of its own accord
    try:
        thread.start()
        while thread.is_alive():
            ticks += 1
            time.sleep(0.0001)
    finally:
        sys.setswitchinterval(interval)
    assert ticks > 1


@needs_simd
@pytest.mark.skipif(sys.platform != "linux", reason="threads are counted in /proc")
def test_the_resizer_starts_no_threads_beside_the_decoding_ones():
    program = """
import os, numpy, torch
from latentcache.media.images import Picture, resize
before = set(os.listdir("/proc/self/task"))
resize(Picture(numpy.zeros((2000, 2000, 4), "u1"), None, (2000, 2000), 1, (2000, 2000)), (1500, 1500))
assert set(os.listdir("/proc/self/task")) <= before
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_may_mix_crops_from_the_device_and_from_the_host(device):
    device, (cuttings, expected) = torch.device(device), every_kind()
    resizer = DeviceResizer(device, is_out_of_memory)
    crops = flat(resizer.cut(cuttings))
    assert {crop.device.type for crop in crops} == {device.type}
    crops[::3] = flat(cut(cuttings))[::3]
    resizer.hand_over(crops)
    batch = Transfer(device).upload(crops).cpu()
    assert min(psnr(got, wanted) for got, wanted in zip(batch, expected, strict=True)) > 50


def test_running_out_of_memory_moves_large_pictures_to_the_cpu(monkeypatch, caplog):
    resample, tried = device_resizing._resample, []

    def within_memory(pixels, extent, length):
        tried.append(pixels.shape[:2].numel())
        if tried[-1] > 20_000:
            torch.empty(1 << 60, dtype=torch.uint8)
        return resample(pixels, extent, length)

    monkeypatch.setattr(device_resizing, "_resample", within_memory)
    resizer = DeviceResizer(torch.device("cpu"), is_out_of_memory)
    images = [picture(200, 150), picture(200, 150, 1), picture(100, 75)]
    with caplog.at_level(logging.WARNING):
        crops = flat(resizer.cut([Cutting(decode(encoded(image)), (40, 30), [Window()]) for image in images]))
    assert all(psnr(crop, image.resize((40, 30), LANCZOS)) > 50 for crop, image in zip(crops, images, strict=True))
    assert tried == [30_000, 7_500, 3_000] and caplog.text.count("above 15,000 pixels are resized on the CPU") == 1

    monkeypatch.setattr(device_resizing, "_resample", lambda pixels, *_: pixels.view(7, 7))
    with pytest.raises(RuntimeError, match="invalid for input"):
        resizer.cut([Cutting(decode(encoded(images[2])), (40, 30), [Window()])])


@pytest.mark.gpu
def test_resizing_does_not_wait_for_the_encoders_stream():
    device, image = torch.device("cuda"), picture(1500, 1001)
    resizer = DeviceResizer(device, is_out_of_memory)
    cuttings = [Cutting(decode(encoded(image)), (640, 427), [Window()])]
    resizer.cut(cuttings)  # loading a kernel or allocating may wait
    torch.cuda.synchronize()
    torch.cuda._sleep(4_000_000_000)
    [[crop]] = resizer.cut(cuttings)
    assert not torch.cuda.current_stream().query()
    resizer.hand_over([crop])
    assert psnr(np.asarray(crop.cpu()), image.resize((640, 427), LANCZOS)) >= 50
