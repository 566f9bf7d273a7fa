"""Random lives of three caches, checked after every step against the model in `life.py`.

A new kind of edit is a method of `Folder`. A new command is a step of `World`, with its effect in `Expected`.
"""

import io
import json
import math
import os
import random
import shutil
import tarfile
from dataclasses import replace
from functools import lru_cache
from itertools import count
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pytest
from PIL import ExifTags, Image
from xxhash import xxh3_128_hexdigest

import latentcache as lc
from latentcache.declarations import GUARDS
from tests.caches import contents, copy_cache, faults, flip_bit, gc, mend
from tests.clips import SAME_BYTES
from tests.life import CLIP_FRAMES, SIZES, VIDEO_FRAMES, Expected, File, Part, Sample, copy_of, losses
from tests.pipeline.embeddings import Encoder, shown
from tests.support import picture

ENCODE = {"step": 16, "frames": [1, CLIP_FRAMES], "shard_megabytes": 0.02, "allow": GUARDS, "progress": False}
COLOUR = lc.Feature(lambda pixels: pixels.mean((2, 3)), 1)
WORDS = ["red", "green", "a blue one", "the red one"]
FILTERS = {
    None: lambda row: True,
    "width = height": lambda row: row["width"] == row["height"],
    "score >= 2": lambda row: (row.get("score") or 0) >= 2,
    "score IS NULL OR caption LIKE '%red%'": lambda row: row.get("score") is None or "red" in row["caption"],
}
# How often each edit of a source is made, by the name of its method.
EDITS = {"add": 2, "delete": 1, "repaint": 1, "recaption": 1, "rename": 2, "duplicate": 2, "rename_folder": 2}
EDITS |= {"vanish": 2, "spoil": 1, "bring_back": 3, "retag": 2, "rate": 1}


def pixels(seed):
    return picture(*SIZES[seed % 2], seed)


@lru_cache
def encoded(seed, exif, is_video):
    """A file's bytes."""
    if is_video:
        frames = [np.roll(np.asarray(pixels(seed)), number, axis=1) for number in range(VIDEO_FRAMES)]
        return lossless_video(frames, title=str(exif))
    tags = Image.Exif()
    tags[ExifTags.Base.Artist] = str(exif)
    pixels(seed).save(data := io.BytesIO(), "png", exif=tags)
    return data.getvalue()


def lossless_video(frames, title):
    with av.open(data := io.BytesIO(), "w", format="matroska", container_options=SAME_BYTES) as file:
        file.metadata["title"] = title
        stream = file.add_stream("ffv1", rate=16, width=frames[0].shape[1], height=len(frames[0]), pix_fmt="bgr0")
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        file.mux(stream.encode())
    return data.getvalue()


def bytes_of(file):
    return encoded(file.seed, file.exif, file.is_video)


