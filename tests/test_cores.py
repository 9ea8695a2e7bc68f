import os

import pytest

from mobilefit.cores import get_thread_count


@pytest.mark.parametrize(("cpu_count", "expected"), [(2, 2), (32, 8), (None, 1)])
def test_thread_count_uses_process_cpu_count_with_cap(monkeypatch, cpu_count, expected):
    monkeypatch.setattr(os, "process_cpu_count", lambda: cpu_count)
    assert get_thread_count() == expected
