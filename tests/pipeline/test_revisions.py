"""A fix to decoding changes the ids of the files that it concerns, and of no others."""

import numpy as np

import latentcache as lc
from latentcache.media.images import headers
from latentcache.media.video import animations
from tests.caches import assert_fresh, by_path, encode, settle
from tests.media.images.test_tones import BT709, LINEAR, SCENE, gamma, png, signal
from tests.media.video.test_timing import animation
from tests.support import make_folder
from tests.tiny import tiny_vae


def colour_of_first(cache):
    opened = lc.open(cache)
    return opened[opened.table().sort_by("path")["key"][0].as_py()].column("colour")["feature"]


def test_an_update_encodes_only_the_stills_and_pairs_that_were_taken_for_srgb(tmp_path, monkeypatch, through_vae):
    source, cache = make_folder(tmp_path / "photos", 3, sizes=[(96, 64)]), tmp_path / "cache"
    pairs, masks = (make_folder(tmp_path / name, 3, sizes=[(96, 64)], first=0) for name in ("pairs", "masks"))
    for number, folder in enumerate([source, pairs, masks]):
        (folder / f"00{number}.png").write_bytes(png(signal(LINEAR, BT709, np.roll(SCENE, number)), gAMA=gamma(1)))
    options = {"pairs": pairs, "masks": masks, "features": {"colour": lc.Feature(lambda x: x.mean((2, 3)), 1)}}
    with monkeypatch.context() as earlier:
        earlier.setattr(headers, "find_tones", lambda *_: None)
        encode(source, cache, **options)
    before, _ = by_path(cache), through_vae()
    colour = colour_of_first(cache)

    encode(source, cache, rehash=True, **options)  # a release trusts no scan of another
    assert through_vae() == 2
    after = by_path(cache)
    changed = {
        (path, name)
        for path, sample in after.items()
        for name, tensor in sample["tensors"].items()
        if not np.array_equal(tensor, before[path]["tensors"][name])
    }
    assert changed == {("000.png", "latent"), ("001.png", "pair")}
    assert after["002.png"]["id"] == before["002.png"]["id"]
    assert (colour_of_first(cache) > colour).all()
    assert_fresh(source, cache, **options)


def test_a_merge_of_means_names_a_converted_still_as_encode_would(tmp_path):
    source = make_folder(tmp_path / "photos", 1)
    (source / "linear.png").write_bytes(png(signal(LINEAR, BT709), gAMA=gamma(1)))
    options = {"model": "sd15", "vae": tiny_vae("sd15")}
    encode(source, tmp_path / "cache", logvar=True, **options)
    lc.merge([tmp_path / "cache"], tmp_path / "means", logvar=False, progress=False)
    assert encode(source, tmp_path / "new", reuse=tmp_path / "means", **options).encoded == 0


def test_an_update_encodes_only_the_clips_whose_times_were_rounded(tmp_path, monkeypatch):
    source, cache = tmp_path / "clips", tmp_path / "cache"
    source.mkdir()
    (source / "rounded.webp").write_bytes(animation("WEBP", 81, 62))
    (source / "exact.webp").write_bytes(animation("WEBP", 10, 125))
    settle()
    options = {"frames": [17, 81], "fps": 16, "resolution": 32}
    with monkeypatch.context() as earlier:
        earlier.setattr(animations, "rounding_correction", lambda *_: 1)
        encode(source, cache, **options)
    assert lc.open(cache).table()["frames"].to_pylist() == [17, 17]
    assert encode(source, cache, rehash=True, **options).encoded == 1
    assert lc.open(cache).table().sort_by("path")["frames"].to_pylist() == [17, 81]
    encode(source, cache, **options | {"fps": 20, "frames": [17, 101]})  # 5.02 s as stated, not the 5.06 for 16 fps
    assert lc.open(cache).table()["frames"].to_pylist() == [17, 17]
