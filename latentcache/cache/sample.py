"""A sample as it is stored: its key, the names of its tensors, and the JSON that describes it.

The JSON puts heights before widths, and tops before lefts. Anyone may have written it, so the parsers trust none of it.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from xxhash import xxh3_64_hexdigest

from latentcache.errors import DamageError
from latentcache.hashing import digest, digest_rows
from latentcache.sizes import Corner, Size

LATENT, LOGVAR, PAIR, PAIR_LOGVAR, MASK = "latent", "logvar", "pair", "pair_logvar", "mask"
MOVING_MASK = "mask_frames"  # in place of MASK, where any mask is a video: one for each latent frame
MASKS = (MASK, MOVING_MASK)
CONDITION = "condition"  # the latent of a clip that is grey after its first frame
ENDS_CONDITION = "ends_condition"  # likewise, but for its last frame too. A cache has at most one of the two
CONDITIONS = (CONDITION, ENDS_CONDITION)
MAX_REFERENCES = 64
# With two digits, and after every other kind by name, a sample's further references only add to the end of its slots.
REFERENCES = tuple(f"reference{number:02}" for number in range(MAX_REFERENCES))

# What untrusted JSON can raise on its way to becoming typed values.
JSON_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
_NUMBER_LIMIT = 1 << 31
_CONTENT = re.compile("[0-9a-f]{32}")
_compact = json.JSONEncoder(separators=(",", ":")).encode


class Crop(NamedTuple):
    """The offset of one variant in the resized and flipped image, in the JSON's order."""

    top: int
    left: int
    flipped: int  # 0 or 1

    @property
    def corner(self) -> Corner:
        return Corner(self.left, self.top)


