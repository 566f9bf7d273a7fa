"""The quick Python of `warm.py` against the real one."""

import os
import subprocess
import sys

import pytest

from tests import warm

PROGRAMS = {
    "surroundings": "import os, sys; print(sys.argv[1:], os.getcwd(), os.environ['WORD'], input())",
    "an exit status": "import atexit, sys; atexit.register(print, 'last'); sys.exit(3)",
    "a message": "raise SystemExit('no')",
    "an exception": "assert False, 'wrong'",
    "a thread": "import threading; threading.Timer(0.05, print, ['late']).start()",
    "a signal": "import os; os.kill(os.getpid(), 15)",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_ends_as_it_would(tmp_path, name):
    (tmp_path / "job.py").write_text(PROGRAMS[name])

    def outcome(python, *arguments):
        given = {"cwd": tmp_path, "env": os.environ | {"WORD": "set"}, "input": b"typed\n"}
        done = subprocess.run([python, *arguments, "one"], capture_output=True, timeout=300, **given)
        return done.returncode, done.stdout, done.stderr.splitlines()[-1:]

    for arguments in (["-c", PROGRAMS[name]], ["-m", "job"], ["-u", "job.py"]):
        assert outcome(warm.python(), *arguments) == outcome(sys.executable, *arguments)


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_a_process_ends_with_its_relay(ending):
    program = "import time; print(flush=True); time.sleep(600)"
    process = subprocess.Popen([warm.python(), "-c", program], stdout=subprocess.PIPE)
    process.stdout.readline()
    getattr(process, ending)()
    assert process.communicate(timeout=60) == (b"", None) and process.returncode != 0
