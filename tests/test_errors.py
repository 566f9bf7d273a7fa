import pytest

from latentcache.errors import LatentCacheError, require


@pytest.mark.parametrize("module", ["absent", "absent.part"])
def test_a_missing_package_is_named_with_its_extra(module):
    with pytest.raises(LatentCacheError, match=rf"Reading needs {module}, which is not installed.*\[extra\]"):
        require(module, "extra", "Reading")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import broken_helper", "ModuleNotFoundError: No module named 'broken_helper'"),
        ("raise ImportError('needs\\nnumpy 3.')", "ImportError: needs numpy 3"),
        ("raise OSError('libfoo.so is missing')", "OSError: libfoo.so is missing"),
    ],
)
def test_a_package_that_fails_to_import_gives_the_cause(tmp_path, monkeypatch, source, cause):
    (tmp_path / "broken.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(LatentCacheError, match=rf"is installed but cannot be imported \({cause}\)"):
        require("broken", "extra", "Reading")
