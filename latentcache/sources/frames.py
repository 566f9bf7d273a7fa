"""A folder of numbered pictures that a row names as its video."""

import re

from latentcache import limits
from latentcache.errors import BadInputError
from latentcache.media import video
from latentcache.sources.names import is_image, is_media, join
from latentcache.sources.trees import Tree
from latentcache.storage.inputs import File

_NUMBER = re.compile(r"([0-9]{1,18})")


def is_frames_folder(tree: Tree, path: str) -> bool:
    """Tell it from a file, for a path that is known to be one or the other."""
    return not is_media(path) and not tree.is_file(path)


def frame_paths(tree: Tree, folder: str) -> list[str]:
    """List the pictures in the order of their numbers, so that 10 follows 9."""

    def by_number(name: str) -> list[object]:
        return [[int(part) if odd % 2 else part for odd, part in enumerate(_NUMBER.split(name))], name]

    return [join(folder, name) for name in sorted(filter(is_image, tree.listing(folder).files), key=by_number)]


def frames_video(tree: Tree, folder: str, fps: float) -> File:
    """Return the pictures as one video. With an `fps` of 0, each is one frame of its clips."""
    if not (paths := frame_paths(tree, folder)):
        raise BadInputError("it is a folder without pictures; name a video, or a folder of its frames")
    lengths = list(map(tree.size, paths))
    return video.joined_frames(lambda number: tree.read(paths[number], limits.IMAGE_BYTES), lengths, fps)
