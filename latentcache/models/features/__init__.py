"""Features: what a vision model, or a function of the user's own, makes of a crop's pixels.

Only `encoder` imports torch.
"""

from latentcache.models.features.feature import Feature, FeatureJob, VisionFiles, feature_bytes, has_image_encoder

__all__ = ["Feature", "FeatureJob", "VisionFiles", "feature_bytes", "has_image_encoder"]
