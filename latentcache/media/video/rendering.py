"""From a decoded frame to sRGB pixels of the size that is wanted."""

import math
import struct
from collections import defaultdict

import av
import numpy as np
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter
from PIL import Image

from latentcache.errors import BadInputError
from latentcache.media.images.colour import Colour, laid_over
from latentcache.media.images.pixels import as_image, as_pixels
from latentcache.media.images.tones import BT2020, HLG, PQ, Tones, to_display
from latentcache.sizes import Size

# Without the last three, FFmpeg's conversion is up to three levels dark, and differs between processors.
_EXACT = Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT | Interpolation.BITEXACT
_UNSTATED_MATRICES = (0, 2, 3)  # as H.273 numbers them: RGB, which YUV cannot be; unspecified; reserved
_DOLBY_MATRIX = 15
# From the signs of a display matrix to EXIF's number.
_ORIENTATIONS = {
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


def find_orientation(frame: av.VideoFrame) -> int:
    """Return a frame's orientation as EXIF numbers it. `frame.rotation` would not tell a mirror from a turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix)) if matrix else (0,) * 5
    if a * d == b * c:
        return 1
    entries = [value / math.hypot(*row) for row in ((a, b), (c, d)) for value in row]
    signs = tuple(0 if abs(entry) < 0.02 else 1 if entry > 0 else -1 for entry in entries)
    if signs not in _ORIENTATIONS:
        raise BadInputError("the video is shown at a slant, not turned by a right angle; export it upright")
    return _ORIENTATIONS[signs]


def check_colours(frame: av.VideoFrame) -> None:
    if frame.side_data.get("DOVI_RPU_BUFFER") and frame.colorspace in (*_UNSTATED_MATRICES, _DOLBY_MATRIX):
        raise BadInputError("Dolby Vision profile 5, whose colours only its own players show; export it as HDR10")


class Renderer:
    """Scales each plane before it converts the colours, which is several times less work than the other way round."""

    def __init__(self) -> None:
        self._scalers: defaultdict[tuple[Size, str], VideoReformatter] = defaultdict(VideoReformatter)

    def render(self, frame: av.VideoFrame, size: Size, background: Colour) -> np.ndarray:
        """Return the frame as uint8 (H, W, 4), with an unused fourth channel."""
        if frame.format.has_palette or any(component.is_alpha for component in frame.format.components):
            frame = self._flattened(frame, background)
        if (tones := Tones(frame.color_trc, frame.color_primaries)).need_mapping:
            deep = self._converted(frame, size, "gbrp16le")
            green, blue, red = [_rows(deep, plane, "<u2")[:, : size.width] for plane in range(3)]
            return to_display([red, green, blue], tones)
        # Only planes are converted with vector instructions, so two steps take half as long as one.
        return _pixels(self._converted(self._converted(frame, size, "gbrp"), size, "rgb0"))

    def _flattened(self, frame: av.VideoFrame, background: Colour) -> av.VideoFrame:
        """Lay a frame over the background. Done after scaling, transparent colours would bleed into the edges."""
        pixels = np.ascontiguousarray(_pixels(self._converted(frame, Size(frame.width, frame.height), "rgba")))
        colours = laid_over(background, as_image(pixels).convert("RGB"), Image.fromarray(pixels[..., 3]))
        flat = av.VideoFrame.from_ndarray(np.ascontiguousarray(as_pixels(colours)[..., :3]), "rgb24")
        flat.color_trc, flat.color_primaries = frame.color_trc, frame.color_primaries
        return flat

    def _converted(self, frame: av.VideoFrame, size: Size, layout: str) -> av.VideoFrame:
        return self._scalers[size, layout].reformat(
            frame,
            *size,
            layout,
            src_colorspace=_assumed_matrix(frame),
            interpolation=Interpolation.LANCZOS | _EXACT,
            threads=1,
        )


def _assumed_matrix(frame: av.VideoFrame) -> Colorspace | None:
    """Return the colour matrix that players take for a video that names none. FFmpeg would always take BT.601."""
    if frame.colorspace not in _UNSTATED_MATRICES or frame.format.is_rgb or frame.format.has_palette:
        return None
    if frame.color_trc in (PQ, HLG) or frame.color_primaries == BT2020:
        return Colorspace.BT2020
    short, long = sorted((frame.width, frame.height))
    return Colorspace.ITU709 if short >= 720 or long >= 1280 else Colorspace.ITU601


def _rows(frame: av.VideoFrame, plane: int, dtype: str) -> np.ndarray:
    """Return a plane's rows, with the padding at the end of each."""
    return np.frombuffer(frame.planes[plane], dtype).reshape(frame.height, -1)  # type: ignore[call-overload]


def _pixels(frame: av.VideoFrame) -> np.ndarray:
    return _rows(frame, 0, "u1")[:, : 4 * frame.width].reshape(frame.height, frame.width, 4)
