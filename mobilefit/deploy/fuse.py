"""The `fuse` pipeline."""

import math
from dataclasses import replace

from mobilefit.deploy.artifacts import Run, RunConfig, ValidationSet, finalize_run, finalize_target, open_run
from mobilefit.deploy.conversion import check_runtime_support
from mobilefit.deploy.failure_advice import FailureContext
from mobilefit.deploy.fusion_selection import FusionSelection, FusionSelector
from mobilefit.encoding import hash_values
from mobilefit.execution.step_runner import StepRunner
from mobilefit.execution.workers import Workers
from mobilefit.export.predictions import predict_with_file
from mobilefit.networks.fusion import FusionArchitecture, build_fused_graph
from mobilefit.progress import track_progress
from mobilefit.reports.schema import FitResult, TargetResult
from mobilefit.search.fusion.config import FusionConfig
from mobilefit.search.fusion.features import extract_features
from mobilefit.search.fusion.latency import FusionLatencyEstimator
from mobilefit.search.fusion.request import FusionRequest
from mobilefit.search.fusion.summary import FusionCandidate, FusionSummary, LayerSummary, ModalitySummary, TapSummary
from mobilefit.search.fusion.trials import TrialRunner
from mobilefit.search.options import Constraints, SearchOptions
from mobilefit.tasks.classification.metrics import encode_class_labels


def fuse_targets(
    config: FusionConfig, constraints: Constraints, options: SearchOptions, run_config: RunConfig, command: str
) -> FitResult:
    """Write a fused model for each target of `run_config`, and a report that quotes `command`.

    Invalid inputs raise MobilefitError before any training, cheapest check first. A failed target raises FitFailed.
    """
    for target, file_type in run_config.targets.items():
        check_runtime_support(target, *file_type)
    if options.fast:
        config = replace(config, space=replace(config.space, rounds=1))
    request = FusionRequest.from_config(config, options.seed)
    dataset = request.paired_dataset.dataset
    extractors = ((extractor.graph.fingerprint, extractor.taps) for extractor in request.extractors)
    input_hashes = {
        "extractors": hash_values(config.name, request.paired_dataset.modalities, *extractors),
        "samples": dataset.fingerprint,
        "options": hash_values(config.space, constraints, options),
    }
    with open_run(run_config, input_hashes) as run:
        estimators = [
            FusionLatencyEstimator(request, target, file_type, constraints.budget_ms)
            for target, file_type in run_config.targets.items()
        ]
        features = extract_features(request, StepRunner(run.cache, Workers()), options.seed)
        trials = TrialRunner(request, features, run.cache, options.seed)

        def fuse_target(estimator: FusionLatencyEstimator) -> TargetResult:
            cache = run.cache.create_scope(estimator.target.processor_key)
            selector = FusionSelector(request, features, trials, estimator, cache, constraints, options)
            selection = selector.select_network()
            result = _write_model(run, request, selection, constraints, options.fast)
            return replace(result, fusion=_summarize_search(selector, selection))

        results = map(fuse_target, estimators)
        return finalize_run(
            run, config.name, None, dataset, results, new_head=False, command=command, seed=options.seed
        )


def _write_model(
    run: Run, request: FusionRequest, selection: FusionSelection, constraints: Constraints, fast: bool
) -> TargetResult:
    artifact, paired, dataset = selection.artifact, request.paired_dataset, request.paired_dataset.dataset
    artifact = replace(artifact, network=replace(artifact.network, provenance=dataset.provenance))
    batches = paired.create_store(dataset.val).get_batches(256)
    has_images = any(modality.kind == "image" for modality in paired.modalities.members)
    validation_set = ValidationSet(
        dataset.val if has_images else (),
        batches,
        predict_with_file(
            artifact.original.content, track_progress(batches, "Running the float model"), artifact.network
        ),
        encode_class_labels(dataset.val, artifact.network.labels),
        artifact.network,
    )
    return finalize_target(
        run,
        artifact,
        constraints,
        validation_set,
        paired.create_store(dataset.train).load([0]),
        budget_hint="Raise the budget, or specify earlier `taps:` or smaller extractors.",
        failure_context=FailureContext(artifact.target, fast),
    )


def _summarize_search(selector: FusionSelector, selection: FusionSelection) -> FusionSummary:
    request, space = selector.request, selector.request.config.space
    tap_names = [name for extractor in request.extractors for name in extractor.taps]

    def summarize_layers(architecture: FusionArchitecture) -> tuple[LayerSummary, ...]:
        return tuple(
            LayerSummary(tuple(tap_names[tap] for tap in layer.taps), layer.activation, layer.width)
            for layer in architecture
        )

    def summarize_candidate(architecture: FusionArchitecture) -> FusionCandidate:
        trial = selector.trials.brief_metrics[architecture]
        macs = build_fused_graph(selector.features.tap_graph, architecture, len(request.labels)).macs
        metrics = macs, selector.estimator.predict_ms(architecture), trial.loss, trial.top1
        is_finalist, is_selected = architecture in selection.finalists, architecture == selection.architecture
        return FusionCandidate(summarize_layers(architecture), *metrics, is_finalist, is_selected)

    sources = []
    for modality, extractor in zip(request.paired_dataset.modalities.members, request.extractors, strict=True):
        taps = tuple(
            TapSummary(name, extractor.graph.shapes[node][0], extractor.graph.extract_subgraph(node).macs)
            for name, node in extractor.taps.items()
        )
        sources.append(ModalitySummary(extractor.modality, modality.kind, extractor.name, taps, modality.columns))
    layer_choice_count = math.prod(map(len, request.taps_by_modality)) * len(space.activations) * len(space.widths)
    return FusionSummary(
        sources=tuple(sources),
        layers=summarize_layers(selection.architecture),
        baselines=selector.trials.train_baselines(),
        candidates=tuple(map(summarize_candidate, selection.candidates)),
        designs=float(sum(layer_choice_count**depth for depth in range(1, space.layers + 1))),
        choosing_samples=request.paired_dataset.selection_count,
    )
