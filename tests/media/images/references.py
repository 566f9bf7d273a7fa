"""What an image should look like, worked out apart from the package."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from latentcache.media.images import decode

ADAM7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def managed(path):
    """A full Pillow decode: upright, through the profile, over white."""
    if path.suffix == ".jxl":
        pytest.importorskip("pillow_jxl")
    if path.name.startswith(("hdr-", "hlg-")):  # Pillow cannot map these; test_tones.py checks their colours
        return Image.fromarray(decode(path.read_bytes()).pixels[..., :3])
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith("I"):
        image = Image.fromarray(np.round(np.asarray(image) / 257).astype(np.uint8))
    alpha = image.getchannel("A") if image.mode in ("LA", "RGBA") else None
    if profile := image.info.get("icc_profile"):
        colours = image.convert(image.mode[:-1]) if alpha else image
        flags = ImageCms.Flags.NOOPTIMIZE if colours.mode == "L" else 0
        srgb = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(colours, io.BytesIO(profile), srgb, outputMode="RGB", flags=flags)
    image = image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


def png_by_hand(data):
    """A PNG over white as floats from 0 to 255, by the specification. Pillow misreads some transparent colours."""
    chunks, offset = {}, 8
    while offset < len(data):
        length, name = struct.unpack_from(">I4s", data, offset)
        chunks[name] = chunks.get(name, b"") + data[offset + 8 : offset + 8 + length]
        offset += length + 12
    width, height, depth, kind, _, _, interlaced = struct.unpack(">IIBBBBB", chunks[b"IHDR"])
    channels = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[kind]
    stream, samples = io.BytesIO(zlib.decompress(chunks[b"IDAT"])), np.zeros((height, width, channels), int)
    for left, top, across, down in ADAM7 if interlaced else [(0, 0, 1, 1)]:
        if (part := samples[top::down, left::across]).size:
            part[:] = _unfilter(stream, part.shape, depth)
    alpha = np.ones((height, width, 1))
    if kind == 3:
        colours = np.frombuffer(chunks[b"PLTE"], np.uint8).reshape(-1, 3)[samples[..., 0]] / 255
        alpha = np.frombuffer(chunks.get(b"tRNS", b"").ljust(256, b"\xff"), np.uint8)[samples] / 255
    elif kind in (4, 6):
        colours, alpha = np.split(samples / (2**depth - 1), [channels - 1], axis=2)
    else:
        colours = samples / (2**depth - 1)
        if b"tRNS" in chunks:
            alpha = (samples != np.frombuffer(chunks[b"tRNS"], ">u2")).any(axis=2, keepdims=True)
    if chunks.get(b"gAMA") == (100_000).to_bytes(4):
        colours = np.where(colours <= 0.0031308, 12.92 * colours, 1.055 * colours ** (1 / 2.4) - 0.055)
    return np.broadcast_to(255 * (colours * alpha + 1 - alpha), (height, width, 3))


def _unfilter(stream, shape, depth):
    height, width, channels = shape
    length, step = -(-width * channels * depth // 8), max(1, channels * depth // 8)
    rows, above = [], [0] * (step + length)
    for _ in range(height):
        kind, row = stream.read(1)[0], [0] * step + list(stream.read(length))
        for index in range(step, len(row)):
            a, b, c = row[index - step], above[index], above[index - step]
            paeth = min((abs(b - c), 0, a), (abs(a - c), 1, b), (abs(a + b - 2 * c), 2, c))[2]
            row[index] = (row[index] + (0, a, b, (a + b) // 2, paeth)[kind]) % 256
        bits = np.unpackbits(np.array(row[step:], np.uint8))[: width * channels * depth]
        rows.append(bits.reshape(width, channels, depth) @ (1 << np.arange(depth)[::-1]))
        above = row
    return rows