class Folder:
    """A source on disk, and the edits that its owner makes. That called `b` has `stars` in its metadata."""

    def __init__(self, root, chance, numbers):
        self.root, self.random, self.numbers = root, chance, numbers
        self.files, self.absent, self.used = {}, {}, set()
        for _ in range(4):
            self.add()
        self.duplicate()

    def write(self, path, file):
        (target := self.root / path).parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(bytes_of(file))
        target.with_suffix(".txt").write_text(file.caption)
        if file.metadata:
            target.with_suffix(".json").write_text(json.dumps(file.metadata))
        self.files[path] = file
        self.used.add((path, file.seed))

    def take(self, path):
        for each in (self.root / path).parent.glob(f"{Path(path).stem}.*"):
            each.unlink()
        return self.files.pop(path)

    def any_file(self):
        return self.random.choice(sorted(self.files.items()))

    def free_name(self, file):
        """A name that other pictures may have had, and that files in other folders may have now."""
        folder = self.random.choice(
            ["", f"set-{next(self.numbers)}/cats/", *(f"{Path(p).parent}/" for p in self.files)]
        )
        taken = {Path(path).with_suffix("") for path in [*self.files, *self.absent]}
        paths = (Path(f"{folder}{number}.{'mkv' if file.is_video else 'png'}") for number in count())
        free = (path.as_posix() for path in paths if path.with_suffix("") not in taken)
        return next(path for path in free if (path, file.seed) not in self.used)

    def new_file(self, is_video):
        seed = next(self.numbers)
        return File(seed, is_video, self.random.choice(WORDS), history=(seed,), metadata=self.metadata())

    def metadata(self):
        return {"stars": self.random.randrange(10, 20)} if self.root.name == "b" else {}

    def edit(self):
        [name] = self.random.choices(list(EDITS), list(EDITS.values()))
        getattr(self, name)()
        print(f"  {name}: {sorted((path, file.content) for path, file in self.files.items())}")

    def add(self, file=None):
        file = file or self.new_file(is_video=self.random.random() < 0.3)
        self.write(self.free_name(file), file)

    def delete(self):
        if len(self.files) > 3:
            self.take(self.any_file()[0])

    def repaint(self):
        path, file = self.any_file()
        self.write(path, replace(self.new_file(file.is_video), caption=file.caption))

    def recaption(self):
        path, file = self.any_file()
        self.write(path, replace(file, caption=self.random.choice(WORDS)))

    def retag(self):
        path, file = self.any_file()
        self.write(path, replace(file, exif=next(self.numbers)))

    def rate(self):
        path, file = self.any_file()
        self.write(path, replace(file, metadata=self.metadata()))

    def rename(self):
        self.add(self.take(self.any_file()[0]))

    def duplicate(self, file=None):
        self.add(replace(copy_of(file or self.any_file()[1], next(self.numbers)), metadata=self.metadata()))

    def rename_folder(self):
        """Rename a folder at the top, or move everything into a new one."""
        old, new = self.random.choice(["", *Path(self.any_file()[0]).parent.parts[:1]]), f"set-{next(self.numbers)}"
        for path in [path for path in self.files if Path(path).is_relative_to(old)]:
            self.write((new / Path(path).relative_to(old)).as_posix(), self.take(path))

    def vanish(self):
        if len(self.files) > 3:
            path, _ = self.any_file()
            self.absent[path] = self.take(path)

    def spoil(self):
        """Leave a file half written, so that it is skipped."""
        if len(self.files) > 3:
            path, file = self.any_file()
            self.absent[path] = self.files.pop(path)
            (self.root / path).write_bytes(bytes_of(file)[:20])

    def bring_back(self):
        while self.absent:
            self.write(*self.absent.popitem())


