"""The stretch of its video that a row is about, from columns such as `start_time` and `end_time`."""

import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache

from latentcache.cells import is_placeholder
from latentcache.errors import BadInputError
from latentcache.sources.names import is_media
from latentcache.sources.tables.columns import simplified

_OF = "(?:video|clip|segment|scene)?"
_UNIT = "(?:time|timestamp)?(?:s|secs?|seconds?|ms|frame(?:idx|index|number)?|)"
_COLUMN = re.compile(rf"{_OF}(?:frame|time|timestamp)?(?:(?P<start>start|begin)|end|stop){_UNIT}")
_TIME = re.compile(r"(?:(?:(\d{1,9}):)?(\d{1,9}):)?(\d{1,12}(?:[.,]\d*)?) ?s?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_SPARE_SECONDS, _SPARE_SHARE = 0.5, 0.02  # by which a cut or a stated end may miss

Cell = tuple[str, object]  # a column and its value


def stretch_cells(metadata: Mapping[str, object]) -> tuple[Cell | None, Cell | None]:
    """Return the cells that hold a row's start and end. Times come before numbers of frames."""
    starts, ends = (
        [(column, metadata[column]) for column in columns if _is_given(metadata[column])]
        for columns in _columns(tuple(metadata))
    )
    return next(iter(starts), None), next(iter(ends), None)


def stretch(metadata: Mapping[str, object], duration: float, fps: float) -> tuple[float, float]:
    """Return the seconds at which a row's stretch begins and ends in a video of this duration and rate.

    A file that lasts as long as the stretch has been cut already, and the row's times are those of its original.
    """
    first, last = stretch_cells(metadata)
    begin = _seconds(*first, fps) if first else 0.0
    end = _seconds(*last, fps) if last and last[1] not in (-1, "-1") else duration
    spare = _SPARE_SECONDS + _SPARE_SHARE * duration
    if abs(end - begin - duration) < min(spare, abs(end - duration)):
        return 0.0, duration
    if not begin < min(end, duration) or end > duration + spare:
        columns = " and ".join(cell[0] for cell in (first, last) if cell)
        raise BadInputError(
            f"by {columns}, its row is about no stretch of the video, which may be shorter; "
            "give seconds in that file, or rename those columns to take it whole"
        )
    return begin, min(end, duration)


@lru_cache(maxsize=64)
def _columns(columns: tuple[str, ...]) -> tuple[list[str], list[str]]:
    matches = {column: _COLUMN.fullmatch(simplified(str(column))) for column in columns}
    found = sorted((column for column in columns if matches[column]), key=lambda column: "frame" in column.lower())
    starts = [column for column in found if (match := matches[column]) and match["start"]]
    return starts, [column for column in found if column not in starts]


def _is_given(value: object) -> bool:
    """Tell a number or a text from a gap, a switch, a picture's name or the date of a recording."""
    if isinstance(value, str):
        return bool(value.strip()) and not (is_placeholder(value) or _DATE.match(value) or is_media(value))
    return isinstance(value, int | float) and not isinstance(value, bool)


def _seconds(column: str, value: object, fps: float) -> float:
    match = _TIME.fullmatch(unicodedata.normalize("NFKC", value).strip() if isinstance(value, str) else f"{value:f}")
    if not match:
        raise BadInputError(f"its {column} is no time; write it as 63.5 or 01:03.5, or rename that column")
    hours, minutes, seconds = (float(part.replace(",", ".")) for part in match.groups("0"))
    name = simplified(column)
    return (3600 * hours + 60 * minutes + seconds) / (fps if "frame" in name else 1000 if name.endswith("ms") else 1)
