"""Text as people's programs save it.

No statistical detector is used. A caption is too short for one: it refuses `5×7` and `¿Qué?`, passes a list of tags
that ends in garbled Chinese, and changes its verdicts from one version to the next.
"""

import codecs
import io
import re
from typing import IO, NamedTuple

from latentcache import limits
from latentcache.errors import BadInputError

_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it begins
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL = re.compile("[\0-\x08\x0e-\x19\x1b-\x1f]")
_BINARY = re.compile("[\x01-\x08\x0e-\x19\x1c-\x1f]|\0[^\0\r\n]|\\A\0+\\Z")  # NULs may only pad the end of a line
_ASCII = bytes(range(128))
_FOREIGN = re.compile(
    rb"""
      [\x80-\x9f\xa1-\xff]{4}                      # a word in another script
    | [\xc3-\xc5][\x80-\xbf] | \xe2\x80[\x80-\xbf]  # UTF-8 that was cut off or mixed in
    | \xa1[\xa2-\xaa\xad-\xb1](?![0-9]) | \xa3\xac  # the quotes, dashes and commas of GBK, Big5 and EUC-KR
    """,
    re.VERBOSE,
)


class TextEncoding(NamedTuple):
    name: str
    warning: str | None = None  # if it is a guess


_WINDOWS_1252 = TextEncoding("cp1252", "text that is not UTF-8 was read as Windows-1252")


def decode_text(data: bytes, what: str, stated: str | None) -> tuple[str, str | None]:
    """The text, and a warning if its encoding had to be guessed. `stated` is the option `--text-encoding`."""
    try:
        text = data.decode()
        if not _CONTROL.search(text):  # as in nearly every file
            return text.removeprefix("\ufeff"), None
    except UnicodeDecodeError:
        pass
    encoding = find_encoding(io.BytesIO(data), what, stated)
    text = data.decode(encoding.name)
    if _BINARY.search(text):
        raise _refusal(what, stated)
    return text, encoding.warning


def find_encoding(file: IO[bytes], what: str, stated: str | None) -> TextEncoding:
    """What the file's start shows, else UTF-8, else the stated encoding or Windows-1252. The whole file must fit."""
    shown = _shown_encoding(file.read(4096), stated)
    other = TextEncoding(stated) if stated else _WINDOWS_1252
    for encoding in [TextEncoding(shown)] if shown else [TextEncoding("utf-8"), other]:
        if _fits(file, encoding, stated):
            return encoding
    raise _refusal(what, stated)


def extends_ascii(encoding: str) -> bool:
    """The others spell their letters in ASCII's own bytes, control codes among them, and so may pass for UTF-8."""
    return not encoding.startswith(("utf-16", "utf-32", "iso2022"))


def tidy(caption: str) -> str:
    """Line ends as \\n, and nothing blank or invisible at either end."""
    return caption.replace("\0", "").replace("\r\n", "\n").replace("\r", "\n").strip().strip("\ufeff\x1a").strip()


def _shown_encoding(start: bytes, stated: str | None) -> str | None:
    """What a byte-order mark shows, or else the NULs that UTF-16 puts beside Latin letters."""
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    if b"\0" not in start or len(start) % 2 or (stated or "").startswith(("utf-16-", "utf-32-")):
        return None
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if abs(even - odd) * 4 < len(start):
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def _fits(file: IO[bytes], encoding: TextEncoding, stated: str | None) -> bool:
    decoder = codecs.getincrementaldecoder(encoding.name)()
    may_be_disguised = encoding.name == "utf-8" and stated is not None and not extends_ascii(stated)
    file.seek(0)
    try:
        while block := file.read(limits.MIB):
            text = decoder.decode(block)
            if (may_be_disguised and _CONTROL.search(text)) or (encoding is _WINDOWS_1252 and not _is_western(block)):
                return False
        decoder.decode(b"", final=True)
    except UnicodeError:
        return False
    return True


def _is_western(data: bytes) -> bool:
    """Almost any bytes decode as Windows-1252. In real text, its accented letters stand among plain ones."""
    high_bytes = len(data.translate(None, delete=_ASCII))
    return high_bytes <= max(3, 0.4 * len(data)) and not _FOREIGN.search(data)


def _refusal(what: str, stated: str | None) -> BadInputError:
    return BadInputError(
        f"{what} is not UTF-8, UTF-16 or {stated or 'Windows-1252'} text; "
        "save it as UTF-8, or name its encoding with --text-encoding"
    )
