"""Probing, decoding and resizing, against Pillow and LittleCMS used in the plainest way."""

import io
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageFile, ImageOps, PngImagePlugin

from latentcache.errors import BadInputError
from latentcache.media.images import Cutting, Window, decode, headers, probe, resize, resize_mask, resizing
from latentcache.media.images.device_resizing import DeviceResizer
from latentcache.models.devices import is_out_of_memory
from tests.media.images.references import chunk, managed, png_by_hand
from tests.sources.datasets import encoded
from tests.support import picture, psnr, shared

SCENE = picture(120, 72)
LANCZOS = Image.Resampling.LANCZOS


def pixels(data, **options):
    decoded = decode(data, **options)
    assert decoded.size == probe(data)
    return resize(decoded, decoded.size).numpy()


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8))


def paths(decoded, size, monkeypatch):
    """The picture resized by each route. The device's route runs on the CPU here."""
    yield "SIMD", resize(decoded, size)
    with monkeypatch.context() as patch:
        patch.setattr(resizing, "HAS_SIMD", False)
        yield "Pillow", resize(decoded, size)
    yield "device", DeviceResizer(torch.device("cpu"), is_out_of_memory).cut([Cutting(decoded, size, [Window()])])[0][0]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM", "HEIF", "JXL"])
def test_formats(kind):
    if kind == "HEIF":
        pytest.importorskip("pillow_heif").register_heif_opener()
    if kind == "JXL":
        pytest.importorskip("pillow_jxl")
    data = encoded(SCENE, kind, **({} if kind == "TIFF" else {"quality": 95}))
    assert psnr(pixels(data), SCENE) > 29
    for length in (len(data) // 2, 20):
        with pytest.raises(BadInputError, match=r"truncated|not an image"):
            decode(data[:length])
    with pytest.raises(BadInputError, match="more than 8,639 pixels; --max-pixels"):
        probe(data, max_pixels=120 * 72 - 1)


@pytest.mark.parametrize("size", [(8, 8), (256, 128), (120, 100), (1000, 750), (513, 37), (9000, 3)])
@pytest.mark.parametrize("container", [False, True])
def test_jpeg_xl_sizes_are_read_without_the_decoder(size, container):
    pytest.importorskip("pillow_jxl")
    assert probe(encoded(Image.new("RGB", size), "JXL", effort=1, use_container=container)) == size


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    headers.opener.cache_clear()
    with pytest.raises(BadInputError, match=r"HEIC needs .*pip install '\.\[formats\]'"):
        probe(b"\0\0\0\x18ftypheic" + bytes(100))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "late PNG", "WEBP", "AVIF", "TIFF", "HEIF", "repacked JPEG"])
