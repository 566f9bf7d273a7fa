"""torch's own threads. Each thread that calls torch gets a team of them, and a count of its own."""

import ctypes
import sys

_SOFT_PAUSE = 1


def use_threads(count: int) -> None:
    import torch

    torch.get_num_threads()  # a thread's first call resets its count
    torch.set_num_threads(count)


def dismiss_team() -> None:
    """End the calling thread's team. It is formed again when it is needed.

    Once its teams add up to more threads than cores, idle or not, GNU OpenMP sleeps after every operation instead of
    spinning. An encoder on a CPU makes thousands of short ones for each image.
    """
    if sys.platform == "linux" and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(_SOFT_PAUSE)
