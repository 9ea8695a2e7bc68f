"""Executes adbd as Android's shell user in a chroot. Run it under `unshare --mount`, so that its mounts are private.

Arguments: the chroot directory, the path of adbd, and the directories to mount read-only.
"""

import contextlib
import ctypes
import errno
import os
import socket
import subprocess
import sys
from pathlib import Path

SHELL_UID = 2000


class ArgumentComparison(ctypes.Structure):
    """libseccomp's scmp_arg_cmp."""

    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("value", ctypes.c_uint64),
        ("mask", ctypes.c_uint64),
    )


def block_vsock():
    """adbd also listens on vsock, which a network namespace may not confine."""
    action_allow, action_errno, compare_equal = 0x7FFF0000, 0x50000, 4
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(action_allow))
    syscall = seccomp.seccomp_syscall_resolve_name(b"socket")
    family = ctypes.byref(ArgumentComparison(0, compare_equal, socket.AF_VSOCK, 0))
    action = action_errno | errno.EAFNOSUPPORT
    if seccomp.seccomp_rule_add_array(rules, action, syscall, 1, family) or seccomp.seccomp_load(rules):
        sys.exit("The seccomp filter did not load, so adbd was not started.")
    with contextlib.suppress(OSError), socket.socket(socket.AF_VSOCK):
        sys.exit("The seccomp filter does not block vsock, so adbd was not started.")


def bind_mount(source, root, options):
    mount_point = root / source.relative_to("/")
    mount_point.parent.mkdir(parents=True, exist_ok=True)
    mount_point.mkdir(exist_ok=True) if source.is_dir() else mount_point.touch()
    subprocess.run(["mount", "--bind", "-o", options, source, mount_point], check=True)


if __name__ == "__main__":
    root, adbd, *read_only_paths = map(Path, sys.argv[1:])
    os.umask(0o022)
    for directory in sorted(set(read_only_paths)):
        bind_mount(directory, root, "ro")
    for path in ("/proc", "/dev/null", "/dev/urandom", "/dev/pts"):
        bind_mount(Path(path), root, "rw")
    block_vsock()
    os.chroot(root)
    os.chdir("/")
    os.setgroups([])
    os.setgid(SHELL_UID)
    os.setuid(SHELL_UID)
    os.environ["PATH"] = "/system/bin"
    os.execv(adbd, [adbd])
