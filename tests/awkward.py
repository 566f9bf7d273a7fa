"""Sources that misbehave on cue. Worker processes import them from here."""

import os
import time
from pathlib import Path

import latentcache as lc
from tests.support import KILL


class Awkward(lc.Source):
    """A folder of PNG files. It keeps its counts in files, so that they hold across processes."""

    def __init__(self, folder, notes, delay=0.0, kill_once=None, poison=None, during="encode"):
        self.folder, self.notes, self.delay = Path(folder), Path(notes), delay
        self.kill_once, self.poison, self.during = kill_once, poison, during
        self.notes.mkdir(exist_ok=True)

    def units(self):
        return [lc.Unit(path.name) for path in sorted(self.folder.glob("*.png"))]

    def read(self, unit, names=None):
        if self.during == ("scan" if names is None else "encode"):
            (self.notes / f"{unit.name}.read").write_text(str(os.getpid()))
            time.sleep(self.delay)
            if unit.name == self.poison or (self._is_victim(unit) and not (self.notes / "killed").exists()):
                (self.notes / "killed").touch()
                os.kill(os.getpid(), KILL)
        path = self.folder / unit.name
        yield lc.Item(unit.name, path.read_bytes(), path.with_suffix(".txt").read_text())

    def reads(self):
        return len(list(self.notes.glob("*.read")))

    def readers(self):
        return {path.read_text() for path in self.notes.glob("*.read")}

    def _is_victim(self, unit):
        return self.kill_once is not None and self.reads() >= self.kill_once and os.environ.get("RANK") != "0"
