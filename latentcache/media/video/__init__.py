"""From a video file to clips of upright sRGB frames, chosen by their time. PyAV is imported when a file needs it."""

from latentcache.media.video.clips import Clip, find_cuts, footprint, is_animated, probe, read_clips, require_av
from latentcache.media.video.containers import START_BYTES, is_video
from latentcache.media.video.frames import joined_frames
from latentcache.media.video.timing import VideoInfo, first_tick, frame_count

__all__ = [
    "START_BYTES",
    "VIDEO_VERSION",
    "Clip",
    "VideoInfo",
    "find_cuts",
    "first_tick",
    "footprint",
    "frame_count",
    "is_animated",
    "is_video",
    "joined_frames",
    "probe",
    "read_clips",
    "require_av",
]

VIDEO_VERSION = 1  # in every clip's id. A change to only some files raises their `VideoInfo.revision` instead