class World:
    """The sources `a` and `b`, whose files share names and a picture, with their caches and a merge of those."""

    def __init__(self, folder, seed, encoder):
        self.folder, self.random, self.encoder, self.numbers = folder, random.Random(seed), encoder, count()
        self.sources = {name: Folder(folder / "sources" / name, self.random, self.numbers) for name in "ab"}
        self.sources["b"].duplicate(self.sources["a"].any_file()[1])
        self.caches, self.options, self.latents, self.ever = {}, {}, {}, {"a": set(), "b": set(), "merged": set()}
        for name in self.sources:
            self.caches[name] = Expected()
            self.check(self.encode(name))

    def encode(self, name, add_feature=False, went_back=False):
        expected, sources = self.caches[name], [self.sources[each] for each in ("ab" if name == "merged" else name)]
        if name not in self.options or self.random.random() < 0.3:
            resolution = self.random.choice([[32], [64], [32, 64], [32, 64]])
            self.options[name] = {"resolution": resolution, "clips": self.random.choice(["head", "chunk"])}
        features = {"colour": COLOUR} if add_feature or ("colour", None) in expected.columns else None
        print(f"  {self.options[name]}")
        roots = [source.root for source in sources]
        summary = lc.encode(roots, self.folder / name, "builtin", features=features, **self.options[name], **ENCODE)

        stored, having = expected.tensors(), expected.shown()
        known = {(picture.name, picture.file.content) for picture in expected.rows.values()}
        files = {(source.root.name, path): file for source in sources for path, file in source.files.items()}
        expected.scan(files, **self.options[name])
        # What only an earlier snapshot holds is reused if `gc` has not yet removed it.
        wanted = expected.tensors()
        assert len(wanted - self.ever[name]) <= summary.encoded <= len(wanted - stored), sorted(
            wanted - self.ever[name], key=str
        )
        expected.columns = dict.fromkeys([*expected.columns, *([("colour", None)] if features else [])], True)

        for sample, row in self.table(name).items():
            self.check_sample(expected, sample, row)
        assert summary.fields_dropped >= losses(having, expected.shown())
        if not went_back and {(path, file.content) for path, file in files.items()} <= known:
            assert summary.fields_dropped == 0
        return name

    # Each of the following steps changes the model and the real cache alike, and gives the name of the cache.

    def update(self):
        name = self.random.choice("ab")
        for _ in range(self.random.randrange(4)):
            self.sources[name].edit()
        return self.encode(name, add_feature=bool(self.encoder) and self.random.random() < 0.3)

    def append(self):
        """Some of the files are given. The cache keeps the others as they were, whatever has become of them."""
        name = self.random.choice("ab")
        source, expected, options = self.sources[name], self.caches[name], self.options[name]
        for _ in range(self.random.randrange(4)):
            source.edit()
        given = dict(self.random.sample(sorted(source.files.items()), self.random.randint(1, len(source.files))))
        print(f"  {sorted(given)}")
        for path, file in given.items():  # a file that the cache keeps under its old name too is a copy now
            if any(p.file.history == file.history and p.name != (name, path) for p in expected.rows.values()):
                given[path] = source.files[path] = copy_of(file, next(self.numbers))
        features = {"colour": COLOUR} if ("colour", None) in expected.columns else None
        arguments = [source.root / path for path in given], self.folder / name
        summary = lc.encode(*arguments, append=True, features=features, **ENCODE)
        assert not lc.encode(*arguments, append=True, features=features, **ENCODE).published

        had, kept = expected.shown(), {picture.name: picture.file for picture in expected.rows.values()}
        expected.scan(kept | {(name, path): file for path, file in given.items()}, **options)
        for sample, row in self.table(name).items():
            self.check_sample(expected, sample, row)
        assert summary.samples == len(expected.rows) and summary.fields_dropped >= losses(had, expected.shown())
        return name

    def add_table(self):
        name, expected = self.any_cache()
        added = self.random.choice(["score", "recaption", *(["stars"] if name == "a" else [])])
        on = self.random.choice(["key", "key", "id", *([] if name == "merged" else ["path", "path"])])
        joined = {sample: row[on] for sample, row in sorted(self.table(name).items(), key=str)}
        distinct = list(dict.fromkeys(joined.values()))
        chosen = self.random.sample(distinct, self.random.randint(1, len(distinct)))
        values = {each: self.random.choice(WORDS if added == "recaption" else range(4)) for each in chosen}
        replace = self.random.random() < 0.3
        print(f"  {added} on {on}, {replace=}: {[(*s, values[each]) for s, each in joined.items() if each in values]}")
        lc.add_table(self.folder / name, pa.table({on: chosen, added: [*values.values()]}), on=on, replace=replace)
        expected.add(added, {s: values[each] for s, each in joined.items() if each in values}, on, replace)
        return name

    def add_text(self):
        name, expected = self.any_cache()
        of = self.random.choice(["caption", *(expected.fields & {"recaption"})])
        lc.add_text(self.folder / name, "t5", self.encoder.folder, of=of, progress=False)
        expected.columns["t5", of] = True
        return name

    def drop(self):
        name, expected = self.any_cache()
        if names := sorted(expected.fields | {column for column, _ in expected.columns}):
            lc.drop(self.folder / name, gone := self.random.choice(names))
            expected.drop(gone)
        return name

    def remove(self):
        """A file goes with its copies. It is let back before another goes, so that a source always has something."""
        name = self.random.choice("ab")
        expected, cache = self.caches[name], self.folder / name
        files = sorted({picture.file.content: picture.file for picture in expected.rows.values()}.items())
        if expected.removed:
            assert lc.remove(cache, "true", undo=True).restored
            expected.removed.clear()
        elif len({seed for (seed, _), _ in files}) > 2:
            content, file = self.random.choice(files)
            print(f"  {content}")
            file_id, before = xxh3_128_hexdigest(bytes_of(file)), len(expected.rows)
            how = self.random.choice([{"ids": [file_id]}, {"where": f"id = '{file_id}'"}])
            expected.remove(content)
            assert lc.remove(cache, progress=False, **how).removed == before - len(expected.rows)
        return name

    def merge(self):
        names = self.random.sample("ab", self.random.choice([1, 2, 2, 2]))
        inputs = [self.caches[name] for name in names]
        where = self.any_filter(*inputs)
        print(f"  {names} where {where}")
        if self.options.pop("merged", None):  # since `unmerge` it is an ordinary cache, which no merge overwrites
            shutil.rmtree(self.folder / "merged")
            self.ever["merged"].clear()
        caches = [self.folder / name for name in names]
        lc.merge(caches, self.folder / "merged", where=where, allow="replace,changes", progress=False)
        self.caches["merged"] = Expected.merged(inputs, FILTERS[where])
        return "merged"

    def unmerge(self):
        """The merge becomes an ordinary cache of both sources."""
        if "merged" not in self.caches:
            return self.merge()
        self.sources["b"].rate()
        return self.encode("merged")

    def gc(self):
        name, _ = self.any_cache()
        gc(self.folder / name, keep=self.random.randint(1, 2))
        return name

    def move(self):
        """The cache lives on as its copy."""
        name, _ = self.any_cache()
        original = (self.folder / name).rename(self.folder / f"original-{next(self.numbers)}")
        copy_cache(original, self.folder / name)
        return name

    def repair_latent(self):
        """A sample is lost with its latent, and the next update brings it back with its values."""
        name = self.random.choice("ab")
        cache, table = lc.open(self.folder / name), self.table(name)
        sample = self.random.choice(sorted(table, key=str))
        for position in range(len(cache.shards)):
            with tarfile.open(tar := self.folder / name / cache.shard(position).tar) as members:
                latents = [member for member in members if member.name == f"{table[sample]['key']}.safetensors"]
            for member in latents:
                flip_bit(tar, member.offset_data + member.size - 1)
        assert mend(self.folder / name).lost == 1
        del self.caches[name].rows[sample]
        self.check(name)
        return self.encode(name)

    def repair_index(self):
        name, _ = self.any_cache()
        cache = lc.open(self.folder / name)
        index = self.folder / name / cache.shard(self.random.randrange(len(cache.shards))).index
        flip_bit(index, self.random.randrange(index.stat().st_size))
        assert faults(self.folder / name) and mend(self.folder / name).lost == 0
        return name

    def repair_shard_table(self):
        """The list of shards is damaged, and the files of the added values are whole."""
        name = self.random.choice("ab")
        flip_bit(self.folder / name / lc.open(self.folder / name).snapshot.shards.name, 0)
        return self.encode(name, went_back=mend(self.folder / name).fell_back)

    def any_cache(self):
        return self.random.choice(sorted(self.caches.items()))

    def any_filter(self, *caches):
        rows = [cache.row(sample) for cache in caches for sample in cache.rows]
        possible = [where for where in FILTERS if "score" not in str(where) or any("score" in row for row in rows)]
        return self.random.choice([where for where in possible if any(map(FILTERS[where], rows))])

    def table(self, name):
        """Each sample's row in the table, with what its tar holds as `stored`."""
        rows, tars, table = lc.open(self.folder / name).table().to_pylist(), contents(self.folder / name), {}
        for row in rows:
            stored = tars.pop(row["key"])
            part = Part(math.isqrt(row["width"] * row["height"]), stored.get("frame_start"))
            table[Sample(row["source"], row["path"], part)] = row | {"stored": stored}
        assert len(table) == len(rows) and not tars
        return table

    def check(self, name):
        cache, expected, table = lc.open(self.folder / name), self.caches[name], self.table(name)
        assert faults(cache.storage.root) == []
        assert {(column.name, column.of) for column in cache.snapshot.columns} == expected.columns.keys()
        assert table.keys() == expected.rows.keys()
        self.ever[name] |= expected.tensors()
        for sample, row in table.items():
            self.check_sample(expected, sample, dict(row))

        where, samples = self.any_filter(expected), {row["key"]: sample for sample, row in table.items()}
        rows = {key: expected.row(sample) for key, sample in samples.items()}
        keys = [key for batch in lc.LatentStream(cache, 1, where=where) for key in batch["keys"]]
        assert sorted(keys) == sorted(key for key, row in rows.items() if FILTERS[where](row))
        for (column, of), is_whole in expected.columns.items():
            try:
                if column == "colour":
                    self.check_colours(cache, {key: expected.rows[sample].file for key, sample in samples.items()})
                else:
                    self.check_texts(cache, rows, of)
            except lc.LatentCacheError as error:  # a gap is an error that says how to fill it, never a wrong value
                assert not is_whole
                assert ("--features" if column == "colour" else "add-text") in str(error)

    def check_sample(self, expected, sample, row):
        picture, stored = expected.rows[sample], row.pop("stored")
        file = picture.file
        for added in expected.fields - file.metadata.keys():
            picture.observe(added, sample.part, row[added])
        content = xxh3_128_hexdigest(bytes_of(file))
        timing = row.pop("frame_start", None), row.pop("fps", None), row.pop("cuts", None)
        assert timing[:2] == (sample.part.frame_start, 16 if file.is_video else None)
        rest = {name: value for name, value in row.items() if name not in ("key", "source", "path", "subset")}
        assert {"stars": None} | rest == {"stars": None, "id": content} | expected.row(sample)
        assert (stored["path"], stored["caption"], stored["content"]) == (sample.path, file.caption, content)
        first_seen = self.latents.setdefault((file.content, sample.part), stored["tensors"]["latent"])
        np.testing.assert_array_equal(stored["tensors"]["latent"], first_seen)

    def check_colours(self, cache, files):
        for batch in lc.LatentStream(cache, 1, features=["colour"]):
            colour = np.asarray(pixels(files[batch["keys"][0]].seed)).mean((0, 1)) / 255
            np.testing.assert_allclose(batch["features"]["colour"][0], colour, atol=1e-3)

    def check_texts(self, cache, rows, of):
        options = {"captions": of}
        if 2 * (having := sum(bool(row.get(of)) for row in rows.values())) < len(rows) and of != "caption":
            with pytest.raises(lc.LatentCacheError, match="empty caption"):
                lc.LatentStream(cache, captions=of)
            if not having:
                return
            options["where"] = f"{of} IS NOT NULL"
        shown(self.encoder, cache.storage.root, **options)  # each embedding is transformers' own for its caption
        for batch in lc.LatentStream(cache, 1, text="t5", **options):
            assert batch["captions"] == [rows[batch["keys"][0]].get(of) or ""]

    def live(self, steps, length):
        """Take steps at random, each as often as its weight says."""
        for step in self.random.choices(list(steps), list(steps.values()), k=length):
            print(step)  # shown on failure
            print(f"  in {(name := getattr(self, step)())}")
            self.check(name)
        for name in self.caches:
            self.check(name)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return Encoder(tmp_path_factory.mktemp("t5"))


