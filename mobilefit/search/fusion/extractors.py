"""Resolves a modality's settings into its input transform, feature extractor and taps."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from mobilefit.data.audio import Spectrogram, read_rate_and_length
from mobilefit.data.images import read_upright_size
from mobilefit.data.modalities import Modality, ModalitySource, ModalityTransform, Vector
from mobilefit.data.preprocess import Preprocess
from mobilefit.errors import MobilefitError, UnusableFile, use_interface
from mobilefit.importers.loading import load_network
from mobilefit.networks.fusion import Extractor, build_small_extractor
from mobilefit.networks.graph import Graph, replace_weights
from mobilefit.networks.model import Model
from mobilefit.networks.ops import Conv, Input, Shape
from mobilefit.networks.validation import check_preprocess, check_spectrogram, has_compatible_shapes
from mobilefit.networks.zoo import ZOO
from mobilefit.networks.zoo.entry import IMAGENET_PREPROCESS
from mobilefit.search.fusion.config import SMALL_EXTRACTOR, ModalityConfig
from mobilefit.training.linear_head import get_feature_name
from mobilefit.yaml_files import suggest_choice

_MAX_SAMPLED_FILES = 200
_DEFAULT_RESOLUTION_RANGE = (8, 64)
_MAX_DEFAULT_SECONDS = 10
_WINDOW_MS, _HOP_MS, _BANDS = 32, 16, 32
_DEFAULT_TAP_COUNT = 5


def prepare_modality(
    config: ModalityConfig, columns: tuple[str, ...], sources: Sequence[ModalitySource]
) -> tuple[Modality, Extractor]:
    """Infer what `config` omits from `sources`, the values in `columns`. The caller sets the normalization later."""
    name, kind = config.column_spec.name, config.column_spec.kind
    with _locate_errors(config):
        is_small = config.extractor == SMALL_EXTRACTOR
        model = Model(config.extractor, **config.model_options)
        if model.name in ZOO:  # Only its features are used, so its weights need no class names.
            model = replace(model, output_kind="embedding")
        network = None if is_small else load_network(model)
        transform: ModalityTransform
        if kind == "vector":
            transform = Vector((0.0,) * len(columns), (1.0,) * len(columns))
        elif kind == "audio":
            transform = _create_spectrogram(config, _read_headers(read_rate_and_length, sources))
        else:
            transform = network.preprocess if network else _create_preprocess(config, sources)
        if network and (kind == "image" or not network.image_preprocess):
            network.require_preprocess()
        graph = _adapt_input(network.graph, transform.shape) if network else build_small_extractor(transform.shape)
        taps = _resolve_taps(graph, config.taps)
        for node in graph.extract_subgraph(*taps.values()).nodes:
            if not has_compatible_shapes(graph, node):
                raise MobilefitError(f"{node.name} fails at input size {transform.shape[1:]}. Set earlier `taps:`.")
    trained = bool(network and (network.trained or network.has_backbone))
    extractor = Extractor(name, network.name if network else SMALL_EXTRACTOR, graph, taps, trained)
    extractor = replace(extractor, provenance=network.provenance) if network else extractor
    return Modality(name, columns, transform), extractor


@contextmanager
def _locate_errors(config: ModalityConfig) -> Iterator[None]:
    """Prefix errors with the location of `config`, and spell options as API keywords, which are also its YAML keys."""
    try:
        with use_interface("api"):
            yield
    except (MobilefitError, ValueError) as error:
        raise MobilefitError(f"{config.location}: {config.column_spec.name}: {str(error).rstrip('.')}.") from error


def _read_headers(read: Callable[[Path], tuple[int, int]], sources: Sequence[ModalitySource]) -> list[tuple[int, int]]:
    paths, headers = [Path(str(source)) for source in sources[:: len(sources) // _MAX_SAMPLED_FILES + 1]], []
    for path in paths:
        with suppress(UnusableFile):
            headers.append(read(path))
    return headers or [read(paths[0])]


def _create_preprocess(config: ModalityConfig, sources: Sequence[ModalitySource]) -> Preprocess:
    settings, sizes = dict(config.model_options), _read_headers(read_upright_size, sources)
    size = settings.pop("resolution", int(np.clip(np.median(np.min(sizes, 1)), *_DEFAULT_RESOLUTION_RANGE)))
    defaults = Preprocess(size, 1.0, "bilinear", IMAGENET_PREPROCESS.mean, IMAGENET_PREPROCESS.std)
    preprocess = replace(defaults, **settings)
    check_preprocess(preprocess)
    return preprocess


def _create_spectrogram(config: ModalityConfig, clips: list[tuple[int, int]]) -> Spectrogram:
    """The defaults are the most common sample rate and the 95th percentile of the durations of `clips`."""
    options = config.audio_options
    sample_rate = int(options.get("sample_rate", Counter(sample_rate for sample_rate, _ in clips).most_common(1)[0][0]))
    durations = [length / clip_rate for clip_rate, length in clips]
    default_seconds = min(float(np.quantile(durations, 0.95)), _MAX_DEFAULT_SECONDS)
    window = round(sample_rate * options.get("window_ms", _WINDOW_MS) / 1000)
    hop = round(sample_rate * options.get("hop_ms", _HOP_MS) / 1000)
    length = max(round(sample_rate * options.get("seconds", default_seconds)), window)
    spectrogram = Spectrogram(sample_rate, length, window, hop, int(options.get("bands", min(_BANDS, window // 4))))
    check_spectrogram(spectrogram)
    return spectrogram


def _adapt_input(graph: Graph, shape: Shape) -> Graph:
    """Adapt an RGB `graph` to the one-channel input `shape`, by summing the stem's weights over the colors."""
    image = graph[graph.inputs[0]]
    if graph.shapes[image.name] == shape:
        return graph
    stems = graph.consumers[image.name]
    if not all(isinstance(node.op, Conv) and node.op.groups == 1 for node in stems):
        raise MobilefitError("its extractor does not start with a convolution, so it accepts only images")
    grayscale_stems = (replace_weights(node, weight=node.weights["weight"].sum(1, keepdims=True)) for node in stems)
    return graph.replace_nodes([replace(image, op=Input(shape)), *grayscale_stems])


