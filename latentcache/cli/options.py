"""Options that several commands share. None means that the option was left out."""

from typing import Annotated, Any

import typer

from latentcache.errors import UsageError


def option(panel: str, help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel, show_default=False)


Sources = Annotated[
    list[str], typer.Argument(metavar="SOURCE...", help="Folders, archives, parquet files, kohya files, globs or URLs.")
]
CachePath = Annotated[str, typer.Argument(metavar="CACHE", help="The cache's folder or URL.")]
SnapshotName = Annotated[str | None, typer.Option(metavar="NUMBER|TAG", help="A snapshot other than the newest.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Model = Annotated[str | None, option("Model", "The model family; `latentcache models` lists them.", metavar="NAME")]
Vae = Annotated[str | None, option("Model", "A VAE other than the family's.", metavar="FOLDER|FILE|REPO")]
Device = Annotated[str | None, option("Running", "cuda, cuda:1, mps or cpu. Default: the best there is.")]

Resolution = Annotated[
    str | None, option("Buckets", "The side of the square bucket, or several. Default: the model's.", metavar="N[,N]")
]
BucketStep = Annotated[int | None, option("Buckets", "Bucket sides are multiples of this. Default: 64.")]
MaxAspect = Annotated[float | None, option("Buckets", "The longest side over the shortest. Default: 4.")]
MaxCrop = Annotated[float | None, option("Buckets", "Skip an image that would lose more of its area. Default: 0.5.")]
Upscale = Annotated[
    bool | None, option("Buckets", "Enlarge small images, or give them smaller buckets.", "--upscale/--no-upscale")
]
BucketList = Annotated[
    str | None, option("Buckets", "A preset such as sdxl or kohya, or 512x512,1024x512.", metavar="PRESET|LIST")
]
MaxBuckets = Annotated[int | None, option("Buckets", "Fit this many buckets to the dataset.")]
MinBucketSize = Annotated[int | None, option("Buckets", "Move the images of smaller buckets to their next best.")]
MinSide = Annotated[int | None, option("Buckets", "The shortest side, as in kohya.")]
MaxSide = Annotated[int | None, option("Buckets", "The longest side, as in kohya.")]

CaptionColumn = Annotated[str | None, option("Source", "The metadata column that holds captions.")]
CaptionExt = Annotated[str | None, option("Source", "The extension of caption files, such as .txt.")]
DefaultCaption = Annotated[str | None, option("Source", "The caption of images that have none.")]
ImageColumn = Annotated[str | None, option("Source", "The column that holds images.")]
TextEncoding = Annotated[str | None, option("Source", "Of captions and zip names, such as gbk.", metavar="NAME")]
MaxPixels = Annotated[int | None, option("Source", "Skip images with more pixels than this.")]


def resolutions(text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(part) for part in text.split(",")]
    except ValueError:
        raise UsageError(f"--resolution {text} is not a number. Write 1024, or 512,768,1024.") from None


def given(**options: Any) -> dict[str, Any]:
    """The options that were not left out."""
    return {name: value for name, value in options.items() if value is not None}
