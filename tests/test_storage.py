import errno
import os
from pathlib import Path

import pytest

from mobilefit.errors import MobilefitError
from mobilefit.storage import (
    PARTIAL_PREFIX,
    check_format_version,
    get_home_directory,
    read_with_limit,
    write_atomically,
)


def test_home_directory_uses_environment_variable(monkeypatch):
    monkeypatch.setenv("MOBILEFIT_HOME", "~/tables")
    assert get_home_directory() == Path.home() / "tables"
    monkeypatch.setenv("MOBILEFIT_HOME", "")
    assert "mobilefit" in get_home_directory().parts


def test_write_atomically_keeps_old_file_on_full_disk(monkeypatch):
    path = Path("new", "n" * 250)
    write_atomically(path, "café")

    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(MobilefitError, match="No space left"):
        write_atomically(path, b"other")
    assert [(file, file.read_bytes()) for file in Path("new").iterdir()] == [(path, "café".encode())]


def test_write_atomically_tolerates_concurrent_writer(monkeypatch):
    path = Path("file")

    def write_concurrently(descriptor):
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)
        write_atomically(path, "quick")

    monkeypatch.setattr(os, "fsync", write_concurrently)
    write_atomically(path, "slow")
    assert [(file, file.read_text()) for file in Path().iterdir()] == [(path, "slow")]


def test_write_atomically_removes_stale_partials_once_per_directory(monkeypatch):
    for name in f"{PARTIAL_PREFIX}killed", f"{PARTIAL_PREFIX}live", ".mine.partial":
        Path(name).touch()
        if "live" not in name:
            os.utime(name, (0, 0))
    write_atomically(Path("first"), "")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "glob", None)
        write_atomically(Path("second"), "")
    assert {file.name for file in Path().iterdir()} == {f"{PARTIAL_PREFIX}live", ".mine.partial", "first", "second"}


def test_read_with_limit_rejects_oversized_and_missing_files():
    Path("file").write_bytes(b"12345")
    assert read_with_limit(Path("file"), 5, "a table") == b"12345"
    with pytest.raises(MobilefitError, match="too large for a table"):
        read_with_limit(Path("file"), 4, "a table")
    with pytest.raises(MobilefitError, match="Cannot read absent"):
        read_with_limit(Path("absent"), 4, "a table")


@pytest.mark.parametrize(("version", "message"), [(3, "Upgrade"), (0, "damaged"), ("2", "damaged"), (None, "damaged")])
def test_check_format_version_rejects_unsupported_versions(version, message):
    check_format_version(Path("file"), 1, max_version=2)
    with pytest.raises(MobilefitError, match=message):
        check_format_version(Path("file"), version, max_version=2)