def _resolve_taps(graph: Graph, names: Sequence[str]) -> dict[str, str]:
    """Map tap `names` to tensors: the input, a stage or block output, the classifier's features, or any layer."""
    spatial_nodes = [node for node in graph.nodes if node.inputs and len(graph.shapes[node.name]) == 3]
    stages = {node.stage: node.name for node in spatial_nodes if node.stage not in ("", "head", "extras", "predictors")}
    if any(node.stage == "head" for node in spatial_nodes):
        stages["features"] = get_feature_name(graph)
    standard_taps = {"input": graph.inputs[0]} | stages
    block_outputs = {node.block: node.name for node in spatial_nodes if node.block}
    tensor_by_tap = {node.name: node.name for node in spatial_nodes} | block_outputs | standard_taps
    if unknown := [name for name in names if name not in tensor_by_tap]:
        raise MobilefitError(
            f"its extractor has no tap {unknown[0]!r}. {suggest_choice(unknown[0], standard_taps)}\n"
            "Any block or layer that `mobilefit inspect` lists is also valid"
        )
    if not names:
        defaults = list(standard_taps if graph.shapes[graph.inputs[0]][1:] == (1, 1) else stages)
        defaults = defaults[1:] if len(defaults) > _DEFAULT_TAP_COUNT else defaults
        names = [defaults[round(index)] for index in np.linspace(0, len(defaults) - 1, _DEFAULT_TAP_COUNT)]
    order = list(graph.shapes)
    return {name: tensor_by_tap[name] for name in sorted(names, key=lambda name: order.index(tensor_by_tap[name]))}
