import pytest


@pytest.fixture
def embedded(monkeypatch):
    """The captions that reach the real text encoder. Calling it gives them and forgets them."""
    from latentcache.models.text import TextEncoder

    captions, embed = [], TextEncoder.encode
    monkeypatch.setattr(TextEncoder, "encode", lambda self, texts: captions.extend(texts) or embed(self, texts))
    return lambda: (sorted(captions), captions.clear())[0]
