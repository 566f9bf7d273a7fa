"""What a run did, or would do."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

from latentcache.cache import Skip
from latentcache.cache.column import CAPTION
from latentcache.cache.partitions import InputCounts
from latentcache.phrases import counted

N = TypeVar("N", int, float)

_WORK = (
    *("encoded", "skipped", "captions_encoded", "captions_truncated", "encode_seconds"),
    *("bytes_to_encode", "bytes_to_rewrite", "bytes_needed"),
)


@dataclass(frozen=True)
class Gap:
    """Samples that are left without a value."""

    column: str  # or an added field
    of: str | None  # the field that a text column embeds
    count: int
    examples: list[str]  # the paths of a few
    reason: str
    remedy: str

    def __str__(self) -> str:
        label = self.column if self.of in (None, CAPTION) else f"{self.column} of {self.of}"
        named = ", ".join(self.examples) + (", ..." if self.count > len(self.examples) else "")
        samples = counted(self.count, "sample") + (f" ({named})" if self.examples else "")
        return f"No {label} for {samples}: {self.reason}. {self.remedy}"


@dataclass
class Summary:
    """The result of `encode` or `add_text`. After a dry run it holds what a real run would do."""

    samples: int = 0
    encoded: int = 0  # samples that went through the VAE
    reused: int = 0
    removed: int = 0  # samples of the previous snapshot whose images have gone
    skipped: list[Skip] = field(default_factory=list)
    buckets: dict[str, int] = field(default_factory=dict)
    snapshot: int | None = None  # the cache's newest snapshot after the run
    published: bool = False
    dry_run: bool = False
    scanned: int = 0  # inputs found, usable or not
    missing_captions: int = 0
    captions_encoded: int = 0
    captions_truncated: int = 0  # of those encoded
    warnings: dict[str, int] = field(default_factory=dict)  # what was guessed in reading, and for how many inputs
    bytes_to_encode: int = 0  # these three are the plan's estimates; a dry run's count text and features too
    bytes_to_rewrite: int = 0
    bytes_needed: int = 0
    reclaimable_bytes: int = 0  # what `gc` frees once the grace period is over
    seconds: float = 0.0
    encode_seconds: float = 0.0
    stage_seconds: dict[str, float] = field(default_factory=dict)  # time busy, for each worker's stages
    encoder: dict[str, str] = field(default_factory=dict)
    races: dict[str, dict[str, Any]] = field(default_factory=dict)  # on a GPU: each kind of layer's winning kernel
    vanished_sources: list[str] = field(default_factory=list)  # of the previous snapshot, and not given this time
    features_encoded: dict[str, int] = field(default_factory=dict)  # samples that went through each feature's model
    fields_dropped: int = 0  # samples that lost added values, because their pixels changed or a rename was ambiguous
    gaps: list[Gap] = field(default_factory=list)
    left_out: int = 0  # inputs that --where left out, which are not among the skipped
    changed: int = 0  # samples that kept their latents and have another caption or other metadata

    @property
    def bottleneck(self) -> str | None:
        """The busiest stage: "decoding", "device", "source storage" or "cache storage"."""
        return max(self.stage_seconds, key=self.stage_seconds.__getitem__, default=None)

    def count_inputs(self, counts: InputCounts) -> None:
        self.scanned += counts.scanned
        self.missing_captions += counts.missing_captions
        self.left_out += counts.left_out
        self.warnings = _sum(self.warnings, counts.warnings)

    def include(self, window: "Summary") -> None:
        """Add the work of one window."""
        for name in _WORK:
            setattr(self, name, getattr(self, name) + getattr(window, name))
        self.stage_seconds = _sum(self.stage_seconds, window.stage_seconds)
        self.features_encoded = _sum(self.features_encoded, window.features_encoded)
        self.encoder |= window.encoder
        self.races |= window.races
        self.add_gaps(window.gaps)

    def add_gaps(self, gaps: list[Gap], add: bool = True) -> None:
        """Note some gaps. One that is known gets their count in addition to its own, or else in its place."""
        known = {(gap.column, gap.of, gap.reason): gap for gap in self.gaps}
        for gap in gaps:
            before = known.get(kind := (gap.column, gap.of, gap.reason))
            known[kind] = replace(before, count=before.count + gap.count) if before and add else gap
        self.gaps = list(known.values())

    def to_json(self) -> dict[str, Any]:
        skipped = [{"path": skip.path, "reason": skip.reason} for skip in self.skipped]
        return asdict(self) | {"skipped": skipped, "bottleneck": self.bottleneck}


def _sum(ones: dict[str, N], others: dict[str, N]) -> dict[str, N]:
    return ones | {name: ones.get(name, 0) + value for name, value in others.items()}
