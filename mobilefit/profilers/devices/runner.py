"""The interface of a runner, which times and runs model files that are already on a device."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from mobilefit.profilers.devices.errors import RunFailed, RunHung
from mobilefit.profilers.devices.transport import SIGKILL_EXIT_CODE, CommandResult
from mobilefit.profilers.targets import Target
from mobilefit.profilers.timing import Round

INPUT_FILE = "input.bin"
OUTPUT_FILE = "output.bin"
_CLOCK_RAMP_S = 0.2  # A phone's CPU frequency follows a load average with a half-life of up to 32 ms.


class RoundRequest(NamedTuple):
    """A request to time one round of one model."""

    file: str
    duration_s: float


class Runner(Protocol):
    runtime: str
    version: str
    launcher: str
    machine: str | None  # The architecture that the runner was built for, if known.
    run_count: int  # Model loads so far.
    startup_s: float  # The approximate overhead per round, used to size batches.

    def time_rounds(self, requests: Sequence[RoundRequest], cores: Sequence[int]) -> list[Round]: ...

    def run_file(self, file: str, model: bytes) -> bool:
        """Run `file`, whose content is `model`, from INPUT_FILE to OUTPUT_FILE. False if that is unsupported."""


def get_min_warmup_s(target: Target) -> float:
    """How long a new process on `target` must load its core before timing starts."""
    return 0.0 if target.transport == "local" else _CLOCK_RAMP_S


def require_success(result: CommandResult, runtime: str, target: Target) -> None:
    """Raise RunHung or RunFailed, naming `runtime` and `target`, if `result` is a timeout or a failure."""
    if result.exit_code == SIGKILL_EXIT_CODE or "Timeout (" in result.output:
        raise RunHung(
            f"{runtime} on {target.name} was killed: a model took over {target.timeout_s} s or ran out of "
            "memory. Restart the device, or increase the target's timeout_s."
        )
    if result.exit_code != 0:
        error_lines = [line.strip() for line in result.output.splitlines() if line.startswith(("ERROR", "FATAL"))]
        cause = error_lines[0].rstrip(".")[:300] if error_lines else result.last_line
        raise RunFailed(f"{runtime} failed on {target.name}: {cause}.\n{format_check_hint(target)}")


def format_check_hint(target: Target) -> str:
    return f"`mobilefit devices check {target.name}` tests each step and saves the raw output."
