from pathlib import Path

import pytest

from mobilefit import api
from mobilefit.path_redaction import expand_path, redact_path, redact_text


@pytest.fixture(autouse=True)
def home_directory(monkeypatch):
    monkeypatch.setenv("HOME", "/users/alice")
    monkeypatch.setenv("LOGNAME", "alice")


@pytest.mark.parametrize(
    ("path", "expected_pattern"),
    [
        ("{cwd}/images", "images"),
        ("{cwd}/../images", "../images"),
        ("/users/alice/data/images", "~/data/images"),
        ("/mnt/server/images", "@*/images"),
        ("{cwd}/../alice/images", "@*/images"),
        ("../alice/images", "@*/images"),
        ("/mnt/alice", "@*"),
    ],
)
def test_redacted_path_has_no_root_or_user_name_and_expands_again(path, expected_pattern):
    redacted = redact_path(path := path.format(cwd=Path.cwd()))
    assert Path(redacted).full_match(expected_pattern)
    assert redact_path(redacted) == redacted
    assert expand_path(redacted).resolve() == Path(path).resolve()


def test_message_loses_paths_but_keeps_layer_names():
    message = f"Cannot read {Path.cwd()}/a.png: see /features/0/Conv, train/ and https://example.com/a/b."
    assert redact_text(message) == "Cannot read a.png: see /features/0/Conv, train/ and https://example.com/a/b."


def test_api_accepts_alias_and_explains_unknown_one(tiny_checkpoint, tiny_network, monkeypatch):
    monkeypatch.chdir("/")
    assert (alias := redact_path(str(tiny_checkpoint))).startswith("@")
    assert api.inspect(alias).macs == tiny_network.graph.macs
    with pytest.raises(api.MobilefitError, match="alias for a directory on the machine that wrote the report"):
        api.inspect("@00000000/model.safetensors")
