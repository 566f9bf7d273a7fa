"""Recipes: all that decides a latent or an embedding, besides the image or the caption."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from latentcache.cache import Snapshot, legacy
from latentcache.cache.layout import read_sealed, seal
from latentcache.errors import DamageError, LatentCacheError, MissingError, UsageError
from latentcache.hashing import code_id, digest_json
from latentcache.media.images import PREPROCESSING_VERSION
from latentcache.models.vae.loading import VaeIdentity, check_clips, identify_vae, vae_fingerprint
from latentcache.options import MODULE, Options, object_needed, same_json
from latentcache.storage import Storage

_PART_NAMES = {
    "vae_weights": "the VAE's weights",
    "vae_config": "the VAE's configuration",
    "channels": "the latent channels",
    "factor": "the VAE's downscale factor",
    "preprocessing": "the preprocessing version",
    "background": "the background colour",
    "logvar": "whether the log-variance is stored",
    "dtype": "the stored dtype",
}
_ALWAYS_STATED = ("vae_weights", "vae_config", "channels", "factor", "preprocessing", "background", "logvar", "dtype")


def latent_recipe(options: Options, vae: VaeIdentity) -> dict[str, Any]:
    if options.logvar and not vae.has_posterior:
        raise UsageError("This VAE has no posterior, so there is no log-variance to store. Leave out --logvar.")
    return {part: value for part, value in _parts(options, vae).items() if value or part in _ALWAYS_STATED}


def _parts(options: Options, vae: VaeIdentity) -> dict[str, object]:
    """Return every part of a recipe. A new one is left out while it is None, False or 0, so that no id changes."""
    return {
        "vae_weights": vae.weights,
        "vae_config": vae.config,
        "channels": options.family.channels,
        "factor": options.family.factor,
        "preprocessing": PREPROCESSING_VERSION,
        "background": list(options.background),
        "logvar": options.logvar,
        "dtype": options.dtype,
    }


def differences(old: Mapping[str, object], new: Mapping[str, object]) -> str:
    """Name the parts in which two recipes differ. The text is empty if they are the same."""
    changed = (part for part in {**new, **old} if not same_json(_stated(old.get(part)), _stated(new.get(part))))
    return ", ".join(_PART_NAMES.get(part, part) for part in changed)


def as_spelled_in(snapshot: Snapshot | None, recipe: dict[str, Any]) -> dict[str, Any]:
    """Return the cache's own recipe if it means the same, as with 0 for false: every id is a hash of its spelling."""
    return snapshot.recipe if snapshot and not differences(snapshot.recipe, recipe) else recipe


def with_logvar(recipe: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the recipes that store this one's means beside a log-variance."""
    return [] if recipe["logvar"] else legacy.spellings_with_logvar(recipe)


def _stated(part: object) -> object:
    return {name: value for name, value in part.items() if value is not None} if isinstance(part, dict) else part


@dataclass
class Identities:
    """Identifies models, and remembers in the cache what files with a given fingerprint turned out to be."""

    storage: Storage
    previous: Snapshot | None
    rehash: bool
    _learnt: dict[str, dict[str, Any]] = field(default_factory=dict)
    _vae: VaeIdentity | None = None

    def vae(self, options: Options, vae: Any) -> VaeIdentity:
        """Identify the run's VAE, once."""
        self._vae = self._vae or self._identify_vae(options, vae)
        return self._vae

    def latent_form(self, options: Options, vae: Any) -> tuple[int, ...]:
        """Return `Options.latent_form` for a custom model's VAE."""
        identity = self.vae(options, vae)
        if identity.form is None:
            raise object_needed("vae")
        if not identity.frame_factor:
            self.check_clips(options, vae)  # which says why
        multiple = identity.form.factor * identity.normalisation.fold
        return *identity.form, multiple, *filter(None, [identity.frame_factor])

    def check_clips(self, options: Options, vae: Any) -> None:
        """Refuse a VAE whose latents of the run's clips have another shape than the cache would state."""
        family, lengths = options.family, options.frames or ()
        if not lengths:
            return

        def tried() -> dict[str, Any]:
            check_clips(vae, lengths)
            return {}

        stride = self.vae(options, vae).frame_factor
        if family.is_custom and vae != MODULE:
            self.recall(["clips", lengths], vae_fingerprint(family, vae), tried)
        elif family.is_custom and not stride:
            raise object_needed("vae")
        elif stride and stride != family.frame_factor and max(lengths) > 1:
            raise UsageError(
                f"This VAE's stride in time is {stride}, and that of {family.name} is {family.frame_factor}.",
                "Choose another --vae, or use --model custom.",
            )

    def _identify_vae(self, options: Options, vae: Any) -> VaeIdentity:
        if vae == MODULE:
            if not (self.previous and self.previous.vae):
                raise object_needed("vae")
            return VaeIdentity.from_json(self.previous.vae)
        family = options.family
        fingerprint = vae_fingerprint(family, vae)
        found = self.recall(["vae"], fingerprint, lambda: identify_vae(family, vae, strict=True).to_json())
        identity = VaeIdentity.from_json(found)
        if family.is_custom and self.previous and self.previous.vae:
            return identity.in_cache_of(VaeIdentity.from_json(self.previous.vae))
        return identity

    def recall(
        self, kind: Sequence[object], fingerprint: str | None, identify: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        identity = self.remembered(kind, fingerprint)
        if identity is None:
            identity = identify()
            self.remember(kind, fingerprint, identity)
        return identity

    def remembered(self, kind: Sequence[object], fingerprint: str | None) -> dict[str, Any] | None:
        with suppress(MissingError, DamageError, KeyError, TypeError, ValueError):
            if fingerprint and not self.rehash:
                return dict(read_sealed(self.storage, _identity_file(kind, fingerprint))["identity"])
        return None

    def remember(self, kind: Sequence[object], fingerprint: str | None, identity: dict[str, Any]) -> None:
        if fingerprint:
            self._learnt[_identity_file(kind, fingerprint)] = identity

    def save(self) -> None:
        with suppress(LatentCacheError):  # a read-only cache does without
            for name, identity in self._learnt.items():
                self.storage.write(name, seal({"identity": identity}))


def _identity_file(kind: Sequence[object], fingerprint: str) -> str:
    return f"memo/{digest_json([code_id().hex(), kind, fingerprint]).hex()}.model"
