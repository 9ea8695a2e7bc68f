import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mobilefit.cli import main


def read_all_files(directory):
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}


class CommandRunner:
    """Runs `mobilefit` in this process. A traceback fails the test, and output from native code is captured."""

    def __init__(self, capture):
        self._capture = capture

    def run(self, *arguments):
        self._capture.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        return exit_info.value.code, *self._capture.readouterr()

    def run_text(self, *arguments):
        status, stdout, stderr = self.run(*arguments)
        assert status == 0, stderr
        return stdout

    def run_json(self, *arguments):
        return json.loads(self.run_text(*arguments, "--json"), parse_constant=pytest.fail)

    def run_failing(self, *arguments):
        """Return the error message, after checking that it has at most two lines and that no file changed."""
        snapshot = read_all_files(".")
        status, stdout, stderr = self.run(*arguments, "--json")
        assert (status, stdout) == (1, "")
        assert stderr.startswith("Error: ")
        assert len(stderr.splitlines()) <= 2
        assert read_all_files(".") == snapshot
        return stderr


@pytest.fixture(autouse=True)
def path_without_adb(monkeypatch, tmp_path):
    """Remove adb from PATH, so that an attached phone cannot affect these tests."""
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture
def mobilefit(capfd):
    return CommandRunner(capfd)


@pytest.fixture
def fresh_process():
    """Runs `mobilefit` in a new interpreter, in which the `blocked` modules cannot be imported."""

    def run_process(*arguments, blocked=(), prelude="", **environment):
        script = f"import sys; sys.modules.update(dict.fromkeys({blocked!r}))\n{prelude}\n"
        command = [sys.executable, "-c", script + "from mobilefit.cli import main; main()", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=120)

    return run_process


@pytest.fixture
def float_export(tiny_checkpoint):
    return "export", tiny_checkpoint, "--target", "host", "--precision", "float32"
