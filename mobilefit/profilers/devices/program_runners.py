"""Runners for the native programs: both builds of benchmark_model, and onnxruntime_perf_test."""

import math
from collections.abc import Sequence
from dataclasses import replace

from mobilefit.profilers.devices.board_script import MIN_RUN_COUNT, WARMUP_FRACTION
from mobilefit.profilers.devices.errors import ProgramUnavailable, RunFailed, UnreadableLog
from mobilefit.profilers.devices.log_parsers import parse_benchmark_model, parse_delegation, parse_perf_test
from mobilefit.profilers.devices.programs import Program
from mobilefit.profilers.devices.runner import INPUT_FILE, OUTPUT_FILE, RoundRequest, get_min_warmup_s, require_success
from mobilefit.profilers.devices.transport import Transport
from mobilefit.profilers.timing import Delegation, Round

_HALF_MICROSECOND_MS = 0.0005
_LAUNCH_S = 0.1
_GPU_LAUNCH_S = 1.0  # Shaders are compiled at every launch.
_MIN_DURATION_FRACTION = 0.75


class ProgramRunner:
    launcher: str

    def __init__(self, transport: Transport, program: Program) -> None:
        self._transport, self._target = transport, transport.target
        self.version, self.machine, self.age_days = program.version, program.machine, program.age_days
        self.run_count = 0
        self.min_warmup_s = get_min_warmup_s(self._target)
        for name, content in {self.launcher: program.content, **program.libraries}.items():
            transport.put_file(name, content)
        self._command = [f"./{self.launcher}"]
        if program.libraries:
            self._command = ["env", "LD_LIBRARY_PATH=.", *self._command]

    def _read_usage(self, flag: str, *expected_words: str) -> str:
        """The usage text that `flag` prints. One of `expected_words` in it shows that the right program started."""
        commands = [["chmod", "700", self.launcher], [*self._command, flag]]  # Windows has no execute bit.
        _, result = self._transport.execute(commands, self._target.timeout_s)
        if not any(word in result.output for word in expected_words):
            raise ProgramUnavailable(
                f"The file given as {self.launcher} does not start on {self._target.name}, or is another program: "
                f"{result.last_line}.\nUse a build for that device's operating system and architecture."
            )
        return result.output

    def _launch_program(self, flag_lists: Sequence[Sequence[str]], cores: Sequence[int] = ()) -> list[str]:
        """Run the program on `cores` once per item of `flag_lists`, and return the logs."""
        commands = [[*self._command, *flags] for flags in flag_lists]
        self.run_count += len(commands)
        results = self._transport.execute(commands, self._target.timeout_s, cores)
        for result in results:
            require_success(result, self.launcher, self._target)
        return [result.output for result in results]


class BenchmarkModelRunner(ProgramRunner):
    launcher = "benchmark_model"

    def __init__(self, transport: Transport, program: Program) -> None:
        super().__init__(transport, program)
        # An invalid value makes both builds list their flags, whereas --help differs between them.
        usage = self._read_usage("--dry_run=x", "enable_op_profiling", "use_profiler")
        self._is_classic = "enable_op_profiling" in usage
        self.runtime = "tflite" if self._is_classic else "litert"
        self._uses_gpu = self._target.delegate == "gpu"
        self.startup_s = (_GPU_LAUNCH_S if self._uses_gpu else _LAUNCH_S) + self.min_warmup_s

    def time_rounds(self, requests: Sequence[RoundRequest], cores: Sequence[int]) -> list[Round]:
        flag_lists = [self._build_flags(file, duration_s, self.min_warmup_s) for file, duration_s in requests]
        return [self._parse_round(log) for log in self._launch_program(flag_lists, cores)]

    def run_file(self, file: str, model: bytes) -> bool:
        if not self._is_classic:
            return False
        from ai_edge_litert.schema_py_generated import Model

        subgraph = Model.GetRootAs(model).Subgraphs(0)
        if subgraph.InputsLength() != 1:
            return False
        tensor = subgraph.Tensors(subgraph.Inputs(0))
        input_name = tensor.Name().decode()
        flags = [
            *self._build_flags(file, 0, 0),
            f"--input_layer={input_name}",
            f"--input_layer_shape={','.join(map(str, tensor.ShapeAsNumpy()))}",
            f"--input_layer_value_files={input_name.replace(':', '::')}:{INPUT_FILE}",
            f"--output_filepath={OUTPUT_FILE}",
        ]
        self._parse_round(self._launch_program([flags])[0])  # Raises if the log shows an invalid run.
        return True

    def _build_flags(self, file: str, duration_s: float, min_warmup_s: float) -> list[str]:
        flags = [
            f"--graph={file}",
            f"--num_threads={self._target.threads}",
            f"--num_runs={MIN_RUN_COUNT}",
            f"--min_secs={duration_s:.4f}",
            "--warmup_runs=1",
            f"--warmup_min_secs={max(duration_s * WARMUP_FRACTION, min_warmup_s):.4f}",
        ]
        if not self._uses_gpu:
            return flags
        if self._is_classic:  # If XNNPACK is applied first, it leaves no node to the GPU.
            return [*flags, "--use_gpu=true", "--use_xnnpack=false"]
        # LiteRT's build logs its delegation only on Android, so a CPU fallback must be an error.
        return [*flags, "--use_gpu=true", "--use_cpu=false", "--require_full_delegation=true"]

    def _parse_round(self, log: str) -> Round:
        result = parse_benchmark_model(log)
        if result.run_count < MIN_RUN_COUNT:
            raise UnreadableLog(f"benchmark_model reports {result.run_count} runs, expected {MIN_RUN_COUNT} or more.")
        delegation = parse_delegation(log, accelerator=self._uses_gpu)
        if self._uses_gpu and not self._is_classic:
            delegation = delegation or Delegation("full")
        if self._uses_gpu and (delegation is None or delegation.extent == "none"):
            raise RunFailed(
                f"The log shows no node delegated to the GPU of {self._target.name}, so the result is not a GPU "
                "latency.\nSet `delegate: cpu`, or try another precision or build of benchmark_model."
            )
        if (median_ms := result.median_ms) is not None:
            # The median is rounded to 1 us, too coarse for a small kernel. Use the mean, clamped to that interval.
            median_ms = min(max(result.mean_ms, median_ms - _HALF_MICROSECOND_MS), median_ms + _HALF_MICROSECOND_MS)
        return replace(result, median_ms=median_ms, delegation=delegation)


