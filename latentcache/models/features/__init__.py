"""Features: what a vision model, or a function of the user's own, makes of a crop's pixels.

Only `encoder` and `networks` import torch.
"""

from latentcache.models.features.feature import Feature, FeatureJob
from latentcache.models.features.identity import has_image_encoder

__all__ = ["Feature", "FeatureJob", "has_image_encoder"]
