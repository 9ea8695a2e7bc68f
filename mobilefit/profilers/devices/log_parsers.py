"""Parses the logs of benchmark_model and onnxruntime_perf_test, in all versions of their formats."""

import re

from mobilefit.profilers.devices.errors import RunFailed, UnreadableLog
from mobilefit.profilers.timing import Delegation, Round

_NUMBER_PATTERN = r"\d+(?:\.\d+)?(?:e[+-]?\d+)?"
_PHASE_HEADER = "Running benchmark for at least"
_STATISTICS_LINE = re.compile(
    r"count=(?P<count>\d+)"
    rf"(?: first=\d+ curr=\d+ min=(?P<min>\d+) max=(?P<max>\d+) avg=(?P<mean>{_NUMBER_PATTERN}) std={_NUMBER_PATTERN}"
    r"| curr=(?P<constant>\d+)(?:\(all same\))?)"
    r"(?: p5=\d+ median=(?P<median>\d+) p95=\d+)?\s*$"
)
_REPLACEMENT_LINE = re.compile(r"Replacing (\d+) out of (\d+) node\(s\) with delegate \((.*?)\) node, yielding (\d+)")
_EXECUTION_LINE = re.compile(
    r"(\S+) delegate(?:, and| is explicitly applied,) the model graph will (?:be )?(completely|partially|not)"
    r"(?:.* w/ (\d+) delegate kernels)?"
)


def parse_benchmark_model(log: str) -> Round:
    """Parse the timed phase of `log`, not the warm-up or op profile, which have the same format. Raises RunFailed."""
    if ignored_flags := re.search(r"Unconsumed cmdline flags: (.*)", log):
        raise RunFailed(f"benchmark_model ignored {ignored_flags[1].strip()}, so its timing is invalid.")
    phases = log.split(_PHASE_HEADER)
    result_lines = phases[2].splitlines()[1:] if len(phases) == 3 else []
    match = _STATISTICS_LINE.search(result_lines[0]) if result_lines else None
    if match is None:
        raise UnreadableLog("benchmark_model printed no readable result.")
    if match["constant"] and match["count"] != "1" and "(all same)" not in match[0]:
        raise UnreadableLog("benchmark_model's result is truncated.")
    min_us, max_us, mean_us = (float(match[name] or match["constant"]) for name in ("min", "max", "mean"))
    median_us = float(match["median"]) if match["median"] else None
    # The mean has six significant digits, so rounding can put it outside [min_us, max_us].
    is_mean_valid = min_us * 0.99999 <= mean_us <= max_us * 1.00001 and mean_us > 0
    if not (is_mean_valid and (median_us is None or min_us <= median_us <= max_us)):
        raise UnreadableLog(f"benchmark_model printed inconsistent statistics: {match[0].strip()}.")
    return Round(int(match["count"]), mean_us / 1000, min_us / 1000, None if median_us is None else median_us / 1000)


def parse_delegation(log: str, *, accelerator: bool) -> Delegation | None:
    """The delegation that `log` reports, if any: to a hardware delegate if `accelerator`, else to XNNPACK."""
    executions = [row for row in _EXECUTION_LINE.findall(log) if ("xnnpack" not in row[0].lower()) == accelerator]
    replacements = [row for row in _REPLACEMENT_LINE.findall(log) if ("xnnpack" not in row[2].lower()) == accelerator]
    if executions and executions[0][1] == "not":
        return Delegation("none", 0)
    partitions = int(executions[0][2]) if executions and executions[0][2] else None
    if replacements:
        nodes, total, subset_count = (int(replacements[0][index]) for index in (0, 1, 3))
        if nodes in (0, total):
            return Delegation("full", subset_count, nodes, total) if nodes else Delegation("none", 0, 0, total)
        # subset_count includes the CPU's partitions. The two kinds alternate, so only an even count can be halved.
        return Delegation("partial", partitions or (None if subset_count % 2 else subset_count // 2), nodes, total)
    if executions:
        return Delegation("full", 1) if executions[0][1] == "completely" else Delegation("partial", partitions)
    return None


def parse_perf_test(log: str) -> Round:
    """Parse onnxruntime_perf_test's `log`, whose mean is in ms and percentiles in seconds. Raises UnreadableLog."""
    count_match = re.search(r"^Total inference requests: (\d+)\s*$", log, re.M)
    mean_match = re.search(rf"^Average inference time cost(?: total)?: ({_NUMBER_PATTERN}) ms", log, re.M)
    if count_match is None or mean_match is None or float(mean_match[1]) == 0:
        raise UnreadableLog("onnxruntime_perf_test printed no readable result.")
    seconds = dict(re.findall(rf"^(Min|P50|P90) Latency(?::| is) ({_NUMBER_PATTERN}) ?s", log, re.M))
    percentiles_ms = [float(seconds[name]) * 1000 if name in seconds else None for name in ("Min", "P50", "P90")]
    reported_ms = [percentile_ms for percentile_ms in percentiles_ms if percentile_ms is not None]
    if reported_ms != sorted(reported_ms) or 0 in reported_ms:
        raise UnreadableLog(f"onnxruntime_perf_test printed inconsistent percentiles: {reported_ms} ms.")
    min_ms, median_ms, p90_ms = percentiles_ms
    return Round(int(count_match[1]), float(mean_match[1]), min_ms, median_ms, p90_ms)
