"""A fake of both builds of benchmark_model, and of onnxruntime_perf_test.

It runs the model, and prints the log formats that the real programs document. The rig prepends a shebang,
BUILD and CONTROL_DIRECTORY to this file. Files in CONTROL_DIRECTORY set latencies and inject failures.
"""

import os
import sys
import time
from pathlib import Path

import numpy as np

BUILD = globals().get("BUILD")
CONTROL_DIRECTORY = Path(globals().get("CONTROL_DIRECTORY", "/"))
FLAGS = {"graph", "num_threads", "num_runs", "min_secs", "warmup_runs", "warmup_min_secs", "use_gpu"}
CLASSIC_FLAGS = {"input_layer", "input_layer_shape", "input_layer_value_files", "output_filepath", "use_xnnpack"}
LITERT_FLAGS = {"use_cpu", "require_full_delegation"}
CLOCK_RAMP_US = 100_000
MAX_REAL_SECONDS = 0.02
GPU_LINES = {
    "full": "INFO: Explicitly applied GPU delegate, and the model graph will be completely executed by the delegate.",
    "partial": "VERBOSE: Replacing 5 out of 9 node(s) with delegate (TfLiteGpuDelegateV2) node, yielding 3 "
    "partitions for subgraph 0.\nINFO: Explicitly applied GPU delegate, and the model graph will be partially "
    "executed by the delegate w/ 1 delegate kernels.",
    "none": "INFO: Though GPU delegate is explicitly applied, the model graph will not be executed by the delegate.",
}


def read_control(name):
    """Consume the next line of control file `name`. The last line repeats, and a missing file gives an empty string."""
    path = CONTROL_DIRECTORY / name
    lines = path.read_text().splitlines() if path.exists() else [""]
    if len(lines) > 1:
        path.write_text("\n".join(lines[1:]))
    return lines[0]


class SimulatedCore:
    """Runs at half speed for the first CLOCK_RAMP_US of a process, as under a phone's frequency governor.

    Time is simulated: a phase repeats its last real duration after MAX_REAL_SECONDS.
    """

    def __init__(self, invoke, fixed_us):
        self._invoke, self._fixed_us, self._busy_us = invoke, fixed_us, 0

    def sample_durations_us(self, min_run_count, duration_s):
        durations_us, end_us, deadline = [], self._busy_us + duration_s * 1e6, time.perf_counter() + MAX_REAL_SECONDS
        while len(durations_us) < min_run_count or self._busy_us < end_us:
            if (start := time.perf_counter()) < deadline or not durations_us:
                self._invoke()
                duration_us = self._fixed_us or max(round((time.perf_counter() - start) * 1e6), 1)
            durations_us.append(duration_us * (2 if self._busy_us < CLOCK_RAMP_US else 1))
            self._busy_us += durations_us[-1]
        return durations_us


def get_fixed_latency_us(file_name):
    """The latency to report, or 0 to measure it. The reference's is constant, so that host load is not drift."""
    slowdown, latency_us = float(read_control("slowdown") or 1), read_control("latency_us")
    base_us = 1000 if file_name.startswith("reference") else int(latency_us or 0)
    return round(base_us * slowdown)


def format_statistics(durations_us):
    sorted_us, count = sorted(durations_us), len(durations_us)
    line = f"count={count} curr={durations_us[-1]}{'(all same)' if count > 1 else ''}"
    if sorted_us[0] < sorted_us[-1]:
        line = (
            f"count={count} first={durations_us[0]} curr={durations_us[-1]} min={sorted_us[0]} max={sorted_us[-1]} "
            f"avg={np.mean(durations_us):g} std={int(np.std(durations_us))}"
        )
    return f"{line} p5={sorted_us[count // 20]} median={sorted_us[count // 2]} p95={sorted_us[count * 19 // 20]}"


def apply_gpu_delegate(flags):
    extent = read_control("gpu")
    if BUILD == "classic":  # As in the builds that apply XNNPACK first.
        print(GPU_LINES[extent if flags.get("use_xnnpack") == "false" else "none"])
    elif flags.get("require_full_delegation") == "true":  # As outside Android, where no delegation is logged.
        if flags.get("use_cpu") != "false":
            sys.exit("ERROR: Requesting full delegation and CPU acceleration are incompatible.")
        if extent != "full":
            sys.exit("ERROR: Failed to compile model.")


