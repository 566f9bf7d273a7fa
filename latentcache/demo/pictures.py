"""The demo's dataset: drawn landscapes or a handful of the user's images, and a drawn video."""

from collections.abc import Container, Iterable, Iterator
from colorsys import hsv_to_rgb
from io import BytesIO
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from latentcache.errors import BadInputError, LatentCacheError
from latentcache.media.images import header_of
from latentcache.sizes import Size
from latentcache.sources import Item, Source, Unit, open_sources
from latentcache.storage.inputs import content

_SIZES = (Size(960, 640), Size(640, 900), Size(700, 700), Size(1280, 560))
_RIDGES = 4

_VIDEO_SIZE, VIDEO_RATE, _VIDEO_SECONDS = Size(360, 480), 30, 3


class Handful(Source):
    """A few images, held in memory."""

    def __init__(self, items: Iterable[Item]) -> None:
        self.items = {item.name: item for item in items}

    def units(self) -> Iterable[Unit]:
        return map(Unit, self.items)

    def read(self, unit: Unit, names: Container[str] | None = None) -> Iterable[Item]:
        return [self.items[unit.name]]


def pick(location: str, count: int) -> Handful:
    """Pick up to `count` readable images from all over a dataset."""
    (source,) = open_sources([location])
    units = list(source.units())
    shuffled = (units[number] for number in np.random.default_rng(0).permutation(len(units)))
    items = (item for unit in shuffled for item in source.read(unit))
    handful = Handful(islice(_readable(items), count))
    if not handful.items:
        raise LatentCacheError(f"{location} has no readable image. Name another folder, or none for drawn pictures.")
    return handful


def _readable(items: Iterable[Item]) -> Iterator[Item]:
    for item in items:
        if item.problem:
            continue
        try:
            data = content(item.image)
            if header_of(data, None).is_own_sheet:
                continue
        except BadInputError:
            continue
        yield Item(item.name, data, item.caption or "")


def draw(count: int) -> Handful:
    """Draw landscapes of mixed shapes."""
    items = []
    for seed, size in zip(range(count), cycle(_SIZES)):
        file = BytesIO()
        _lettered(_landscape(*size, np.random.default_rng(seed))).save(file, "JPEG", quality=95)
        items.append(Item(f"hills-{seed:02}.jpg", file.getvalue(), "hills under a low sun"))
    return Handful(items)


def _landscape(width: int, height: int, random: np.random.Generator) -> Image.Image:
    hue = random.random()
    sky = np.linspace(_colour(hue, 0.65, 0.65), _colour(hue + 0.3, 0.35, 1), height).astype(np.uint8)
    picture = Image.fromarray(sky[:, None]).resize((width, height))
    pen, unit = ImageDraw.Draw(picture), min(width, height)
    pen.circle((random.uniform(0.2, 0.8) * width, random.uniform(0.2, 0.4) * height), unit / 8, (255, 246, 214))
    across = np.linspace(0, width, 200)
    for ridge in range(_RIDGES):
        waves = np.sum([np.sin(across / unit * 4 * k + random.uniform(0, 7)) / k for k in (1, 2.3, 5.1, 11)], axis=0)
        outline = zip(across, (0.5 + 0.11 * ridge) * height + waves * unit / 20, strict=True)
        pen.polygon([(0, height), *outline, (width, height)], _colour(hue + 0.1, 0.4 + ridge / 10, 0.7 - ridge / 7))
    return picture


def _lettered(picture: Image.Image) -> Image.Image:
    """Write a picture's size on it, which shows at a glance whether it came back sharp and the right way round."""
    (width, height), font = picture.size, ImageFont.load_default(min(picture.size) // 9)
    ImageDraw.Draw(picture).text((width / 2, height * 0.85), f"{width} x {height}", "white", font, anchor="mm")
    return picture


def _colour(hue: float, saturation: float, value: float) -> tuple[int, ...]:
    return tuple(round(255 * level) for level in hsv_to_rgb(hue % 1, saturation, value))


def write_video(path: Path) -> None:
    """Write a pan over hills as an upright phone does: on its side, with a tag that says so. Frames show their time."""
    import av

    width, height = _VIDEO_SIZE
    scene, font = _landscape(2 * width, height, np.random.default_rng(1)), ImageFont.load_default(width // 5)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", VIDEO_RATE, {"b": "4M", "threads": "1"})
        stream.width, stream.height = height, width
        stream.set_display_rotation(-90)
        for number in range(VIDEO_RATE * _VIDEO_SECONDS):
            left = number * width // (VIDEO_RATE * _VIDEO_SECONDS)
            frame = scene.crop((left, 0, left + width, height))
            time = f"{number / VIDEO_RATE:.2f} s"
            ImageDraw.Draw(frame).text((width / 2, height * 0.85), time, "white", font, anchor="mm")
            container.mux(stream.encode(av.VideoFrame.from_image(frame.transpose(Image.Transpose.ROTATE_90))))
        container.mux(stream.encode())
