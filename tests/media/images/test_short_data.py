"""Files that are well formed but hold too few pixels. Pillow fills the rest with black or grey, without a word."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from latentcache.errors import BadInputError
from latentcache.media.images import decode, resize
from tests.caches import encode
from tests.media.images.references import ADAM7, chunk, png_by_hand
from tests.sources.datasets import encoded
from tests.support import make_folder, picture

CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
DEPTHS = {0: (1, 2, 4, 8, 16), 2: (8, 16), 3: (1, 2, 4, 8), 4: (8, 16), 6: (8, 16)}


def png(size, kind, depth, interlaced, fill, lacking=0):
    """A PNG whose last `lacking` rows of data are left out. `fill` gives the bytes of a row."""
    rows = []
    for left, top, across, down in ADAM7 if interlaced else [(0, 0, 1, 1)]:
        if width := len(range(left, size[0], across)):
            rows += [b"\0" + fill(-(-width * CHANNELS[kind] * depth // 8)) for _ in range(top, size[1], down)]
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", *size, depth, kind, 0, 0, interlaced))
    palette = chunk(b"PLTE", (bytes(range(256)) * 3)[: 3 << depth]) if kind == 3 else b""
    data = chunk(b"IDAT", zlib.compress(b"".join(rows[: len(rows) - lacking])))
    return b"\x89PNG\r\n\x1a\n" + header + palette + data + chunk(b"IEND", b"")


@pytest.mark.parametrize("interlaced", [False, True])
@pytest.mark.parametrize(("kind", "depth"), [(kind, depth) for kind in DEPTHS for depth in DEPTHS[kind]])
def test_a_png_that_lacks_even_one_row_is_refused_and_a_whole_one_never(kind, depth, interlaced):
    rng = np.random.default_rng(0)
    # The last two are the values with which the decoder marks what is still unwritten.
    fills = [rng.bytes, bytes, lambda count: b"\x5b" * count, lambda count: b"\xa4" * count]
    for size in [(1, 2), (2, 1), (9, 1), (1, 9), (16, 16), (13, 11)]:
        for fill in fills:
            whole = png(size, kind, depth, interlaced, fill)
            assert np.abs(resize(decode(whole), size).numpy() - png_by_hand(whole)).max() <= 2
            with pytest.raises(BadInputError, match="truncated"):
                decode(png(size, kind, depth, interlaced, fill, lacking=1))


def test_a_png_whose_download_stopped_in_its_reserved_space_is_refused():
    data = encoded(picture(96, 64))
    assert decode(data + bytes(100)).size == (96, 64)
    for length in range(100, len(data) - 100, 211):
        with pytest.raises(BadInputError, match="truncated"):
            decode(data[:length] + bytes(100_000))


def noise(mode):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (160, 200, 3), dtype=np.uint8)).convert(mode)


@pytest.mark.parametrize("options", [{}, {"subsampling": 0}, {"restart_marker_rows": 1}, {"optimize": True}])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_jpeg_that_was_cut_and_given_an_end_marker_is_refused(mode, options):
    data = encoded(noise(mode), "JPEG", **options)
    for share in (0.2, 0.6, 0.97):
        for at_least in (None, (10, 8)):
            with pytest.raises(BadInputError, match="JPEG file is truncated"):
                decode(data[: int(len(data) * share)] + b"\xff\xd9", at_least=at_least)
    grey = encoded(Image.new("RGB", (200, 160), (128, 128, 128)).convert(mode), "JPEG", **options)
    assert (resize(decode(grey), (200, 160)) == 128).all()


def test_a_progressive_jpeg_that_ends_in_its_first_scan_is_refused():
    data = encoded(noise("RGB"), "JPEG", progressive=True)
    with pytest.raises(BadInputError, match="truncated"):
        decode(data[: data.index(b"\xff\xda") + 60] + b"\xff\xd9")
    assert decode(encoded(Image.new("L", (50, 40), 128), "JPEG", progressive=True)).size == (50, 40)


@pytest.mark.parametrize("mode", ["RGB", "L", "1"])
def test_a_tiff_with_too_few_strips_is_refused(mode):
    data = encoded(noise(mode), "TIFF")
    taller = data.replace(struct.pack("<HHII", 257, 4, 1, 160), struct.pack("<HHII", 257, 4, 1, 320))
    assert Image.open(io.BytesIO(taller)).size == (200, 320)
    with pytest.raises(BadInputError, match="TIFF file is truncated"):
        decode(taller)


def test_such_a_file_is_skipped_and_listed(tmp_path):
    source = make_folder(tmp_path / "photos", 2)
    (source / "short.png").write_bytes(png((64, 64), 2, 8, False, np.random.default_rng(0).bytes, lacking=30))
    summary = encode(source, tmp_path / "cache")
    assert summary.samples == 2
    assert [(skip.path, "truncated" in skip.reason) for skip in summary.skipped] == [("short.png", True)]
