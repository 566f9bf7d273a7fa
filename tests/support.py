"""Helpers that the tests of several packages share."""

import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).parent.parent
# The signal that ends a process with no cleaning up, and the exit code that follows. On Windows any signal does so.
KILL, KILLED = (15, 15) if os.name == "nt" else (9, -9)


def shared(name):
    """A path in the folder of real images and golden tables beside the checkout."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        unavailable(f"../shared/{name}")
    return path


def unavailable(what):
    """Skip for want of a program or of files, except in CI, which must have them all."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is missing")


def need(*modules):
    """Skip without the packages of an extra."""
    for module in modules:
        if not find_spec(module):
            unavailable(module)


def need_links(folder):
    with suppress(OSError):
        (folder / "link").symlink_to("target")
    if not (folder / "link").is_symlink():
        pytest.skip("Windows lets only some users make symbolic links")
    (folder / "link").unlink()


def not_on_windows(reason):
    return pytest.mark.skipif(os.name == "nt", reason=f"Windows {reason}")


needs_torchrun = not_on_windows("has a torch that is built without libuv, which torchrun asks for")
needs_gloo = not_on_windows("gives gloo and Python different names for the loopback interface")


def allowed_name(name):
    """A hostile name for a file, less what Windows forbids."""
    return re.sub(r'[\x00-\x1f<>"]', "", name) if os.name == "nt" else name


def picture(width, height, seed=0):
    """A smooth picture that differs for each seed."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def make_folder(folder, count=6, sizes=((96, 64), (64, 96), (80, 80)), first=0):
    """Write `count` captioned pictures, named by their seed, cycling through the sizes."""
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(first, first + count):
        picture(*sizes[seed % len(sizes)], seed).save(folder / f"{seed:03}.png")
        (folder / f"{seed:03}.txt").write_text(f"picture {seed}")
    return folder


def psnr(a, b):
    error = np.mean((np.asarray(a, np.float64) - np.asarray(b, np.float64)) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-10))


def command(*arguments):
    return [sys.executable, "-m", "latentcache", *map(str, arguments)]


def as_the_shell_reads(words):
    """The arguments that a program gets from this system's shell."""
    echo = f'"{sys.executable}" -c "import json, sys; print(json.dumps(sys.argv[1:]))" {words}'
    return json.loads(subprocess.check_output(echo, shell=True))


def run(*arguments, **options):
    """Run the command line in a process of its own."""
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=300, **options)
