"""The report: one HTML file with no script, which loads nothing."""

import io
from base64 import b64encode
from dataclasses import dataclass, field
from importlib.resources import files

import numpy as np
from PIL import Image

from latentcache import __version__
from latentcache.buckets import cropped_share
from latentcache.buckets.advice import Advice
from latentcache.phrases import byte_size, counted
from latentcache.report import charts, words
from latentcache.report.data.dataset import Dataset
from latentcache.report.data.statistics import Channels
from latentcache.report.markup import Html, join, row, shorten, table, tag
from latentcache.report.pictures import Tile
from latentcache.sizes import Size

# With these limits and those on pictures, the page's size does not depend on the dataset's.
_BUCKET_ROWS = 100
_REASONS = 50
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


@dataclass
class Latents:
    """What only a cache has to show."""

    channels: Channels
    outliers: list[tuple[Tile, str]]
    outlier_count: int
    round_trips: list[Tile]


@dataclass
class PageContents:
    dataset: Dataset
    advice: Advice
    worst_crops: list[Tile]
    latents: Latents | None = None
    notices: list[str] = field(default_factory=list)


def render(contents: PageContents) -> str:
    dataset, latents = contents.dataset, contents.latents
    title = shorten(dataset.title, 80)
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title}: latentcache report"),
        tag("link", rel="icon", href="data:,"),
        tag("style", Html((files(__package__) / "report.css").read_text(encoding="utf-8"))),
    ]
    body = [
        tag("header", tag("h1", title), tag("p", dataset.about)),
        (tag("p", notice, class_="notice") for notice in contents.notices),
        _figures(dataset),
        _charts(dataset, contents.advice) if dataset.usage.count else None,
        _worst_crops(contents.worst_crops) if dataset.usage.count else None,
        (_round_trips(latents.round_trips), _statistics(latents)) if latents else None,
        (_buckets(dataset), _choices(contents.advice)) if dataset.usage.count else None,
        _skipped(dataset),
        tag("footer", tag("p", f"latentcache {__version__}")),
    ]
    return "<!doctype html>\n" + tag("html", tag("head", head), tag("body", tag("main", body)), lang="en")


def _section(id: str, heading: str, explanation: str, *content: object) -> Html:
    return tag("section", tag("h2", heading), tag("p", explanation), content, id=id)


def _figures(dataset: Dataset) -> Html:
    usage = dataset.usage
    figures = {
        f"samples, {dataset.skip_count:,} skipped": f"{usage.count:,}",
        "buckets": f"{len(usage.buckets):,}",
        "mean crop": f"{usage.mean_crop:.1%}",
        f"padding at batch {usage.batch_size:,}": f"{usage.padding:.1%}",
        "steps an epoch": f"{usage.steps:,}",
        "cache size": byte_size(dataset.cache_bytes),
    }
    return tag(
        "dl", (tag("div", tag("dt", name), tag("dd", value)) for name, value in figures.items()), class_="figures"
    )


def _charts(dataset: Dataset, advice: Advice) -> Html:
    shapes = "Samples by width to height. The further one lies from a bucket, the more it is cropped."
    tradeoff = "More buckets crop less, but each one can end an epoch with a batch that is not full."
    verdict = tag(
        "p",
        f"Recommended: {words.verdict(advice)} ",
        tag("code", words.recommended_flags(dataset, advice)),
        class_="advice",
    )
    sections = [
        _section("shapes", "Aspect ratios and buckets", shapes, charts.aspect_chart(dataset.usage)),
        _section("tradeoff", "Crop against number of buckets", tradeoff, charts.tradeoff_chart(advice, dataset.usage)),
    ]
    return join([tag("div", sections, class_="pair"), verdict])


def _worst_crops(tiles: list[Tile]) -> Html:
    def lost(tile: Tile) -> str:
        return f"{float(cropped_share(np.array(tile.entry.bucket), np.array(tile.entry.resized))):.1%} lost"

    explanation = (
        "The model never sees the shaded part. One image is shown for each size." if tiles else "No image is cropped."
    )
    return _section("crops", "Worst crops", explanation, _gallery([_figure(t, lost(t), t.whole) for t in tiles]))


