"""A contact sheet: pictures in rows, each over its name and bucket."""

from collections.abc import Iterable

from PIL import Image, ImageDraw, ImageFont

from latentcache.phrases import plain
from latentcache.report.pictures import Tile
from latentcache.sizes import Corner, Size

PICTURE_BOX = Size(378, 240)
_SHEET_WIDTH = 1600
_MARGIN = 24  # around each card
_GAP = 4  # between a card's pictures
_LABEL_HEIGHT = 44
_NARROWEST_CARD = 190
_PAGE, _INK, _QUIET = "#f6f5f1", "#1c2230", "#626a7a"


def contact_sheet(tiles: Iterable[Tile]) -> Image.Image:
    cards = [_card(tile) for tile in tiles]
    corners: list[Corner] = []
    left = top = _MARGIN
    right = bottom = 0
    for card in cards:
        if left + card.width + _MARGIN > _SHEET_WIDTH:
            left, top = _MARGIN, bottom + _MARGIN
        corners.append(Corner(left, top))
        right, bottom = max(right, left + card.width), max(bottom, top + card.height)
        left += card.width + _MARGIN
    sheet = Image.new("RGB", (right + _MARGIN, bottom + _MARGIN), _PAGE)
    for card, corner in zip(cards, corners, strict=True):
        sheet.paste(card, corner)
    return sheet


def _card(tile: Tile) -> Image.Image:
    pictures = _pictures(tile)
    width, height = sum(picture.width + _GAP for picture in pictures) - _GAP, pictures[0].height
    card = Image.new("RGB", (max(width, _NARROWEST_CARD), height + _LABEL_HEIGHT), _PAGE)
    left = 0
    for picture in pictures:
        card.paste(picture, (left, (height - picture.height) // 2))
        left += picture.width + _GAP
    _write_label(card, tile, height)
    return card


def _pictures(tile: Tile) -> list[Image.Image]:
    if not tile.decoded:
        return [tile.whole]
    return [tile.whole, tile.decoded] if tile.found else [tile.decoded]


def _write_label(card: Image.Image, tile: Tile, top: int) -> None:
    sample, draw, font = tile.sample, ImageDraw.Draw(card), ImageFont.load_default(14)
    # Pillow's own font has little beyond ASCII, and an escape says more than an empty box.
    name = plain(sample.name[-200:]).encode("ascii", "backslashreplace").decode()
    while draw.textlength(name, font) > card.width:
        name = "..." + name[4:]
    note = "{}x{} to {}x{}".format(*sample.size, *sample.bucket)
    if tile.psnr is not None:
        note += f", {tile.psnr:.1f} dB"
    draw.text((0, top + 6), name, _INK, font)
    draw.text((0, top + 25), note, _QUIET, ImageFont.load_default(12))
