"""Whether Triton can serve a device, and what to install when it cannot."""

from __future__ import annotations

import logging
import os
import shutil
import sys
import sysconfig
from functools import cache
from importlib.util import find_spec

import torch

log = logging.getLogger(__name__)

_GAIN = "by our estimate it makes encoding 1.5 to 2 times as fast"
_INTERPRETED_ARCHITECTURE = 120  # the one that is offered every kind of kernel


def has_triton(device: torch.device) -> bool:
    if device.type != "cuda":
        return device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if architecture(device) < 70:
        return False
    if find_spec("triton"):
        return True
    _warn_of_absence()
    return False


def architecture(device: torch.device) -> int:
    """The compute capability as one number, such as 90. Ours are NVIDIA's numbers, so AMD's count as the plainest."""
    if device.type != "cuda":
        return _INTERPRETED_ARCHITECTURE
    major, minor = torch.cuda.get_device_capability(device)
    return 70 if torch.version.hip else 10 * major + minor


def advice() -> str:
    """What to install after Triton has failed. It builds a small C module at its first launch."""
    if os.name == "posix" and not any(map(shutil.which, (os.environ.get("CC", "cc"), "gcc", "clang"))):
        return f"Triton needs a C compiler, and there is none. Install gcc: {_GAIN}."
    if not os.path.exists(os.path.join(sysconfig.get_config_var("INCLUDEPY") or "", "Python.h")):
        package = f"python{sysconfig.get_python_version()}-dev"
        return f"Triton needs Python.h, which is missing. Install Python's headers ({package} on Ubuntu): {_GAIN}."
    return ""


@cache  # once a process
def _warn_of_absence() -> None:
    package = "triton-windows" if sys.platform == "win32" else "triton"
    log.warning(f"Triton is not installed. Install the {package} that suits torch {torch.__version__}: {_GAIN}.")
