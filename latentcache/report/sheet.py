"""A contact sheet: pictures in rows, each over its name and bucket."""

import math
from collections.abc import Iterable

from PIL import Image, ImageDraw, ImageFont

from latentcache.media.images.headers import SHEET_COLOUR
from latentcache.phrases import plain
from latentcache.report.pictures import Tile, animated
from latentcache.sizes import Corner, Size

PICTURE_BOX = Size(378, 240)
_SHEET_WIDTH = 1600
_MARGIN = 24  # around each card
_GAP = 4  # between a card's pictures
_LABEL_HEIGHT = 44
_NARROWEST_CARD = 190
_SMALL_TEXT = 12
_MOST_LISTED = 8  # of the references' sizes
_MOST_MOVING, _MOST_SHEETS = 12, 129  # clips, and frames of the moving sheet
_PAGE, _INK, _QUIET = SHEET_COLOUR, "#1c2230", "#626a7a"


def contact_sheet(tiles: Iterable[Tile]) -> Image.Image:
    """Return a sheet of the tiles. Clips come last, since each takes a row or half of one."""
    return _arrange([_card(tile) for tile in sorted(tiles, key=lambda tile: tile.filmstrip is not None)])


def moving_sheet(tiles: Iterable[Tile]) -> bytes | None:
    """Return an animated WebP of the first few clips, side by side and each at its true speed; None without any."""
    clips = [(tile.sample.name, tile.filmstrip) for tile in tiles if tile.filmstrip][:_MOST_MOVING]
    if not clips:
        return None
    seconds = max(strip.seconds for _, strip in clips)
    fps, sheets = min(max(strip.fps for _, strip in clips), _MOST_SHEETS / seconds), []
    for tick in range(round(seconds * fps)):
        cards = []
        for name, strip in clips:
            number = int(tick * strip.fps / fps + 1e-6) % len(strip)
            cards.append(_labelled([strip.picture(number)], name, f"{(strip.start + number) / strip.fps:.2f} s"))
        sheets.append(_arrange(cards))
    return animated(sheets, fps)


def _arrange(cards: list[Image.Image]) -> Image.Image:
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
    sample, strip = tile.sample, tile.filmstrip
    note = "{}x{} to {}x{}".format(*sample.size, *sample.bucket)
    if strip:
        note += f", {sample.timing}" + (f" of {strip.video_seconds:.2f} s" if strip.video_seconds else "")
    if tile.psnr is not None:
        note += f", {tile.psnr:.1f} dB"
    if sample.references:
        note += ", with " + ", ".join("{}x{}".format(*each.size) for each in sample.references[:_MOST_LISTED])
        note += ", ..." * (len(sample.references) > _MOST_LISTED)
    references = [_marked(picture.copy(), f"reference {number}") for number, picture in enumerate(tile.references, 1)]
    return _labelled([*_pictures(tile), *references], sample.name, note)


def _labelled(pictures: list[Image.Image], name: str, note: str) -> Image.Image:
    lines: list[list[Image.Image]] = [[]]
    for picture in pictures:
        if lines[-1] and _width_of([*lines[-1], picture]) > _SHEET_WIDTH - 2 * _MARGIN:
            lines.append([])
        lines[-1].append(picture)
    line_height = max(picture.height for picture in pictures)
    width, height = max(map(_width_of, lines)), len(lines) * (line_height + _GAP) - _GAP
    note_width = math.ceil(ImageFont.load_default(_SMALL_TEXT).getlength(note))
    card = Image.new("RGB", (max(width, note_width, _NARROWEST_CARD), height + _LABEL_HEIGHT), _PAGE)
    for number, line in enumerate(lines):
        left = 0
        for picture in line:
            card.paste(picture, (left, number * (line_height + _GAP) + (line_height - picture.height) // 2))
            left += picture.width + _GAP
    _write_label(card, name, note, height)
    return card


def _width_of(pictures: list[Image.Image]) -> int:
    return sum(picture.width + _GAP for picture in pictures) - _GAP


def _pictures(tile: Tile) -> list[Image.Image]:
    if tile.filmstrip:
        return [tile.whole, *(_marked(picture, f"{seconds:.2f} s") for seconds, picture in tile.filmstrip.stills())]
    if not tile.decoded:
        return [tile.whole]
    return [tile.whole, tile.decoded] if tile.found else [tile.decoded]


def _marked(picture: Image.Image, text: str) -> Image.Image:
    font = ImageFont.load_default(_SMALL_TEXT)
    ImageDraw.Draw(picture).text((4, 2), text, "white", font, stroke_width=2, stroke_fill=_INK)
    return picture


def _write_label(card: Image.Image, name: str, note: str, top: int) -> None:
    draw, font = ImageDraw.Draw(card), ImageFont.load_default(14)
    # Pillow's own font has little beyond ASCII, and an escape says more than an empty box.
    name = plain(name[-200:]).encode("ascii", "backslashreplace").decode()
    while draw.textlength(name, font) > card.width:
        name = "..." + name[4:]
    draw.text((0, top + 6), name, _INK, font)
    draw.text((0, top + 25), note, _QUIET, ImageFont.load_default(_SMALL_TEXT))
