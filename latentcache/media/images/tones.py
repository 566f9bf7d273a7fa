"""Linear light, HDR and wide gamuts: the tags by which a still declares them, and the way from them to sRGB.

One fixed curve maps each pixel, so that a video does not flicker.
"""

import io
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from math import isclose
from typing import IO, Any, NamedTuple

import numpy as np

from latentcache import limits

LINEAR, SRGB, PQ, HLG = 8, 13, 16, 18  # transfer functions, as H.273 numbers them
BT2020, DISPLAY_P3 = 9, 12  # primaries
UNSTATED = 2

_WHITE = 203  # cd/m² of a white surface in HDR (BT.2408), which is 1 in linear light here
_PEAKS = {PQ: 10_000 / _WHITE, HLG: 1000 / _WHITE}
_KNEE = 0.5  # light up to here is kept, and all above it shares the rest
_HLG_GAMMA = 1.2  # for a display of 1000 cd/m²
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_TO_SRGB = {
    BT2020: np.array([[1.6605, -0.5876, -0.0729], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1188]], np.float32),
    DISPLAY_P3: np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0982]], np.float32),
}
_TOP = 65535
_BAND = 1 << 15  # pixels at a time, so that the steps between stay in the processor's cache

# The x and y of red, green and blue, as in PNG's cHRM.
_CHROMATICITIES = {BT2020: (0.708, 0.292, 0.17, 0.797, 0.131, 0.046), DISPLAY_P3: (0.68, 0.32, 0.265, 0.69, 0.15, 0.06)}
# libavif cuts deep chroma to 8 bits without rounding, unless there is alpha. That takes 3/8 of a level from U and V,
# which PQ's curve would turn into a green cast of eight levels. This is that loss in red, green and blue.
_CUT_CHROMA = (0.55, -0.28, 0.71)


class Tones(NamedTuple):
    """What the levels of a still or of a video's frame stand for."""

    transfer: int
    primaries: int
    is_limited: bool = False  # black is 16 and white 235, in 8 bits
    shift: tuple[float, float, float] = (0, 0, 0)  # levels of 8 bits to add to red, green and blue first

    @property
    def need_mapping(self) -> bool:
        """Whether the levels must be mapped. Others are shown as if they were sRGB, as browsers show video."""
        return self.transfer in (LINEAR, PQ, HLG) or self.primaries in _TO_SRGB


