"""The report: one HTML file with no script, which loads nothing. Its markup is in templates/."""

import io
import re
from base64 import b64encode
from dataclasses import dataclass, field
from functools import partial

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from latentcache import __version__
from latentcache.buckets.stats import Advice
from latentcache.phrases import byte_size, counted
from latentcache.report import charts, words
from latentcache.report.data.captions import CaptionSurvey
from latentcache.report.data.dataset import Dataset, shorten
from latentcache.report.data.statistics import Channels
from latentcache.report.pictures import Tile

# With these limits and those on pictures, the page's size does not depend on the dataset's.
_MOST_BUCKETS = 100
_MOST_REASONS = 50
_MOST_REFERENCES = 10
_MOVING_BYTES = 300_000  # of each clip
# Control characters, and the surrogates that stand for a file name's stray bytes.
_UNSHOWABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")


@dataclass
class Latents:
    """What only a cache has to show."""

    channels: Channels
    outliers: list[tuple[Tile, str]]  # the furthest, each with what sets it apart
    outlier_count: int
    round_trips: list[Tile]


@dataclass
class PageContents:
    dataset: Dataset
    advice: Advice
    worst_crops: list[Tile]
    latents: Latents | None = None
    clips: list[Tile] = field(default_factory=list)
    edits: list[Tile] = field(default_factory=list)  # samples with references
    notices: list[str] = field(default_factory=list)
    captions: CaptionSurvey | None = None


def render(contents: PageContents) -> str:
    templates = Environment(
        loader=PackageLoader("latentcache.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        byte_size=byte_size,
        counted=counted,
        data_url=partial(_data_url, quality=72 if contents.clips else 85),  # to leave room for them
        moving_url=lambda strip: _url("webp", strip.moving(_MOVING_BYTES)),
        number="{:,}".format,
        percent="{:.1%}".format,
        shorten=shorten,
    )
    html = templates.get_template("page.html").render(
        vars(contents),
        charts=charts,
        words=words,
        most_buckets=_MOST_BUCKETS,
        most_references=_MOST_REFERENCES,
        most_reasons=_MOST_REASONS,
        version=__version__,
    )
    return _UNSHOWABLE.sub("\ufffd", html)


def _data_url(image: Image.Image, quality: int) -> str:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return _url("jpeg", file.getvalue())


def _url(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{b64encode(data).decode()}"
