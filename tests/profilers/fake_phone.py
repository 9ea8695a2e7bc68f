"""A phone with an analytic latency, which replaces the device connection of the profiler."""

import math
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from mobilefit.export.model_writer import write_timing_model
from mobilefit.networks.ops import Conv
from mobilefit.profilers import costs
from mobilefit.profilers.devices import DeviceAbsent, connect
from mobilefit.profilers.tables import profiling, rescaling, seeded_samples
from mobilefit.profilers.tables.seeded_samples import draw_samples
from mobilefit.profilers.targets import find_target
from mobilefit.profilers.timing import Conditions, Timing
from tests.profilers.scripted_runner import ScriptedRunner, create_timer

PIXEL1 = find_target("pixel1")
UNCACHED_CONFIG = replace(profiling.DEFAULT_CONFIG, slowdown_cache_ttl_s=0)
_sample_cache = {}


def compute_true_ms(lowered):
    """The latency of `lowered` on a processor whose convolutions tile the output channels by 16."""
    nanoseconds = 0
    for node in lowered.nodes:
        channels = lowered.shapes[node.name][0]
        ns_per_mac = 0.1 * math.ceil(channels / 16) * 16 / channels if isinstance(node.op, Conv) else 0.3
        nanoseconds += 2000 + ns_per_mac * lowered.count_macs(node) + 0.5 * math.prod(lowered.shapes[node.name])
    return nanoseconds / 1e6


class FakePhone:
    """`get_model_slowdown` scales one model's latency. `runner.get_slowdown` also scales the reference model's."""

    def __init__(self) -> None:
        self.conditions = Conditions("Pixel", "msm8996", "litert", "2.1", "cpu", 1, (2, 3), "adb program")
        self.round_trip_count = self.timed_model_count = 0
        self.get_model_slowdown = lambda lowered, lowering: 1
        self.runner = ScriptedRunner({})
        self._timer = create_timer(self.runner)

    @property
    def run_count(self):
        return self.runner.run_count

    def time_models(self, models, *, rounds=3, seconds_per_round=0, relative=False):
        self.round_trip_count += 1
        self.timed_model_count += len(models)
        latencies_ms = {
            str(index): compute_true_ms(lowered) * self.get_model_slowdown(lowered, lowering)
            for index, (lowered, lowering) in enumerate(models)
        }
        self.runner.latencies_ms |= latencies_ms
        rounds_per_model = self._timer.time_rounds(list(latencies_ms), rounds, seconds_per_round, relative=relative)
        return list(map(Timing.from_rounds, rounds_per_model))


def draw_samples_cached(role, create_graph, *arguments):
    """`draw_samples` is deterministic, and takes half of the time of profiling a fake phone."""
    function = (create_graph.func, create_graph.args) if isinstance(create_graph, partial) else create_graph
    if (key := (role, function, *arguments)) not in _sample_cache:
        _sample_cache[key] = list(draw_samples(role, create_graph, *arguments))
    return iter(_sample_cache[key])


def attach_phone(monkeypatch, home_directory) -> FakePhone:
    """Connect every target to a new phone. It receives (graph, lowering) pairs, so no file is serialized."""
    phone = FakePhone()
    monkeypatch.setenv("MOBILEFIT_HOME", str(home_directory))
    for module in costs, rescaling:
        monkeypatch.setattr(module, connect.__name__, lambda *args, **kwargs: nullcontext(phone))
    for module in profiling, seeded_samples:
        monkeypatch.setattr(module, write_timing_model.__name__, lambda lowered, lowering: (lowered, lowering))
        monkeypatch.setattr(module, draw_samples.__name__, draw_samples_cached)
    return phone


def detach_phone(monkeypatch):
    def raise_device_absent(*args, **kwargs):
        raise DeviceAbsent("No phone is attached.")

    for module in costs, rescaling:
        monkeypatch.setattr(module, connect.__name__, raise_device_absent)
