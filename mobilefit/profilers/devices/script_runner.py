"""The runner for board_script.py, on the host or on a board with a Python runtime."""

import io
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mobilefit.networks.graph import Array
from mobilefit.profilers.devices import board_script
from mobilefit.profilers.devices.errors import ProgramUnavailable, RunFailed, RunHung, UnreadableLog
from mobilefit.profilers.devices.runner import INPUT_FILE, OUTPUT_FILE, RoundRequest, get_min_warmup_s, require_success
from mobilefit.profilers.devices.transport import GRACE_PERIOD_S, Transport
from mobilefit.profilers.targets import Format
from mobilefit.profilers.timing import Delegation, Round

_RUNTIME_PACKAGES = {"tflite": "ai-edge-litert or tflite-runtime", "onnx": "onnxruntime"}


class ScriptRunner:
    launcher = "python"
    startup_s = 0.005

    def __init__(self, transport: Transport, format: Format) -> None:
        self._transport, self._target, self._format = transport, transport.target, format
        self.run_count = 0
        self._python = sys.executable if self._target.transport == "local" else self._target.python
        self.runtime = self._python  # For error messages, until the script reports its runtime.
        transport.put_file("board_script.py", Path(board_script.__file__).read_bytes())
        try:
            (header,) = self._run_job([])
        except RunHung:
            raise
        except RunFailed as error:
            raise ProgramUnavailable(
                f"{str(error).splitlines()[0]}\nInstall {_RUNTIME_PACKAGES[format]} on the device, or set the "
                "target's `python:` to an interpreter that has it."
            ) from error
        self.runtime = header["runtime"].replace("_", "-")
        self.version: str = header["version"]
        self.machine: str | None = header["machine"]

    def time_rounds(self, requests: Sequence[RoundRequest], cores: Sequence[int]) -> list[Round]:
        steps: list[dict[str, Any]] = [{"model": file, "duration_s": duration_s} for file, duration_s in requests]
        if steps:  # All steps run in one process, so only the first needs the clock warm-up.
            steps[0]["min_warmup_s"] = get_min_warmup_s(self._target)
        return [
            Round(**{**result, "delegation": result["delegation"] and Delegation(**result["delegation"])})
            for result in self._run_job(steps, cores)[1:]
        ]

    def run_file(self, file: str, model: bytes) -> bool:
        self._run_job([{"model": file, "input": INPUT_FILE, "output": OUTPUT_FILE}])
        return True

    def compute_outputs(self, model: bytes, raw_input: bytes | None) -> tuple[bytes, list[Array]]:
        """Run `model` on `raw_input`, or on random input if it is None. Returns that input and the flat outputs."""
        file = f"example.{self._format}"
        self._transport.put_file(file, model)
        if raw_input is not None:
            self._transport.put_file(INPUT_FILE, raw_input)
        _, result = self._run_job([{"model": file, "input": INPUT_FILE, "output": OUTPUT_FILE}])
        stream = io.BytesIO(self._transport.get_file(OUTPUT_FILE) or b"")
        outputs = [np.frombuffer(stream.read(byte_count), dtype) for dtype, byte_count in result["outputs"]]
        return self._transport.get_file(INPUT_FILE) or b"", outputs

    def _run_job(self, steps: list[dict[str, Any]], cores: Sequence[int] = ()) -> list[dict[str, Any]]:
        """Run the script on `cores`. Returns its header, followed by one result per item of `steps`."""
        target, prefix = self._target, board_script.RESULT_PREFIX
        self.run_count += len(steps)
        job = {"format": self._format, "threads": target.threads, "timeout_s": target.timeout_s, "steps": steps}
        self._transport.put_file("job.json", json.dumps(job).encode())
        command = [self._python, "board_script.py", "job.json"]
        (process,) = self._transport.execute([command], target.timeout_s * (len(steps) + 1) + GRACE_PERIOD_S, cores)
        require_success(process, self.runtime, target)
        lines = [line.removeprefix(prefix) for line in process.output.splitlines() if line.startswith(prefix)]
        try:
            results = [json.loads(line) for line in lines]
        except ValueError:
            results = []
        if len(results) != len(steps) + 1:
            raise UnreadableLog(f"The results from {target.name} are malformed or incomplete.")
        return results
