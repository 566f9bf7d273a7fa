"""Text as people's programs save it."""

import codecs
import re

from latentcache.errors import BadInputError

WINDOWS_1252 = "text that is not UTF-8 was read as Windows-1252"

_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROLS = re.compile("[\x01-\x08\x0e-\x19\x1c-\x1f]|\0[^\0\r\n]")  # NULs may only pad the end of a line
_HIGH_BYTES = re.compile(rb"[\x80-\xff]")
_HIGH_RUN = re.compile(rb"[\x80-\x9f\xa1-\xff]{4}")
_UTF8_LETTER = re.compile(rb"[\xc3-\xc5][\x80-\xbf]|\xe2\x80[\x80-\xbf]")


def decode_text(data: bytes, what: str) -> tuple[str, str | None]:
    """The text, and a warning if its encoding had to be guessed."""
    encoding = declared_encoding(data)
    try:
        text, warning = data.decode(encoding or "utf-8"), None
    except UnicodeDecodeError:
        if encoding or not is_western(data):
            raise unknown_encoding(what) from None
        text, warning = data.decode("cp1252"), WINDOWS_1252
    if _CONTROLS.search(text) or (text and not text.strip("\0")):
        raise unknown_encoding(what)
    return text, warning


def declared_encoding(start: bytes) -> str | None:
    """What a byte-order mark shows, or else the NULs that UTF-16 puts beside Latin letters."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if b"\0" not in start:
        return None
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if abs(even - odd) * 4 < len(start) or len(start) % 2:
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def is_western(data: bytes) -> bool:
    """Whether bytes that are not UTF-8 look like Windows-1252, where accented letters stand among plain ones.

    Almost any bytes decode as Windows-1252, so Shift-JIS, GBK, Cyrillic or cut-off UTF-8 would turn to nonsense.
    """
    try:
        data.decode("cp1252")
    except UnicodeDecodeError:
        return False
    crowded = len(_HIGH_BYTES.findall(data)) > max(3, 0.4 * len(data))
    return not (crowded or _HIGH_RUN.search(data) or _UTF8_LETTER.search(data))


def unknown_encoding(what: str) -> BadInputError:
    return BadInputError(f"{what} is not UTF-8, UTF-16 or Windows-1252 text; save it as UTF-8")


def tidy(caption: str) -> str:
    """Line ends as \\n, and nothing blank or invisible at either end."""
    return caption.replace("\0", "").replace("\r\n", "\n").replace("\r", "\n").strip().strip("\ufeff\x1a").strip()
