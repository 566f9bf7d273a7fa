import inspect
import re

import torch

from latentcache import LatentStream
from tests.support import ROOT


def test_the_table_has_every_option_with_its_default():
    section = (ROOT / "docs/streaming.md").read_text().split("\n## Options\n")[1].split("\n## ")[0]
    documented = [
        (name, eval(default.strip(" `"), {"torch": torch}) if default.strip() else inspect.Parameter.empty)
        for names, default in re.findall(r"^\| (`.*?) \|(.*?)\|", section, re.MULTILINE)
        for name in re.findall(r"`(\w+)`", names)
    ]
    parameters = inspect.signature(LatentStream).parameters
    assert len(documented) == len(parameters)
    assert dict(documented) == {name: parameter.default for name, parameter in parameters.items()}
