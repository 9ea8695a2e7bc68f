"""Selects a target's runner, and implements `Device` on a transport and that runner."""

import itertools
from collections.abc import Iterator, Sequence

from mobilefit.profilers.devices.errors import EmulatedDevice, ProgramUnavailable, RunFailed
from mobilefit.profilers.devices.hardware import Hardware, requires_emulation
from mobilefit.profilers.devices.output_check import check_outputs
from mobilefit.profilers.devices.program_runners import BenchmarkModelRunner, PerfTestRunner, ProgramRunner
from mobilefit.profilers.devices.programs import find_benchmark_model, read_program
from mobilefit.profilers.devices.reference_model import build_reference_model
from mobilefit.profilers.devices.round_timer import RoundTimer
from mobilefit.profilers.devices.runner import INPUT_FILE, OUTPUT_FILE, Runner, format_check_hint
from mobilefit.profilers.devices.script_runner import ScriptRunner
from mobilefit.profilers.devices.transport import Transport
from mobilefit.profilers.targets import Format
from mobilefit.profilers.timing import DEFAULT_ROUND_COUNT, DEFAULT_ROUND_DURATION_S, Conditions, Timing, TimingConfig


def start_runner(transport: Transport, hardware: Hardware, format: Format, *, download: bool) -> Runner:
    """Start the `format` runner for `hardware` on `transport`; see `connect` for `download` and the errors."""
    target = transport.target
    if format == "onnx":
        if target.delegate == "gpu":
            raise ProgramUnavailable(f"ONNX files are timed on the CPU only, but {target.name} sets `delegate: gpu`.")
        if target.onnxruntime_perf_test:
            return PerfTestRunner(transport, read_program(target.onnxruntime_perf_test))
        if target.transport == "adb":
            raise ProgramUnavailable(
                "ONNX files are timed on Android by onnxruntime_perf_test, which has no official download.\n"
                f"Build it, and set `onnxruntime_perf_test:` under {target.name} to its path."
            )
        return ScriptRunner(transport, format)
    script_error_message = ""
    if target.transport != "adb" and target.delegate == "cpu" and target.benchmark_model is None:
        try:
            return ScriptRunner(transport, format)
        except ProgramUnavailable as error:
            if target.transport == "local":
                raise
            script_error_message = f"{error}\nOtherwise "
    try:
        return BenchmarkModelRunner(transport, find_benchmark_model(target, hardware, download=download))
    except ProgramUnavailable as error:
        raise ProgramUnavailable(f"{script_error_message}{error}") from error


class DeviceSession:
    def __init__(
        self,
        transport: Transport,
        hardware: Hardware,
        runner: Runner,
        cores: tuple[int, ...],
        format: Format,
        config: TimingConfig,
    ) -> None:
        self._transport, self._runner, self._format, self._config = transport, runner, format, config
        self._target = target = transport.target
        self._is_emulated = hardware.is_emulated or requires_emulation(runner.machine, hardware.machine)
        self._timer = RoundTimer(transport, runner, cores, f"reference.{format}", config)
        self._file_names = (f"{index}.{format}" for index in itertools.count())
        self._has_reference = False
        launcher = f"{target.transport} {runner.launcher}"
        if isinstance(runner, ProgramRunner) and runner.min_warmup_s:
            # Part of a table's key, so that timings with and without the clock warm-up are never merged.
            launcher += f" ({runner.min_warmup_s} s warm-up)"
        self.conditions = Conditions(
            device=hardware.model,
            processor=hardware.processor,
            runtime=runner.runtime,
            runtime_version=runner.version,
            delegate=target.delegate,
            threads=target.threads,
            cores=cores,
            launcher=launcher,
        )

    @property
    def run_count(self) -> int:
        return self._runner.run_count

    @property
    def round_trip_count(self) -> int:
        return self._transport.round_trip_count

    def time_models(
        self,
        models: Sequence[bytes],
        *,
        rounds: int = DEFAULT_ROUND_COUNT,
        seconds_per_round: float = DEFAULT_ROUND_DURATION_S,
        relative: bool = False,
    ) -> list[Timing]:
        if rounds < 1:
            raise ValueError(f"rounds must be at least 1, not {rounds}")
        if self._is_emulated:
            raise EmulatedDevice(f"{self._target.name} is emulated, so it cannot be timed. Use a physical device.")
        self._stage_reference()
        timings: list[Timing] = []
        for files in self._stage_in_batches(models):
            try:
                rounds_per_file = self._timer.time_rounds(files, rounds, seconds_per_round, relative=relative)
                timings += map(Timing.from_rounds, rounds_per_file)
            finally:
                self._transport.remove_files(files)
        return timings

    def run_model(self, model: bytes, raw_input: bytes) -> bytes | None:
        file = next(self._file_names)
        self._transport.put_file(file, model)
        self._transport.put_file(INPUT_FILE, raw_input)
        try:
            if not self._runner.run_file(file, model):
                return None
            raw_output = self._transport.get_file(OUTPUT_FILE)
        finally:
            self._transport.remove_files([file, INPUT_FILE, OUTPUT_FILE])
        if raw_output is None:
            raise RunFailed(f"{self._runner.runtime} wrote no outputs. {format_check_hint(self._target)}")
        return raw_output

    def _stage_reference(self) -> None:
        """Stage the reference model once. A remote device must first compute its outputs correctly."""
        if not self._has_reference:
            reference_model = build_reference_model(self._format)
            if self._target.transport != "local":
                check_outputs(self, reference_model, self._format, "float32")
            self._transport.put_file(f"reference.{self._format}", reference_model)
            self._has_reference = True

    def _stage_in_batches(self, models: Sequence[bytes]) -> Iterator[list[str]]:
        files: list[str] = []
        staged_bytes = 0
        for model in models:
            if files and staged_bytes + len(model) > self._config.max_staged_bytes:
                yield files
                files, staged_bytes = [], 0
            files.append(next(self._file_names))
            staged_bytes += len(model)
            self._transport.put_file(files[-1], model)
        if files:
            yield files
