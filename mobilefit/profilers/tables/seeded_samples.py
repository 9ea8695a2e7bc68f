"""The seeded models of a table. Entries store only kernels, so a model is timed again by drawing it again."""

from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import NamedTuple

from mobilefit.export.lowering import Lowering
from mobilefit.export.model_writer import write_timing_model
from mobilefit.networks.graph import Graph
from mobilefit.profilers.tables import samples
from mobilefit.profilers.tables.kernels import count_kernels, extract_kernels
from mobilefit.profilers.tables.table import Role, compute_entry_key
from mobilefit.profilers.timing import Device, Timing

_ROUND_COUNT = 2
_SECONDS_PER_ROUND = 0.008


class Sample(NamedTuple):
    role: Role
    lowered: Graph
    kernels: dict[str, int]
    key: str

    @classmethod
    def from_graph(cls, role: Role, lowered: Graph) -> Sample:
        kernels = count_kernels(extract_kernels(lowered))
        return cls(role, lowered, kernels, compute_entry_key(kernels))


def draw_samples(
    role: Role, create_graph: Callable[[Random, Lowering], Graph], seed: str, count: int, lowering: Lowering
) -> Iterator[Sample]:
    """The first `count` graphs of `create_graph` in `lowering`, seeded by `seed` and their index, as `role`."""
    for index in range(count):
        yield Sample.from_graph(role, create_graph(Random(f"{seed} {index}"), lowering))


def draw_networks(count: int, lowering: Lowering) -> Iterator[Sample]:
    """The first `count` of the MobileNets that every table contains, in `lowering`."""
    return draw_samples("network", samples.draw_mobilenet, "network", count, lowering)


def time_samples(device: Device, batch: Sequence[Sample], lowering: Lowering) -> list[Timing]:
    """Time `batch`, written in `lowering`, on `device`, relative to the reference model."""
    files = [write_timing_model(sample.lowered, lowering) for sample in batch]
    return device.time_models(files, rounds=_ROUND_COUNT, seconds_per_round=_SECONDS_PER_ROUND, relative=True)
