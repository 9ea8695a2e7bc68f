"""The parsers of benchmark program logs, on synthetic logs."""

import pytest

from mobilefit.profilers.devices.errors import RunFailed, UnreadableLog
from mobilefit.profilers.devices.log_parsers import parse_benchmark_model, parse_delegation, parse_perf_test
from mobilefit.profilers.timing import Delegation, Round

HEADER = "INFO: Running benchmark for at least 3 iterations and at least 1 seconds\n"
WARMUP = HEADER + "INFO: count=1 curr=9000 p5=9000 median=9000 p95=9000\n\n"
RESULT = "count=4 first=120 curr=100 min=90 max=130 avg=110 std=15 p5=90 median=120 p95=130"


def build_log(result):
    return f"{WARMUP}{HEADER}INFO: {result}\n\nTimings (microseconds): count=7 curr=5(all same)\n"


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (RESULT, Round(4, 0.11, 0.09, 0.12)),
        (RESULT.partition(" p5")[0], Round(4, 0.11, 0.09, None)),
        ("count=900 curr=7(all same) p5=7 median=7 p95=7", Round(900, 0.007, 0.007, 0.007)),
        (
            "count=2 first=2400000 curr=2600000 min=2400000 max=2600000 avg=2.5e+06 std=100000",
            Round(2, 2500, 2400),
        ),
    ],
)
def test_parse_benchmark_model_reads_timed_phase(result, expected):
    assert parse_benchmark_model(build_log(result)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "",
        WARMUP,
        WARMUP + HEADER,
        build_log(RESULT) * 2,
        build_log(""),
        build_log("count=0 p5=0 median=0 p95=0"),
        build_log("count=900 curr=7"),
        build_log(RESULT.replace("avg=110", "avg=11")),
        build_log(RESULT.replace("avg=110", "avg=nan")),
        build_log(RESULT.replace("median=120", "median=1200")),
        build_log(RESULT.replace("median=120", "median=1\ufffd0")),
        build_log(RESULT[:-10]),
    ],
)
def test_parse_benchmark_model_rejects_malformed_log(text):
    with pytest.raises(UnreadableLog):
        parse_benchmark_model(text)


def test_parse_benchmark_model_rejects_ignored_flags():
    with pytest.raises(RunFailed, match="ignored --use_gpu=true"):
        parse_benchmark_model("WARN: Unconsumed cmdline flags: --use_gpu=true\n" + build_log(RESULT))


def build_replacement_line(node_count, delegate, subset_count):
    prefix = f"Replacing {node_count} out of 9 node(s) with delegate ({delegate}) node"
    return f"{prefix}, yielding {subset_count} partitions\n"


@pytest.mark.parametrize(
    ("text", "gpu", "xnnpack"),
    [
        (build_replacement_line(9, "TfLiteGpuDelegateV2", 1), Delegation("full", 1, 9, 9), None),
        (build_replacement_line(9, "TfLiteXNNPackDelegate", 1), None, Delegation("full", 1, 9, 9)),
        (
            build_replacement_line(2, "TfLiteGpuDelegateV2", 3) + build_replacement_line(6, "TfLiteXNNPackDelegate", 2),
            Delegation("partial", None, 2, 9),
            Delegation("partial", 1, 6, 9),
        ),
        (
            build_replacement_line(2, "TfLiteGpuDelegateV2", 3)
            + "GPU delegate, and the model graph will be partially executed by the delegate w/ 2 delegate kernels.",
            Delegation("partial", 2, 2, 9),
            None,
        ),
        (
            build_replacement_line(9, "TfLiteGpuDelegateV2", 1)
            + "Though GPU delegate is explicitly applied, the model graph will not be executed",
            Delegation("none", 0),
            None,
        ),
    ],
)
def test_parse_delegation_separates_gpu_from_xnnpack(text, gpu, xnnpack):
    assert parse_delegation(text, accelerator=True) == gpu
    assert parse_delegation(text, accelerator=False) == xnnpack


def test_parse_perf_test_converts_units_and_rejects_malformed_log():
    text = "Total inference requests: 8\nAverage inference time cost: 0.05 ms\nP50 Latency is 4e-05 sec\n"
    assert parse_perf_test(text) == Round(8, 0.05, None, pytest.approx(0.04))
    for malformed_log in (text[:40], text + "P90 Latency: 1e-05 s\n"):
        with pytest.raises(UnreadableLog):
            parse_perf_test(malformed_log)
