"""What a run did, or would do."""

from dataclasses import asdict, dataclass, field
from typing import Any

from latentcache.cache import Skip
from latentcache.cache.column import CAPTION
from latentcache.phrases import counted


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
    bytes_to_encode: int = 0  # these three are the plan's estimates, without text embeddings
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

    def to_json(self) -> dict[str, Any]:
        skipped = [{"path": skip.path, "reason": skip.reason} for skip in self.skipped]
        return asdict(self) | {"skipped": skipped, "bottleneck": self.bottleneck}
