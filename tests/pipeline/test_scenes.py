"""Scene cuts: no clip of `--clips scenes` spans one, and every clip counts those inside it."""

from itertools import accumulate, pairwise

import numpy as np
import pytest
from PIL import Image

import latentcache as lc
from latentcache.media import video
from tests.caches import contents, encode
from tests.clips import numbered_frame, numbers_of, write_frames
from tests.media.video.films import ffmpeg
from tests.sources.datasets import lines, write
from tests.support import shared

SCENES = [7, 3, 12, 5]
CUTS = list(accumulate(SCENES))[:-1]


def shots():
    """Numbered frames, every other scene of them upside down."""
    scene_of = np.repeat(range(len(SCENES)), SCENES)
    return [np.rot90(numbered_frame(number), 2 * (scene % 2)).copy() for number, scene in enumerate(scene_of)]


@pytest.fixture
def source(tmp_path):
    write_frames(tmp_path / "data/a.mkv", shots())
    return write(tmp_path / "data", {"metadata.jsonl": lines([{"video": "a.mkv", "text": "shots", "fps": 1234}])})


def shown(cache):
    return sorted(numbers_of(each["tensors"]["latent"]) for each in contents(cache).values())


def timings(cache):
    return sorted(zip(*lc.open(cache).table(["frame_start", "fps", "cuts"]).to_pydict().values(), strict=True))


def test_each_scene_gives_clips_of_the_longest_length_that_fits_it(source, tmp_path):
    encode(source, tmp_path / "cache", frames=[5, 6], clips="scenes")
    assert shown(tmp_path / "cache") == [list(range(*span)) for span in [(0, 6), (10, 16), (16, 22), (22, 27)]]
    assert timings(tmp_path / "cache") == [(start, 16, 0) for start in (0, 10, 16, 22)]
    with pytest.raises(lc.LatentCacheError, match="none of its scenes is as long"):
        encode(source, tmp_path / "cache", frames=13)


@pytest.mark.parametrize("fps", [6, 16, 25])
def test_a_clip_counts_the_cuts_that_its_frames_show(source, tmp_path, fps):
    encode(source, tmp_path / "cache", frames=5, clips="slide:1", fps=fps, resolution=32)
    seen = [sum(first < cut <= last for cut in CUTS) for first, *_, last in shown(tmp_path / "cache")]
    assert [cuts for _, _, cuts in timings(tmp_path / "cache")] == seen and max(seen) == 2 - (fps == 25)


def test_an_animation_has_cuts_too(tmp_path):
    first, *others = map(Image.fromarray, shots())
    first.save(tmp_path / "a.webp", save_all=True, append_images=others, duration=100, lossless=True)
    assert [round(time * 10) for _, time in video.find_cuts(tmp_path / "a.webp", [(0.8, 3)])] == CUTS[1:]


def test_the_fields_filter_and_stay_in_other_caches(source, tmp_path):
    encode(source, tmp_path / "cache", frames=5, clips="chunk")
    expected = [(0, 16, 0), (5, 16, 1), (10, 16, 0), (15, 16, 0), (20, 16, 1)]
    lc.publish(tmp_path / "cache", tmp_path / "public", progress=False)
    assert timings(tmp_path / "cache") == timings(tmp_path / "public") == expected
    stream = lc.LatentStream(tmp_path / "cache", 2, where="cuts > 0", metadata=["cuts", "source_fps"])
    batch = next(iter(stream))
    assert sorted(batch["frame_start"].tolist()) == [5, 20]
    assert (list(batch["metadata"]["cuts"]), list(batch["metadata"]["source_fps"])) == ([1, 1], [1234, 1234])


def test_real_videos_that_were_joined_are_cut_at_each_join(tmp_path):
    names = ["odd-size-bear.webm", "android-slow-motion-floor.mp4", "edit-list-rooftops.mp4", "60fps-station.mp4"]
    inputs = [part for name in names for part in ("-i", shared(f"corpus/videos/{name}"))]
    parts = "".join(f"[{n}:v]fps=30,scale=160:90,setsar=1,trim=end_frame=15[{n}];" for n in range(len(names)))
    joined = f"{parts}[0][1][2][3]concat=n=4"
    ffmpeg(*inputs, "-filter_complex", joined, tmp_path / "a.mp4")
    cuts = [round(time * 30) for _, time in video.find_cuts(tmp_path / "a.mp4", [(0, 2)])]
    assert [later - earlier for earlier, later in pairwise([0, *cuts, 60])] == [15] * 4
