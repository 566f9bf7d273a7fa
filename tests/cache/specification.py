"""A reader of every format, written from docs/format.md alone. It imports nothing of latentcache."""

import io
import json
import struct
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy
import safetensors.torch
import torch
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest, xxh3_128_digest, xxh3_128_hexdigest

BASE = ("key", "id", "source", "path", "subset", "width", "height", "frames", "caption")


class Reader:
    def __init__(self, root):
        self.root = root
        data = max(root.glob("snapshots/*.json")).read_bytes()
        assert data.endswith(xxh3_128_hexdigest(data[:-36]).encode() + b'"\n}\n')
        self.header = header = json.loads(data)
        arrays = safetensors.numpy.load(self.checked(header["shards"]))
        self.table = [
            {name: array[row].tobytes().hex() if array.ndim > 1 else int(array[row]) for name, array in arrays.items()}
            for row in range(header["shards"]["rows"])
        ]
        assert header["format"] in (1, 2, 3)
        if header["format"] == 1:
            text = header["text"]
            header["columns"] = [text | {"name": "text", "kind": "text", "of": "caption"}] if text else []
            header["fields"] = None
            for row in self.table:
                row |= {"frames": 1, "version": 1, "variants": 0, "columns.0.tensor_count": 1, "columns.0.version": 1}
                row |= {f"columns.0.{name}": row[f"text_{name}"] for name in ("name", "size", "hash")}

    def checked(self, file):
        data = (self.root / file["name"]).read_bytes()
        assert xxh3_128_hexdigest(data) == file["hash"] and len(data) == file.get("size", len(data))
        return data

    def samples(self):
        """In stored order: the JSON, with the key, the caption, the tensors and each column's slots."""
        for row in self.table:
            bucket = f"{row['width']}x{row['height']}" + (f"x{row['frames']}" if row["frames"] != 1 else "")
            samples = list(self.shard(f"shards/{bucket}", row, self.header["recipe"]))
            for number, column in enumerate(self.header["columns"]):
                own = {name.rpartition(".")[2]: value for name, value in row.items() if f"columns.{number}." in name}
                listed = own | {"count": row["count"], "variants": 0}
                folder = "text" if column["kind"] == "text" else "features"
                beside = self.shard(folder, listed, recipe_of(column)) if own["size"] else []
                for sample, column_shard in zip(samples, beside, strict=bool(own["size"])):
                    assert column_shard["key"] == sample["key"]
                    sample[column["name"], column.get("of")] = column_shard
            yield from samples

    def shard(self, folder, listed, recipe):
        name, slots, variants = listed["name"], listed["tensor_count"], listed["variants"]
        tar = self.checked(listed | {"name": f"{folder}/{name}.tar"})
        index, seed = (self.root / folder / f"{name}.idx").read_bytes(), int(name[-15:], 16)
        stated = (b"LCIX", listed["version"], variants, slots, listed["count"], len(tar), xxh3_128_digest(tar))
        assert struct.unpack("<4sBBHIQ16s16sQ", index[:60]) == (
            *stated,
            id_of(recipe),
            xxh3_64_intdigest(index[:52], seed),
        )
        width = 72 + 16 * slots if listed["version"] == 1 else 192 + 36 * slots + 12 * variants
        assert len(index) == 60 + width * listed["count"]
        samples = []
        for number in range(listed["count"]):
            row = index[60 + number * width :][:width]
            assert int.from_bytes(row[-8:], "little") == xxh3_64_intdigest(row[:-8], seed + 1 + number)
            key, _, offset, length, *lengths, checksum = struct.unpack("<16s16sQIIIIQ", row[:64])
            span, members, start = tar[offset : offset + length], [], 512
            assert xxh3_64_intdigest(span) == checksum
            for size in lengths:
                members.append(span[start : start + size])
                start += 512 + size + -size % 512
            sample = json.loads(members[1]) | {"key": key.hex(), "caption": members[2].decode()}
            sample["tensors"] = safetensors.torch.load(members[0])
            sample["slot_ids"] = [row[64 + 16 * slot :][:16] for slot in range(slots)]
            if listed["version"] == 2:
                check_contents(io.BytesIO(row[64 + 16 * slots : -8]), span, members, sample, variants)
            for slot, form in enumerate(sample.pop("forms", ())):
                if form:
                    holder, suffix = samples[form - 1], f".{slot}" if slot else ""
                    shared = slot_of(holder, holder["slot_ids"].index(sample["slot_ids"][slot]))
                    sample["tensors"] |= {name + suffix: tensor for name, tensor in shared.items()}
            samples.append(sample)
            yield sample

    def normalised(self, latent):
        rule = self.header["normalisation"]
        shift, scale = (torch.tensor(rule[name])[:, None, None] for name in ("shift", "scale"))
        return (torch.nn.functional.pixel_unshuffle(latent.float(), rule["fold"]) - shift) * scale

    def embedding(self, sample, name, of, text, flipped=False):
        [column] = [each for each in self.header["columns"] if (each["name"], each.get("of")) == (name, of)]
        view = b""
        if column["recipe"].get("sees_references") and "references" in sample:
            view = xxh3_128_digest("".join(each["id"] for each in sample["references"]).encode() + bytes([flipped]))
        if not text and not view:
            listed = {"version": 1} | column["empty"] | {"count": 1, "tensor_count": 1, "variants": 0}
            return next(self.shard("text", listed, recipe_of(column)))["tensors"]
        text_id = xxh3_128_digest(id_of(recipe_of(column)) + xxh3_128_digest(text.encode()) + view)
        return slot_of(sample[name, of], sample[name, of]["slot_ids"].index(text_id))

    def fields(self):
        """In stored order, from the parquet files. The sorted keys must agree with them."""
        manifest, by_shard = json.loads(self.checked(self.header["fields"])), {}
        assert manifest["shards"] == xxh3_128_hexdigest(bytes.fromhex("".join(row["name"] for row in self.table)))
        for page in manifest["pages"]:
            rows = self.part(page["base"])
            assert tuple(rows[0])[:9] == BASE and len(rows) == page["rows"]
            if "absent" in manifest:
                prefixes = [struct.unpack_from("<i", bytes.fromhex(row["key"]))[0] for row in rows]
                assert [tuple(row.values()) for row in self.part(page["keys"])] == sorted(zip(prefixes, count()))
            for part in page["added"]:
                for row, added in zip(rows, self.part(part), strict=True):
                    assert added["key"] == row["key"]
                    row |= {name: added[name] for name in part["fields"]}
            for position in page["shards"]:
                length = self.table[position]["count"]
                by_shard[position], rows = rows[:length], rows[length:]
        return [row for position in range(len(self.table)) for row in by_shard[position]]

    def part(self, part):
        stated = part.get("parquet", part)
        data, checksum = self.checked(stated["file"]), part.get("footer_checksum") or stated["checksums"][:16]
        assert checksum == xxh3_64_hexdigest(data[-stated["footer_size"] :])
        return pq.read_table(pa.BufferReader(data), page_checksum_verification=True).to_pylist()


