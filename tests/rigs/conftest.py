"""Test rigs: a phone (real adbd), a board (real sshd) and an ARM processor (QEMU). `tests/rigs/run` installs them.

`phone` and `board` each have a `target`, a `devices_file` that defines it for the CLI, and a `timing_config`.
"""

import os
import shlex
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from benchmarks.arm_rig.install import RIG_DIRECTORY, get_python_command
from mobilefit.profilers.targets import find_target
from mobilefit.profilers.timing import TimingConfig

RIG_SOURCE_DIRECTORY = Path(__file__).parent
SHELL_UID = 2000
GETPROP_SCRIPT = r"""#!/bin/sh
if [ $# = 0 ]; then cat /controls/getprop; else sed -n "s/^\[$1\]: \[\(.*\)\]/\1/p" /controls/getprop; fi
"""
DUMPSYS_SCRIPT = """#!/bin/sh
cat /controls/$1
if [ -f /controls/next_$1 ]; then mv /controls/next_$1 /controls/$1; fi
"""


@pytest.fixture(autouse=True)
def rig_directory(tmp_path, monkeypatch):
    """The directory of the unpacked programs."""
    if "MOBILEFIT_RIGS" not in os.environ:
        pytest.skip("needs adbd, sshd and QEMU: run tests/rigs/run as root on Debian 12")
    links = subprocess.check_output(["ip", "-brief", "link", "show", "up"], text=True).splitlines()
    assert [link.split()[0] for link in links] == ["lo"], "servers start only in a network namespace"
    monkeypatch.setenv("MOBILEFIT_HOME", str(tmp_path / "home"))
    return Path(os.environ["MOBILEFIT_RIGS"])


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {timeout_s} s"
        time.sleep(0.02)


def is_listening(port):
    return bool(subprocess.check_output(["ss", "-Hltn", f"sport = :{port}"]))


