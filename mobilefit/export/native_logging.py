"""Hides the line that LiteRT logs from C++, once per process, when it creates its XNNPACK delegate."""

import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_DELEGATE_LINE = b"INFO: Created TensorFlow Lite XNNPACK delegate for CPU."
_STDERR_DESCRIPTOR = 2
_lock, _was_logged = threading.Lock(), threading.Event()


@contextmanager
def hide_delegate_log() -> Iterator[None]:
    """Filter that line out of stderr in the context. Other output is forwarded when the context exits.

    The file descriptor belongs to the whole process, so one thread at a time redirects it, and none does once the line
    has been logged.
    """
    with _lock:
        if not _was_logged.is_set():
            with ExitStack() as stack:
                with suppress(OSError):  # stderr is closed, or there is no temporary directory.
                    stack.enter_context(_filter_stderr())
                yield
            return
    yield


@contextmanager
def _filter_stderr() -> Iterator[None]:
    if sys.stderr:
        sys.stderr.flush()
    with os.fdopen(os.dup(_STDERR_DESCRIPTOR), "wb") as stderr, tempfile.TemporaryFile() as captured:
        os.dup2(captured.fileno(), _STDERR_DESCRIPTOR)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), _STDERR_DESCRIPTOR)
            captured.seek(0)
            for line in captured:
                other_output, delegate_line, _ = line.partition(_DELEGATE_LINE)
                stderr.write(other_output)
                if delegate_line:
                    _was_logged.set()