def to_display(planes: Sequence[np.ndarray], tones: Tones) -> np.ndarray:
    """Map red, green and blue in 16 bits to uint8 (H, W, 4)."""
    height, width = planes[0].shape
    transfer, primaries, is_limited, shift = tones
    matrix = _TO_SRGB.get(BT2020 if primaries == UNSTATED and transfer in _PEAKS else primaries)
    pixels, step = np.zeros((height, width, 4), np.uint8), max(1, _BAND // width)
    for top in range(0, height, step):
        signal = np.stack([plane[top : top + step] for plane in planes])
        if any(shift):
            signal = (signal + np.rint(np.multiply(shift, 257)).astype(np.int32)[:, None, None]).clip(0, _TOP)
        light = _linear(transfer, is_limited).take(signal, mode="wrap")
        if transfer == HLG:
            light *= _PEAKS[HLG] * np.einsum("c,chw->hw", _LUMINANCE, light) ** (_HLG_GAMMA - 1)
        if matrix is not None:
            light = np.einsum("dc,chw->dhw", matrix, light)
        if transfer in _PEAKS:
            light *= _dimming(light.max(axis=0), _PEAKS[transfer])
        levels = _srgb().take((light * _TOP + 0.5).astype(np.int32), mode="clip")
        for channel, plane in enumerate(levels):
            pixels[top : top + step, :, channel] = plane
    return pixels


def _dimming(brightest: np.ndarray, peak: float) -> np.ndarray:
    """Return one factor for all channels, which keeps the hue: a Möbius curve, smooth at the knee and 1 at the peak."""
    light = np.maximum(brightest, _KNEE)
    over = light - _KNEE
    return (_KNEE + over / (1 + over * (1 / (1 - _KNEE) - 1 / (peak - _KNEE)))) / light


@cache
def _linear(transfer: int, is_limited: bool) -> np.ndarray:
    """Return the light for each level (BT.2100): on the display, or for HLG in the scene."""
    signal = np.arange(_TOP + 1) / _TOP
    if is_limited:
        signal = ((255 * signal - 16) / 219).clip(0, 1)
    if transfer == LINEAR:
        light = signal
    elif transfer == PQ:
        root = signal ** (32 / 2523)
        light = _PEAKS[PQ] * (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
    elif transfer == HLG:
        light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    else:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return light.astype(np.float32)


@cache
def _srgb() -> np.ndarray:
    light = np.arange(_TOP + 1) / _TOP
    return (255 * np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055) + 0.5).astype("u1")


def find_tones(kind: str, file: IO[bytes], mode: str, profile: object, info: dict[Any, Any]) -> Tones | None:
    """Return what a still's pixels must be mapped from. None leaves them to their profile, or else as sRGB."""
    tones = None
    with suppress(struct.error, LookupError, ValueError):  # an invalid tag is ignored, as an invalid profile is
        if kind == "PNG" and (codes := _png_codes(file)):  # which outrank a profile
            tones = Tones(codes[1], codes[0], is_limited=not codes[3])
        elif profile and isinstance(profile, bytes):
            tones = _of_hdr_profile(profile)
        elif kind == "PNG" and "srgb" not in info:
            tones = _of_gamma(info.get("gamma", 0), info.get("chromaticity", ()))
        elif kind == "HEIC" and (stated := info.get("nclx_profile")):
            tones = Tones(stated["transfer_characteristics"], stated["color_primaries"])
        elif kind == "AVIF":
            tones = _of_avif(file, has_alpha=mode == "RGBA")
    return tones if tones and tones.need_mapping else None


def _png_codes(file: IO[bytes]) -> bytes | None:
    """Read the cICP chunk, which Pillow drops."""
    position, name = 8, b""
    while name != b"IDAT":
        file.seek(position)
        length, name = struct.unpack(">I4s", file.read(8))
        if (name, length) == (b"cICP", 4):
            return file.read(4)
        position += 12 + length
    return None


def _of_gamma(gamma: float, chromaticity: tuple[float, ...]) -> Tones:
    """Take any gamma but 1 for sRGB's. FFmpeg gives one to a frame that it saves, which must look as in its video."""
    colours, primaries = chromaticity[2:], UNSTATED
    for code, known in _CHROMATICITIES.items():
        if colours and all(isclose(*pair, abs_tol=0.005) for pair in zip(colours, known, strict=True)):
            primaries = code
    return Tones(LINEAR if isclose(gamma, 1, abs_tol=0.01) else SRGB, primaries)


@lru_cache(maxsize=64)
def _of_hdr_profile(profile: bytes) -> Tones | None:
    """Read a profile's cicp tag. Its curves alone would leave PQ and HLG dark or flat."""
    table = profile[132 : 132 + 12 * int.from_bytes(profile[128:132])]
    for name, offset, _ in struct.iter_unpack(">4sII", table):
        if name == b"cicp" and profile[offset + 9] in (PQ, HLG):
            return Tones(profile[offset + 9], profile[offset + 8])
    return None


def _of_avif(file: IO[bytes], has_alpha: bool) -> Tones | None:
    """Read the codes of the primary item, which Pillow drops. Those of a gain map's items are not the picture's."""
    tones, is_deep = None, False
    for name, content in _primary_properties(file):
        if name == b"colr" and content.startswith(b"nclx"):
            primaries, transfer, matrix = struct.unpack_from(">3H", content, 4)
            tones, is_yuv = Tones(transfer, primaries), matrix != 0
        elif name == b"pixi":
            is_deep = content[4] == 3 and content[5] > 8
    return tones._replace(shift=_CUT_CHROMA) if tones and is_deep and is_yuv and not has_alpha else tones


def _primary_properties(file: IO[bytes]) -> Iterator[tuple[bytes, bytes]]:
    file.seek(0)
    meta = dict(_boxes(dict(_boxes(file.read(limits.MIB)))[b"meta"][4:]))
    primary, tables = int.from_bytes(meta[b"pitm"][4:]), dict(_boxes(meta[b"iprp"]))
    properties, links = list(_boxes(tables[b"ipco"])), io.BytesIO(tables[b"ipma"])
    version, flags = struct.unpack(">B2xB4x", links.read(8))
    index_bytes = 1 + (flags & 1)
    while item := links.read(4 if version else 2):
        for _ in range(links.read(1)[0]):
            index = int.from_bytes(links.read(index_bytes)) % (1 << 8 * index_bytes - 1)  # the top bit is a flag
            if index and int.from_bytes(item) == primary:
                yield properties[index - 1]


def _boxes(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    start = 0
    while (length := int.from_bytes(data[start : start + 4])) >= 8:
        yield data[start + 4 : start + 8], data[start + 8 : start + length]
        start += length
