"""One picture: for a few samples, the source, its crop and its decoded latent side by side."""

from dataclasses import dataclass
from math import log10

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from latentcache.images import decode, resize
from latentcache.sizes import Size

_HEIGHT, _GAP, _LABEL = 256, 20, 28
_PAGE, _INK = "#f6f5f1", "#1c2230"


@dataclass(frozen=True)
class Row:
    original_size: tuple[int, int]
    source: Image.Image  # resized to cover its bucket
    box: tuple[int, int, int, int]
    decoded: Image.Image

    @classmethod
    def of(cls, data: bytes, resized: Size, corner: tuple[int, int], decoded: Image.Image) -> "Row":
        picture, (left, top) = decode(data, at_least=resized), corner
        source = Image.fromarray(resize(picture, resized).contiguous().numpy())
        return cls(picture.size, source, (left, top, left + decoded.width, top + decoded.height), decoded)

    @property
    def psnr(self) -> float:
        error = np.square(np.asarray(self.source.crop(self.box), float) - np.asarray(self.decoded, float)).mean()
        return 10 * log10(255**2 / max(error, 1e-4))

    def cells(self) -> list[tuple[str, Image.Image]]:
        dimmed = Image.eval(self.source, lambda level: level // 3)
        dimmed.paste(self.source.crop(self.box), self.box)
        scale = _HEIGHT / self.source.height
        cells = {
            "source, {} x {}".format(*self.original_size): dimmed,
            "crop, {} x {}".format(*self.decoded.size): self.source.crop(self.box),
            f"decoded latent, {self.psnr:.1f} dB": self.decoded,
        }
        return [(label, p.resize((round(p.width * scale), round(p.height * scale)))) for label, p in cells.items()]


def side_by_side(rows: list[Row]) -> Image.Image:
    table = [row.cells() for row in rows]
    column = max(200, *(picture.width for cells in table for _, picture in cells)) + _GAP
    line = _LABEL + _HEIGHT + _GAP
    sheet = Image.new("RGB", (_GAP + 3 * column, _GAP + len(rows) * line), _PAGE)
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(16)
    for y, cells in enumerate(table):
        for x, (label, picture) in enumerate(cells):
            pen.text((_GAP + x * column, _GAP + y * line), label, _INK, font)
            sheet.paste(picture, (_GAP + x * column, _GAP + y * line + _LABEL))
    return sheet
