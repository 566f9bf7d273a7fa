"""Turns any decoded image into 8-bit sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageColor

from latentcache.errors import BadInputError, UsageError
from latentcache.media.images.pixels import as_image
from latentcache.media.images.tones import Tones, to_display

Colour = tuple[int, int, int]

_SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
# A transform is shared between threads, so it must not remember its last pixel.
_FLAGS = ImageCms.Flags.NOCACHE


def to_srgb(
    image: Image.Image, profile: bytes | None, tones: Tones | None = None, low_bytes: Image.Image | None = None
) -> tuple[Image.Image, Image.Image | None]:
    """Return the colours, in mode RGB or L, and the alpha if there is any. `tones` outrank the profile.

    `low_bytes` are what Pillow dropped of 16-bit colours. In linear light, they hold the shadows.
    """
    colours, alpha = _split(image)
    if tones:
        if image.mode == "I;16":
            planes = [np.asarray(image)] * 3
        else:
            high, low = (np.asarray(each.convert("RGB")) for each in (colours, low_bytes or colours))
            planes = [high[..., channel].astype(np.uint16) << 8 | low[..., channel] for channel in range(3)]
        return as_image(to_display(planes, tones)).convert("RGB"), alpha
    if colours.mode == "LAB":
        return ImageCms.applyTransform(colours, _from_lab()), alpha  # type: ignore[return-value]
    transform = transform_to_srgb(profile, colours.mode) if profile and isinstance(profile, bytes) else None
    if transform is not None:
        return transform.apply(colours), alpha
    return (colours if colours.mode in ("RGB", "L") else colours.convert("RGB")), alpha


def laid_over(background: Colour, colours: Image.Image, alpha: Image.Image | None) -> Image.Image:
    """Return the colours composited over the background."""
    if alpha is None or alpha.getextrema() == (255, 255):
        return colours
    flat = Image.new("RGB", colours.size, tuple(background))
    flat.paste(colours, mask=alpha)
    return flat


def _split(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """Return an image's colours, and its alpha if it has any."""
    if image.mode.startswith(("I", "F")):
        return _deep_grey(image)
    if image.has_transparency_data:
        grey = image.mode in ("1", "L", "LA", "La")
        both = image if image.mode in ("LA", "RGBA") else image.convert("LA" if grey else "RGBA")
        return both.convert("L" if grey else "RGB"), both.getchannel("A")
    if image.mode in ("RGB", "L", "CMYK", "LAB"):
        return image, None
    return image.convert("L" if image.mode == "1" else "RGB"), None


def _deep_grey(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """Scale deep grey levels to 8 bits. Pillow's own conversion would clip them at 255."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (12,):  # Pillow does not widen these
        white = 4095
    if not (values.min() >= 0 and values.max() <= white):
        raise BadInputError(f"grey levels outside 0 to {white}, with no telling which is white; save it as 8 or 16 bit")
    grey = Image.fromarray((values.astype(np.float32) * (255 / white) + 0.5).astype(np.uint8))
    clear = image.info.get("transparency")
    return grey, None if clear is None else Image.fromarray((values != clear).astype(np.uint8) * 255)


@lru_cache(maxsize=64)
def transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return a profile's transform, or None if it changes nothing, is damaged, or is for another kind of pixel."""
    flags = _FLAGS | (ImageCms.Flags.NOOPTIMIZE if mode == "L" else 0)  # optimised grey curves are off in the shadows
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, _SRGB, mode, "RGB", flags=flags)
    except (ImageCms.PyCMSError, OSError):
        return None
    return None if mode in ("RGB", "RGBX") and _changes_nothing(transform) else transform


def _changes_nothing(transform: ImageCms.ImageCmsTransform) -> bool:
    """Return whether a profile is one of the many spellings of sRGB. Converting costs as much as decoding."""
    levels = np.arange(0, 256, 5, dtype=np.uint8)
    lattice = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(len(levels), -1, 3)
    converted = transform.apply(Image.fromarray(lattice).convert(transform.input_mode))
    difference = np.asarray(converted, np.float32) - lattice
    return bool(np.abs(difference).max() <= 3 and np.mean(difference**2) <= 0.1)


@lru_cache(maxsize=1)
def _from_lab() -> ImageCms.ImageCmsTransform:
    return ImageCms.buildTransform(ImageCms.createProfile("LAB"), _SRGB, "LAB", "RGB", flags=_FLAGS)


def parse_colour(text: str) -> Colour:
    """Read a colour written as `white`, `#808080` or `128,128,128`."""
    spelling = f"rgb({text})" if text[:1].isdigit() and "," in text else text
    try:
        red, green, blue = ImageColor.getrgb(spelling.strip())  # type: ignore[misc]
    except ValueError:
        red = green = blue = 256
    if max(red, green, blue) > 255:
        raise UsageError(f"{text!r} is not an opaque colour. Write a name such as white, #808080 or 128,128,128.")
    return red, green, blue
