import pytest

from tests.synthetic import Part, write_cache

KINDS = ("latent", "logvar", "mask", "pair", "pair_logvar")


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """40 samples in three buckets."""
    return write_cache(tmp_path_factory.mktemp("plain"), [Part(25), Part(14, (16, 48)), Part(1, (64, 64))])


@pytest.fixture(scope="session")
def rich(tmp_path_factory):
    """26 samples with everything that a sample can hold."""
    parts = [Part(19), Part(7, (16, 48))]
    return write_cache(tmp_path_factory.mktemp("rich"), parts, kinds=KINDS, variants=3, text=True)
