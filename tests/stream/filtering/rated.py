"""Caches whose samples have the fields `rating` and `number`."""

import pyarrow as pa

import latentcache as lc
from tests.synthetic import write_cache


def rating(number):
    """From 0 to 9, in no order."""
    return number * number // 3 % 10


def add_field(location, numbers, **fields):
    """Each field is a function of the sample's number."""
    columns = {name: [value(number) for number in numbers] for name, value in fields.items()}
    lc.add_table(location, pa.table({"path": [f"{number}.png" for number in numbers], **columns}), on="path")
    return lc.open(location)


def rated_cache(location, parts, first=0, **options):
    cache = write_cache(location, parts, first=first, **options)
    return add_field(location, range(first, first + len(cache)), rating=rating, number=int)