class PerfTestRunner(ProgramRunner):
    launcher = "onnxruntime_perf_test"
    runtime = "onnxruntime"

    def __init__(self, transport: Transport, program: Program) -> None:
        super().__init__(transport, program)
        self._read_usage("--help", "model_path")
        # The program has no timed warm-up. Running for twice the warm-up duration puts the median after it.
        self._warmup_padding_s = 2 * self.min_warmup_s
        self.startup_s = _LAUNCH_S + self._warmup_padding_s
        self._estimates_ms: dict[str, float] = {}

    def time_rounds(self, requests: Sequence[RoundRequest], cores: Sequence[int]) -> list[Round]:
        # The program takes whole seconds or a run count, so a short pilot run estimates each file's latency.
        if new_files := sorted({file for file, _ in requests} - set(self._estimates_ms)):
            self._time_fixed_counts([(file, MIN_RUN_COUNT) for file in new_files], cores)
        durations_ms = [(duration_s + self._warmup_padding_s) * 1000 for _, duration_s in requests]
        rounds: dict[int, Round] = {}
        pending_indices = list(range(len(requests)))
        while pending_indices:
            run_counts = [self._estimate_count(requests[index].file, durations_ms[index]) for index in pending_indices]
            rounds.update(zip(pending_indices, self._time_fixed_counts(run_counts, cores), strict=True))
            # A pilot run at a low clock overestimates the latency, which makes the next run too short.
            pending_indices = [
                index
                for index in pending_indices
                if rounds[index].run_count * rounds[index].typical_ms < _MIN_DURATION_FRACTION * durations_ms[index]
            ]
        # With padding, the slowest runs belong to the warm-up, so p90 is not meaningful.
        return [replace(result, p90_ms=None) if self._warmup_padding_s else result for result in rounds.values()]

    def run_file(self, file: str, model: bytes) -> bool:
        return False

    def _estimate_count(self, file: str, duration_ms: float) -> tuple[str, int]:
        return file, max(math.ceil(duration_ms / self._estimates_ms[file]), MIN_RUN_COUNT)

    def _time_fixed_counts(self, run_counts: Sequence[tuple[str, int]], cores: Sequence[int]) -> list[Round]:
        """Time each (file, run count) pair, and update the file's latency estimate."""
        flags = ["-I", "-S", "1", "-s", "-e", "cpu", "-x", str(self._target.threads), "-m", "times"]
        logs = self._launch_program([[*flags, "-r", str(count), file] for file, count in run_counts], cores)
        rounds = [parse_perf_test(log) for log in logs]
        if [result.run_count for result in rounds] != [count for _, count in run_counts]:
            raise RunFailed("onnxruntime_perf_test ignored -r, so its timing is invalid.")
        self._estimates_ms |= {file: result.typical_ms for (file, _), result in zip(run_counts, rounds, strict=True)}
        return rounds
