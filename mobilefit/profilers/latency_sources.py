"""What each latency source means for labels, notes and budget verdicts."""

from typing import Literal

from mobilefit.profilers.latency import Latency, LatencySource

BudgetVerdict = Literal["met", "missed", "unverified"]

SOURCE_DESCRIPTIONS: dict[LatencySource, str] = {
    "measured": "measured",
    "table": "predicted from its table",
    "simulated": "simulated from ARM instruction counts",
    "compiler": "estimated by the Vela compiler",
    "published": "estimated from published benchmarks",
}


def is_device_timed(source: LatencySource) -> bool:
    """Whether `source` derives from timings on the target's own device."""
    return source in ("measured", "table")


def get_untimed_note(source: LatencySource) -> str:
    """The caveat for a `source` that is not device-timed."""
    hint = "" if source == "compiler" else "; attach it and run again to measure them"
    return f"Nothing was timed on this device. Its latencies are {SOURCE_DESCRIPTIONS[source]}{hint}."


def get_budget_verdict(latency: Latency | None, *, is_over_budget: bool) -> BudgetVerdict:
    """Any source can miss a budget, but only a measured `latency` can meet it."""
    if is_over_budget:
        return "missed"
    return "met" if latency and latency.source == "measured" else "unverified"
