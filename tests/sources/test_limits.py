"""Text that would take far more memory than its file is refused early. The limits are lowered to keep this quick."""

import json
import random

import pytest

import latentcache as lc
from latentcache import limits
from latentcache.sources import sidecars
from latentcache.sources.tables.rows import _has_more_values
from tests.caches import encode
from tests.sources.datasets import PNG, lines, outcomes, parquet, tar, write, zipped

LONG = "a " * 100_000
CAPTIONED = {f"{number}{end}": data for number in range(40) for end, data in ((".png", PNG), (".txt", LONG))}
PACKED = {"a.zip": zipped, "a.tar": tar, "a.tgz": lambda files: tar(files, "w:gz")}


@pytest.fixture(autouse=True)
def lower(monkeypatch):
    monkeypatch.setattr(limits, "EXCESS_TEXT_BYTES", limits.MIB)


@pytest.mark.parametrize("name", [*PACKED, "a.parquet"])
def test_a_file_of_huge_captions_is_listed_and_the_rest_is_encoded(tmp_path, name):
    data = PACKED[name](CAPTIONED) if name in PACKED else parquet([{"image": PNG, "text": LONG}] * 40)
    summary = encode(write(tmp_path / "data", {name: data, "b.png": PNG, "b.txt": LONG}), tmp_path / "cache")
    [skip] = summary.skipped
    assert (summary.samples, skip.path) == (1, name) and "outweigh their pictures" in skip.reason


@pytest.mark.parametrize("name", PACKED)
def test_huge_sidecars_are_refused_by_their_size_but_not_for_their_indentation(tmp_path, name):
    def packed(text):
        files = {f"{number}{end}": data for number in range(10) for end, data in ((".png", PNG), (".json", text))}
        return write(tmp_path, {name: PACKED[name](files)})

    found = outcomes(packed(json.dumps({"boxes": [[1, 2]] * 40_000})))
    assert list(found) == [name] and "outweigh their pictures" in found[name]
    assert list(outcomes(packed('{"caption":' + " " * 300_000 + '"a cat"}')).values()) == ["a cat"] * 10


def test_loose_json_sidecars_are_refused_before_most_are_parsed(tmp_path, monkeypatch):
    def loose(text):
        files = {f"{number:02}{end}": data for number in range(60) for end, data in ((".png", PNG), (".json", text))}
        return write(tmp_path / "data", files)

    parsed, parse = [], sidecars.parse_json
    monkeypatch.setattr(sidecars, "parse_json", lambda text: parsed.append(text) or parse(text))
    text = json.dumps({"caption": "cat", "boxes": [[1, 2]] * 9000}, separators=(",", ":"))
    allowed = limits.USUAL_TEXT_BYTES + limits.TEXT_PER_MEDIA_BYTE * len(PNG) + 1024
    first_too_many = limits.EXCESS_TEXT_BYTES // (len(text) - allowed)
    with pytest.raises(lc.LatentCacheError, match=rf"stopped at {first_too_many}\.png: .*outweigh their pictures"):
        encode(loose(text), tmp_path / "cache")
    assert len(parsed) < first_too_many / 4

    indented = loose('{"caption":' + " " * 300_000 + '"a cat"}')
    write(indented, {"00.json": text})  # one that is large indeed
    assert encode(indented, tmp_path / "cache", dry_run=True).samples == 60


def test_loose_ones_stop_every_run_unless_their_pictures_are_as_large(tmp_path, monkeypatch):
    monkeypatch.setattr("latentcache.storage.inputs.SETTLE_NS", 0)
    source = write(tmp_path / "data", CAPTIONED)
    for _ in range(3):  # what the scan remembers counts too
        with pytest.raises(lc.LatentCacheError, match=r"stopped at \d+\.png: .*outweigh their pictures"):
            encode(source, tmp_path / "cache")
    write(source, {name: PNG + bytes(len(LONG) // 4) for name in CAPTIONED if name.endswith(".png")})
    assert encode(source, tmp_path / "cache").samples == 40


@pytest.mark.parametrize("name", ["a.zip", "a.tgz"])
def test_a_table_that_inflates_is_not_parsed(tmp_path, name):
    files = {"a.png": PNG, "metadata.json": "[" + "{}," * 6_000_000 + "{}]"}
    assert "times the archive's size" in outcomes(write(tmp_path, {name: PACKED[name](files)}))[name]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("metadata.json", lambda: "[" + "[]," * 4_000_000 + "0]", "more than 8,000,000 values"),
        ("metadata.jsonl", lambda: '{"file_name": "a.png"}\n' + "{}\n" * 60_000, "name only 1 image"),
        ("metadata.jsonl", lambda: "\n" * 1_100_000, "repeats one line"),
        ("metadata.jsonl", lambda: lines([{"file_name": list(CAPTIONED), "notes": LONG}]), "too much text"),
        ("metadata.parquet", lambda: parquet([{"file": f"{n}.png", "notes": LONG} for n in range(40)]), "too much"),
    ],
    ids=["values", "rows", "lines", "a list of files", "a dictionary"],
)
def test_a_table_that_would_take_far_more_than_its_size_is_refused(tmp_path, name, content, cause):
    with pytest.raises(lc.LatentCacheError, match=f"{name}: .*{cause}"):
        outcomes(write(tmp_path, {"a.png": PNG, name: content()}))


def test_the_tables_of_an_archive_share_one_limit_and_its_reason_has_no_full_path(tmp_path):
    row = lines([{"file_name": "a.png", "notes": "a" * (7 * limits.MIB)}])
    files = {f"{n}/{name}": data for n in range(3) for name, data in (("a.png", PNG), ("metadata.jsonl", row))}
    (reason,) = outcomes(write(tmp_path, {"a.zip": zipped(files)})).values()
    assert reason.startswith("!Cannot read a.zip/2/metadata.jsonl: it inflates")


def test_a_caption_has_at_most_a_thousand_wildcards(tmp_path):
    found = outcomes(write(tmp_path, {"a.png": PNG, "a.txt": "{a|b}" * 1000, "b.png": PNG, "b.txt": "{a|b}" * 1001}))
    assert len(found["a.png"]) == 32 and "too many wildcards" in found["b.png"]


def test_a_parquet_file_that_inflates_is_not_unpacked(tmp_path):
    data = parquet([{"image": PNG, "notes": "a" * (8 * limits.MIB)}], compression="zstd")
    assert "inflates" in outcomes(write(tmp_path, {"a.parquet": data})).popitem()[1]


def test_the_values_of_json_are_counted_whatever_its_strings_hold(monkeypatch):
    rng = random.Random(0)
    for _ in range(200):
        monkeypatch.setattr(limits, "MIB", rng.randint(1, 9))  # the size of a block
        texts = ["".join(rng.choices('\\",[{a', k=rng.randrange(6))) for _ in range(rng.randint(1, 9))]
        document = json.dumps(texts)
        assert _has_more_values(document, len(texts) - 1) and not _has_more_values(document, len(texts))


def test_a_row_with_an_endless_path_is_only_missing(tmp_path):
    rows = [{"file_name": "a.png"}, {"file_name": "/a" * 200_000 + "/b.png"}]
    found = outcomes(write(tmp_path, {"a.png": PNG, "metadata.jsonl": lines(rows)}))
    assert found.pop("a.png") is None and "outside its own folder" in found.popitem()[1]
