"""Long commands that are killed, or run out of disk space, at a seeded sample of their file operations."""

import errno
import os
import re
import shutil
from functools import partial
from pathlib import Path
from random import Random

import pytest

from mobilefit import api
from mobilefit.execution.step_cache import StepCache
from mobilefit.storage import PARTIAL_PREFIX, get_home_directory
from mobilefit.training import resumable
from tests import samples, scenes

INJECTION_COUNT = int(os.environ.get("MOBILEFIT_FAULT_TRIES", 3))
# These contain the run's duration, so their content is not compared.
TIMESTAMPED_FILES = ("report.json", "report.html", "report.md")


@pytest.fixture(scope="module")
def small_fusion_config(tmp_path_factory):
    config = scenes.write_fusion_dataset(tmp_path_factory.mktemp("triples"), 50)
    config.write_text(re.sub(r"epochs: \d+", "epochs: 2", scenes.FUSION_CONFIG).replace("layers: 2", "layers: 1"))
    return config


@pytest.fixture(scope="module")
def small_dataset(tmp_path_factory):
    return samples.write_images(tmp_path_factory.mktemp("images"), 15)


@pytest.fixture(params=["fit", "fuse", "train", "export"])
def command(request, tiny_checkpoint, small_dataset, small_fusion_config, monkeypatch):
    monkeypatch.setattr(resumable, "train_resumably", partial(resumable.train_resumably, save_interval_s=1e-9))
    # A file in place of the image cache's directory disables that cache, whose write errors are ignored.
    get_home_directory().mkdir(parents=True, exist_ok=True)
    (get_home_directory() / "photos").touch()
    fast_options = {"data": small_dataset, "fast": True, "max_drop": 100}
    return {
        "fit": lambda: api.fit(tiny_checkpoint, targets=["pixel1"], speedup=1.2, **fast_options),
        "fuse": lambda: api.fuse(small_fusion_config, targets=["pixel1"], precision="float32"),
        "train": lambda: api.train(tiny_checkpoint, data=small_dataset, out="out/mine.safetensors", epochs=6),
        "export": lambda: api.export(tiny_checkpoint, target="pixel1", precision="float32"),
    }[request.param]


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def read_outputs():
    """Excludes a killed writer's partial file, which is removed only once it is stale."""
    return {
        path: path.name in TIMESTAMPED_FILES or content
        for path, content in read_all_files().items()
        if PARTIAL_PREFIX not in path.name
    }


def restore_snapshot(snapshot):
    shutil.rmtree("out", ignore_errors=True)
    for path, content in snapshot.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def run_with_hook(hook, command, *functions):
    """Run `command`, calling `hook` before every call to one of the `functions` of `os`."""

    def add_hook(function):
        return lambda *args, **kwargs: (hook(), function(*args, **kwargs))[1]

    with pytest.MonkeyPatch.context() as patch:
        for name in functions:
            patch.setattr(os, name, add_hook(getattr(os, name)))
        command()


def test_rerun_after_kill_writes_identical_files(command):
    # SIGKILL runs no cleanup, so a snapshot of the disk is the state that it would leave.
    snapshots = []
    run_with_hook(lambda: snapshots.append(read_all_files()), command, "fsync", "replace", "unlink")
    expected, checkpoint_path = read_outputs(), Path("out/mine.safetensors")
    snapshots = [
        snapshot
        for snapshot, previous in zip(snapshots, [{}, *snapshots], strict=False)
        if snapshot.keys() != previous.keys()
    ]
    for snapshot in Random(0).sample(snapshots, min(INJECTION_COUNT, len(snapshots))):
        restore_snapshot(snapshot)
        if checkpoint_path in snapshot:
            assert snapshot[checkpoint_path] == expected[checkpoint_path]
        else:
            command()
            assert read_outputs() == expected


def test_full_disk_is_reported_and_rerun_completes(command):
    writes = []
    run_with_hook(lambda: writes.append(None), command, "fsync")
    expected = read_outputs()
    for write_limit in Random(0).sample(range(len(writes)), min(INJECTION_COUNT - 1, len(writes))):
        restore_snapshot({})
        allowed_writes = iter(range(write_limit))

        def raise_when_disk_is_full(allowed_writes=allowed_writes):
            if next(allowed_writes, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")

        with pytest.raises(api.MobilefitError, match=r"Cannot write .*No space left"):
            run_with_hook(raise_when_disk_is_full, command, "fsync")
        command()
        assert read_outputs() == expected


@pytest.mark.parametrize("command", ["fit", "fuse"], indirect=True)
def test_blocked_report_preserves_steps_and_user_file(command, monkeypatch):
    def write_notes():
        Path("out/report.md").write_text("mine")

    with pytest.raises(api.MobilefitError, match=r"report\.md is not a report"):
        run_with_hook(write_notes, command, "fsync")
    assert Path("out/report.md").rename("notes.md").read_text() == "mine"
    monkeypatch.setattr(StepCache, "write_step", None)
    command()
    assert {path.name for path in Path("out").iterdir()} == {"pixel1", "report.csv", *TIMESTAMPED_FILES}
