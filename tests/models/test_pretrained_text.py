"""Compact storage on the embeddings of pretrained encoders. Skipped without the hub."""

import pytest

from latentcache.cache.compact import compress
from tests.cache.test_compact import assert_within_bound, documented
from tests.models.pretrained_text import CAUSAL, FAMILY_OF, caption_of, pretrained_encoder


@pytest.mark.parametrize("repo", FAMILY_OF)
def test_compact_storage_holds_its_bound_on_captions_of_any_length(repo):
    try:
        encoder, tokenizer = pretrained_encoder(repo)
    except OSError:
        pytest.skip(f"{repo} cannot be downloaded")
    shares = {0: 1 / 3.5, 50: 1 / 3.3, 500: 0.52} if repo == CAUSAL else {0: 1 / 12, 50: 1 / 8, 500: 0.52}
    embeddings = encoder.encode([caption_of(tokenizer, count) for count in shares])
    for embedding, share in zip(embeddings, shares.values(), strict=True):
        exact, stored = embedding.tensors["prompt_embeds"], compress(embedding.tensors)
        assert len(exact) == 512 and sum(part.nbytes for part in stored.values()) <= share * exact.nbytes
        assert_within_bound(documented(stored), exact)
