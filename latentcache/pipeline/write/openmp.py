"""torch's own threads. Each thread that calls torch gets a team of them, and a count of its own."""

import ctypes
import sys
from pathlib import Path

_SOFT_PAUSE = 1
_FORKED_WITHOUT_EXEC = 0x40  # among a Linux process's flags
_FLAGS_FIELD = 6  # of those after its name


def use_threads(count: int) -> None:
    import torch

    torch.get_num_threads()  # a thread's first call resets its count
    torch.set_num_threads(count)


def dismiss_team() -> None:
    """End the calling thread's team. It is formed again when it is needed.

    Once its teams add up to more threads than cores, idle or not, GNU OpenMP sleeps after every operation instead of
    spinning. An encoder on a CPU makes thousands of short ones for each image.
    """
    if sys.platform != "linux" or _may_be_forked():  # it would wait for ever for the parent's threads
        return
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_SOFT_PAUSE)


def _may_be_forked() -> bool:
    """Python's own hooks miss a fork that came before this module was imported."""
    try:
        status = Path("/proc/self/stat").read_bytes()
    except OSError:
        return True
    _, _, after_name = status.rpartition(b")")  # a process's name may hold spaces and brackets
    flags = after_name.split()[_FLAGS_FIELD]
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)