def recipe_of(column):
    return column["recipe"] | ({"storage": "compact"} if column.get("compact") else {})


def id_of(recipe):
    return xxh3_128_digest(json.dumps(recipe, sort_keys=True, separators=(",", ":")).encode())


def slot_of(column_shard, slot):
    names = ((name.partition("."), tensor) for name, tensor in column_shard["tensors"].items())
    return {name: tensor for (name, _, suffix), tensor in names if suffix == (str(slot) if slot else "")}


def check_contents(row, span, members, sample, variants):
    """What a row of version 2 adds must be what the sample itself says."""

    def take(layout):
        return list(struct.unpack(layout, row.read(struct.calcsize(layout))))

    slots = len(sample["slot_ids"])
    [content], sizes, clip, crops, forms = map(take, ("<16s", "<6I", "<2d", f"<{3 * variants}I", f"<{slots}I"))
    pieces = []
    for offset, length, checksum in struct.iter_unpack("<IIQ", row.read()):
        pieces.append(span[offset : offset + length])
        assert xxh3_64_intdigest(pieces[-1]) == checksum
    header, text, path, caption, *data = pieces
    entries = json.loads(header[8:])
    assert members[0].startswith(header) and [text, caption] == members[1:] and len(data) == slots
    if not variants:
        assert [len(piece) for piece in data] == [
            sum(tensor.nbytes for tensor in slot_of(sample, slot).values()) for slot in range(slots)
        ]
        sample["forms"] = forms
        return
    assert (content.hex(), json.loads(path)) == (sample["content"], sample["path"])
    assert sizes == sample["original_size"] + sample["resized_size"] + sample["target_size"]
    assert clip == [sample.get("fps", 0), sample.get("frame_start", 0)]
    assert crops == [number for crop in sample["crops"] for number in crop]
    for name, form, piece in zip(sorted(sample["tensors"]), forms, data, strict=True):
        spelled = f"{name} {entries[name]['dtype']} {','.join(map(str, entries[name]['shape']))}"
        assert (
            form == xxh3_64_intdigest(spelled.encode()) % 2**32 and piece == sample["tensors"][name].numpy().tobytes()
        )
