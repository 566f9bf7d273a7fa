"""Caption augmentation, decided by each sample's own random bits."""

from latentcache.stream.options import BatchOptions
from latentcache.stream.order.permutations import draw

_LINE, _TAGS = range(2)


def augment(caption: str, bits: int, options: BatchOptions) -> str:
    if options.pick_line:
        lines = [line for line in map(str.strip, caption.split("\n")) if line] or [""]
        caption = lines[draw(bits, _LINE) % len(lines)]
    if options.shuffle_tags:
        numbered = enumerate(caption.split("\n"))
        caption = "\n".join(_shuffle_tags(line, options.keep_tags, draw(bits, _TAGS, n)) for n, line in numbered)
    return caption


def _shuffle_tags(line: str, keep: int, bits: int) -> str:
    tags = [tag for tag in map(str.strip, line.split(",")) if tag]
    for last in range(len(tags) - 1, keep, -1):
        other = keep + draw(bits, last) % (last + 1 - keep)
        tags[last], tags[other] = tags[other], tags[last]
    return ", ".join(tags)
