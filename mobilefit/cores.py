"""The thread count for parallel work."""

import os

_MAX_THREADS = 8


def get_thread_count() -> int:
    """Return one thread per usable core, capped because each thread holds a decoded image or a runtime."""
    return min(os.process_cpu_count() or 1, _MAX_THREADS)
