"""Text embeddings whose encoder sees the references, against that encoder given the pictures directly."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from PIL import ImageOps

import latentcache as lc
from latentcache.models import get_family
from latentcache.models.text import TextEncoder
from tests.cache import specification
from tests.caches import faults
from tests.edits import SQUARE, TALL, WIDE, Edits, encode, png
from tests.sources.datasets import parquet, write
from tests.support import need, picture

EDITS = {0: [(WIDE, 1)], 1: [(WIDE, 1)], 2: [(WIDE, 2)], 3: [(WIDE, 1), (TALL, 3)], 4: [(TALL, 3), (WIDE, 1)], 5: []}


class OneInstruction(Edits):
    def read(self, unit, names=None):
        return [replace(item, caption="snow") for item in super().read(unit)]


@pytest.fixture(scope="module")
def pipe():
    need("transformers")
    from tests.tiny_pipelines import tiny_pipeline

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("latentcache.models.families.qwen_image_edit._NUMBERED_RESOLUTION", 64)
        yield tiny_pipeline("qwen-image-edit")


@pytest.fixture(scope="module")
def embedding_of(pipe):
    encoder = TextEncoder(get_family("qwen-image-edit"), pipe, torch.device("cpu"))

    @cache
    def embed(caption, references, flipped):
        pictures = [picture(*size, seed) for size, seed in references]
        shown = list(map(ImageOps.mirror, pictures)) if flipped else pictures
        return encoder.encode([caption], references=[shown])[0].tensors["prompt_embeds"].float()

    return embed


def encode_with(pipe, source, cache, **options):
    source = OneInstruction(source) if isinstance(source, dict) else source
    options = {"vae": pipe.vae, "text_encoder": pipe, "reference_resolution": 32} | options
    return encode(source, cache, model="qwen-image-edit", **options)


def assert_true_embeddings(location, edits, embedding_of, epochs=1, error=0.004):
    """Check some epochs, and return each caption and flip that they showed."""
    stream, shown = lc.LatentStream(location, 2, caption_dropout=0.5, metadata="n"), set()
    for batch in (batch for _ in range(epochs) for batch in stream):
        rows = batch["metadata"]["n"], batch["captions"], batch["flipped"].tolist(), batch["prompt_mask"]
        for number, caption, flipped, mask, embeds in zip(*rows, batch["prompt_embeds"], strict=True):
            expected = embedding_of(caption, tuple(edits[number]), flipped)
            assert (embeds[mask] - expected).norm() < error * expected.norm()
            shown.add((caption, flipped))
    return shown


def test_an_embedding_belongs_to_its_references_in_their_order_and_flip(pipe, embedding_of, tmp_path):
    cases = [((WIDE, 1),), ((WIDE, 2),)]
    first, *others = [embedding_of("", references, flipped) for references in cases for flipped in (False, True)]
    assert all((other - first).norm() > 0.04 * first.norm() for other in others)

    summary = encode_with(pipe, EDITS, tmp_path / "cache", flip=True)
    assert summary.captions_encoded == 4 * 2 * 2 + 1  # lists of references, flips, and "snow" or nothing
    assert len(assert_true_embeddings(tmp_path / "cache", EDITS, embedding_of, epochs=4)) == 4

    reader = specification.Reader(tmp_path / "cache")
    for sample in reader.samples():
        references = tuple(EDITS[int(sample["path"])])
        assert [each["original_size"] for each in sample.get("references", ())] == [[h, w] for (w, h), _ in references]
        for text, flipped in [("", True), ("snow", False)]:
            stored = reader.embedding(sample, "text", "caption", text, flipped)["prompt_embeds"]
            torch.testing.assert_close(stored.float(), embedding_of(text, references, flipped), atol=0.02, rtol=0.02)

    edits = EDITS | {2: [(SQUARE, 4)], 3: EDITS[4]}
    summary = encode_with(pipe, edits, tmp_path / "cache")
    assert (summary.encoded, summary.captions_encoded) == (1, 4)
    lc.merge([tmp_path / "cache"], tmp_path / "merged", where="n > 0", progress=False)
    lc.publish(tmp_path / "merged", tmp_path / "public", fields="n", progress=False)
    for name in ("cache", "public"):
        assert_true_embeddings(tmp_path / name, edits, embedding_of, epochs=2)
        assert not faults(tmp_path / name)

    assert lc.add_text(tmp_path / "public", "text", text_storage="compact", progress=False).captions_encoded == 0
    assert lc.open(tmp_path / "public").snapshot.column("text").compact
    assert_true_embeddings(tmp_path / "public", edits, embedding_of, epochs=2, error=0.014)


def test_add_text_says_to_encode_which_reads_a_table_once(pipe, embedding_of, tmp_path):
    rows = [
        {"image": png((64, 64), n), "text": "snow", "n": n, "sources": [png(*each) for each in references]}
        for n, references in EDITS.items()
    ]
    source, location = write(tmp_path, {"edits.parquet": parquet(rows)}) / "edits.parquet", tmp_path / "cache"
    encode_with(pipe, source, location, references="sources", resolution=[32, 64], step=32, text_encoder=None)
    with pytest.raises(lc.LatentCacheError, match="Run `latentcache encode` on its source with --text-embeddings"):
        lc.add_text(location, "text", pipe, progress=False)
    assert encode_with(pipe, source, location, resolution=None).encoded == 0
    assert len(assert_true_embeddings(location, EDITS, embedding_of)) == 2
    with pytest.raises(lc.LatentCacheError, match="on its source"):  # a text that is new needs the pictures too
        lc.add_text(location, "text", pipe, of="path", progress=False)
