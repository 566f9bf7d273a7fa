"""Every option of `encode`, declared once. The flags, their help and the range checks are made from these fields.

To add an option, give it a field here and a keyword in `pipeline/encode.py`. Its default is whatever is right,
for old caches too. After any change, run `tools/write_reference.py`.
The command line reads this file for `--help`, so it imports nothing slow.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import Field, dataclass, field, fields
from functools import cached_property, partial
from typing import Any, TypeVar

from latentcache.checks import Consent, as_builtin, boolean, check_choice, number, whole_number
from latentcache.errors import UsageError
from latentcache.sizes import Size

T = TypeVar("T")

GROUPS = ("Model", "Buckets", "Video", "Source", "Stored", "Updating", "Running")
MODEL, BUCKETS, VIDEO, SOURCE, STORED, UPDATING, RUNNING = GROUPS
GUARDS = ("recipe", "text", "removal", "unmerge", "tag")


@dataclass(frozen=True)
class Option:
    """One declaration. The name, the type and the default are those of its field."""

    name: str
    annotation: object
    default: object
    group: str
    help: str
    metavar: str | None = None
    within: tuple[float, float] | None = None
    choices: tuple[str, ...] = ()
    parse: Callable[[Any], object] | None = None  # from the flag's text, or texts, to the keyword's value
    repeated: bool = False  # the flag may be given several times
    counts: bool = False  # it changes what `plan` counts, as all source and bucket options do
    has_flag: bool = True

    @classmethod
    def of(cls, declared: Field[object]) -> "Option":
        return cls(declared.name, declared.type, declared.default, **declared.metadata)

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    @property
    def simple_type(self) -> type:
        """bool, int or float if the field is one, with or without None. Anything else is written as text."""
        return next((simple for simple in (bool, int, float) if self.annotation in (simple, simple | None)), str)

    @property
    def description(self) -> str:
        tells_default = isinstance(self.default, int | float | str) and self.simple_type is not bool
        return f"{self.help} Default: {self.default}." if tells_default else self.help

    def checked(self, value: object) -> object:
        """Return the value in plain Python types, or raise if the declaration does not allow it."""
        value = as_builtin(value)
        if value is None and self.default is None:
            return None
        if self.simple_type is bool:
            return boolean(self.name, value)
        if self.within:
            check = whole_number if self.simple_type is int else number
            check(self.flag, value, *self.within)
        if self.choices:
            check_choice(self.flag, value, self.choices)
        return value


def option(default: T, group: str, help: str, **details: Any) -> T:
    """Declare a field as an option. `details` are the further attributes of `Option`."""
    return field(default=default, metadata={"group": group, "help": help, **details})


def _parse_numbers(flag: str, examples: str, text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise UsageError(f"{flag} {text} is not a number. Write {examples}.") from None


def parse_files(text: str) -> list[str]:
    """Split a list of files at each comma that follows an extension, since a folder's name may hold a comma too."""
    return [part for part in re.split(r"(?<=\.safetensors),\s*", text) if part] or [text]


def _only_pair(texts: list[str]) -> str:
    if len(texts) > 1:
        raise UsageError("--pairs is given twice, and a sample has one pair.", "Give each as --references instead.")
    return texts[0]


def _parse_features(texts: list[str]) -> dict[str, str]:
    features: dict[str, str] = {}
    for text in texts:
        name, _, model = text.partition("=")
        if not (name and model):
            raise UsageError(f"--features {text} needs a name and a model, such as dino=facebook/dinov2-small.")
        if features.setdefault(name, model) != model:
            raise UsageError(f"--features names {name} twice. Give each model a name of its own.")
    return features


