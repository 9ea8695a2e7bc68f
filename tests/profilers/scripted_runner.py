"""A runner with scripted latencies and speed, beneath the real `RoundTimer`."""

from types import SimpleNamespace

from mobilefit.profilers.devices.round_timer import RoundTimer
from mobilefit.profilers.targets import Target
from mobilefit.profilers.timing import Round

REFERENCE_FILE = "reference"
REFERENCE_MS = 0.5


class ScriptedRunner:
    """`latencies_ms` maps a file to its latency, and `get_slowdown` maps a round's index to a factor on it."""

    def __init__(self, latencies_ms, get_slowdown=lambda index: 1, startup_s=0.1):
        self.latencies_ms = {REFERENCE_FILE: REFERENCE_MS, **latencies_ms}
        self.get_slowdown, self.startup_s = get_slowdown, startup_s
        self.run_count = 0

    def time_rounds(self, requests, cores):
        rounds = []
        for request in requests:
            # The offset makes rounds distinct, as real ones are.
            latency_ms = self.latencies_ms[request.file] * self.get_slowdown(self.run_count) + self.run_count % 7 * 1e-6
            rounds.append(Round(5, latency_ms, latency_ms, latency_ms, latency_ms))
            self.run_count += 1
        return rounds


def create_timer(runner, transport="local") -> RoundTimer:
    transport_stub = SimpleNamespace(
        target=Target("device", transport), execute=lambda commands, timeout_s: [SimpleNamespace(output="")] * 2
    )
    return RoundTimer(transport_stub, runner, (), REFERENCE_FILE)