def seeds(usual):
    """LIVES=200 makes a long search of it."""
    return range(int(os.environ.get("LIVES", usual)))


@pytest.mark.parametrize("seed", seeds(4))
def test_any_sequence_of_steps_leaves_what_a_dictionary_says(tmp_path, encoder, seed):
    steps = {"update": 4, "add_table": 4, "add_text": 2, "merge": 4, "drop": 1, "gc": 2, "move": 1, "repair_index": 1}
    World(tmp_path, seed, encoder).live(steps, 30)


@pytest.mark.parametrize("seed", sorted({*seeds(6), 26, 28}))  # those two once found faults
def test_a_value_stays_with_what_it_was_joined_on(tmp_path, seed):
    steps = {"update": 12, "add_table": 8, "merge": 2, "unmerge": 2, "drop": 1, "gc": 2, "move": 1}
    World(tmp_path, 1000 + seed, None).live(steps | {"repair_latent": 1, "repair_shard_table": 1}, 30)


@pytest.mark.parametrize("seed", seeds(2))
def test_appends_change_only_the_files_that_they_are_given(tmp_path, encoder, seed):
    steps = {"append": 10, "update": 2, "add_table": 5, "add_text": 1, "merge": 1, "gc": 2, "move": 1}
    World(tmp_path, 2000 + seed, encoder if seed % 2 else None).live(steps | {"add_text": seed % 2}, 16)


@pytest.mark.parametrize("seed", seeds(2))
def test_what_is_removed_stays_out_until_it_is_let_back(tmp_path, encoder, seed):
    steps = {"remove": 5, "update": 6, "append": 3, "add_table": 4, "merge": 1, "gc": 2, "move": 1, "repair_latent": 1}
    World(tmp_path, 3000 + seed, encoder if seed % 2 else None).live(steps | {"add_text": 2 * (seed % 2)}, 16)