def write_file(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


class Rig:
    wait_until = staticmethod(wait_until)
    timing_config = TimingConfig(pause_s=0.01)

    def __init__(self, directory, name, work_directory, **settings):
        self.name, self.work_directory, self._settings = name, work_directory, settings
        self.devices_file = directory / "devices.yaml"
        self.configure()

    def configure(self, **settings):
        """Update the target with `settings` and return it. A value of None removes that setting."""
        self._settings = {key: value for key, value in (self._settings | settings).items() if value is not None}
        write_file(self.devices_file, yaml.safe_dump({self.name: self._settings}))
        self.target = find_target(self.name, self.devices_file)
        return self.target

    def list_process_ids(self):
        """The processes whose cwd is a mobilefit work directory."""
        process_ids = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if "mobilefit-run-" in str((process / "cwd").readlink()):
                    process_ids.append(int(process.name))
        return process_ids

    def list_leaked_resources(self):
        return [*self.work_directory.iterdir(), *self.list_process_ids()]


class Phone(Rig):
    """Reports itself as a Pixel 1. It runs on the host's processor, and reports the last core as the fastest."""

    def __init__(self, rig_directory, directory):
        self.root = directory / "chroot"
        self._populate_chroot(rig_directory / "amd64")
        self.programs = {build: self._write_fake(directory, build) for build in ("classic", "litert", "perf_test")}
        super().__init__(
            directory,
            "pixel1",
            self.root / "data/local/tmp",
            benchmark_model=self.programs["classic"],
            onnxruntime_perf_test=self.programs["perf_test"],
        )
        port = find_free_port()
        read_only_paths = ["/usr", rig_directory / "amd64", sys.prefix, sys.base_prefix]
        confine_command = ["unshare", "--mount", sys.executable, RIG_SOURCE_DIRECTORY / "confine_adbd.py", self.root]
        adbd = (rig_directory / "amd64/usr/sbin/adbd").resolve()
        environment = {key: os.environ[key] for key in ("PATH", "LD_LIBRARY_PATH")} | {"ADBD_PORT": str(port)}
        self._adbd = subprocess.Popen([*confine_command, adbd, *read_only_paths], env=environment)
        wait_until(lambda: is_listening(port))
        self.serial = f"127.0.0.1:{port}"
        subprocess.run(["adb", "connect", self.serial], check=True)
        subprocess.run(["adb", "-s", self.serial, "wait-for-device"], check=True, timeout=30)

    def _populate_chroot(self, sysroot):
        for directory in ("bin", "system/bin", "data/local/tmp", "controls"):
            (self.root / directory).mkdir(parents=True)
        for directory in ("data/local/tmp", "controls"):
            os.chown(self.root / directory, SHELL_UID, SHELL_UID)
        tools = subprocess.check_output([sysroot / "bin/toybox"], text=True).split()
        links = {f"system/bin/{tool}": sysroot / "bin/toybox" for tool in tools}
        links |= {"bin/sh": sysroot / "bin/mksh", "system/bin/sh": sysroot / "bin/mksh"}
        for link, destination in (links | {"lib": "usr/lib", "lib64": "usr/lib64"}).items():
            (self.root / link).symlink_to(destination)
        write_file(self.root / "etc/passwd", f"shell:x:{SHELL_UID}:{SHELL_UID}::/:/bin/sh\n")
        write_file(self.root / "system/bin/getprop", GETPROP_SCRIPT, 0o755)
        write_file(self.root / "system/bin/dumpsys", DUMPSYS_SCRIPT, 0o755)
        self.set_identity(model="Pixel", codename="sailfish")
        self.set_controls(thermalservice="Thermal Status: 0", battery="  level: 80\n  temperature: 291")
        self.fast_core = max(os.sched_getaffinity(0))
        cpu = self.root / "sys/devices/system/cpu"
        for name in ("possible", "present"):  # Without these, LiteRT silently drops XNNPACK.
            write_file(cpu / name, Path("/sys/devices/system/cpu", name).read_text())
        for core in range(os.sysconf("SC_NPROCESSORS_CONF")):
            speed = "2150400" if core == self.fast_core else "1593600"
            write_file(cpu / f"cpu{core}/cpufreq/cpuinfo_max_freq", f"{speed}\n")

    def _write_fake(self, directory, build):
        header = f"#!{sys.executable}\nBUILD, CONTROL_DIRECTORY = {build!r}, '/controls'\n"
        source = (RIG_SOURCE_DIRECTORY / "fake_benchmark.py").read_text()
        return str(write_file(directory / "programs" / build, header + source))

    def set_identity(self, model, codename, abi="x86_64", qemu="0", serial_number=None):
        values = {"product.model": model, "product.device": codename, "product.cpu.abi": abi}
        values |= {
            "board.platform": "test-rig",
            "kernel.qemu": qemu,
            "serialno": serial_number or self.root.parent.name,
        }
        self.set_controls(getprop="\n".join(f"[ro.{name}]: [{value}]" for name, value in values.items()))

    def set_controls(self, **controls):
        """Set the output of getprop and dumpsys, and the latencies and failures of fake_benchmark.py."""
        for name, text in controls.items():
            write_file(self.root / "controls" / name, f"{text}\n", 0o666)

    def halt_fast_core(self):
        """Make taskset fail as it does on a kernel that has halted every core of the mask."""
        taskset = self.root / "system/bin/taskset"
        taskset.unlink()
        write_file(taskset, "#!/bin/sh\necho 'taskset: failed to set affinity: Invalid argument' >&2\nexit 1\n", 0o755)

    def read_launch_log(self):
        """One line per launch of a fake program, with its cores and flags."""
        return (self.root / "controls/launches").read_text().splitlines()

    def wait_until_hanging(self):
        wait_until((self.root / "controls/hanging").exists)

    def disconnect(self):
        self._adbd.kill()
        self._adbd.wait()


@pytest.fixture
def adb_server(rig_directory, tmp_path, monkeypatch):
    port = find_free_port()
    settings = {"ANDROID_ADB_SERVER_PORT": port, "ADB_MDNS": 0, "ADB_EMU": 0, "ADB_USB": 0, "HOME": tmp_path}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("ANDROID_SERIAL", raising=False)
    with subprocess.Popen(["adb", "nodaemon", "server"], stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: is_listening(port))
            yield
        finally:
            server.kill()


@pytest.fixture
def phone_factory(adb_server, rig_directory, tmp_path):
    phones = []

    def attach_new_phone():
        phones.append(Phone(rig_directory, tmp_path / f"phone{len(phones)}"))
        return phones[-1]

    yield attach_new_phone
    for phone in phones:
        phone.disconnect()


@pytest.fixture
def phone(phone_factory):
    return phone_factory()


@pytest.fixture
def unauthorized_phone(adb_server):
    """Replies to every packet with an AUTH challenge, as a phone does until its user accepts the prompt."""
    (auth,), token = struct.unpack("<I", b"AUTH"), bytes(20)
    challenge = struct.pack("<6I", auth, 1, 0, len(token), 0, auth ^ 0xFFFFFFFF) + token

    def serve_challenges():
        with suppress(OSError, struct.error), server.accept()[0] as client, client.makefile("rb") as packets:
            while True:
                command, kind, _, size, _, _ = struct.unpack("<6I", packets.read(24))
                packets.read(size)
                if (command, kind) != (auth, 3):  # A public key gets no reply until the user accepts.
                    client.sendall(challenge)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve_challenges, daemon=True).start()
        with subprocess.Popen(["adb", "connect", f"127.0.0.1:{server.getsockname()[1]}"]) as client:
            wait_until(lambda: b"unauthorized" in subprocess.check_output(["adb", "devices"]))
            client.kill()
        yield


