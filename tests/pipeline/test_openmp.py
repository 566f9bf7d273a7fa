"""torch's own threads."""

import subprocess
import sys

import pytest

from tests.support import ROOT, make_folder


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_forked_child_of_a_process_that_has_used_torch_can_encode(tmp_path):
    make_folder(tmp_path / "photos", 2)
    program = f"""
import os, signal, torch
torch.set_num_threads(2)
torch.ones(1 << 22).sin()
if os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(120)
torch.set_num_threads(1)
from tests.caches import encode
assert encode("{tmp_path}/photos", "{tmp_path}/cache", device="cpu").encoded == 2
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
