import io
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from latentcache.errors import BadInputError
from latentcache.media import video
from latentcache.sizes import Size
from tests.media.video.films import ffmpeg, film, played
from tests.support import picture, psnr

COLOURS = np.array([(40, 200, 60), (200, 40, 40), (30, 60, 220), (0, 0, 0), (255, 255, 255), (128, 128, 128)])
WEIGHTS = {601: (0.299, 0.114), 709: (0.2126, 0.0722), 2020: (0.2627, 0.0593)}  # of red and blue in luma
TAGS = {601: 6, 709: 1, 2020: 9}
LOSSLESS = {"qp": "0", "preset": "ultrafast"}


def patches(signals, matrix, size=(96, 64), bits=8, full=False, **tags):
    """A video of upright bars, whose R'G'B' from 0 to 1 is converted as the standards write it."""
    red, blue = WEIGHTS[matrix]
    luma = signals @ [red, 1 - red - blue, blue]
    planes = np.stack([luma, (signals[:, 2] - luma) / (2 - 2 * blue), (signals[:, 0] - luma) / (2 - 2 * red)], 1)
    scale = 1 << (bits - 8)
    levels = planes * (256 * scale - 1 if full else np.array([219, 224, 224]) * scale)
    levels += np.array([0 if full else 16, 128, 128]) * scale
    frame = av.VideoFrame(*size, "yuv420p" if bits == 8 else "yuv420p10le")
    for plane, values in zip(frame.planes, levels.round().T, strict=True):
        rows = np.frombuffer(plane, "u1" if bits == 8 else "<u2").reshape(plane.height, -1)
        rows[:, : plane.width] = values[np.arange(plane.width) * len(values) // plane.width]

    def setup(stream):
        for name, value in ({"color_range": 2 if full else 1} | tags).items():
            setattr(stream.codec_context, name, value)

    return film([frame], options=LOSSLESS, setup=setup)


def seen(data, count):
    return played(data, 30, Size(16 * count, 16))[0, 8, 8::16].astype(int)


@pytest.mark.parametrize("matrix", WEIGHTS)
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("bits", [8, 10])
def test_tagged_colours(matrix, full, bits):
    data = patches(COLOURS / 255, matrix, bits=bits, full=full, colorspace=TAGS[matrix])
    assert np.abs(seen(data, 6) - COLOURS).max() <= 2


@pytest.mark.parametrize(
    ("size", "matrix"),
    [((1280, 720), 709), ((720, 1280), 709), ((1280, 536), 709), ((720, 576), 601), ((480, 832), 601)],
)
def test_untagged_colours_go_by_size(size, matrix):
    assert np.abs(seen(patches(COLOURS / 255, matrix, size), 6) - COLOURS).max() <= 2


def linear(levels):
    return np.where(levels <= 10, levels / 255 / 12.92, ((levels / 255 + 0.055) / 1.055) ** 2.4)


def hdr_signal(nits, transfer):
    """BT.2100, in the direction that a camera takes."""
    if transfer == 16:
        power = (nits / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    luminance = np.maximum(nits @ [0.2627, 0.678, 0.0593], 1e-9)[:, None] / 1000
    scene = nits / 1000 * luminance ** (-0.2 / 1.2)
    return np.where(
        scene <= 1 / 12, np.sqrt(3 * scene), 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    )


@pytest.mark.parametrize("transfer", [16, 18])
def test_hdr_keeps_midtones_and_the_order_of_highlights(transfer):
    to_2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])  # BT.2087
    midtones = np.array([(0, 0, 0), (118, 118, 118), (170, 120, 90), (60, 150, 70), (60, 80, 180)])
    nits = np.concatenate([203 * linear(midtones) @ to_2020.T, np.repeat([[203], [400], [1000]], 3, axis=1)])
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer}
    found = seen(patches(hdr_signal(nits, transfer), 2020, (128, 64), 10, **tags), 8)
    assert np.abs(found[:5] - midtones).max() <= 3
    white, brighter, peak = found[5:, 1]
    assert 220 < white < brighter - 8 < peak - 12 and peak >= 248
    assert np.ptp(found[5:], axis=1).max() <= 1


def test_display_p3_is_converted():
    in_p3 = np.array([(234, 51, 35), (128, 128, 128)])  # the first is sRGB's red
    found = seen(patches(in_p3 / 255, 709, bits=10, colorspace=1, color_primaries=12, color_trc=1), 2)
    assert np.abs(found - [(255, 0, 0), (128, 128, 128)]).max() <= 6


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_turns_and_mirrors(degrees, mirrored):
    stored = np.asarray(picture(96, 64))
    data = film([stored], options=LOSSLESS, setup=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored))
    shown = np.rot90(stored, degrees // 90)
    assert psnr(played(data, 30)[0], shown[:, ::-1] if mirrored else shown) > 35


def test_a_slant_is_refused():
    with pytest.raises(BadInputError, match="slant"):
        video.probe(film(1, setup=lambda stream: stream.set_display_rotation(30)))


def test_wide_pixels_are_widened_before_the_turn():
    def setup(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)
        stream.set_display_rotation(90)

    data = film([np.asarray(picture(96, 64))], options=LOSSLESS, setup=setup)
    assert psnr(played(data, 30)[0], np.rot90(np.asarray(picture(144, 64)))) > 35


def test_interlaced_motion_has_no_comb(tmp_path):
    fields = [np.roll(np.asarray(picture(96, 64)), 8 * number, axis=1) for number in range(20)]
    (tmp_path / "fields.mp4").write_bytes(film(fields, 50, options=LOSSLESS))
    weave = ["-vf", "interlace=lowpass=off", "-flags", "+ildct+ilme", "-crf", 8]
    ffmpeg("-i", tmp_path / "fields.mp4", *weave, tmp_path / "woven.mp4")
    frames = played(tmp_path / "woven.mp4", 25)
    assert len(frames) == 10
    assert min(psnr(frame, field) for frame, field in zip(frames, fields[::2], strict=True)) > 30


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mov", "-c:v prores_ks -pix_fmt yuva444p10le"),
        ("a.webm", "-c:v libvpx-vp9 -pix_fmt yuva420p -lossless 1"),
        ("a.mov", "-c:v qtrle"),
        ("a.png", None),
    ],
)
def test_transparency_shows_the_background(tmp_path, name, codec):
    first, second = Image.new("RGBA", (64, 32), (0, 255, 0, 0)), Image.new("RGBA", (64, 32), (9, 9, 9, 255))
    first.paste((200, 40, 40, 255), (0, 0, 32, 32))
    first.save(tmp_path / "a.png", save_all=True, append_images=[second], duration=100)
    if codec:
        ffmpeg("-i", tmp_path / "a.png", "-r", 10, *codec.split(), tmp_path / name)
    row = played(tmp_path / name, 10, Size(32, 16), background=(0, 0, 255))[0, 8].astype(int)
    assert np.abs(row[[4, 28]] - [(200, 40, 40), (0, 0, 255)]).max() <= 3


def test_an_animation_is_turned_as_a_still_is():
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    more = {"exif": exif, "lossless": True, "duration": 100}
    picture(96, 64).save(file, "WEBP", save_all=True, append_images=[picture(96, 64, 1)], **more)
    assert np.array_equal(played(file.getvalue(), 10), [np.rot90(picture(96, 64, seed), -1) for seed in (0, 1)])