class Board(Rig):
    """The host behind sshd, with a private /var/tmp and /etc/passwd."""

    # Other processes on the host change this board's speed. The phone's tests cover drift.
    timing_config = replace(Rig.timing_config, drift_tolerance=100.0, same_speed_tolerance=100.0)

    def __init__(self, rig_directory, directory):
        port, work_directory = find_free_port(), directory / "var-tmp"
        work_directory.mkdir(parents=True)
        for key in ("host_key", "user_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / key], check=True)
        self.known_hosts = write_file(
            directory / "known", f"[127.0.0.1]:{port} {(directory / 'host_key.pub').read_text()}"
        )
        self.ssh_config = write_file(
            directory / "ssh config; $(with shell characters)",
            f"HostName 127.0.0.1\nPort {port}\nUser root\nIdentityFile {directory}/user_key\n"
            f"UserKnownHostsFile {self.known_hosts}\nKexAlgorithms curve25519-sha256\n",
        )
        server_config = write_file(
            directory / "sshd_config",
            f"ListenAddress 127.0.0.1:{port}\nHostKey {directory}/host_key\nPidFile none\nStrictModes no\n"
            f"AuthorizedKeysFile {directory}/user_key.pub\nUsePAM no\nPasswordAuthentication no\n"
            "KbdInteractiveAuthentication no\n",
        )
        passwd_file = write_file(
            directory / "passwd", f"root:*:0:0::{directory}:/bin/sh\nsshd:*:105:65534::/run/sshd:/bin/false\n"
        )
        start_script = (
            'mount -t tmpfs -o mode=755 run /run && mkdir /run/sshd && mount --bind "$1" /etc/passwd && '
            'mount --bind "$2" /var/tmp && exec "$3" -D -e -f "$4"'
        )
        arguments = [passwd_file, work_directory, rig_directory / "amd64/usr/sbin/sshd", server_config]
        self.sshd = subprocess.Popen(["unshare", "--mount", "sh", "-c", start_script, "sh", *arguments])
        wait_until(lambda: is_listening(port))
        settings = {"transport": "ssh", "host": "board", "ssh_config": str(self.ssh_config)}
        super().__init__(directory, "board", work_directory, python=sys.executable, **settings)
        self._directory = directory

    def emulate_arm(self, packages, cpu):
        """Use an ARM Python on QEMU's `cpu`. `packages` is "packages", or "old-packages" for tflite-runtime."""
        command = ["env", f"PYTHONPATH={RIG_DIRECTORY / packages}", *get_python_command(cpu)]
        script = f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n'
        python = write_file(self._directory / "arm python's; $(name)", script, 0o755)
        return self.configure(python=str(python), timeout_s=300)


@pytest.fixture
def board(rig_directory, tmp_path):
    board = Board(rig_directory, tmp_path / "board")
    yield board
    board.sshd.kill()
    board.sshd.wait()
