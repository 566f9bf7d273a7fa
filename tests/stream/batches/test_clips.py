import numpy as np
import pytest
import torch

import latentcache as lc
from tests.synthetic import Part, description, numbers, real, tensor, write_cache

PARTS = [Part(3, (32, 16)), Part(4, (32, 16, 9)), Part(2, (256, 256, 17))]


def path_last(number, bucket, variants):
    """The index cannot describe such a sample, so its JSON is parsed."""
    return dict(reversed(description(number, bucket, variants).items()))


@pytest.mark.parametrize("describe", [description, path_last])
def test_stills_and_clips_come_with_an_axis_of_time(tmp_path, describe):
    cache = write_cache(tmp_path, PARTS, kinds=("latent", "mask", "condition"), describe=describe)
    stream = lc.LatentStream(cache, 4)
    assert stream.shapes == [(2, 4, 5, 32, 32), (4, 4, 3, 2, 4), (3, 4, 1, 2, 4)]
    for batch in stream:
        [part] = [part for part in PARTS if part.count == len(batch["keys"])]
        frames, is_clip = batch["latents"].shape[2], len(part.bucket) == 3
        assert batch["masks"].shape == (part.count, 1, 1, *batch["latents"].shape[3:])
        assert batch["fps"].tolist() == [16 * is_clip] * part.count
        assert batch["frame_start"].tolist() == [number * is_clip for number in numbers(batch)]
        is_given, condition = batch["image_condition"].split(4, dim=1)
        assert torch.equal(is_given, (torch.arange(frames) == 0).float()[:, None, None].expand_as(is_given))
        for name, served in (("latent", batch["latents"]), ("condition", condition)):
            raw = np.stack([tensor(number, name, part.bucket) for number in numbers(batch)]).astype(np.float32)
            assert np.array_equal(served, (raw.reshape(served.shape) - 0.25) * 0.5)


def test_a_token_budget_counts_frames_and_a_cache_of_stills_may_join(tmp_path):
    caches = [
        write_cache(tmp_path / "clips", [Part(4, (32, 16, 9))]),
        write_cache(tmp_path / "stills", [Part(6)], first=4),
    ]
    stream = lc.LatentStream(caches, token_budget=12)
    assert sorted(stream.shapes) == [(2, 4, 3, 2, 4), (6, 4, 1, 2, 4)] and sorted(real(stream)) == list(range(10))
