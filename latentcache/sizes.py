"""Sizes and places in a picture. Only a sample's JSON and a batch put the height first, as SDXL does."""

from typing import NamedTuple


class Size(NamedTuple):
    width: int
    height: int


class Corner(NamedTuple):
    """Where a crop begins."""

    left: int
    top: int