def run_benchmark_model(arguments):
    if "--dry_run=x" in arguments:
        sys.exit(f"Flags:\n\t--{'enable_op_profiling' if BUILD == 'classic' else 'use_profiler'}=false")
    flags = dict(argument[2:].split("=", 1) for argument in arguments)
    failure = read_control("failure")
    build_flags = CLASSIC_FLAGS if BUILD == "classic" else LITERT_FLAGS
    supported_flags = (FLAGS | build_flags) - {read_control("unknown_flag")}
    if unknown_flags := [argument for argument in arguments if argument[2:].split("=")[0] not in supported_flags]:
        print("WARN: Unconsumed cmdline flags:", *unknown_flags)
    if failure == "silent":
        return
    if failure == "hang":
        (CONTROL_DIRECTORY / "hanging").touch()
        time.sleep(600)

    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(flags["graph"], num_threads=int(flags["num_threads"]))
    interpreter.allocate_tensors()
    if "use_gpu" in flags:
        apply_gpu_delegate(flags)
    if "input_layer_value_files" in flags:
        (tensor,) = interpreter.get_input_details()
        assert flags["input_layer"] == tensor["name"]
        assert flags["input_layer_shape"] == ",".join(map(str, tensor["shape"]))
        values = np.fromfile(flags["input_layer_value_files"].rpartition(":")[2], tensor["dtype"])
        interpreter.set_tensor(tensor["index"], values.reshape(tensor["shape"]))
    core = SimulatedCore(interpreter.invoke, get_fixed_latency_us(flags["graph"]))
    for count_flag, duration_flag in [("warmup_runs", "warmup_min_secs"), ("num_runs", "min_secs")]:
        run_count, duration_s = flags[count_flag], flags[duration_flag]
        print(f"INFO: Running benchmark for at least {run_count} iterations and at least {duration_s} s")
        line = format_statistics(core.sample_durations_us(int(run_count), float(duration_s)))
        print(f"INFO: {line[:-9] if failure == 'truncate' else line}\n")
    if "output_filepath" in flags:
        outputs = [interpreter.get_tensor(output["index"]).ravel() for output in interpreter.get_output_details()]
        step = -1 if failure == "wrong_outputs" else 1
        Path(flags["output_filepath"]).write_bytes(b"".join(output[::step].tobytes() for output in outputs))
    if failure == "fail_late":
        sys.exit("ERROR: Benchmarking failed.")


def run_perf_test(arguments):
    if arguments == ["--help"]:
        sys.exit("onnxruntime_perf_test [options...] model_path [result_file]")
    if arguments == ["-h"]:  # From version 1.23 on, this is a command line with no model.
        sys.exit("Failed to parse arguments.")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(arguments[arguments.index("-x") + 1])
    session = onnxruntime.InferenceSession(arguments[-1], options, providers=["CPUExecutionProvider"])
    feed = {tensor.name: np.ones(tensor.shape, np.float32) for tensor in session.get_inputs()}
    run_count = 1000 if read_control("unknown_flag") == "r" else int(arguments[arguments.index("-r") + 1])
    core = SimulatedCore(lambda: session.run(None, feed), get_fixed_latency_us(arguments[-1]))
    durations_us = sorted(core.sample_durations_us(run_count, 0))
    print(f"Total inference requests: {run_count}")
    print(f"Average inference time cost total: {np.mean(durations_us) / 1e3:f} ms")
    for name, quantile in [("Min", 0), ("P50", 0.5), ("P90", 0.9)]:
        print(f"{name} Latency: {durations_us[int(run_count * quantile)] / 1e6:g} s")


if __name__ == "__main__":
    with (CONTROL_DIRECTORY / "launches").open("a") as launch_log:
        print(sorted(os.sched_getaffinity(0)), *sys.argv[1:], file=launch_log)
    (run_perf_test if BUILD == "perf_test" else run_benchmark_model)(sys.argv[1:])
