"""Stills that are tagged linear, PQ or HLG come out as the sRGB scene that they were made from."""

import io
import struct
import zlib

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

from latentcache.media.images import decode, header_of
from tests.media.video.films import film, played
from tests.support import need, picture, psnr, shared

LINEAR, SRGB, PQ, HLG = 8, 13, 16, 18
BT709, BT2020 = 1, 9
# Dark enough that nothing lies above the knee, where HDR is compressed.
SCENE = (np.asarray(picture(96, 64)) * 0.7).astype(np.uint8)
TO_2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])  # BT.2087


def signal(transfer, primaries, scene=SCENE):
    """From 0 to 1, by the forward formulas of BT.2100."""
    light = np.where(scene <= 10, scene / 255 / 12.92, ((scene / 255 + 0.055) / 1.055) ** 2.4)
    light = light @ TO_2020.T if primaries == BT2020 else light
    if transfer == PQ:
        power = (light * 203 / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    if transfer == HLG:
        shown = light * 203 / 1000
        seen = shown * np.maximum(shown @ [0.2627, 0.6780, 0.0593], 1e-9)[..., None] ** (1 / 1.2 - 1)
        curve = 0.17883277 * np.log(np.maximum(12 * seen - 0.28466892, 1e-9)) + 0.55991073
        return np.where(seen <= 1 / 12, np.sqrt(3 * seen), curve)
    return light


def png(values, **chunks):
    """Of 16 bits, with one, three or four channels."""
    height, width, channels = values.shape
    rows = b"".join(b"\0" + row.tobytes() for row in np.rint(values * 65535).astype(">u2"))
    header = struct.pack(">IIBB3x", width, height, 16, {1: 0, 3: 2, 4: 6}[channels])
    parts = {"IHDR": header, **chunks, "IDAT": zlib.compress(rows), "IEND": b""}
    named = [name.encode() + data for name, data in parts.items()]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(each) - 4).to_bytes(4) + each + zlib.crc32(each).to_bytes(4) for each in named
    )


def cicp(transfer, primaries, full=1):
    return bytes([primaries, transfer, 0, full])


def gamma(value):
    return round(value * 100_000).to_bytes(4)


def saved(values, kind, **options):
    Image.fromarray(np.rint(values * 255).astype(np.uint8)).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def shown(data, **options):
    return decode(data, **options).pixels[..., :3]


@pytest.mark.parametrize(("transfer", "primaries"), [(LINEAR, BT709), (LINEAR, BT2020), (PQ, BT2020), (HLG, BT2020)])
def test_a_png_gives_its_scene_and_the_pixels_of_a_video_of_it(transfer, primaries):
    values = signal(transfer, primaries)
    still = shown(png(values, cICP=cicp(transfer, primaries)))
    assert np.abs(still.astype(int) - SCENE).max() <= 1
    assert psnr(shown(png((16 + 219 * values) / 255, cICP=cicp(transfer, primaries, full=0))), SCENE) > 50

    def tag(stream):
        stream.codec_context.color_trc, stream.codec_context.color_primaries = transfer, primaries

    frame = av.VideoFrame.from_ndarray(np.rint(values * 65535).astype(np.uint16), "rgb48le").reformat(format="gbrp16le")
    frame.color_trc, frame.color_primaries = transfer, primaries
    assert psnr(played(film([frame], kind="matroska", codec="ffv1", setup=tag), 30)[0], still) > 50


def test_a_gamma_of_one_is_linear_light_with_all_its_shadows():
    ramp = np.broadcast_to(np.arange(256)[None, :, None], (2, 256, 3))
    light, one = signal(LINEAR, BT709, ramp), gamma(1)
    half_clear = np.dstack([light, np.broadcast_to([[1], [0]], (2, 256))])
    assert np.array_equal(shown(png(light, gAMA=one)), ramp)
    assert np.array_equal(shown(png(light[..., :1], gAMA=one)), ramp)
    assert np.array_equal(shown(png(half_clear, gAMA=one)), [ramp[0], np.full((256, 3), 255)])
    corners = b"".join(map(gamma, (0.3127, 0.329, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046)))
    assert psnr(shown(png(signal(LINEAR, BT2020), gAMA=one, cHRM=corners)), SCENE) > 50


@pytest.mark.parametrize(
    "chunks",
    [
        {},
        {"gAMA": gamma(0.45455)},
        {"gAMA": gamma(1 / 1.961), "cICP": cicp(1, BT709)},
        {"gAMA": gamma(1), "sRGB": b"\0"},
        {"gAMA": gamma(1), "cICP": cicp(SRGB, BT709)},
        {"cICP": b"\x09"},
    ],
)
def test_other_files_keep_their_pixels_and_their_ids(chunks):
    data = png(SCENE / 255, **chunks)
    assert np.array_equal(shown(data), SCENE) and header_of(data, None).revision == 0


def test_a_mask_keeps_its_levels():
    assert np.array_equal(shown(png(SCENE / 255, gAMA=gamma(1)), is_mask=True), SCENE)


@pytest.mark.parametrize("transfer", [PQ, HLG])
@pytest.mark.parametrize("kind", ["AVIF", "HEIF", "JPEG", "WEBP", "TIFF"])
def test_the_codes_of_other_formats(kind, transfer):
    values = signal(transfer, BT2020)
    if kind == "AVIF":
        plain = saved(values, kind, quality=100, subsampling="4:4:4")
        data = plain.replace(b"nclx\0\x01\0\x0d", b"nclx" + struct.pack(">HH", BT2020, transfer))
    elif kind == "HEIF":
        need("pillow_heif")
        import pillow_heif

        deep = pillow_heif.from_bytes("RGB;16", (96, 64), np.rint(values * 65535).astype("<u2").tobytes())
        codes = {"color_primaries": BT2020, "transfer_characteristics": transfer, "matrix_coefficients": 9}
        deep.save(file := io.BytesIO(), quality=-1, chroma=444, **codes)
        data = file.getvalue()
    else:
        profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
        entry = struct.pack(">4sII", b"cicp", len(profile), 12)  # in place of the first tag, its description
        profile = profile[:132] + entry + profile[144:] + b"cicp\0\0\0\0" + cicp(transfer, BT2020)
        data = saved(
            values,
            kind,
            icc_profile=profile,
            **({"quality": 100, "subsampling": 0} if kind == "JPEG" else {"lossless": True}),
        )
    assert psnr(shown(data), SCENE) > 34
    assert header_of(data, None).revision == 1


def test_a_real_hdr_avif_has_no_cast():
    file = shared("corpus/colour/hdr-rec2020-seine.avif")
    still = shown(file.read_bytes())
    assert psnr(still, Image.open(shared("corpus/colour/gainmap-seine.jpg"))) > 26  # graded by another curve
    with av.open(file) as container:
        frame = next(container.decode(video=0)).reformat(format="rgb48le")
    error = still.astype(float) - shown(png(frame.to_ndarray() / 65535, cICP=cicp(PQ, BT2020)))
    assert np.ptp(error.mean((0, 1))) < 3  # 5.8 as Pillow gives it
