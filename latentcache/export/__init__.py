"""A cache's latents, in the files of other trainers."""

from latentcache.export.kohya import Exported, export_kohya

__all__ = ["Exported", "export_kohya"]
