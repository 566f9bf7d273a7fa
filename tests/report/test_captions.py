import html
import random
import re

import pytest
import torch

import latentcache as lc
from latentcache.models import get_family
from latentcache.models.text import TextEncoder, TextSetup
from latentcache.models.text.lengths import token_limits
from latentcache.report.data.captions import near_misses
from tests.sources.datasets import PNG, write
from tests.support import allowed_name
from tests.tiny_pipelines import tiny_pipeline

PLACES = ["beach", "forest", "kitchen", "garden", "street", "library", "harbour", "meadow", "station"]


def misses(*odd, trigger="ohwx woman"):
    captions = [f"{trigger}, smiling, in the {place}" for place in PLACES] + list(odd)
    return [(miss.spelling, miss.trigger, [captions[at] for at in miss.positions]) for miss in near_misses(captions)]


@pytest.mark.parametrize("slip", ["ohxw", "owhx", "ohw", "ohwxx", "ohvx", "OHWX", "oh wx", "oh_wx"])
def test_a_slip_in_a_trigger_is_found_once(slip):
    caption = f"{slip} woman, smiling, in the rain"
    assert misses(caption) == [(slip, "ohwx", [caption])]


def test_a_trigger_of_two_words_may_be_run_together():
    assert misses("sks_dog, asleep", trigger="sks dog") == [("sks_dog", "sks dog", ["sks_dog, asleep"])]


def test_other_words_are_no_slips():
    assert misses("a man, asleep", "ohwx woman and ohwy", "she is here", "") == []
    assert misses(*["ohwy woman, asleep"] * 8) == []  # a second trigger


@pytest.mark.parametrize(("name", "tokens"), [("sd15", None), ("sd15", 150), ("flux1", 90)])
def test_the_captions_cut_short_are_those_that_the_encoder_truncates(name, tokens, tmp_path):
    tiny_pipeline(name).save_pretrained(tmp_path)
    setup = TextSetup(get_family(name), str(tmp_path), tokens)
    draw = random.Random(0)
    captions = ["".join(draw.choices("abc", k=length)) for length in (0, 5, *range(73, 79), *range(87, 93), 150, 151)]
    embeddings = TextEncoder(setup.family, setup.location, torch.device("cpu"), setup.max_tokens).encode(captions)
    cuts = list(token_limits(setup)[-1].cuts(setup, captions))
    assert [cut.position for cut in cuts] == [n for n, each in enumerate(embeddings) if each.truncated] != []
    assert len(cuts[0].lost) == 1 and all(captions[cut.position].endswith(cut.lost) for cut in cuts)


def captions_section(cli, tmp_path, *arguments):
    cli("report", *arguments, "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    return re.search('<section id="captions">.*?</section>', page, re.DOTALL)[0]


def as_text(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


@pytest.fixture
def source(tmp_path):
    texts = {place: f"ohwx woman, <b>smiling, in the {place}" for place in PLACES}
    texts |= {"slip": "ohxw woman", "blank": " ", "long": "ohwx woman, " + "very " * 20 + "tall"}
    files = {f"{name}.png": PNG for name in [*texts, allowed_name("<i>bare")]} | {
        f"{name}.txt": text for name, text in texts.items()
    }
    return write(tmp_path / "data", files)


def test_a_plan_and_its_cache_name_the_same_captions(cli, source, tmp_path):
    planned = captions_section(cli, tmp_path, source, "--model", "builtin", "--resolution", "64")
    lc.encode(source, tmp_path / "cache", model="builtin", resolution=[64, 128], progress=False)
    assert captions_section(cli, tmp_path, tmp_path / "cache", "--decode", 0, "--samples", 3) == planned
    assert "<b>smiling" not in planned and "<i>bare" not in planned
    bare = " , ".join(sorted([allowed_name("<i>bare.png"), "blank.png"]))
    for words in ("11 captions", f"2 images: {bare}", "ohxw for ohwx , which 10 have: slip.png"):
        assert words in as_text(planned)
    assert "ohwx woman 10 <b>smiling 9" in as_text(planned) and "woman 11 ohwx 10" in as_text(planned)


def test_a_cache_counts_tokens_with_its_own_encoders(cli, source, tmp_path):
    tiny_pipeline("sd15").save_pretrained(model := tmp_path / "model")
    lc.encode(source, tmp_path / "cache", model="sd15", vae=model, text_encoder=model, resolution=64, progress=False)
    text = as_text(captions_section(cli, tmp_path, tmp_path / "cache", "--decode", 0))
    assert "Cut short by CLIP, which reads 77 tokens 1 caption." in text and "long.png , 118 tokens:" in text


def test_without_a_tokenizer_the_page_says_so(cli, source, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    write(source, {"long.txt": "word, " * 37 + "the end", "slip.txt": "word, " * 37 + "fits"})
    text = as_text(captions_section(cli, tmp_path, source, "--resolution", "64"))
    assert "could not be loaded" in text and "1 caption." in text and "long.png , at least 78 tokens: end" in text
