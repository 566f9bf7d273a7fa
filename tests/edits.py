"""A source of numbered targets with references."""

import io

import latentcache as lc
from tests.support import picture

WIDE, TALL, SQUARE = (48, 24), (16, 40), (32, 32)


def png(size, seed):
    file = io.BytesIO()
    picture(*size, seed).save(file, "PNG")
    return file.getvalue()


class Edits(lc.Source):
    """Each target's references are a size and a seed, or bytes."""

    def __init__(self, edits):
        self.edits = edits

    def units(self):
        return [lc.Unit(str(number)) for number in self.edits]

    def read(self, unit, names=None):
        number = int(unit.name)
        references = [each if isinstance(each, bytes) else png(*each) for each in self.edits[number]]
        yield lc.Item(unit.name, png((64, 64), number), f"edit {number}", {"n": number}, references=references)


def encode(edits, cache, **options):
    options = {"model": "builtin", "resolution": 64, "progress": False, "executor": "inline"} | options
    return lc.encode(Edits(edits) if isinstance(edits, dict) else edits, cache, **options)
