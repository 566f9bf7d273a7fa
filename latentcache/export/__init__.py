"""A cache's latents, in the files of other trainers. `musubi` is imported by itself, since it needs torch."""

from latentcache.export.kohya import Exported, export_kohya

__all__ = ["Exported", "export_kohya"]