@dataclass(frozen=True)
class Checked:
    """Checks each field against its declaration."""

    def __post_init__(self) -> None:
        for declared in fields(self):
            if declared.metadata:  # a subclass may have fields that are no options
                self._keep(declared.name, OPTIONS[declared.name].checked(getattr(self, declared.name)))

    def _keep(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


# A cache remembers the fields of the next three classes, and lists them in this order.


@dataclass(frozen=True)
class SourceFields(Checked):
    caption_column: str | None = option(None, SOURCE, "The column or JSON key that holds captions.", metavar="NAME")
    caption_ext: str | None = option(None, SOURCE, "The extension of caption files, such as .txt.", metavar="EXT")
    default_caption: str | None = option(None, SOURCE, "The caption of images that have none.")
    image_column: str | None = option(None, SOURCE, "The column or WebDataset field with the images.", metavar="NAME")
    masks: str | None = option(
        None,
        SOURCE,
        "Store loss masks, from the images' alpha, a folder, a column or a suffix.",
        metavar="alpha|FOLDER|NAME",
    )
    pairs: str | None = option(
        None,
        SOURCE,
        "Store a control image that is aligned with each image, from a folder, a column or a suffix.",
        metavar="FOLDER|NAME",
        parse=_only_pair,
        repeated=True,
    )
    references: tuple[str, ...] | None = option(
        None,
        SOURCE,
        "Store an edit model's reference images, each at its own size, from a folder, a column or a suffix. "
        "Repeat it for several, in their order.",
        metavar="FOLDER|NAME",
        repeated=True,
    )
    text_encoding: str | None = option(
        None,
        SOURCE,
        "The encoding of captions, tables and names in zip files that are not Unicode, such as gbk.",
        metavar="NAME",
    )
    labels: str | None = option(
        None, SOURCE, "Number each image's class by its folder.", metavar="folders", choices=("folders",)
    )
    folder_repeats: bool | None = option(
        None, SOURCE, "Take a folder such as 10_dog for kohya's repeats. Default: unless the numbers count classes."
    )
    splits: bool = option(True, SOURCE, "Hold out the dataset's own validation and test splits (the default).")
    decimal_mark: str | None = option(
        None, SOURCE, "How a CSV writes its numbers.", metavar="point|comma", choices=("point", "comma")
    )


@dataclass(frozen=True)
class BucketFields(Checked):
    """Their limits are those of `Buckets`, so `BucketOptions` checks them."""

    step: int = option(64, BUCKETS, "Bucket sides are multiples of this, or by default of 32 with --frames.")
    max_aspect: float = option(4.0, BUCKETS, "The limit on a bucket's long side over its short one.")
    max_crop: float = option(0.5, BUCKETS, "Skip an image that would lose more of its area.")
    upscale: bool = option(True, BUCKETS, "Enlarge small images (the default), or give them smaller buckets.")
    buckets: str | Sequence[Size] | None = option(
        None, BUCKETS, "A preset such as sdxl or kohya, or 512x512,1024x512.", metavar="PRESET|LIST"
    )
    max_buckets: int | None = option(None, BUCKETS, "Fit at most this many buckets to the dataset.")
    min_bucket_size: int | None = option(None, BUCKETS, "Close the buckets that have fewer images, and move those.")
    min_side: int | None = option(None, BUCKETS, "The shortest side, as in kohya.")
    max_side: int | None = option(None, BUCKETS, "The longest side, as in kohya.")


@dataclass(frozen=True)
class CacheFields(Checked):
    model: str | None = option(
        None,
        MODEL,
        "A family that `latentcache models` lists, such as sdxl, or custom for any --vae.",
        metavar="NAME",
        counts=True,
    )
    checkpoint: str | None = option(
        None,
        MODEL,
        "One file with the VAE and the text encoders. It implies --model and --text-embeddings.",
        metavar="FILE",
    )
    vae: str | None = option(None, MODEL, "A VAE other than the family's.", metavar="FOLDER|FILE|REPO")
    resolution: tuple[int, ...] | None = option(
        None,
        BUCKETS,
        "The side of the square bucket. With several, each image is stored at each. Default: the model's.",
        metavar="N[,N]",
        parse=partial(_parse_numbers, "--resolution", "1024, or 512,768,1024"),
    )
    reference_resolution: int | None = option(
        None,
        BUCKETS,
        "The resolution that references are sized for. Default: an edit model's own, or else --resolution.",
        within=(32, 4096),
    )
    frames: tuple[int, ...] | None = option(
        None,
        VIDEO,
        "Take clips of these lengths from videos, such as 1,33,81. 1 is for stills.",
        metavar="N[,N]",
        parse=partial(_parse_numbers, "--frames", "81, or 1,33,81"),
    )
    fps: float | None = option(None, VIDEO, "The clips' frames a second. Default: the model's.", within=(0.001, 1000))
    clips: str = option(
        "head",
        VIDEO,
        "Take a video's first clip, as many as fit in it or in each scene, N spread evenly, or one every N frames.",
        metavar="head|chunk|scenes|uniform:N|slide:N",
    )
    image_condition: bool = option(False, VIDEO, "Store what an image-to-video model needs of the first frame.")
    last_frame: bool = option(False, VIDEO, "Store an image condition of the first frame and the last.")
    background: tuple[int, int, int] = option(
        (255, 255, 255),
        SOURCE,
        "The colour behind transparency, such as #808080 or 128,128,128. Default: white.",
        metavar="COLOUR",
    )
    max_pixels: int | None = option(
        None, SOURCE, "Skip images with more pixels than this. Default: 180 million.", within=(1, 2**40)
    )
    where: str | None = option(None, SOURCE, "Encode only the rows whose metadata meets this SQL.", metavar="EXPR")
    flip: bool = option(False, STORED, "Store each image mirrored too.", counts=True)
    crops: int = option(1, STORED, "Store this many crops of each image, up to 16.", within=(1, 16), counts=True)
    logvar: bool = option(
        False, STORED, "Store the log-variance too, to sample the posterior. It doubles the size.", counts=True
    )
    dtype: str = option(
        "float16", STORED, "The type of the stored latents.", choices=("float16", "float32"), counts=True
    )
    validation: float = option(
        0.0, STORED, "Hold out this share of the images, such as 0.01.", within=(0, 1), counts=True
    )
    text_embeddings: bool = option(False, MODEL, "Cache the captions' embeddings too.", counts=True)
    text_encoder: str | tuple[str, ...] | None = option(
        None,
        MODEL,
        "The pipeline with the text encoders, or their files. It implies --text-embeddings.",
        metavar="FOLDER|REPO|FILE[,FILE]",
        parse=parse_files,
    )
    max_tokens: int | None = option(
        None,
        MODEL,
        "The longest caption, for encoders that allow a choice; 150 or 225 for SD and SDXL. Default: the pipeline's.",
        within=(1, 2**40),
        counts=True,
    )
    shard_megabytes: float = option(
        256,
        STORED,
        "The size of a full shard with its text embeddings, up to 4096. A shard holds at most 100,000 samples.",
        within=(0.001, 4096),
    )


@dataclass(frozen=True)
class RunOptions(Checked):
    """What applies to one run alone, or is remembered by the column that it makes."""

    features: object = option(
        None,
        STORED,
        "Store a vision model's output for each crop.",
        metavar="NAME=MODEL",
        parse=_parse_features,
        counts=True,
        repeated=True,
    )
    text_storage: str | None = option(
        None,
        STORED,
        "Store text embeddings exactly, or several times smaller and within 1%. Default: as the column is, or exact.",
        choices=("exact", "compact"),
        counts=True,
    )
    shuffles: int | None = option(
        None,
        STORED,
        "Embed this many orders of each caption's tags too, for shuffle_tags.",
        within=(0, 64),
        counts=True,
    )
    keep_tags: int | None = option(None, STORED, "The tags that stay in front in those orders.", within=(0, 2**20))
    append: bool = option(False, UPDATING, "Add or update the given sources, and leave all other samples alone.")
    publish_every: float | None = option(
        None,
        UPDATING,
        "Publish what is finished about this often, for training to begin.",
        metavar="SECONDS",
        within=(0, 1e9),
    )
    reuse: object = option((), UPDATING, "Take latents from this cache.", metavar="CACHE", repeated=True)
    tag: str | None = option(None, UPDATING, "Name the snapshot, and keep it from gc.", metavar="NAME")
    unset: str | Sequence[str] = option(
        (), UPDATING, "Forget an option that the cache remembers.", metavar="OPTION", repeated=True
    )
    allow: str | Sequence[str] = option(
        (), UPDATING, f"Let the run past these guards: {', '.join(GUARDS)}.", metavar="GUARD[,GUARD]", repeated=True
    )
    force: bool = option(False, UPDATING, "Let the run past one guard: the first that it meets.")
    rehash: bool = option(False, UPDATING, "Read every file, even if it looks unchanged.")
    refit: bool = option(False, UPDATING, "Fit the buckets to the dataset anew.")
    dry_run: bool = option(False, UPDATING, "Say what would be done, and write nothing.")
    strict: bool = option(False, RUNNING, "Fail, and publish nothing, if any input is skipped.")
    scan_only: bool = option(False, RUNNING, "Only scan the source, for a later run.")
    device: object = option(
        None, RUNNING, "The device, such as cuda:1, mps or cpu. Default: the best there is.", metavar="DEVICE"
    )
    devices: str | Sequence[str] | None = option(
        None, RUNNING, "Run a worker on each of these devices, such as 0,1. Default: every GPU.", metavar="D,D"
    )
    executor: str | None = option(
        None,
        RUNNING,
        "How workers run: inline, processes, ray or torchrun. Default: by the devices and the launcher.",
        metavar="KIND",
    )
    threads: int | None = option(
        None, RUNNING, "Threads for each worker. Default: its share of cores.", within=(1, 4096)
    )
    worker_timeout: float = option(120, RUNNING, "Seconds before a silent worker counts as lost.", within=(0.1, 1e9))
    encoder: str = option("auto", RUNNING, "The code that runs the VAE.", choices=("auto", "triton", "fused", "stock"))
    precision: str = option(
        "auto", RUNNING, "The type that the VAE runs in: auto, float32, float16 or bfloat16.", metavar="TYPE"
    )
    batch_size: int | None = option(None, RUNNING, "Images at a time. Default: by free memory.", within=(1, 65_536))
    resize_on: str = option("auto", RUNNING, "Where images are resized.", choices=("auto", "cpu", "device"))
    checkpoint_seconds: float = option(300, RUNNING, "The most seconds of work that a crash can cost.", within=(0, 1e9))
    progress: bool = option(True, RUNNING, "Show progress bars.", has_flag=False)

    @cached_property
    def consent(self) -> Consent:
        return Consent(GUARDS, self.allow, self.force, self.dry_run)


def _declared_in(*classes: type[Checked]) -> dict[str, Option]:
    """Return the declared options by name, in the order of the help."""
    options = [Option.of(declared) for each in classes for declared in fields(each)]
    return {each.name: each for each in sorted(options, key=lambda each: GROUPS.index(each.group))}


OPTIONS = _declared_in(CacheFields, BucketFields, SourceFields, RunOptions)
REMEMBERED = _declared_in(CacheFields, BucketFields, SourceFields)
PLANNED = {
    name: each
    for name, each in OPTIONS.items()
    if each.counts or (name in REMEMBERED and each.group in (SOURCE, BUCKETS, VIDEO))
}
