"""The size that an image had before img2dataset shrank it, which is the one that SDXL is conditioned on."""

from latentcache.sizes import Size

WIDTH, HEIGHT = "original_width", "original_height"
_LONGEST_SIDE = 1 << 20


def stated_size(metadata: object, file: Size) -> Size | None:
    """None unless the metadata gives a sensible size other than that of the upright `file`."""
    if not isinstance(metadata, dict) or WIDTH not in metadata:
        return None
    width, height = _side(metadata[WIDTH]), _side(metadata.get(HEIGHT))
    if not (width and height):
        return None
    # img2dataset measures the pixels as stored, and a file that it did not rewrite still has its EXIF rotation.
    is_turned = (width - height) * (file.width - file.height) < 0
    size = Size(height, width) if is_turned else Size(width, height)
    return None if size == file else size


def _side(value: object) -> int | None:
    """A table with gaps holds its whole numbers as floats."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return int(value) if 1 <= value <= _LONGEST_SIDE and value % 1 == 0 else None
