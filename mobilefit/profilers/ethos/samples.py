"""The compiled networks that the cost model is fitted on, cached under MOBILEFIT_HOME."""

import json
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from random import Random

from mobilefit.cores import get_thread_count
from mobilefit.encoding import compute_hash
from mobilefit.export.lowering import LOWERING_VERSION, Lowering
from mobilefit.export.model_writer import write_timing_model
from mobilefit.networks.graph import Graph
from mobilefit.profilers.ethos.attribution import group_layers_by_node
from mobilefit.profilers.ethos.compiler import CompiledModel, compile_batch
from mobilefit.profilers.ethos.config import VelaConfig
from mobilefit.profilers.tables.kernels import Kernel, extract_kernels
from mobilefit.profilers.tables.samples import build_extreme_variants, draw_mobilenet, draw_search_variant
from mobilefit.progress import track_progress
from mobilefit.storage import MALFORMED_DATA_ERRORS, get_home_directory, write_atomically

_FORMAT_VERSION = 1
_MAX_BATCH_SIZE = 20
_ZOO_KEY = "zoo"


@dataclass(frozen=True)
class CompiledSample:
    """One compiled network: the cycles of each of its kernels."""

    kernels: tuple[Kernel, ...]
    cycles: tuple[int, ...]


class SampleCache:
    """One file for each family of networks. Sample i depends only on its family and on i, so fits are reproducible."""

    def __init__(self, config: VelaConfig, lowering: Lowering) -> None:
        self._config, self._lowering = config, lowering
        key = _compute_key(config.system_config, config.memory_mode, config.ini_content, lowering, LOWERING_VERSION)
        self.directory = get_home_directory() / "ethos" / f"vela-{config.vela_version}-{config.accelerator}-{key}"

    def load_zoo_samples(self) -> list[CompiledSample]:
        """The samples that `sample_zoo` has cached, without compiling any."""
        return [sample for sample in _read_samples(self.directory / f"{_ZOO_KEY}.json") if sample]

    def sample_zoo(self, count: int) -> list[CompiledSample]:
        """Up to `count` MobileNets of random widths, resolutions and pruned shapes."""
        return self._load_or_compile(_ZOO_KEY, count, lambda _, random: draw_mobilenet(random, self._lowering))

    def sample_variants(self, graph: Graph, count: int) -> list[CompiledSample]:
        """Up to `count` networks that a search could derive from the unlowered `graph`, the extreme ones first."""
        extreme_variants = build_extreme_variants(graph, self._lowering)

        def build_variant(index: int, random: Random) -> Graph:
            is_extreme = index < len(extreme_variants)
            return extreme_variants[index] if is_extreme else draw_search_variant(graph, random, self._lowering)

        key = _compute_key(*map(str, extract_kernels(extreme_variants[0])))
        return self._load_or_compile(key, count, build_variant)

    def _load_or_compile(
        self, key: str, count: int, build_network: Callable[[int, Random], Graph]
    ) -> list[CompiledSample]:
        path = self.directory / f"{key}.json"
        samples = _read_samples(path)

        def compile_indices(indices: Sequence[int]) -> list[CompiledSample | None]:
            graphs = [build_network(index, Random(f"{key} {index}")) for index in indices]
            results = compile_batch([write_timing_model(graph, self._lowering) for graph in graphs], self._config)
            return [
                _create_sample(result, graph) if isinstance(result, CompiledModel) and not result.cpu_ops else None
                for result, graph in zip(results, graphs, strict=True)
            ]

        missing_indices = range(len(samples), count)
        batch_size = min(_MAX_BATCH_SIZE, math.ceil(len(missing_indices) / get_thread_count())) or 1
        pool = ThreadPoolExecutor(get_thread_count())
        try:
            batches = batched(missing_indices, batch_size, strict=False)
            futures = [pool.submit(compile_indices, indices) for indices in batches]
            for future in track_progress(futures, f"Compiling sample networks for {self._config.accelerator}"):
                samples += future.result()
                _write_samples(path, samples)
        finally:
            pool.shutdown(cancel_futures=True)
        return [sample for sample in samples[:count] if sample]


def _create_sample(compiled: CompiledModel, lowered: Graph) -> CompiledSample:
    cycles = (sum(layer.cycles for layer in layers) for layers in group_layers_by_node(compiled, lowered).values())
    return CompiledSample(tuple(extract_kernels(lowered)), tuple(cycles))


def _read_samples(path: Path) -> list[CompiledSample | None]:
    """None is a network that does not run entirely on the NPU. A missing, damaged or newer file is an empty cache."""
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] != _FORMAT_VERSION:
            return []
        return [None if layers is None else _parse_sample(layers) for layers in content["samples"]]
    except (OSError, *MALFORMED_DATA_ERRORS):
        return []


def _parse_sample(layers: Sequence[tuple[str, int]]) -> CompiledSample:
    sample = CompiledSample(
        tuple(Kernel.from_text(text) for text, _ in layers), tuple(int(cycles) for _, cycles in layers)
    )
    if min(sample.cycles) < 0 or not any(sample.cycles):
        raise ValueError("cycles must be non-negative, with a positive sum")
    return sample


def _write_samples(path: Path, samples: Sequence[CompiledSample | None]) -> None:
    rows = [sample and list(zip(map(str, sample.kernels), sample.cycles, strict=True)) for sample in samples]
    write_atomically(path, json.dumps({"format_version": _FORMAT_VERSION, "samples": rows}))


def _compute_key(*values: object) -> str:
    return compute_hash(values, escape_unicode=False)[:12]
