import enum
import inspect
import json
import re
import typing

import numpy as np
import pytest

import latentcache as lc
from latentcache.declarations import OPTIONS, REMEMBERED
from latentcache.options import Options
from latentcache.sources import SourceOptions
from tests.caches import encode
from tests.cli.flags import describe_flags
from tests.support import ROOT, make_folder


def test_the_keywords_the_flags_and_the_docs_name_the_same_options():
    keywords = list(inspect.signature(lc.encode).parameters)[2:]
    assert keywords == list(OPTIONS)
    assert re.findall(r"^ +(\w+): ", lc.encode.__doc__.partition("Keywords:")[2], re.MULTILINE) == keywords
    api = (ROOT / "docs/api.md").read_text().partition("| Group | Keywords |")[2].partition("\n\n")[0]
    assert re.findall(r"`(\w+)`", api) == keywords

    flags = set(re.findall(r"^encode --([\w-]+)", "\n".join(describe_flags()), re.MULTILINE))
    assert flags == {name.replace("_", "-") for name in keywords} - {"progress"} | {"json"}
    reference = (ROOT / "docs/cli.md").read_text().partition("## encode")[2].partition("\n## ")[0]
    first_cells = "".join(re.findall(r"^\| (.*?) \|", reference, re.MULTILINE))
    assert set(re.findall(r"`--(?:no-)?([\w-]+)", first_cells)) | {"json"} == flags
    assert "[--json]" in reference


def test_each_keyword_has_its_declared_type_and_default():
    parameters, hints = inspect.signature(lc.encode).parameters, typing.get_type_hints(lc.encode)
    for name, option in OPTIONS.items():
        assert parameters[name].default == (None if name in REMEMBERED else option.default), name
        assert option.simple_type in (typing.get_args(hints[name]) or [hints[name]]) or option.parse, name


@pytest.mark.parametrize(("name", "says"), [("resolutoin", "Did you mean 'resolution'"), ("zzz", "lists them")])
def test_an_unknown_keyword_is_a_wrong_call(tmp_path, name, says):
    with pytest.raises(lc.LatentCacheError, match=f"no option '{name}'.*{says}") as raised:
        lc.encode(tmp_path / "photos", tmp_path / "cache", **{name: 64})
    assert isinstance(raised.value, ValueError) and not (tmp_path / "cache").exists()


@pytest.mark.parametrize("name", ["crops", "validation", "threads", "shard_megabytes"])
def test_true_is_no_number(tmp_path, name):
    with pytest.raises(lc.LatentCacheError, match=f"{OPTIONS[name].flag} must be"):
        encode(tmp_path / "photos", tmp_path / "cache", **{name: True})


def test_numpy_numbers_are_stored_as_plain_ones(tmp_path):
    source = make_folder(tmp_path / "photos", 2)
    plain = {"resolution": [64], "buckets": [(64, 64)], "crops": 2, "max_crop": 0.75, "flip": True, "batch_size": 2}
    scalars = {"resolution": [np.int32(64)], "buckets": np.array([[64, 64]]), "crops": np.int64(2)}
    scalars |= {"max_crop": np.float32(0.75), "flip": np.True_, "batch_size": np.uint8(2)}
    json.dumps(encode(source, tmp_path / "numpy", **scalars).to_json())
    encode(source, tmp_path / "plain", **plain)
    assert repr(lc.open(tmp_path / "numpy").snapshot.options) == repr(lc.open(tmp_path / "plain").snapshot.options)


def test_enums_and_subclasses_of_text_stand_for_their_values(tmp_path):
    given = enum.Enum("Given", {"tag": "first", "dtype": "float32", "allow": "tag", "merged": "second"}, type=str)
    source, cache, merged = make_folder(tmp_path / "photos", 2), tmp_path / "cache", tmp_path / "merged"
    features = {np.str_("colour"): lc.Feature(lambda pixels: pixels.mean((2, 3)), 1)}
    encode(source, cache, tag=given.tag, dtype=given.dtype, allow=given.allow, logvar=True, features=features)
    assert lc.open(cache, "first").snapshot.options.to_json()["dtype"] == "float32"
    summary = lc.merge({np.str_("one"): cache}, merged, tag=given.merged, logvar=np.False_, progress=False)
    assert summary.means_only == 2 and summary.subsets == {"one": 2}
    assert lc.open(merged, "second").snapshot.column("colour")


def test_a_text_encoding_counts_in_an_id_only_when_it_is_given():
    released = ["caption_column", "caption_ext", "default_caption", "image_column", "masks", "pairs"]
    assert list(Options().of(SourceOptions)) == released
    assert Options(text_encoding="Shift-JIS").of(SourceOptions)["text_encoding"] == "shift_jis"


@pytest.mark.parametrize("name", ["", "klingon", "hex", "a\0", 8])
def test_what_is_no_text_encoding_is_refused(name):
    with pytest.raises(lc.LatentCacheError, match="--text-encoding"):
        SourceOptions(text_encoding=name)


def test_the_types_of_open_can_be_read_at_run_time():
    assert typing.get_type_hints(lc.open)["return"] is lc.Cache
