"""The step cache and Ray return copies of a step's result, which must not change a run."""

import pickle
from pathlib import Path

import pytest

from mobilefit import api
from mobilefit.execution.workers import Workers
from mobilefit.progress import logger
from mobilefit.training.torch_runtime import select_device

pytestmark = pytest.mark.skipif(select_device().type != "cpu", reason="GPU kernels do not repeat bit for bit")


def test_resumed_and_remote_pruning_match_uninterrupted_run(small_checkpoint, small_dataset, monkeypatch):
    def prune(out):
        options = {"targets": ["pixel1"], "speedup": 1.3, "epochs": 1, "fast": True, "max_drop": 100}
        (target,) = api.prune(small_checkpoint, data=small_dataset, out=out, **options).targets
        return [record.loss for record in target.search.tried], Path(target.checkpoint).read_bytes()

    def copy_value(value):
        return pickle.loads(pickle.dumps(value))

    def interrupt_after_pruning(record):
        if "netadapt gives" in record.getMessage():
            raise KeyboardInterrupt
        return True

    expected = prune("uninterrupted")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(logger, "filters", [interrupt_after_pruning])
        prune("resumed")
    assert prune("resumed") == expected
    monkeypatch.setattr(Workers, "run_function", lambda _, step, *args: copy_value(step(*copy_value(args))))
    assert prune("remote") == expected
