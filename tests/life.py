"""A model of what a cache holds, in plain dictionaries. It shares no code with the package.

An added value belongs to what it was joined on: the picture (by `path`, `id` or a field), or one resolution or clip of
it (by `key`). It follows a rename when that is unambiguous, and is null and counted when it is not. It is kept while
its picture is absent, until it is dropped or the picture is removed.

Where that rule leaves a choice, the model holds the set of right answers, until a cache has shown which one it took.
"""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple

SIZES = [(64, 64), (128, 32)]  # of files. At the resolutions 64 and 32 they fill a bucket without a crop
VIDEO_FRAMES, CLIP_FRAMES = 4, 2


class Part(NamedTuple):
    """Which sample of a picture."""

    resolution: int
    frame_start: int | None = None


class Sample(NamedTuple):
    source: str
    path: str
    part: Part


@dataclass(frozen=True)
class File:
    seed: int  # decides its pixels
    is_video: bool
    caption: str
    history: tuple  # which file it really is, followed by those that it was copied from
    exif: int = 0  # changes its bytes alone
    metadata: dict = field(default_factory=dict)

    @property
    def content(self):
        return self.seed, self.exif

    def parts(self, resolution, clips):
        starts = range(0, VIDEO_FRAMES if clips == "chunk" else 1, CLIP_FRAMES) if self.is_video else [None]
        return [Part(each, start) for each in resolution for start in starts]

    def bucket(self, part):
        width, height = SIZES[self.seed % 2]
        frames = CLIP_FRAMES if self.is_video else 1
        return {"width": width * part.resolution // 64, "height": height * part.resolution // 64, "frames": frames}


@dataclass(eq=False)
class Picture:
    """A file as a cache last saw it, with its added values."""

    name: tuple  # its source and path
    file: File
    values: dict = field(default_factory=dict)  # the right answers, by field and part; the part None is the whole

    def answers(self, name, part):
        return self.values.get((name, part)) or self.values.get((name, None)) or {None}

    def observe(self, name, part, value):
        assert value in self.answers(name, part), f"{name} of {self.name} at {part} is {value}, not {self.values}"
        self.values[name, part if (name, part) in self.values else None] = {value}

    def forget(self, name):
        self.values = {(other, part): answers for (other, part), answers in self.values.items() if other != name}


def perhaps(pictures):
    """Values that may be those of any of the pictures, or null."""
    slots = {slot for picture in pictures for slot in picture.values}
    return {slot: {None}.union(*(picture.answers(*slot) for picture in pictures)) for slot in slots}


@dataclass
class Expected:
    """What a cache should hold."""

    rows: dict = field(default_factory=dict)  # the picture of each `Sample`
    pictures: list = field(default_factory=list)  # the absent ones too
    fields: set = field(default_factory=set)  # those that were added
    columns: dict = field(default_factory=dict)  # by name and field: whether every sample must have its value
    by_id: set = field(default_factory=set)  # each field, content and value that was joined by id
    removed: set = field(default_factory=set)  # the contents that stay out

    def scan(self, files, resolution, clips):
        """Take in these files, which are given by source and path."""
        files = {name: file for name, file in files.items() if file.content not in self.removed}
        by_name = {(picture.name, picture.file.seed): picture for picture in self.pictures}
        stayed = {name: by_name[name, file.seed] for name, file in files.items() if (name, file.seed) in by_name}
        gone = [picture for picture in self.pictures if picture not in stayed.values()]
        new = {name: file for name, file in files.items() if name not in stayed}
        for name, picture in stayed.items():
            parts = {sample.part for sample, its in self.rows.items() if its is picture}
            # Only an equal latent can show that new bytes are the same picture.
            if picture.file.content != files[name].content and parts.isdisjoint(files[name].parts(resolution, clips)):
                picture.values = perhaps([picture])
            # A file that returns with nothing to remember it by passes for the rename of a copy that has gone.
            if not parts and all(None in answers for answers in picture.values.values()):
                for copy in (other for other in gone if other.file.seed == picture.file.seed):
                    picture.values, copy.values = perhaps([picture, copy]), perhaps([copy])
        earlier, held, self.rows = list(self.pictures), {(its, s.part) for s, its in self.rows.items()}, {}
        present = stayed | {name: self._arrival(file, new.values(), gone, earlier) for name, file in new.items()}
        for name, picture in present.items():
            picture.name, picture.file = name, files[name]
            self.rows |= {Sample(*name, part): picture for part in picture.file.parts(resolution, clips)}
        # A value that was joined by id is also right for any other sample of those bytes that comes without one.
        for (sample, picture), (name, content, value) in product(self.rows.items(), self.by_id):
            answers = picture.answers(name, sample.part)
            if content == picture.file.content and None in answers and (picture, sample.part) not in held:
                picture.values[name, sample.part] = answers | {value}

    def _arrival(self, file, new, gone, earlier):
        """The picture for a file under a name that is new to it."""
        candidates = [picture for picture in gone if picture.file.seed == file.seed]
        is_alone = len(candidates) == 1 == sum(other.seed == file.seed for other in new)
        if is_alone and (candidates[0].file.history, candidates[0].file.content) == (file.history, file.content):
            return candidates[0]
        origins = [picture for picture in earlier if picture.file.history[0] in file.history]
        self.pictures.append(picture := Picture(None, file, perhaps(origins + (candidates if is_alone else []))))
        for candidate in candidates:  # a value that followed the file has left its old name
            candidate.values = perhaps([candidate])
        return picture

    def add(self, name, values, on, replace):
        """Give these samples, or their whole pictures, a value each."""
        by_part = on == "key"
        if replace:
            self.forget(name)
        if on == "id":
            self.by_id |= {(name, self.rows[sample].file.content, value) for sample, value in values.items()}
        for sample, value in values.items():
            picture = self.rows[sample]
            if not by_part:
                picture.forget(name)
            picture.values[name, sample.part if by_part else None] = {value}
        for picture in {self.rows[sample] for sample in values} if by_part else ():
            if all((name, sample.part) in picture.values for sample, its in self.rows.items() if its is picture):
                picture.values[name, None] = picture.answers(name, None) | {None}  # no sample shows it any more
        self.fields.add(name)
        self.columns |= {column: False for column in self.columns if column[1] == name}

    def forget(self, name):
        self.by_id = {joined for joined in self.by_id if joined[0] != name}
        for picture in self.pictures:
            picture.forget(name)

    def remove(self, content):
        """Every picture with these bytes goes, absent or not, and its values with it."""
        self.removed.add(content)
        self.rows = {sample: picture for sample, picture in self.rows.items() if picture.file.content != content}
        self.pictures = [picture for picture in self.pictures if picture.file.content != content]

    def drop(self, name):
        self.forget(name)
        self.fields.discard(name)
        self.columns = {column: is_whole for column, is_whole in self.columns.items() if name not in column}

    def row(self, sample):
        """A sample's caption, bucket, metadata and added values, once they have been observed."""
        picture = self.rows[sample]
        row = {"caption": picture.file.caption, **picture.file.bucket(sample.part), **picture.file.metadata}
        for name in self.fields - picture.file.metadata.keys():
            [row[name]] = picture.answers(name, sample.part)
        return row

    def shown(self):
        """By the true identity of the file and the part: its name, its bytes, and the added fields with a value."""
        found = {}
        for sample, picture in self.rows.items():
            row, added = self.row(sample), self.fields - picture.file.metadata.keys()
            names = {name for name in added if row[name] is not None}
            found[picture.file.history, sample.part] = picture.name, picture.file.content, names
        return found

    def tensors(self):
        """The distinct latents."""
        return {(picture.file.content, sample.part) for sample, picture in self.rows.items()}

    @classmethod
    def merged(cls, inputs, keeps):
        """The merge of the rows that a filter keeps. It need not remember anything of the others."""
        inputs, merged = deepcopy(inputs), cls()
        for each in inputs:
            merged.rows |= {sample: picture for sample, picture in each.rows.items() if keeps(each.row(sample))}
            merged.pictures += each.pictures
            merged.fields |= each.fields
            merged.by_id |= each.by_id
            merged.columns |= {column: all(other.columns.get(column) for other in inputs) for column in each.columns}
        for picture in merged.pictures:
            kept = {sample.part for sample, its in merged.rows.items() if its is picture}
            for (name, part), answers in picture.values.items():
                is_shown = part in kept if part else any((name, each) not in picture.values for each in kept)
                if not is_shown:
                    picture.values[name, part] = answers | picture.answers(name, None) | {None}
        return merged


def copy_of(file, identity):
    return replace(file, history=(identity, *file.history))


def losses(before, after):
    """Count the samples that lost a value between two results of `shown`, if their name or bytes could tell of it."""
    pairs = [(before[sample], after[sample]) for sample in before.keys() & after.keys()]
    return sum(bool(old[2] - new[2]) for old, new in pairs if old[0] == new[0] or old[1] == new[1])