@pytest.mark.parametrize("orientation", range(10))
def test_orientations(kind, orientation, tmp_path):
    reference = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded(SCENE, exif=exif(orientation)))))
    if kind in ("HEIF", "AVIF", "repacked JPEG") and orientation in (0, 9):
        orientation = 1  # their writers take nothing else
    if kind == "HEIF":
        pytest.importorskip("pillow_heif").register_heif_opener()
    if kind == "late PNG":
        data = encoded(SCENE)[:-12] + chunk(b"eXIf", exif(orientation)[6:]) + chunk(b"IEND", b"")
    elif kind == "repacked JPEG":
        pytest.importorskip("pillow_jxl")
        SCENE.save(tmp_path / "a.jpg", exif=exif(orientation))
        data = encoded(Image.open(tmp_path / "a.jpg"), "JXL", lossless_jpeg=True)
    else:
        data = encoded(SCENE, kind, exif=exif(orientation))
    assert psnr(pixels(data), reference) > 30
    half = (reference.width // 2, reference.height // 2)
    assert psnr(resize(decode(data, at_least=half), half), reference.resize(half, LANCZOS)) > 30
    assert psnr(resize_mask(decode(data), half, from_alpha=False), reference.convert("L").resize(half)) > 30


def test_damaged_exif_and_profiles_do_not_spoil_a_picture():
    grey_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
    for options in ({"exif": b"Exif\0\0nonsense"}, {"icc_profile": b"nonsense"}, {"icc_profile": grey_profile}):
        assert np.array_equal(pixels(encoded(SCENE, **options)), SCENE)


def test_bytes_after_the_end_of_a_jpeg_are_ignored():
    data = encoded(SCENE, "JPEG")
    assert np.array_equal(pixels(data + b"\xff\xdaa film" + bytes(100)), pixels(data))


def test_a_large_text_chunk_is_accepted():
    info = PngImagePlugin.PngInfo()
    info.add_text("workflow", "x" * 3_000_000, zip=True)
    assert np.array_equal(pixels(encoded(SCENE, pnginfo=info)), SCENE)
    info.add_text("history", "x" * (33 << 20), zip=True)
    with pytest.raises(BadInputError, match="text in the PNG is larger than the limit of 32 MiB"):
        probe(encoded(SCENE, pnginfo=info))


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_the_first_frame_is_taken(kind):
    assert psnr(pixels(encoded(SCENE, kind, save_all=True, append_images=[picture(120, 72, 1)])), SCENE) > 29


def test_deep_greys_are_scaled():
    levels = np.arange(256).reshape(16, 16)
    deep = Image.fromarray((levels * 257).astype(np.uint16))
    files = [encoded(deep, kind) for kind in ("PNG", "TIFF", "PPM")]
    for data in [*files, encoded(Image.fromarray((levels / 255).astype(np.float32)), "TIFF")]:
        assert np.array_equal(pixels(data), np.dstack([levels] * 3))
    for values in (levels, np.full((4, 4), np.nan)):
        with pytest.raises(BadInputError, match="no telling which is white"):
            decode(encoded(Image.fromarray(values.astype(np.float32)), "TIFF"))


def test_transparency_is_laid_over_the_background_and_can_be_kept():
    layered = np.zeros((4, 6, 4), np.uint8)
    layered[..., 0], layered[..., 3] = 200, [0, 0, 128, 128, 255, 255]
    data = encoded(Image.fromarray(layered))
    assert pixels(data)[0, ::2].tolist() == [[255, 255, 255], [227, 127, 127], [200, 0, 0]]
    assert pixels(data, background=(0, 0, 100))[0, ::2].tolist() == [[0, 0, 100], [100, 0, 50], [200, 0, 0]]
    assert np.array_equal(resize_mask(decode(data, alpha=True), (6, 4), from_alpha=True), layered[..., 3])
    assert resize_mask(decode(encoded(SCENE), alpha=True), (3, 2), from_alpha=True).tolist() == [[255] * 3] * 2


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "not an image"),
        (encoded(noise(99, 99), "JPEG")[:3000], "JPEG file is truncated"),
        (encoded(noise(99, 99), "JPEG")[:3000] + bytes(50_000), "JPEG file is truncated"),
        (encoded(SCENE)[:8] + chunk(b"IHDR", struct.pack(">IIB4x", 60_000, 60_000, 8)) + chunk(b"IDAT", b""), "pixels"),
    ],
    ids=["empty", "LFS", "HTML", "PostScript", "truncated", "unfilled", "bomb"],
)
def test_bad_files_have_their_own_reasons(data, reason):
    with pytest.raises(BadInputError, match=reason):
        decode(data)


