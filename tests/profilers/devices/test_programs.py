"""Downloading benchmark_model, from a server on loopback."""

import hashlib
import importlib.metadata
import os
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from mobilefit.profilers.devices.errors import ProgramUnavailable
from mobilefit.profilers.devices.hardware import parse_hardware
from mobilefit.profilers.devices.programs import find_benchmark_model, read_program
from mobilefit.profilers.targets import Target

ARM_PROGRAM = b"\x7fELF" + bytes(14) + (183).to_bytes(2, "little") + b"code"
LITERT_PATH = f"/litert/{importlib.metadata.version('ai-edge-litert')}/android_arm64"
TARGET = Target("phone", "adb")
PHONE = parse_hardware({}, {"ro.product.cpu.abi": "arm64-v8a"}, "Linux", "aarch64")


class DownloadHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        status, body, missing_bytes = self.server.response
        if self.path in self.server.missing_paths:
            status = 404
        self.send_response(status)
        self.send_header("Content-Length", str(len(body) + missing_bytes))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("MOBILEFIT_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), DownloadHandler) as server:
        server.requests, server.response = [], (200, ARM_PROGRAM, 0)
        server.missing_paths = []
        origin = f"http://127.0.0.1:{server.server_port}"
        server.urls = {"classic": origin + "/classic/{platform}", "litert": origin + "/litert/{version}/{platform}"}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def find_program(server, target=TARGET, hardware=PHONE, *, download):
    return find_benchmark_model(target, hardware, download=download, url_templates=server.urls)


@pytest.mark.parametrize(("kind", "path"), [(None, "/classic/android_aarch64"), ("litert", LITERT_PATH)])
def test_download_happens_on_request_and_is_cached(server, kind, path):
    target = replace(TARGET, benchmark_model=kind)
    with pytest.raises(ProgramUnavailable, match="--download"):
        find_program(server, target, download=False)
    assert server.requests == []
    for download in (True, True, False):
        program = find_program(server, target, download=download)
    assert server.requests == [path]
    assert (program.version, program.machine) == (f"sha256:{hashlib.sha256(ARM_PROGRAM).hexdigest()}", "aarch64")


@pytest.mark.parametrize("response", [(404, b"", 0), (200, b"<html>Log in</html>", 0), (200, ARM_PROGRAM, 9)])
def test_failed_download_is_not_cached(server, tmp_path, response):
    server.response = response
    with pytest.raises(ProgramUnavailable, match="Download it manually"):
        find_program(server, download=True)
    assert list(tmp_path.iterdir()) == []


def test_unpublished_litert_version_uses_fallback_version(server):
    server.missing_paths = [LITERT_PATH]
    target = replace(TARGET, benchmark_model="litert")
    for download in (True, False):
        assert find_program(server, target, download=download).content == ARM_PROGRAM
    assert server.requests == [LITERT_PATH, "/litert/2.2.0/android_arm64"]


def test_outdated_nightly_is_reported_and_replaced_on_request(server, tmp_path, capsys):
    find_program(server, download=True)
    os.utime(next(tmp_path.rglob("benchmark_model")), (0, time.time() - 40.5 * 86400))
    assert find_program(server, download=False).age_days == 40
    assert "40 days old" in capsys.readouterr().err
    server.response = 500, b"", 0
    assert find_program(server, download=True).content == ARM_PROGRAM
    server.response = 200, ARM_PROGRAM + b"new", 0
    program = find_program(server, download=True)
    assert (program.content, program.age_days) == (ARM_PROGRAM + b"new", 0)


def test_unsupported_architecture_raises_program_unavailable(server):
    old_phone = replace(PHONE, abi="armeabi-v7a")
    with pytest.raises(ProgramUnavailable, match="no litert benchmark_model"):
        find_program(server, replace(TARGET, benchmark_model="litert"), old_phone, download=True)


def test_read_program_includes_and_hashes_shared_libraries(tmp_path):
    (tmp_path / "program").write_bytes(ARM_PROGRAM)
    without_library = read_program(tmp_path / "program")
    (tmp_path / "libonnxruntime.so").write_bytes(b"library")
    with_library = read_program(tmp_path / "program")
    assert with_library.libraries == {"libonnxruntime.so": b"library"}
    assert with_library.version != without_library.version
