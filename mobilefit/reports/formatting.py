"""Number formatting. A no-break space separates a value from its unit."""

import math

from mobilefit.profilers.latency import NpuUsage


def format_ms(milliseconds: float) -> str:
    return _format_significant(milliseconds)


def format_millions(count: int) -> str:
    return f"{_format_significant(count / 1e6)}\N{NO-BREAK SPACE}M"


def format_size(size_bytes: int) -> str:
    scale, unit = (1e6, "MB") if size_bytes >= 1e6 else (1e3, "kB")
    return f"{_format_significant(size_bytes / scale)}\N{NO-BREAK SPACE}{unit}"


def format_npu_usage(usage: NpuUsage) -> str:
    return f"{format_millions(usage.cycles)} cycles, {format_size(usage.sram_bytes)} SRAM"


def format_tenths(value: float) -> str:
    return f"{value:z.1f}"


def format_percent(value: float) -> str:
    return f"{format_tenths(value)}%"


def format_thousands(number: int) -> str:
    return f"{number:,}"


def replace_no_break_spaces(text: str) -> str:
    return text.replace("\N{NO-BREAK SPACE}", " ")


def _format_significant(value: float) -> str:
    """Three significant digits, but never an exponent or more than three decimals."""
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{min(max(decimals, 0), 3)}f}"
