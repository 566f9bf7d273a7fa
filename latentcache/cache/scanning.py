"""Many samples' JSON as columns, for a stream over shards whose index does not describe them."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from latentcache.cache.contents import content_bytes
from latentcache.cache.sample import Crop, Description, parse_description
from latentcache.sizes import Size


class Descriptions(NamedTuple):
    """What a stream needs of many descriptions, by column. Its axes are a batch's, which are the JSON's."""

    paths: list[str]
    contents: list[str]
    sizes: np.ndarray  # original height and width, then the bucket's
    crops: np.ndarray  # top, left, flipped: every variant of every sample, one after another
    variants: np.ndarray  # how many each sample has


_BLANK = Description("", Size(0, 0), Size(0, 0), Size(0, 0), [Crop(0, 0, 0)], {}, "", Size(0, 0))


def parse_descriptions(texts: Sequence[bytes]) -> tuple[Descriptions, list[int]]:
    """The columns, and the positions of the texts that are not valid. Those get blanks."""
    paths, contents, variants, invalid = [], [], [], []
    sizes: list[int] = []
    crops: list[int] = []
    for position, text in enumerate(texts):
        description = parse_description(text)
        if description is None:
            invalid.append(position)
        path, original, _, bucket, own_crops, _, content, *_ = description or _BLANK
        paths.append(path)
        contents.append(content_bytes(content).hex())
        variants.append(len(own_crops))
        sizes += original.height, original.width, bucket.height, bucket.width
        for crop in own_crops:
            crops += crop
    columns = Descriptions(paths, contents, np.reshape(sizes, (-1, 4)), np.reshape(crops, (-1, 3)), np.array(variants))
    return columns, invalid


# How `Sample.of_image` begins, after a zero byte, and how it ends.
_NUMBER = "[0-9]{1,9}+"
_SIZE, _CROP = rf"\[{_NUMBER},{_NUMBER}\]", rf"\[{_NUMBER},{_NUMBER},[01]\]"
_STRING = r'"[^"\\\0]*+(?:\\[^\0][^"\\\0]*+)*+"'
_GEOMETRY = rf'"original_size":{_SIZE},"resized_size":{_SIZE},"target_size":{_SIZE},"crops":\[{_CROP}(?:,{_CROP})*+\]'
_BEGINNING = re.compile(rf'\0\{{"path":({_STRING}),({_GEOMETRY})[,}}]')
_ENDING = re.compile(r',"content":"([0-9a-f]{32})","id":"[^"]*+","tensor_ids":"[^"]*+","checksum":"[^"]*+"\}(?=\0|\Z)')
_ALL_BUT_NUMBERS = bytes(set(range(128)) - set(b"0123456789,"))


def scan_descriptions(texts: Sequence[bytes]) -> Descriptions | None:
    """`parse_descriptions`, all at once: parsing each text takes longer than reading it did.

    None unless every text begins and ends as `Sample.of_image` writes it.
    """
    joined = b"\0".join([b"", *texts]).decode(errors="replace")
    parts = _BEGINNING.split(joined)  # then, for each match: its two groups and the rest
    quoted_paths, geometries = parts[1::3], parts[2::3]
    contents = _ENDING.findall(joined)
    if not len(geometries) == len(contents) == joined.count("\0") == len(texts):
        return None
    try:
        paths = json.loads(f"[{','.join(quoted_paths)}]")
    except ValueError:
        return None
    # A geometry is three sizes and then its crops. In rows of three numbers, the sizes take the first two rows.
    numbers = np.fromstring(",".join(geometries).encode().translate(None, _ALL_BUT_NUMBERS), np.int64, sep=",")
    rows = numbers.reshape(-1, 3)
    if len(rows) == 3 * len(texts):
        variants = np.ones(len(texts), int)
    else:  # four brackets open the sizes and the list of crops
        variants = np.array([geometry.count("[") - 4 for geometry in geometries])
    row_counts = 2 + variants
    first_rows = np.cumsum(row_counts) - row_counts
    original_and_bucket = numbers[3 * first_rows[:, None] + [0, 1, 4, 5]]
    crops = np.delete(rows, [first_rows, first_rows + 1], axis=0)
    return Descriptions(paths, contents, original_and_bucket, crops, variants)
