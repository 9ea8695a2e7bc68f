"""Profiling a fake phone, when the process is killed or the disk fills while the table is saved."""

import errno
import os
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest

from mobilefit.errors import MobilefitError
from mobilefit.profilers import costs
from mobilefit.profilers.tables.profiling import SamplingPlan
from mobilefit.profilers.tables.table import load_table
from tests import samples
from tests.faults.test_faults import INJECTION_COUNT, read_all_files, restore_snapshot, run_with_hook
from tests.profilers.fake_phone import PIXEL1, UNCACHED_CONFIG, attach_phone

CONFIG = replace(UNCACHED_CONFIG, network_plan=SamplingPlan(0, 0, variant_count=24), batch_size=8)


@pytest.fixture
def phone(monkeypatch):
    return attach_phone(monkeypatch, Path("out").absolute())


def profile_phone():
    return costs.profile_target(PIXEL1, "tflite", "float32", [samples.TINY.build(64, 4)], config=CONFIG)


def load_entries():
    paths = sorted(Path("out").rglob("tflite-*"))
    return {key: entry for path in paths for key, entry in load_table(path).entries.items()}


def assert_profile_resumes(phone, expected_entries, timed_model_count):
    """Every saved round is kept, and only the anchors are timed twice."""
    saved_entries, phone.timed_model_count = load_entries(), 0
    assert load_table(Path(profile_phone().path)).is_fitted
    entries = load_entries()
    assert entries.keys() == expected_entries.keys()
    assert all(set(saved.rounds_ms) <= set(entries[key].rounds_ms) for key, saved in saved_entries.items())
    assert phone.timed_model_count <= timed_model_count - max(0, len(saved_entries) - CONFIG.anchor_count)


def test_profile_resumes_from_the_last_batch_after_a_kill(phone):
    snapshots = []
    run_with_hook(lambda: snapshots.append(read_all_files()), profile_phone, "fsync", "unlink")
    expected_entries, timed_model_count = load_entries(), phone.timed_model_count
    for snapshot in Random(0).sample(snapshots, min(INJECTION_COUNT, len(snapshots))):
        restore_snapshot(snapshot)
        assert_profile_resumes(phone, expected_entries, timed_model_count)


def test_profile_reports_a_full_disk_and_keeps_the_saved_batches(phone):
    profile_phone()
    expected_entries, timed_model_count, allowed_writes = load_entries(), phone.timed_model_count, iter(range(2))
    restore_snapshot({})

    def raise_when_disk_is_full():
        if next(allowed_writes, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(MobilefitError, match=r"Cannot write .*No space left"):
        run_with_hook(raise_when_disk_is_full, profile_phone, "fsync")
    assert len(load_entries()) == 16
    assert_profile_resumes(phone, expected_entries, timed_model_count)


@pytest.mark.parametrize(
    ("corrupt_text", "message"),
    [
        (lambda text: text[: len(text) // 2], "not a valid latency table"),
        (lambda text: text.replace('"format_version": 2', '"format_version": 3'), "Upgrade"),
    ],
)
def test_unreadable_table_is_neither_used_nor_replaced(phone, corrupt_text, message):
    path = Path(profile_phone().path)
    path.write_text(corrupted_text := corrupt_text(path.read_text()))
    for command in profile_phone, lambda: costs.load_cost_model(PIXEL1, "tflite", "float32"):
        with pytest.raises(MobilefitError, match=message):
            command()
    assert path.read_text() == corrupted_text
