"""The tables and sentences that the terminal and the page share."""

from dataclasses import fields

from latentcache.buckets import BucketOptions
from latentcache.buckets.stats import Advice, BucketUsage, BucketUse, Choice, flags
from latentcache.declarations import OPTIONS
from latentcache.report.data.dataset import Dataset
from latentcache.report.data.planned import PlannedDataset

BUCKET_HEADINGS = ("Bucket", "Images", "Mean crop", "Worst crop", "Enlarged", "Latent", "Steps", "Padding")
CHOICE_HEADINGS = ("List", "Buckets", "Waste", "Crop", "Padding", "Skipped", "Steps", "Area")
WASTE = (
    "Waste is the share lost to crop, padding or skipping. Area is the mean bucket over the square of the "
    "resolution; a list that changes it by over a tenth, or skips more images, is not recommended."
)


def bucket_cells(dataset: Dataset, use: BucketUse, times: str = "x") -> list[str]:
    """Return a bucket's row under BUCKET_HEADINGS. `times` is the sign between two sides."""
    batch_size = dataset.usage.batch_size
    return [
        use.name.replace("x", times),
        f"{use.images:,}",
        *("?" if share is None else f"{share:.1%}" for share in (use.mean_crop, use.worst_crop)),
        f"{use.enlarged:,} (to {use.worst_enlargement:.2f}{times})" if use.enlarged else "0",
        times.join(map(str, dataset.latent_shape(use.bucket))),
        f"{use.steps(batch_size):,}",
        f"{use.padding(batch_size):,}",
    ]


def cost_of_references(usage: BucketUsage) -> str:
    """Say what it costs that a batch's references must agree in size too."""
    targets = usage.by_targets()
    if len(targets.buckets) == len(usage.buckets):
        return "their sizes add no bucket"
    return (
        f"their sizes take the buckets from {len(targets.buckets):,} to {len(usage.buckets):,}, "
        f"and the padding from {targets.padding:.2%} to {usage.padding:.2%}"
    )


def choice_cells(choice: Choice) -> list[str]:
    """Return a bucket list's row under CHOICE_HEADINGS."""
    shares = [f"{share:.2%}" for share in (choice.waste, choice.mean_crop, choice.padding)]
    return [
        choice.name,
        f"{choice.buckets:,}",
        *shares,
        f"{choice.skipped:,}",
        f"{choice.steps:,}",
        f"{choice.fill:.0%}",
    ]


def verdict(advice: Advice) -> str:
    best, current = advice.recommended, advice.choices[0]
    if best is current:
        return f"keep the {best.name} list, which wastes {best.waste:.1%}."
    return f"the {best.name} list. It wastes {best.waste:.1%}, and the {current.name} one {current.waste:.1%}."


def choice_flags(dataset: Dataset, choice: Choice) -> list[str]:
    """Return the flags that give this bucket list."""
    words = ["--resolution", ",".join(map(str, dataset.resolutions)), *flags(choice.options)]
    if dataset.options.videos and "--step" not in words:  # clips have another default
        words += ["--step", str(choice.options.step)]
    if not isinstance(dataset, PlannedDataset):  # a cache would remember the options that these leave out
        for field in fields(BucketOptions):
            flag, is_set = OPTIONS[field.name].flag, getattr(dataset.options, field.name) != field.default
            if is_set and getattr(choice.options, field.name) == field.default and flag not in words:
                words += ["--unset", flag.removeprefix("--")]
    return words


def recommended_flags(dataset: Dataset, advice: Advice) -> str:
    return " ".join(choice_flags(dataset, advice.recommended))
