"""Imports another framework's model as a Network."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mobilefit.data.provenance import UNKNOWN_PROVENANCE
from mobilefit.errors import MobilefitError, format_option
from mobilefit.importers.import_graph import ImportGraph, Tensor
from mobilefit.importers.input_options import apply_input_options
from mobilefit.importers.metadata import MANIFEST_VERSION, PARSE_ERRORS, ModelMetadata, make_preprocess, wrap_errors
from mobilefit.importers.provenance_files import read_provenance
from mobilefit.importers.simplification import simplify_graph
from mobilefit.importers.source_model import SourceModel, read_model_file
from mobilefit.importers.structure import assign_structure
from mobilefit.networks import ops
from mobilefit.networks.graph import Graph, Node
from mobilefit.networks.model import Model
from mobilefit.networks.network import ImportedScales, Network
from mobilefit.networks.output_spec import VECTOR_SPEC_TYPES, OutputTraits, is_valid_label_count
from mobilefit.progress import logger
from mobilefit.storage import check_format_version, format_data_error, hash_file, read_with_limit

if TYPE_CHECKING:
    import torch

_FORMAT_NAMES = {
    ".onnx": "an ONNX file",
    ".tflite": "a TFLite file",
    ".pt2": "a program from torch.export.save",
    ".keras": "a Keras file",
}
_MAX_MANIFEST_BYTES = 50_000_000


def can_import(path: Path) -> bool:
    return _find_saved_model(path) is not None or path.suffix.lower() in _FORMAT_NAMES


def import_file(path: Path, resolution: int | None = None, options: Model | None = None) -> Network:
    """Import the model at `path` as a network that takes RGB, or raise MobilefitError.

    `resolution` applies only to a dynamic input size. `options` override the preprocessing and the channel order.
    """
    directory = _find_saved_model(path)
    with wrap_errors(str(path), "a SavedModel" if directory else _FORMAT_NAMES[path.suffix.lower()]):
        source = _read_source(directory or path, resolution, is_saved_model=directory is not None)
        metadata = source.metadata.with_defaults(_read_sidecar_manifest(path))
        name = directory.resolve().name if directory else path.stem
        network = build_classifier(str(path), name, source.outputs, metadata)
    return replace(apply_input_options(network, options or Model(path), metadata), provenance=read_provenance(path))


def _read_source(path: Path, resolution: int | None, is_saved_model: bool) -> SourceModel:
    """Call the reader for `path`. Readers are imported lazily, because each loads its format's library."""
    suffix = path.suffix.lower()
    if is_saved_model or suffix == ".keras":
        from mobilefit.importers.tensorflow import read_keras_file, read_saved_model

        return read_saved_model(path, resolution) if is_saved_model else read_keras_file(path, resolution)
    if suffix == ".onnx":
        from mobilefit.importers.onnx.reader import read_onnx_file

        return read_onnx_file(path, resolution)
    if suffix == ".tflite":
        from mobilefit.importers.tflite.reader import read_tflite

        return read_tflite(str(path), read_model_file(path), resolution)
    from mobilefit.importers.torch.reader import read_exported_program

    return read_exported_program(str(path), read_model_file(path), resolution)


def import_torch_module(module: torch.nn.Module, resolution: int | None = None) -> Network:
    from mobilefit.importers.torch.module_reader import read_module

    name = type(module).__name__
    with wrap_errors(name, "an exportable module"):
        source = read_module(module, resolution)
        network = build_classifier(name, name, source.outputs, source.metadata)
    return replace(network, provenance=UNKNOWN_PROVENANCE)


def build_classifier(display_name: str, name: str, outputs: list[Any], metadata: ModelMetadata) -> Network:
    """Build the classifier `name` from a reader's `outputs` and `metadata`. Errors call it `display_name`."""
    logits = outputs[0] if len(outputs) == 1 else None
    if not isinstance(logits, Tensor) or (logits.sizes["H"], logits.sizes["W"]) != (1, 1):
        shapes = " and ".join("x".join(map(str, output.shape)) for output in outputs) or "nothing"
        raise MobilefitError(f"{display_name} outputs {shapes}. mobilefit imports classifiers with one logits tensor.")
    if [factor for axis in logits.axes for factor in axis if factor.dim == "C"] != [*logits.make_axis("C")]:
        raise MobilefitError(f"{display_name} has its classes on several axes. Export it with one class axis.")
    import_graph, ends_in_softmax = logits.graph, isinstance(logits.op, ops.Softmax)
    body = simplify_graph(display_name, import_graph, (logits.operand if ends_in_softmax else logits).name)
    graph, new_names = assign_structure(Graph((*body.nodes, Node("logits", ops.Flatten(), body.outputs)), ("logits",)))
    graph, scales = _extract_scales(graph, import_graph, new_names)
    resolution = graph.shapes[graph.inputs[0]][-1]
    declared = metadata.get_preprocess(resolution)
    preprocess, knows_preprocess = declared or make_preprocess(resolution, [0], [1]), bool(declared)
    network = Network(name, graph, preprocess, metadata.labels, True, knows_preprocess, ends_in_softmax, scales)
    if metadata.labels and not is_valid_label_count(len(metadata.labels), network.class_count):
        network = replace(network, labels=())
        hint = f"Pass {format_option('labels')}."
        logger.info(f"{display_name} has {len(metadata.labels)} labels for {network.class_count} outputs. {hint}")
    stored = metadata.task_spec if isinstance(metadata.task_spec, VECTOR_SPEC_TYPES) else None
    traits = OutputTraits.from_graph(graph, len(network.labels), ends_in_softmax)
    network = replace(network, task_spec=traits.resolve_spec(stored, Model(), display_name))
    network.validate()
    return network


def _extract_scales(
    graph: Graph, source: ImportGraph, new_names: dict[str, str]
) -> tuple[Graph, ImportedScales | None]:
    """Move the weight scales out of `graph`, and pair them with `source`'s activation scales under `new_names`."""
    quantization = {new_names.get(name, name): tuple(params) for name, params in source.quantization.items() if params}
    weights = {node.name: dict(node.weights) for node in graph.nodes if "weight_scale" in node.weights}
    weight_scales = {name: arrays.pop("weight_scale") for name, arrays in weights.items()}
    graph = graph.replace_nodes(replace(graph[name], weights=arrays) for name, arrays in weights.items())
    return graph, ImportedScales(quantization, weight_scales) if quantization else None


def _find_saved_model(path: Path) -> Path | None:
    directory = path.parent if path.name == "saved_model.pb" else path
    return directory if (directory / "saved_model.pb").is_file() else None


def _read_sidecar_manifest(path: Path) -> ModelMetadata:
    """Read the model.json next to `path`, if it lists that file's SHA-256."""
    if not path.is_file() or not (manifest_path := path.with_name("model.json")).is_file():
        return ModelMetadata()
    try:
        fields = json.loads(read_with_limit(manifest_path, _MAX_MANIFEST_BYTES, "a manifest"))
        if not isinstance(fields, dict) or "format_version" not in fields:
            return ModelMetadata()
        check_format_version(manifest_path, fields["format_version"], MANIFEST_VERSION)
        digest = hash_file(path)
        is_listed = any(entry["sha256"] == digest for entry in fields["files"].values())
        return ModelMetadata.from_json(fields) if is_listed else ModelMetadata()
    except PARSE_ERRORS as error:
        raise MobilefitError(f"{manifest_path} is damaged: {format_data_error(error)}. Fix or remove it.") from error
