"""Runs that commit 2f01005 started on the generated data in the archive, and that were interrupted.

`fit` and `fuse` had written their model files but no report. The detector's run had scored its parent's edits.
"""

import importlib
import pkgutil
import shutil
from pathlib import Path

import pytest

from mobilefit import api, deploy
from mobilefit.execution.serialization import load_value

RELEASED = Path(__file__).parent
OPTIONS = {"targets": ["pixel1"], "max_drop": 100, "fast": True}


@pytest.fixture(autouse=True)
def interrupted_runs():
    shutil.unpack_archive(RELEASED / "interrupted_runs.tar.xz")


def resume_run(name):
    if name == "fuse":
        # Its one epoch of training scored 40% on two classes, which the release accepted.
        with pytest.raises(api.FitFailed, match="chance level") as failure:
            api.fuse("pairs/fusion.yaml", out=name, **OPTIONS)
        return failure.value.result
    if name == "detector":
        return api.fit(RELEASED / "detector/checkpoint.safetensors", data="voc", out=name, speedup=1.1, **OPTIONS)
    return api.fit(
        RELEASED / "pixel1/checkpoint.safetensors", data="images", out=name, speedup=1.2, epochs=1, **OPTIONS
    )


@pytest.mark.parametrize(
    ("name", "redone_stage"), [("fit", "Fitting a"), ("detector", "Scoring"), ("fuse", "extractors:")]
)
def test_run_resumes_and_redoes_steps_that_did_not_balance_classes(name, redone_stage, capsys):
    (result,) = resume_run(name).targets
    log = capsys.readouterr().err
    assert f"Resuming the run in {name}" in log
    assert "of pixel1 has changed, so its steps are redone" in log
    assert redone_stage in log.partition("An earlier release started this run")[2]
    assert "cannot be read" not in log
    assert name == "fuse" or Path(name, result.file).exists()
    assert not Path(name, ".unfinished").exists()


def test_every_stored_step_is_readable():
    for module in pkgutil.walk_packages(deploy.__path__, "mobilefit.deploy."):
        importlib.import_module(module.name)  # Registers the records that the pipelines store.
    steps = [load_value(path) for path in Path().glob("*/.unfinished/*.safetensors")]
    assert len(steps) == 24 and None not in steps
