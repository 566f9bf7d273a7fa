"""The words and the tags of a caption."""

import re

COMMON_WORDS = frozenset(
    """a an and are as at be by for from has have he her his in into is it its of on or she that the their there they
    this to was which while with""".split()  # noqa: SIM905
)
_WORD = re.compile(r"\w+(?:['-]\w+)*")
_BETWEEN_TAGS = re.compile("[,\n\uff0c\u3001]")
_LONGEST_TAG = 5  # in words; a longer one is a clause


def words_of(caption: str) -> list[str]:
    return _WORD.findall(caption)


def tags_of(caption: str) -> list[str]:
    parts = (part.split() for part in _BETWEEN_TAGS.split(caption))
    return [" ".join(words) for words in parts if 0 < len(words) <= _LONGEST_TAG]