def test_truncation_is_refused_even_if_the_program_told_pillow_to_allow_it(monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    for kind in ("JPEG", "PNG", "BMP", "GIF"):
        data = encoded(noise(99, 99), kind)
        assert pixels(data).shape == (99, 99, 3)
        with pytest.raises(BadInputError, match="truncated"):
            decode(data[: len(data) // 2])
    assert ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.filterwarnings("error")
def test_the_pixel_limit_is_ours_and_not_pillows(monkeypatch):
    for kind in ("TIFF", "GIF", "PNG"):
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
        assert decode(encoded(SCENE, kind)).size == SCENE.size


def test_pngsuite():
    files = sorted(shared("corpus/pngsuite").glob("*.png"))
    assert len(files) == 161
    for file in files:
        assert np.abs(pixels(file.read_bytes()) - png_by_hand(file.read_bytes())).max() <= 1.5, file.name


def test_colour_files_match_their_srgb_twins():
    parrots = Image.open(shared("corpus/photos/kodak-23-parrots.png"))
    twins = {"made-adobe-rgb-parrots.jpg": 41, "made-display-p3-parrots.webp": 39, "made-cmyk-icc-parrots.jpg": 32}
    for name, least in twins.items():
        assert psnr(pixels(shared(f"corpus/colour/{name}").read_bytes()), parrots) > least
    for space in ("acescg", "rec2020"):
        linear = shared(f"corpus/colour/pair-{space}-linear-16bit.png").read_bytes()
        assert psnr(pixels(linear), Image.open(shared(f"corpus/colour/pair-{space}-srgb.png")).convert("RGB")) > 38


def test_threads_share_a_colour_transform():
    data = shared("corpus/colour/adobe-rgb-rocket.jpg").read_bytes()
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(result, pixels(data)) for result in pool.map(pixels, [data] * 8))


@pytest.mark.parametrize("folder", ["photos", "colour", "exif-orientation"])
def test_every_route_is_within_45_db_over_the_corpus(folder, monkeypatch):
    files = [file for file in sorted(shared(f"corpus/{folder}").iterdir()) if file.suffix not in ("", ".md")]
    for index, file in enumerate(files):
        data, reference = file.read_bytes(), managed(file)
        assert probe(file) == reference.size
        # Where a half, a quarter and an eighth are first tried, and so are at their worst.
        shrink = (3.01, 8.01, 3.4, 20.1, 1.7)[index % 5]
        size = (max(4, int(reference.width / shrink)), max(4, int(reference.height / shrink)))
        expected = reference.resize(size, LANCZOS)
        for route, resized in paths(decode(data, at_least=size), size, monkeypatch):
            assert psnr(resized, expected) >= 45, (file.name, size, route)


def test_routes_agree_at_any_size(monkeypatch):
    rng = np.random.default_rng(0)
    for _ in range(40):
        width, height = (int(side) for side in np.exp(rng.uniform(0, 6.3, 2)))
        size = [int(side) for side in np.ceil(np.array([width, height]) * np.exp(rng.uniform(-3, 1)))]
        image = noise(width, height).convert(rng.choice(["RGB", "L"]))
        expected = image.resize(size, LANCZOS).convert("RGB")
        for route, resized in paths(decode(encoded(image)), tuple(size), monkeypatch):
            assert resized.dtype == torch.uint8 and resized.shape == (size[1], size[0], 3)
            assert psnr(resized, expected) >= 45, (image.size, size, route)


@pytest.mark.parametrize("size", [(1601, 1207), (1603, 1201), (1600, 1205)])
def test_a_draft_is_kept_only_if_it_is_faithful(size, monkeypatch):
    stripes = np.indices(size[::-1])[1] // 3 % 2 * 255
    for image, drafted in (picture(*size), True), (Image.fromarray(stripes.astype(np.uint8)), False):
        data = encoded(image, "JPEG", quality=95)
        for target in ((520, 390), (190, 143), (71, 53)) if drafted else ((520, 390),):
            decoded = decode(data, at_least=target)
            assert (decoded.pixels.shape[1] < size[0]) == drafted
            expected = Image.open(io.BytesIO(data)).resize(target, LANCZOS).convert("RGB")
            assert all(psnr(resized, expected) >= 45 for _, resized in paths(decoded, target, monkeypatch))
