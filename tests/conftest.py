import atexit
import gc
import os
import signal

import pytest
import torch

os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # keeps Ray on loopback, on any system
if "PYTEST_XDIST_WORKER" in os.environ:  # threads that wait for a busy core make a test up to 30 times slower
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

# These files have few tests and take long. They go first, so that no core idles while the last of them ends.
LONG = ["triton", "distributed", "executors", "bench", "launchers", "table_story", "training", "wan", "crashes", "demo"]


@pytest.fixture(scope="session", autouse=True)
def own_cache_home(tmp_path_factory):
    """What latentcache notes in ~/.cache stays out of the user's, while downloads are still shared."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME") or os.path.join(home, "huggingface"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Only a power cut would show a sync, which takes a third of a small encode. Other processes still make theirs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture(autouse=True)
def same_random_tensors():
    torch.manual_seed(0)


@pytest.fixture
def heeded_signals():
    """A child inherits the signals that `nohup` or a script's `&` ignores, but not those that have a handler."""
    if os.name == "nt":
        pytest.skip("Windows cannot send a signal to one process")
    ignored = [number for number in (signal.SIGINT, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_IGN]
    for number in ignored:
        signal.signal(number, lambda *_: None)
    yield
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)


@pytest.fixture
def through_vae(monkeypatch):
    """Counts the images that reach the real encoder in this process. Calling it gives the count and resets it."""
    from latentcache.models.vae_encoder import Encoder

    sizes, submit = [], Encoder.submit
    monkeypatch.setattr(Encoder, "submit", lambda self, images: sizes.append(len(images)) or submit(self, images))
    return lambda: (sum(sizes), sizes.clear())[0]


@pytest.fixture
def embedded(monkeypatch):
    """The captions that reach the real text encoder. Calling it gives them and forgets them."""
    from latentcache.models.text import TextEncoder

    captions, embed = [], TextEncoder.encode
    monkeypatch.setattr(
        TextEncoder,
        "encode",
        lambda self, texts, *rest, **more: captions.extend(texts) or embed(self, texts, *rest, **more),
    )
    return lambda: (sorted(captions), captions.clear())[0]


def pytest_collection_modifyitems(items):
    order = {f"test_{name}.py": position for position, name in enumerate(LONG)}
    items.sort(key=lambda item: order.get(item.path.name, len(order)))
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"))


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk the objects of torch and diffusers again
    atexit.register(gc.unfreeze)  # or Triton reports its objects as leaks
