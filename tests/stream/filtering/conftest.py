import pytest

from tests.stream.filtering.rated import rated_cache
from tests.synthetic import Part


@pytest.fixture(scope="session")
def rated(tmp_path_factory):
    """Samples 0 to 29 are "dog", twice an epoch; 30 to 89 "dogs", in two buckets; 90 to 99 are held out."""
    parts = [
        Part(30, subset="dog", repeats=2),
        Part(41, subset="dogs"),
        Part(19, (16, 48), subset="dogs"),
        Part(10, subset="dog/validation"),
    ]
    return rated_cache(tmp_path_factory.mktemp("rated"), parts, shard_samples=7)
