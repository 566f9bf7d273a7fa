"""How many processes one device needs. With small images, the GIL lets one process feed less than a GPU can take."""

import math
import subprocess

from latentcache.options import Options

IMAGES_WORTH_PROCESSES = 20_000  # for each device: fewer are done before another process has loaded its model
_GPU_PIXELS_A_SECOND = 110 * 1024**2  # the goal for an H100
_IMAGES_A_SECOND = 1_500  # what one process feeds while its threads still seldom wait for the GIL
_CORES_EACH = 4
_GPU_BYTES_EACH = 10 << 30  # a context, the VAE and a batch of small images
_MOST = 8


def processes_per_device(devices: list[str], cores: int, options: Options, images: int) -> int:
    """`cores` is each device's share. Where a device is named twice, the caller has chosen already."""
    if len(set(devices)) < len(devices) or images < IMAGES_WORTH_PROCESSES * len(devices):
        return 1
    if devices == ["cpu"]:  # any other model keeps the cores busy by itself
        return min(cores, _MOST) if options.model == "builtin" else 1
    needed = math.ceil(_GPU_PIXELS_A_SECOND / max(options.resolutions) ** 2 / _IMAGES_A_SECOND)
    count = min(needed, cores // _CORES_EACH, _MOST)
    if count < 2 or not all(device.startswith("cuda") for device in devices):
        return 1
    return max(1, min(count, _shareable_bytes() // _GPU_BYTES_EACH))


def _shareable_bytes() -> int:
    """The least free memory of any GPU here, or 0 if one is partitioned or admits only one process."""
    query = ["nvidia-smi", "--query-gpu=compute_mode,memory.free,mig.mode.current", "--format=csv,noheader,nounits"]
    try:
        return min(map(_free_bytes, subprocess.check_output(query, text=True, timeout=20).splitlines()))
    except (OSError, ValueError, subprocess.SubprocessError):
        return 0


def _free_bytes(line: str) -> int:
    compute_mode, mebibytes, mig_mode = line.split(", ")
    return int(mebibytes) << 20 if compute_mode == "Default" and mig_mode != "Enabled" else 0
