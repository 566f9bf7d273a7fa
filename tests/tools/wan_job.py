"""On each rank: a whole run of the Wan script, and one that is stopped and resumed."""

import sys

import torch
from accelerate import Accelerator

from tests.support import ROOT

if __name__ == "__main__":
    sys.path.insert(0, str(ROOT / "tools"))
    from train_wan_lora import main

    Accelerator.end_training = lambda _: torch.distributed.barrier()  # one group of processes serves all three
    out, *arguments = sys.argv[1:]
    for name, steps in (("whole", 10), ("parts", 3), ("parts", 10)):
        main([*arguments, "--out", f"{out}/{name}", "--steps", str(steps), "--resume"])
