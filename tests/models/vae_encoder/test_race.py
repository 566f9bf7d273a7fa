"""The race's rules, with entrants that state their own times."""

import pytest
import torch

from latentcache.errors import LatentCacheError
from latentcache.models.vae_encoder import race, winners
from latentcache.models.vae_encoder.race import Race, Trial
from latentcache.models.vae_encoder.winners import RaceResult, Winners


class Entrant:
    def __init__(self, milliseconds, action=lambda x: 2 * x):
        self.milliseconds, self.action, self.calls = milliseconds, action, 0

    def __call__(self, x):
        self.calls += 1
        return self.action(x)


@pytest.fixture(autouse=True)
def stated_times(monkeypatch):
    monkeypatch.setattr(race, "milliseconds", lambda kernel, arguments: kernel.milliseconds)


def trial():
    return Trial((torch.arange(1.0, 9),), lambda result: [result])


def decide(folder, trial=trial, **entrants):
    referee = Race(Winners(folder))
    assert referee.choose("a layer", entrants, trial) is entrants[referee.results["a layer"].winner]
    return referee.results["a layer"]


def test_the_fastest_that_agrees_wins_and_the_rest_are_explained(tmp_path):
    result = decide(
        tmp_path,
        torch=Entrant(5),
        slow=Entrant(6),
        fast=Entrant(3),
        wrong=Entrant(1, lambda x: 2.01 * x),
        not_finite=Entrant(1, lambda x: x * torch.nan),
        broken=Entrant(1, lambda x: 1 / 0),
    )
    assert (result.winner, result.milliseconds) == ("fast", {"torch": 5, "slow": 6, "fast": 3})
    assert result.errors == {
        "wrong": "its result is 0.50% off the reference",
        "not_finite": "its result is nan% off the reference",
        "broken": "ZeroDivisionError: division by zero",
    }


def test_a_tie_goes_to_torch(tmp_path):
    assert decide(tmp_path, torch=Entrant(100), ours=Entrant(98)).winner == "torch"


def test_a_remembered_winner_runs_no_trial(tmp_path):
    decide(tmp_path, torch=Entrant(2), ours=Entrant(1))
    result = decide(tmp_path, pytest.fail, torch=Entrant(1), ours=Entrant(2))
    assert result == RaceResult("ours", {"torch": 2, "ours": 1}, remembered=True)


def test_a_race_with_an_error_or_other_entrants_is_run_again(tmp_path):
    assert decide(tmp_path, torch=Entrant(2), ours=Entrant(1, lambda x: 1 / 0)).winner == "torch"
    assert decide(tmp_path, torch=Entrant(2), ours=Entrant(1)).winner == "ours"
    assert decide(tmp_path, torch=Entrant(3), ours=Entrant(2), new=Entrant(1)).winner == "new"


@pytest.mark.parametrize("damage", [b"", b"\xff{", b"[]", b"{}", b'{"winner": "ours", "milliseconds": "fast"}'])
def test_a_damaged_file_only_costs_a_race(tmp_path, damage):
    decide(tmp_path, torch=Entrant(2), ours=Entrant(1))
    [file] = tmp_path.iterdir()
    file.write_bytes(damage)
    assert decide(tmp_path, torch=Entrant(1), ours=Entrant(2)) == RaceResult("torch", {"torch": 1, "ours": 2})


def test_a_folder_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    assert decide(tmp_path / "file" / "races", torch=Entrant(2), ours=Entrant(1)).winner == "ours"


def test_without_memory_for_the_trial_torch_runs_and_nothing_is_remembered(tmp_path):
    result = decide(tmp_path, lambda: torch.empty(2**60, dtype=torch.uint8), torch=Entrant(2), ours=Entrant(1))
    assert result.winner == "torch" and "free memory" in result.errors["torch"] and not list(tmp_path.iterdir())


def test_a_kernel_that_crashed_the_device_is_never_tried_again(monkeypatch, tmp_path):
    def fault(*_):
        raise RuntimeError("CUDA error: an illegal instruction was encountered")

    with monkeypatch.context() as patch, pytest.raises(LatentCacheError, match=r"'ours' crashed .* the same command"):
        patch.setattr(torch.cpu, "synchronize", fault)
        decide(tmp_path, torch=Entrant(2), ours=Entrant(1, fault))
    again = Entrant(1)
    result = decide(tmp_path, torch=Entrant(2), ours=again)
    assert result.winner == "torch" and not again.calls and "illegal instruction" in result.errors["ours"]


def test_winners_belong_to_one_device_and_release(monkeypatch, tmp_path):
    def recalled():
        return Winners.of(torch.device("cuda")).recall("a layer")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "one")
    monkeypatch.setattr(winners, "__file__", str(tmp_path / "winners.py"))
    Winners.of(torch.device("cuda")).remember("a layer", RaceResult("ours"))
    for owner, name, value in [(torch.cuda, "get_device_name", lambda device: "other"), (torch, "__version__", "9")]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            assert recalled() is None
    assert recalled().winner == "ours"
    (tmp_path / "kernels.py").touch()
    assert recalled() is None
