"""One target's fusion search: train the finalists in full, and select the best that meets the budget on the device."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from mobilefit.deploy.artifacts import Artifact, TimedModel, convert_for_target
from mobilefit.deploy.budget import FUSION_BUDGET, BudgetConfig, retry_until_within_budget
from mobilefit.deploy.conversion import convert_float
from mobilefit.execution.step_cache import StepCache
from mobilefit.export.lowering import Lowering
from mobilefit.export.serialized_model import SerializedModel
from mobilefit.networks.fusion import FusionArchitecture, build_fused_graph
from mobilefit.networks.network import Network
from mobilefit.profilers import target_profiler
from mobilefit.profilers.ethos.support import compile_for_npu
from mobilefit.profilers.latency import Latency
from mobilefit.progress import logger
from mobilefit.quantization.calibration import CalibrationConfig
from mobilefit.search.fusion.features import ExtractedFeatures
from mobilefit.search.fusion.latency import FusionLatencyEstimator
from mobilefit.search.fusion.request import FusionRequest
from mobilefit.search.fusion.search import list_layer_choices, search_architectures
from mobilefit.search.fusion.trials import TrainedFusion, TrialRunner
from mobilefit.search.options import Constraints, SearchOptions


@dataclass(frozen=True)
class FusionSelection:
    architecture: FusionArchitecture
    artifact: Artifact
    latency_ms: float
    """Measured, or else predicted, or else 0."""
    candidates: tuple[FusionArchitecture, ...]
    finalists: tuple[FusionArchitecture, ...]


@dataclass(frozen=True)
class FusionSelector:
    request: FusionRequest
    features: ExtractedFeatures
    trials: TrialRunner
    estimator: FusionLatencyEstimator
    cache: StepCache
    constraints: Constraints
    options: SearchOptions
    budget: BudgetConfig = FUSION_BUDGET

    def select_network(self) -> FusionSelection:
        """The finalist with the lowest loss that meets the budget, or else the fastest."""
        return retry_until_within_budget(self._iterate_searches(), self.budget)

    def measure_finalist(
        self,
        finalist: TrainedFusion,
        candidates: tuple[FusionArchitecture, ...],
        finalists: tuple[FusionArchitecture, ...],
    ) -> FusionSelection:
        """Convert and time `finalist`. `candidates` and `finalists` are those of its search, for the report."""
        request, estimator, architecture = self.request, self.estimator, finalist.architecture
        graph = build_fused_graph(self.features.tap_graph, architecture, len(request.labels), finalist.weights)
        network = Network.from_modalities(request.config.name, graph, request.paired_dataset.modalities, request.labels)
        name = f"{estimator.target.name} {network.fingerprint}"
        converted = self.cache.get_or_compute(f"{name} file", partial(self._convert_network, network))
        float_model = convert_float(network, Lowering(estimator.lowering.format, "float32"))
        unpruned_graph = estimator.lower_full_extractors(architecture)
        unpruned_file = estimator.build_timing_model(unpruned_graph)
        latency, float_latency, unpruned_latency = self.cache.get_or_compute(
            f"{name} time", partial(self._measure_files, converted.content, float_model.content, unpruned_file)
        )
        original = TimedModel(network, float_model.lowered, float_model.content, float_latency)
        unpruned = TimedModel(replace(network, graph=unpruned_graph), unpruned_graph, unpruned_file, unpruned_latency)
        artifact = Artifact(estimator.target, estimator.cost_model, network, converted, latency, original, unpruned)
        if not latency and estimator.cost_model:
            latency = estimator.cost_model.estimate_latency(converted.lowered)
        return FusionSelection(architecture, artifact, latency.ms if latency else 0.0, candidates, finalists)

    def _iterate_searches(self) -> Iterator[tuple[FusionSelection, bool]]:
        """Yield one result per search. If all finalists are too slow, scale the next limit by the prediction error."""
        budget_ms, margin, space = self.constraints.budget_ms or math.inf, self.budget.margin, self.request.config.space
        layers = list_layer_choices(space, self.request.taps_by_modality, self.options.seed)
        limit_ms, rejected = budget_ms * margin, list[FusionSelection]()
        min_ms = min(self._predict_ms((layer,)) for layer in layers if layer.taps == layers[0].taps)
        while True:
            is_feasible = partial(self._is_within_limit, max(limit_ms, min_ms))
            losses = search_architectures(space, layers, self.trials.train_briefly, is_feasible, self.options.seed)
            finalists = self.trials.train_fully(sorted(losses, key=losses.__getitem__)[: space.finalists])
            architectures = tuple(finalist.architecture for finalist in finalists)
            for finalist in sorted(finalists, key=lambda finalist: finalist.metrics.loss):
                selection = self.measure_finalist(finalist, tuple(losses), architectures)
                if selection.latency_ms <= budget_ms * (margin**0.5 if selection.artifact.latency else 1):
                    yield selection, True
                    return
                source = selection.artifact.latency.source if selection.artifact.latency else "predicted"
                logger.info(f"{self.estimator.target.name}: {selection.latency_ms:.3g} ms ({source}) is too slow")
                rejected.append(selection)
            yield min(rejected, key=lambda selection: selection.latency_ms), False
            if limit_ms <= min_ms:
                return
            ratios = (self._predict_ms(selection.architecture) / selection.latency_ms for selection in rejected)
            limit_ms = margin * budget_ms * min(ratios)

    def _predict_ms(self, architecture: FusionArchitecture) -> float:
        return self.estimator.predict_ms(architecture) or 0.0

    def _is_within_limit(self, limit_ms: float, architecture: FusionArchitecture) -> bool:
        return limit_ms == math.inf or self._predict_ms(architecture) <= limit_ms

    def _measure_files(self, fitted: bytes, original: bytes, unpruned: bytes) -> tuple[Latency | None, ...]:
        target, format = self.estimator.target, self.estimator.lowering.format
        if target.npu:  # An NPU runs no float model.
            return compile_for_npu(fitted, target).latency, None, compile_for_npu(unpruned, target).latency
        return tuple(target_profiler.measure_files(target, format, (fitted, original, unpruned)) or [None] * 3)

    def _convert_network(self, network: Network) -> SerializedModel:
        store = self.request.paired_dataset.create_store(self.request.paired_dataset.dataset.train)
        calibration = CalibrationConfig(
            store, "samples", self.options.fast, max_drop=self.constraints.drop_limit, step_cache=self.cache
        )
        return convert_for_target(network, self.estimator.target, self.estimator.lowering, calibration)
