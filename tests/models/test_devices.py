import pytest
import torch

from latentcache.errors import UsageError
from latentcache.models.devices import choose_device, is_out_of_memory, visible_devices


def pretend(monkeypatch, gpus=0, mps=False):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: gpus - 1)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)


@pytest.mark.parametrize(
    ("machine", "visible"), [({}, ["cpu"]), ({"mps": True}, ["mps"]), ({"gpus": 2}, ["cuda:0", "cuda:1"])]
)
def test_the_best_device_is_the_default(monkeypatch, machine, visible):
    pretend(monkeypatch, **machine)
    assert visible_devices() == visible
    assert choose_device(None) == choose_device("auto") == torch.device(visible[-1])
    assert [str(choose_device(name)) for name in (*visible, "cpu")] == [*visible, "cpu"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("gpu", "not a device"), ("cuda:-1", "not a device"), ("cuda:1", "Use cuda:0 or cpu"), ("mps", "not available")],
)
def test_a_device_that_is_not_there(monkeypatch, name, message):
    pretend(monkeypatch, gpus=1)
    with pytest.raises(UsageError, match=message):
        choose_device(name)


def test_out_of_memory_is_told_from_other_errors():
    with pytest.raises(RuntimeError) as refused:
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError) as mismatched:
        torch.ones(2) + torch.ones(3)
    assert is_out_of_memory(refused.value) and is_out_of_memory(torch.OutOfMemoryError())
    assert not is_out_of_memory(mismatched.value)
