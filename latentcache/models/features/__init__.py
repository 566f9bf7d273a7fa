"""Features: what a vision model, or a function of the user's own, makes of a crop's pixels.

Only `encoder` and `networks` import torch.
"""

from latentcache.models.features.feature import Feature, FeatureJob

__all__ = ["Feature", "FeatureJob"]
