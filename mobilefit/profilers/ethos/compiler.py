"""Runs Vela in a child process, and parses its outputs."""

import csv
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from mobilefit.errors import MobilefitError
from mobilefit.profilers.ethos.config import VelaConfig, load_vela_config
from mobilefit.profilers.latency import Latency, NpuUsage
from mobilefit.profilers.targets import Target

# Importing Vela takes as long as compiling a small network, so one process compiles a whole batch.
_BATCH_SCRIPT = """
import pathlib, sys
from ethosu.vela.vela import main
for index in range(int(sys.argv[1])):
    try:
        if status := main([f"{index}.tflite", *sys.argv[2:]]):
            sys.exit(status)
    except RuntimeError as error:
        pathlib.Path(f"{index}.error").write_text(str(error))
"""
_TIMEOUT_S_PER_MODEL = 600
_FALLBACK_WARNING = re.compile(
    r"^Warning \(supported operators\) operator: \w+, ofm: '(.*)'\nReason: (.*)", re.MULTILINE
)


class CompilationError(MobilefitError):
    """Vela failed on a model, or left some of its ops on the CPU."""


@dataclass(frozen=True)
class CompiledLayer:
    name: str
    """The output tensor's name. Vela adds a suffix for the ops that it inserts."""
    operator: str
    cycles: int
    sram_bytes: int


@dataclass(frozen=True)
class CpuOp:
    name: str
    operator: str
    reason: str | None


@dataclass(frozen=True)
class CompiledModel:
    config: VelaConfig
    content: bytes
    cycles: int
    """The sum over `layers`. It excludes `cpu_ops`."""
    sram_bytes: int
    dram_bytes: int
    flash_bytes: int
    layers: tuple[CompiledLayer, ...]
    cpu_ops: tuple[CpuOp, ...]

    @property
    def latency(self) -> Latency:
        """Vela states no error for its estimate, so the interval is a single point."""
        config, ms = self.config, self.config.convert_to_ms(self.cycles)
        usage = NpuUsage(
            *(config.accelerator, config.system_config, config.memory_mode, config.clock_ghz, config.vela_version),
            *(self.cycles, self.sram_bytes, self.dram_bytes, self.flash_bytes),
        )
        return Latency(ms, "compiler", (ms, ms), usage)


def compile_model(content: bytes, target: Target) -> CompiledModel:
    """Compile the int8 TFLite file `content` for `target`. A CPU fallback is listed in `cpu_ops`, not raised."""
    return _compile_cached(content, load_vela_config(target))


# A run needs the same file's result for its budget, its report and its output directory.
@lru_cache(maxsize=4)
def _compile_cached(content: bytes, config: VelaConfig) -> CompiledModel:
    (result,) = compile_batch([content], config)
    if isinstance(result, CompilationError):
        raise result
    return result


def compile_batch(contents: Sequence[bytes], config: VelaConfig) -> list[CompiledModel | CompilationError]:
    """Compile each of `contents` with `config` in one child process. A model that Vela rejects yields its error."""
    with tempfile.TemporaryDirectory(prefix="mobilefit-vela-") as directory_name:
        directory = Path(directory_name)
        (directory / "config.ini").write_bytes(config.ini_content)
        for index, content in enumerate(contents):
            (directory / f"{index}.tflite").write_bytes(content)
        fallback_reasons = dict(_FALLBACK_WARNING.findall(_run_vela(directory, len(contents), config)))
        return [_read_outputs(directory, index, config, fallback_reasons) for index in range(len(contents))]


def _run_vela(directory: Path, model_count: int, config: VelaConfig) -> str:
    command = [
        *(sys.executable, "-X", "utf8", "-c", _BATCH_SCRIPT, str(model_count)),
        *("--config", str(directory / "config.ini"), "--output-dir", ".", "--verbose-performance"),
        *("--accelerator-config", config.accelerator),
        *("--system-config", config.system_config, "--memory-mode", config.memory_mode),
    ]
    timeout_s = _TIMEOUT_S_PER_MODEL * model_count
    try:
        process = subprocess.run(
            command,
            cwd=directory,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout_s,
        )
    except subprocess.TimeoutExpired as error:
        raise CompilationError(f"Vela timed out after {timeout_s} s for {config}.") from error
    if process.returncode:
        last_line = (process.stderr.strip() or process.stdout.strip() or "no output").splitlines()[-1]
        raise CompilationError(f"Vela exited with status {process.returncode} for {config}: {last_line}")
    return process.stdout


def _read_outputs(
    directory: Path, index: int, config: VelaConfig, fallback_reasons: Mapping[str, str]
) -> CompiledModel | CompilationError:
    if (error_path := directory / f"{index}.error").exists():
        return CompilationError(f"Vela failed for {config}: {error_path.read_text('utf-8')}")
    with (directory / f"{index}_summary_{config.system_config}.csv").open(encoding="utf-8") as file:
        summary = next(csv.DictReader(file))
    rows = _read_layer_rows(directory / f"{index}_per-layer.csv")

    def get_memory_bytes(area: str) -> int:
        return round(1024 * float(summary.get(f"{area}_memory_used", 0)))

    sram_weight_bytes = get_memory_bytes("on_chip_flash") if config.has_weights_in_sram else 0
    return CompiledModel(
        config=config,
        content=(directory / f"{index}_vela.tflite").read_bytes(),
        cycles=round(float(summary["cycles_total"])),
        sram_bytes=get_memory_bytes("sram") + sram_weight_bytes,
        dram_bytes=get_memory_bytes("dram"),
        flash_bytes=get_memory_bytes("on_chip_flash") + get_memory_bytes("off_chip_flash") - sram_weight_bytes,
        layers=tuple(_parse_layer(row) for row in rows if row["Target"] == "NPU"),
        cpu_ops=tuple(
            CpuOp(row["Name"], row["Original Operator"], fallback_reasons.get(row["Name"]))
            for row in rows
            if row["Target"] != "NPU"
        ),
    )


def _read_layer_rows(path: Path) -> list[dict[str, str]]:
    """Vela quotes nothing, so the last column, the tensor name, may hold commas. A line break truncates it."""
    if not path.exists():
        return []
    header, *lines = path.read_text("utf-8", "replace").split("\n")
    columns = header.split(",")
    rows = (line.split(",", len(columns) - 1) for line in lines)
    return [dict(zip(columns, row, strict=True)) for row in rows if len(row) == len(columns)]


def _parse_layer(row: Mapping[str, str]) -> CompiledLayer:
    return CompiledLayer(row["Name"], row["Original Operator"], int(row["Op Cycles"]), int(row["Staging Usage"]))
