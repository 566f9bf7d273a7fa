"""A contact sheet: pictures in rows, each over its name and bucket."""

from collections.abc import Iterable

from PIL import Image, ImageDraw, ImageFont

from latentcache.phrases import plain
from latentcache.report.pictures import Tile
from latentcache.sizes import Size

PICTURE_BOX = Size(378, 240)
_WIDTH, _MARGIN, _GAP, _LABEL, _NARROWEST = 1600, 24, 4, 44, 190
_PAGE, _INK, _QUIET = "#f6f5f1", "#1c2230", "#626a7a"


def contact_sheet(tiles: Iterable[Tile]) -> Image.Image:
    cards = [_card(tile) for tile in tiles]
    corners, x, y, bottom = [], _MARGIN, _MARGIN, 0
    for card in cards:
        if x + card.width + _MARGIN > _WIDTH:
            x, y = _MARGIN, bottom + _MARGIN
        corners.append((x, y))
        x, bottom = x + card.width + _MARGIN, max(bottom, y + card.height)
    right = max(x + card.width for card, (x, _) in zip(cards, corners, strict=True))
    sheet = Image.new("RGB", (right + _MARGIN, bottom + _MARGIN), _PAGE)
    for card, corner in zip(cards, corners, strict=True):
        sheet.paste(card, corner)
    return sheet


def _card(tile: Tile) -> Image.Image:
    pictures = [tile.whole] if not tile.decoded else [tile.whole, tile.decoded] if tile.found else [tile.decoded]
    width, height = sum(picture.width + _GAP for picture in pictures) - _GAP, pictures[0].height
    card = Image.new("RGB", (max(width, _NARROWEST), height + _LABEL), _PAGE)
    x = 0
    for picture in pictures:
        card.paste(picture, (x, (height - picture.height) // 2))
        x += picture.width + _GAP
    entry, draw, font = tile.entry, ImageDraw.Draw(card), ImageFont.load_default(14)
    # Pillow's own font has little beyond ASCII, and an escape says more than an empty box.
    name = plain(entry.name[-200:]).encode("ascii", "backslashreplace").decode()
    while draw.textlength(name, font) > card.width:
        name = "..." + name[4:]
    note = "{}x{} to {}x{}".format(*entry.size, *entry.bucket) + ("" if tile.psnr is None else f", {tile.psnr:.1f} dB")
    draw.text((0, height + 6), name, _INK, font)
    draw.text((0, height + 25), note, _QUIET, ImageFont.load_default(12))
    return card
