import json
import subprocess
import sys

from tests.support import ROOT, not_on_windows


@not_on_windows("has no timer of CPU time to end a case that hangs")
def test_damaged_files_give_only_clear_errors():
    command = [sys.executable, "-m", "tests.sources.fuzzing", "2500", "0"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace", timeout=600)
    assert result.returncode == 0, result.stderr
    tally = json.loads(result.stdout)
    assert "crashed" not in tally, result.stderr
    assert min(tally[outcome] for outcome in ("read", "skipped", "refused")) > 100
