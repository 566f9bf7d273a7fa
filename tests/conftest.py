import os

import pytest

os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # keeps Ray on loopback, on any system


@pytest.fixture
def through_vae(monkeypatch):
    """Counts the images that reach the real encoder in this process. Calling it gives the count and resets it."""
    from latentcache.models.vae_encoder import Encoder

    sizes, submit = [], Encoder.submit
    monkeypatch.setattr(Encoder, "submit", lambda self, images: sizes.append(len(images)) or submit(self, images))
    return lambda: (sum(sizes), sizes.clear())[0]


def pytest_collection_modifyitems(items):
    marked = [item for item in items if item.get_closest_marker("gpu")]
    if marked:
        import torch

        for item in marked:
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"))
