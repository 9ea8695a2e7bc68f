import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

from mobilefit.errors import MobilefitError
from mobilefit.execution.step_cache import open_step_cache
from mobilefit.reports.schema import FitFailed

DIRECTORY, INPUTS = Path("out/.unfinished"), {"photos": "a", "options": "b"}


def interrupt_after_step(value):
    with pytest.raises(KeyboardInterrupt), open_step_cache(DIRECTORY, INPUTS, force=False) as cache:
        cache.get_or_compute("first", lambda: value)
        raise KeyboardInterrupt


def test_step_round_trips_and_finished_run_removes_cache(tiny_network, sensitivity):
    interrupt_after_step(
        (tiny_network, sensitivity, b"\0bytes", frozenset({"a"}), False, np.float32(0.5), [float("inf")])
    )
    with open_step_cache(DIRECTORY, INPUTS, force=False) as cache:
        network, loaded, *rest = cache.get_or_compute("first", pytest.fail)
    assert network.fingerprint == tiny_network.fingerprint
    assert loaded.edit_divergences == sensitivity.edit_divergences
    assert all(
        (loaded.moments[name].damped_covariance == moments.damped_covariance).all()
        for name, moments in sensitivity.moments.items()
    )
    assert rest == [b"\0bytes", frozenset({"a"}), False, 0.5, [float("inf")]]
    assert not DIRECTORY.exists()


def test_changed_inputs_are_rejected_unless_forced():
    interrupt_after_step(1)
    with (
        pytest.raises(MobilefitError, match="other images, which"),
        open_step_cache(DIRECTORY, INPUTS | {"photos": ""}, False),
    ):
        pass
    assert len(list(DIRECTORY.glob("*.safetensors"))) == 1
    with open_step_cache(DIRECTORY, INPUTS | {"photos": ""}, force=True) as cache:
        assert cache.get_or_compute("first", lambda: 2) == 2


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[:-3],
        lambda content: b"",
        lambda content: save({}, {"structure": json.dumps(["pathlib:Path", {}])}),
    ],
)
def test_corrupt_or_unregistered_step_is_recomputed(corrupt):
    interrupt_after_step(np.arange(9))
    (path,) = DIRECTORY.glob("*.safetensors")
    path.write_bytes(corrupt(path.read_bytes()))
    with open_step_cache(DIRECTORY, INPUTS, force=False) as cache:
        assert cache.get_or_compute("first", lambda: "again") == "again"


def test_steps_after_corrupt_step_are_recomputed():
    def run_steps(value):
        with pytest.raises(KeyboardInterrupt), open_step_cache(DIRECTORY, INPUTS, force=False) as cache:
            values = [
                cache.get_or_compute(name, lambda name=name: f"{value} {name}") for name in ("head", "network", "file")
            ]
            raise KeyboardInterrupt
        return values

    run_steps("old")
    next(path for path in DIRECTORY.iterdir() if b"old network" in path.read_bytes()).write_bytes(b"")
    assert run_steps("new") == ["old head", "new network", "new file"]


def test_concurrent_run_with_other_inputs_has_separate_steps(monkeypatch):
    with open_step_cache(DIRECTORY, INPUTS, force=False) as cache:
        monkeypatch.setenv("MOBILEFIT_HOME", "elsewhere")
        with open_step_cache(DIRECTORY, INPUTS | {"photos": "others"}, force=False) as other:
            other.write_step("first", "other")
            assert cache.get_or_compute("first", lambda: "own") == "own"


def test_failed_constraints_remove_cache():
    with pytest.raises(FitFailed), open_step_cache(DIRECTORY, INPUTS, force=False) as cache:
        cache.write_step("first", 1)
        raise FitFailed("too slow", None)
    assert not DIRECTORY.exists()


def test_newer_format_and_concurrent_run_are_rejected():
    with open_step_cache(DIRECTORY, INPUTS, False), pytest.raises(MobilefitError, match="Another run"):
        open_step_cache(DIRECTORY, INPUTS, True).__enter__()
    interrupt_after_step(1)
    (DIRECTORY / "run.json").write_text(json.dumps({"format_version": 3, "inputs": INPUTS}))
    with pytest.raises(MobilefitError, match="Upgrade"):
        open_step_cache(DIRECTORY, INPUTS, False).__enter__()
    with open_step_cache(DIRECTORY, INPUTS, force=True) as cache:
        assert cache.get_or_compute("first", lambda: 2) == 2


def test_changed_scope_invalidates_only_its_own_steps(capsys):
    with pytest.raises(KeyboardInterrupt), open_step_cache(DIRECTORY, INPUTS, False, {"phone": "2 GHz"}) as cache:
        cache.get_or_compute("parent", lambda: 1)
        cache.create_scope("2 GHz").get_or_compute("search", lambda: 2)
        raise KeyboardInterrupt
    with open_step_cache(DIRECTORY, INPUTS, False, {"phone": "3 GHz", "host": ""}) as cache:
        assert cache.create_scope("").read_step("parent") == 1
        assert [cache.create_scope(key).read_step("search") for key in ("2 GHz", "3 GHz")] == [2, None]
    assert "model of phone has changed, so its steps are redone" in " ".join(capsys.readouterr().err.split())
