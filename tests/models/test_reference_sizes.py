"""Each edit family's rule for a reference's size, against its pipeline's."""

from diffusers.pipelines.flux.pipeline_flux_kontext import PREFERRED_KONTEXT_RESOLUTIONS
from hypothesis import given, settings
from hypothesis import strategies as st

from latentcache.models import FAMILIES, get_family

SIDES = st.integers(64, 5000)
quickly = settings(deadline=None, derandomize=True, max_examples=100)


@quickly
@given(SIDES, SIDES)
def test_kontext_stretches_to_the_nearest_of_its_pipelines_sizes(width, height):
    ratio = (width // 16) / (height // 16)
    _, *expected = min((abs(ratio - w / h), w, h) for w, h in PREFERRED_KONTEXT_RESOLUTIONS)
    assert get_family("flux1-kontext").references.fit(width, height, 1024) == (tuple(expected),) * 2


@quickly
@given(st.integers(1, 9000), st.integers(1, 9000), st.integers(16, 2048))
def test_any_picture_gets_a_size_that_the_denoiser_takes(width, height, resolution):
    for family in filter(lambda family: family.references, FAMILIES.values()):
        for scaled, side in zip(*family.references.fit(width, height, resolution), strict=True):
            assert 0 < side <= scaled < side + 16 and side % family.multiple == 0
