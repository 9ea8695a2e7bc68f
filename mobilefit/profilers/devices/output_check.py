"""Compares a model's outputs on a device with its outputs on the host."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np

from mobilefit.networks.graph import Array
from mobilefit.profilers.devices.errors import WrongOutputs
from mobilefit.profilers.devices.script_runner import ScriptRunner
from mobilefit.profilers.devices.transport import LocalTransport
from mobilefit.profilers.targets import Format, Precision, Target
from mobilefit.profilers.timing import Device

# Uncorrelated outputs have an error of 1 or more. A GPU computes float models in float16, and int8 rounding
# differences of one quantization step accumulate through a deep network.
_TOLERANCES = {"float32": 0.05, "float16": 0.05, "int8": 0.5}


@dataclass(frozen=True)
class OutputCheck:
    error: float | None  # RMS error divided by the standard deviation of the host's output. None if not checked.

    def __str__(self) -> str:
        if self.error is None:
            return "not checked, because this runner cannot return outputs"
        return f"match the host's (relative error {self.error:.1e})"


def check_outputs(
    device: Device, model: bytes, format: Format, precision: Precision, raw_input: bytes | None = None
) -> OutputCheck:
    """Run `model`, a `format` file, on `device` and on the host, with `raw_input` or else random input.

    Raises WrongOutputs if the relative error exceeds the tolerance for `precision`.
    """
    with closing(LocalTransport(Target("host", "local"))) as host:
        raw_input, expected_outputs = ScriptRunner(host, format).compute_outputs(model, raw_input)
    raw_output = device.run_model(model, raw_input)
    if raw_output is None:
        return OutputCheck(None)
    # Different int8 kernels can add the same offset to all logits, which changes no probability.
    error = _compute_max_error(expected_outputs, raw_output, ignore_offset=precision == "int8")
    if not error <= _TOLERANCES[precision]:  # Negated, so that NaN fails.
        conditions = device.conditions
        raise WrongOutputs(
            f"The outputs of {conditions.device} differ from the host's (relative error {error:.2g}) with "
            f"{conditions.runtime} on its {conditions.delegate}.\n"
            "Do not deploy that combination: change the delegate, the precision or the runtime."
        )
    return OutputCheck(error)


def _compute_max_error(expected_outputs: list[Array], raw_output: bytes, *, ignore_offset: bool) -> float:
    if len(raw_output) != sum(output.nbytes for output in expected_outputs):
        return np.inf
    errors, byte_offset = [], 0
    for output in expected_outputs:
        expected = output.astype(np.float64)
        difference = np.frombuffer(raw_output, output.dtype, output.size, byte_offset) - expected
        byte_offset += output.nbytes
        if ignore_offset and difference.size > 1:
            difference -= difference.mean()
        errors.append(np.sqrt(np.mean(difference**2)) / (expected.std() or np.abs(expected).max() or 1.0))
    return float(np.max(errors))