def _round_trips(tiles: list[Tile]) -> Html | None:
    figures = [
        _figure(
            tile,
            "No source to compare with" if tile.psnr is None else f"PSNR {tile.psnr:.1f} dB",
            tile.seen,
            tile.decoded,
        )
        for tile in tiles
    ]
    explanation = "The crop that was encoded, and to its right what the stored latent decodes to."
    return _section("decoded", "Source and decoded latent", explanation, _gallery(figures, "wide")) if tiles else None


def _statistics(latents: Latents) -> Html:
    rows = (row([i, *(f"{value:.3f}" for value in values)]) for i, values in enumerate(latents.channels.rows()))
    numbers = table(("Channel", "Mean", "Deviation", "Least", "Greatest"), rows)
    found = (
        f"{counted(latents.outlier_count, 'sample')} with a channel far from the usual. Blank pages, noise and "
        "pictures of another kind show up here."
    )
    return _section(
        "latents",
        "Latents by channel",
        "Values as the denoiser gets them, after normalising.",
        charts.channel_chart(latents.channels),
        tag("details", tag("summary", "As numbers"), numbers),
        tag("h3", "Outliers"),
        tag("p", found if latents.outliers else "None was found."),
        _gallery([_figure(tile, why, tile.whole) for tile, why in latents.outliers]),
    )


def _buckets(dataset: Dataset) -> Html:
    uses = dataset.usage.largest(_BUCKET_ROWS)
    most, rows = max(use.images for use in uses), []
    for use in uses:
        name, images, *rest = words.bucket_cells(dataset, use, "×")
        bar = tag("span", tag("i", style=f"width:{use.images / most:.1%}"), class_="bar")
        rows.append(row([(_shape(use.size), name), (images, bar), *rest]))
    explanation = "Width × height. Padding is the number of places left in a bucket's last batch."
    if len(uses) < len(dataset.usage.buckets):
        explanation += f" These are the {len(uses)} fullest."
    return _section("buckets", "Buckets", explanation, table(words.BUCKET_HEADINGS, rows))


def _choices(advice: Advice) -> Html:
    rows = (row(words.choice_cells(c), "chosen" if c is advice.recommended else None) for c in advice.choices)
    return _section("lists", "Other bucket lists", words.WASTE, table(words.CHOICE_HEADINGS, rows))


def _skipped(dataset: Dataset) -> Html:
    groups = []
    for group in dataset.skip_groups[:_REASONS]:
        paths = [tag("li", tag("bdi", shorten(path))) for path in group.examples]
        more = tag("li", f"and {group.count - len(paths):,} more") if group.count > len(paths) else None
        summary = tag("summary", tag("b", f"{group.count:,}:"), " ", shorten(group.reason, 400))
        groups.append(tag("details", summary, tag("ul", paths, more), open="" if dataset.skip_count <= 20 else None))
    rest = dataset.skip_groups[_REASONS:]
    others = tag("p", f"And {sum(group.count for group in rest):,} for other reasons.") if rest else None
    explanation = f"{counted(dataset.skip_count, 'input')} left out." if groups else "Nothing is left out."
    return _section("skipped", "Skipped files", explanation, groups, others)


def _shape(size: Size) -> Html:
    width, height = (round(20 * side / max(size)) for side in size)
    return tag("span", tag("i", style=f"width:{width}px;height:{height}px"), class_="shape")


def _gallery(figures: list[Html], kind: str = "") -> Html | None:
    return tag("div", figures, class_=f"gallery {kind}".strip()) if figures else None


def _figure(tile: Tile, headline: str, *images: Image.Image | None) -> Html:
    entry = tile.entry
    pictures = (tag("img", src=_data_url(image), alt=shorten(entry.name)) for image in images if image)
    caption = [
        tag("b", headline),
        tag("span", "{}×{} → {}×{}".format(*entry.size, *entry.bucket)),
        tag("bdi", shorten(entry.name, 100)),
        tag("q", shorten(entry.caption, 120)) if entry.caption else None,
    ]
    return tag("figure", tag("div", pictures, class_="frame"), tag("figcaption", caption))


def _data_url(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{b64encode(file.getvalue()).decode()}"
