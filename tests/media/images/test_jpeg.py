"""Our own reading of JPEG headers, against Pillow's plug-in."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps, JpegImagePlugin

from latentcache.errors import BadInputError
from latentcache.media.images import decode, jpeg, probe, resize
from tests.sources.datasets import encoded
from tests.support import picture

SCENE = picture(40, 24)
PLAIN = encoded(SCENE, "JPEG")


def with_segments(*segments):
    return (
        PLAIN[:2]
        + b"".join(struct.pack(">BBH", 255, code, len(data) + 2) + data for code, data in segments)
        + PLAIN[2:]
    )


def exif(order, orientation, kind):
    value = struct.pack(order + ("H2x" if kind == 3 else "I"), orientation)
    table = struct.pack(order + "HIHHHI", 42, 8, 1, 0x0112, kind, 1) + value + bytes(4)
    return 0xE1, b"Exif\0\0" + (b"II" if order == "<" else b"MM") + table


def xmp(text):
    return 0xE1, b"http://ns.adobe.com/xap/1.0/\0" + text


def assert_as_pillow(data):
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    assert probe(data) == expected.size
    assert np.array_equal(resize(decode(data), expected.size), expected)


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_an_orientation_is_found_however_it_is_stated(orientation):
    for order in "<>":
        for kind in (3, 4):
            assert_as_pillow(with_segments(exif(order, orientation, kind)))
        assert_as_pillow(with_segments(exif(order, orientation, 3), xmp(b'tiff:Orientation="8"')))
    for text in (b'tiff:Orientation="%d"', b"<tiff:Orientation>%d<"):
        assert_as_pillow(with_segments(xmp(text % orientation)))


def test_a_profile_in_several_segments_and_stray_bytes_between_them():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    pieces = [(0xE2, b"ICC_PROFILE\0\2\2" + profile[100:]), (0xE2, b"ICC_PROFILE\0\1\2" + profile[:100])]
    assert jpeg.read_header(io.BytesIO(with_segments(*pieces))).profile == profile
    assert jpeg.read_header(io.BytesIO(with_segments(pieces[0]))).profile is None
    for stray in (b"\xff\xff", b"junk", b"\xff\0", bytes(3)):
        assert_as_pillow(PLAIN.replace(b"\xff\xdb", stray + b"\xff\xdb", 1))


@pytest.mark.filterwarnings("ignore")
def test_whatever_pillow_decodes_has_the_same_pixels_or_is_short():
    rng, base, compared = np.random.default_rng(0), with_segments(exif("<", 6, 3), (0xFE, b"a comment")), 0
    for _ in range(1500):
        data = bytearray(base)
        data[rng.integers(3, 260)] = rng.choice([0, 1, 255, rng.integers(256)])
        try:
            image = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
            if image.width * image.height > 10_000:
                continue
            expected = ImageOps.exif_transpose(image).convert("RGB")
        except Exception:
            continue
        try:
            assert np.array_equal(resize(decode(bytes(data)), expected.size), expected)
            compared += 1
        except BadInputError as error:
            assert "is truncated" in str(error) and image.getpixel((-1, -1)) == (128, 128, 128)
    assert compared > 800


def test_every_cut_of_a_header_is_refused():
    for length in range(3, PLAIN.index(b"\xff\xda") + 2):
        with pytest.raises(BadInputError, match="truncated"):
            probe(PLAIN[:length])


@pytest.mark.parametrize("at_least", [None, (40, 8)])
def test_a_lossless_jpeg_is_decoded_at_its_full_size(at_least):
    segments = {
        0xC3: struct.pack(">BHHB", 8, 80, 400, 1) + b"\1\x11\0",
        0xC4: b"\0\1" + bytes(16),  # one code of one bit: the same as the pixel before
        0xDA: b"\1\1\0\1\0\0",
    }
    header = b"".join(struct.pack(">BBH", 255, code, len(data) + 2) + data for code, data in segments.items())
    pixels = decode(b"\xff\xd8" + header + bytes(400 * 80 // 8) + b"\xff\xd9", at_least=at_least).pixels
    assert pixels.shape == (80, 400, 1) and (pixels == 128).all()