class Reference(NamedTuple):
    """One of a sample's references. It is scaled to `resized`, and `size` is cut from the centre of that."""

    content: str  # the hash of its file, in hexadecimal
    original: Size
    resized: Size
    size: Size
    id: str  # of its pixels, whichever model is shown them

    def crop(self, flipped: int) -> Crop:
        """Return its crop beside a target that is flipped, or is not."""
        across, down = self.resized.width - self.size.width, self.resized.height - self.size.height
        return Crop(down // 2, across - across // 2 if flipped else across // 2, flipped)

    def to_json(self) -> dict[str, object]:
        sizes = {"original_size": self.original, "resized_size": self.resized, "target_size": self.size}
        return {name: size[::-1] for name, size in sizes.items()} | {"content": self.content, "id": self.id}


class Description(NamedTuple):
    """What the JSON says of a sample's image."""

    path: str
    original: Size
    resized: Size
    bucket: Size
    crops: list[Crop]  # one for each variant
    metadata: dict[str, object]
    content: str  # the hash of the image's file, in hexadecimal
    file_size: Size  # `original`, unless the file is a shrunken copy
    fps: float = 0.0  # a clip's rate, and the frames at that rate that come before it in its video
    frame_start: float = 0.0
    references: tuple[Reference, ...] = ()
    cuts: int | None = None  # the scene cuts inside a clip, if they were looked for


@dataclass(frozen=True, slots=True)
class Sample:
    """The three members of one sample, as stored."""

    key: bytes
    id: bytes
    tensor_ids: bytes  # 16 bytes for each tensor, in the order of their sorted names
    tensors: bytes
    json: bytes
    caption: bytes

    @classmethod
    def of_image(
        cls,
        key: bytes,
        id: bytes,
        tensor_ids: bytes,
        tensors: bytes,
        *,
        caption: str,
        path_json: str,
        metadata_json: str,
        content: bytes,
        original: Sequence[int],
        resized: Sequence[int],
        bucket: Sequence[int],
        crops: Sequence[Sequence[int]],
        file_size: Sequence[int] | None = None,
        fps: float = 0.0,
        frame_start: int = 0,
        references: Sequence[Reference] = (),
        cuts: int | None = None,
    ) -> Self:
        """Build the sample of an image or a clip.

        This runs for every sample, so it takes what the pipeline has at hand: the path and the metadata are JSON
        already, and a plain list may stand for each `Size` and `Crop`.
        """
        rows = ",".join([f"[{top},{left},{flipped:d}]" for top, left, flipped in crops])
        shrunken = "" if file_size is None else f'"file_size":[{file_size[1]},{file_size[0]}],'
        timing = f'"fps":{fps!r},"frame_start":{frame_start},' if fps else ""
        timing += f'"cuts":{cuts},' if fps and cuts is not None else ""
        shown = f'"references":{_compact([each.to_json() for each in references])},' if references else ""
        entries = (
            f'"path":{path_json},'
            f'"original_size":[{original[1]},{original[0]}],'
            f'"resized_size":[{resized[1]},{resized[0]}],'
            f'"target_size":[{bucket[1]},{bucket[0]}],'
            f'"crops":[{rows}],{shrunken}{timing}{shown}'
            f'"metadata":{metadata_json},'
            f'"content":"{content.hex()}",'
        )
        return cls._of_entries(key, id, tensor_ids, tensors, entries, caption)

    @classmethod
    def build(
        cls, key: bytes, id: bytes, tensor_ids: bytes, tensors: bytes, description: dict[str, object], caption: str
    ) -> Self:
        """Build a sample with any description. A column shard's is empty."""
        entries = _compact(description)[1:-1] + "," if description else ""  # without its braces
        return cls._of_entries(key, id, tensor_ids, tensors, entries, caption)

    @classmethod
    def _of_entries(cls, key: bytes, id: bytes, tensor_ids: bytes, tensors: bytes, entries: str, caption: str) -> Self:
        """Build a sample from the entries of its description, given as JSON with a comma after each."""
        # With its ids in the tar, a lost index can be rebuilt and another reader can check the tensors.
        ids = f'"id":"{id.hex()}","tensor_ids":"{tensor_ids.hex()}","checksum":"{xxh3_64_hexdigest(tensors)}"'
        return cls(key, id, tensor_ids, tensors, f"{{{entries}{ids}}}".encode(), caption.encode(errors="replace"))

    @property
    def tensor_count(self) -> int:
        return len(self.tensor_ids) // 16

    @property
    def slot_ids(self) -> list[bytes]:
        return [self.tensor_ids[start : start + 16] for start in range(0, len(self.tensor_ids), 16)]

    def with_tensors(self, tensors: bytes) -> "Sample":
        """Return the sample with another safetensors member, and that member's checksum in its JSON."""
        before, after = (xxh3_64_hexdigest(each).encode() for each in (self.tensors, tensors))
        text = after.join(self.json.rsplit(before, 1))
        return Sample(self.key, self.id, self.tensor_ids, tensors, text, self.caption)

    def description(self) -> dict[str, Any]:
        """Return the JSON member as a plain dict."""
        try:
            return dict(json.loads(self.json))
        except JSON_ERRORS:
            raise self.invalid("JSON") from None

    def described(self) -> Description:
        """Return the JSON member of a latent shard's sample, typed and checked."""
        description = parse_description(self.json)
        if description is None:
            raise self.invalid("JSON")
        return description

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the tensors of a latent shard's sample."""
        from safetensors import SafetensorError
        from safetensors.numpy import load

        try:
            return load(self.tensors)
        except (SafetensorError, KeyError):
            raise self.invalid("tensors") from None

    def invalid(self, part: str) -> DamageError:
        """Return the error for nonsense under a right checksum, which no repair can find."""
        return DamageError(f"Sample {self.key.hex()} has no valid {part}. Encode the cache afresh.")


def name_id(label: str, name: str) -> bytes:
    """Hash a source's label and a file's name in it. A sample's key is made from this."""
    return digest(f"{label}\0{name}".encode(errors="surrogatepass"))


def sample_keys(names: np.ndarray, resolution: int) -> np.ndarray:
    """Return the keys of the files with these name ids, at one resolution. A video's is its first clip's."""
    return digest_rows(b"%d:" % resolution, names)


def later_keys(keys: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the keys of clips that begin at these frames, given those of their videos' first clips."""
    return digest_rows(b"", keys, starts.astype("<i4"))


def tensor_name(kind: str, variant: int) -> str:
    """Return the stored name of one variant's tensor, such as `latent` or `latent.1`."""
    return f"{kind}.{variant}" if variant else kind


def parse_description(text: bytes) -> Description | None:
    """Parse a sample's JSON. Return None if it is not valid.

    Another writer may leave out the resized size, the metadata and the content.
    """
    try:
        value = json.loads(text.decode())  # given bytes, it would first guess their encoding
        original, bucket = _parse_size(*value["original_size"]), value["target_size"]
        return Description(
            str(value["path"]),
            original,
            _parse_size(*value.get("resized_size", bucket)),
            _parse_size(*bucket),
            _parse_crops(value["crops"]),
            dict(value.get("metadata") or {}),
            str(value.get("content", "")),
            _parse_size(*value["file_size"]) if "file_size" in value else original,
            float(value.get("fps", 0)),
            float(value.get("frame_start", 0)),
            tuple(map(_parse_reference, value["references"])) if "references" in value else (),
            int(value["cuts"]) if "cuts" in value else None,
        )
    except JSON_ERRORS:
        return None


def _parse_reference(value: dict[str, Any]) -> Reference:
    original, resized, size = (_parse_size(*value[f"{name}_size"]) for name in ("original", "resized", "target"))
    return Reference(str(value["content"]), original, resized, size, str(value["id"]))


def _parse_size(height: int, width: int) -> Size:
    if not (0 <= width < _NUMBER_LIMIT and 0 <= height < _NUMBER_LIMIT):
        raise ValueError
    return Size(int(width), int(height))


def _parse_crops(rows: list[list[int]]) -> list[Crop]:
    crops = []
    for top, left, flipped in rows:
        if not (0 <= top < _NUMBER_LIMIT and 0 <= left < _NUMBER_LIMIT and 0 <= flipped < _NUMBER_LIMIT):
            raise ValueError
        crops.append(Crop(int(top), int(left), int(flipped)))
    if not crops:
        raise ValueError
    return crops


def content_bytes(content: str) -> bytes:
    """Return the hash of an image's file as bytes, or zeros if its writer stated none."""
    return bytes.fromhex(content) if _CONTENT.fullmatch(content) else bytes(16)


class Descriptions(NamedTuple):
    """What a stream needs of many descriptions, by column. Its axes are a batch's, which are the JSON's."""

    paths: list[str]
    contents: list[str]
    sizes: np.ndarray  # original height and width, then the bucket's
    crops: np.ndarray  # top, left, flipped: every variant of every sample, one after another
    variants: np.ndarray  # how many each sample has


_BLANK = Description("", Size(0, 0), Size(0, 0), Size(0, 0), [Crop(0, 0, 0)], {}, "", Size(0, 0))


def parse_descriptions(texts: Sequence[bytes]) -> tuple[Descriptions, list[int]]:
    """Parse many samples' JSON. Return the columns, with blanks for invalid texts, and the positions of those."""
    paths, contents, variants, invalid = [], [], [], []
    sizes: list[int] = []
    crops: list[int] = []
    for position, text in enumerate(texts):
        description = parse_description(text)
        if description is None:
            invalid.append(position)
            description = _BLANK
        original, bucket = description.original, description.bucket
        paths.append(description.path)
        contents.append(content_bytes(description.content).hex())
        variants.append(len(description.crops))
        sizes += original.height, original.width, bucket.height, bucket.width
        for crop in description.crops:
            crops += crop
    columns = Descriptions(paths, contents, np.reshape(sizes, (-1, 4)), np.reshape(crops, (-1, 3)), np.array(variants))
    return columns, invalid


class StatedIds(NamedTuple):
    """What the JSON repeats of the index."""

    id: bytes
    tensor_ids: bytes
    checksum: str

    def match(self, tensors: bytes) -> bool:
        """Tell whether these tensors have the checksum that the JSON states."""
        return self.checksum == xxh3_64_hexdigest(tensors)


def parse_ids(text: bytes) -> StatedIds | None:
    """Parse the ids in a sample's JSON. Return None if they are not valid."""
    try:
        value = json.loads(text)
        return StatedIds(bytes.fromhex(value["id"]), bytes.fromhex(value["tensor_ids"]), value["checksum"])
    except JSON_ERRORS:
        return None
