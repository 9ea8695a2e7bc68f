"""Reads Keras files and SavedModels via TFLite. TensorFlow loads only models checked to have no side effects."""

import io
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from mobilefit.errors import MobilefitError
from mobilefit.importers.import_graph import Tensor, reject_unsupported
from mobilefit.importers.metadata import ModelMetadata, make_preprocess
from mobilefit.importers.source_model import SourceModel, check_model_size, read_model_file, resolve_model_file
from mobilefit.importers.tflite.reader import read_tflite

# Built-in Keras layers that run stored code or open files.
_UNSAFE_LAYERS = ("Lambda", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer", "Lookup", "TextVectorization")
_SAFE_KERAS_MODULES = frozenset(
    "layers models initializers regularizers constraints activations ops applications".split()  # noqa: SIM905
)
_SAFE_OPS = frozenset(
    """
    Add AddN AddV2 AssignVariableOp AvgPool BatchToSpaceND BiasAdd Cast ClipByValue ConcatV2 Const Conv2D
    DepthwiseConv2dNative DisableCopyOnRead ExpandDims Fill FloorDiv FusedBatchNorm FusedBatchNormV3 Identity IdentityN
    LeakyRelu MatMul Max MaxPool Maximum Mean Minimum Mul Neg NoOp Pack Pad PadV2 PartitionedCall Placeholder
    PlaceholderWithDefault ReadVariableOp RealDiv Relu Relu6 Reshape ResizeBilinear ResizeNearestNeighbor Rsqrt Select
    SelectV2 Shape ShardedFilename Sigmoid Slice Softmax SpaceToBatchND Split SplitV Sqrt Squeeze
    StatefulPartitionedCall StaticRegexFullMatch StopGradient StridedSlice StringJoin Sub Sum Tanh Transpose
    VarHandleOp VarIsInitializedOp
    """.split()  # noqa: SIM905
)


def read_keras_file(path: Path, resolution: int | None) -> SourceModel:
    with zipfile.ZipFile(io.BytesIO(read_model_file(path))) as archive:
        check_model_size(str(path), sum(entry.file_size for entry in archive.infolist()))
        config = json.loads(archive.read("config.json"))
    reject_unsupported(str(path), _find_unsafe_objects(config))
    with _use_tensorflow(path) as tf:
        model = import_module("keras").saving.load_model(path, compile=False, safe_mode=True)
        content = tf.lite.TFLiteConverter.from_keras_model(model).convert()
    source = read_tflite(str(path), content, resolution)
    if not _has_pixel_rescaling(config):
        return source
    output: Tensor = source.outputs[0]
    input_shape = next(iter(output.graph.shapes.values()))
    return replace(source, metadata=ModelMetadata(make_preprocess(input_shape[-1], [0], [1 / 255])))


def read_saved_model(directory: Path, resolution: int | None) -> SourceModel:
    graph_file = resolve_model_file(directory, "saved_model.pb")
    variable_names = [path.name for path in directory.glob("variables/*")]
    variables = {name: resolve_model_file(directory, Path("variables", name)) for name in variable_names}
    check_model_size(str(directory), sum(path.stat().st_size for path in (graph_file, *variables.values())))
    with _use_tensorflow(directory) as tf, tempfile.TemporaryDirectory() as copy_directory:
        saved_model = import_module("tensorflow.core.protobuf.saved_model_pb2").SavedModel()
        saved_model.ParseFromString(read_model_file(graph_file))
        for graph in saved_model.meta_graphs:
            _sanitize_meta_graph(str(directory), graph)
        Path(copy_directory, "saved_model.pb").write_bytes(saved_model.SerializeToString())
        Path(copy_directory, "variables").mkdir()
        for name, path in variables.items():
            shutil.copyfile(path, Path(copy_directory, "variables", name))
        content = tf.lite.TFLiteConverter.from_saved_model(copy_directory, ["serving_default"]).convert()
    return read_tflite(str(directory), content, resolution)


@contextmanager
def _use_tensorflow(path: Path) -> Iterator[Any]:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        tf = import_module("tensorflow")
    except ImportError as error:
        raise MobilefitError(
            f'Reading {path} needs TensorFlow: pip install "mobilefit[tensorflow]". Or pass a float .tflite file.'
        ) from error
    try:
        with redirect_stdout(io.StringIO()):
            yield tf
    except MobilefitError:
        raise
    except Exception as error:  # TensorFlow's errors have no common base class.
        reason = " ".join(str(error).split())[:300]
        raise MobilefitError(f"TensorFlow cannot convert {path} to TFLite: {reason}") from error


def _find_unsafe_objects(config: Any) -> Iterator[tuple[str, str]]:
    """Yield a description and the name of each object that is not a safe built-in. Keras's safe mode misses some."""
    if isinstance(config, dict) and "class_name" in config:
        class_name, settings = str(config["class_name"]), config.get("config")
        package, *submodules = (config.get("module") or "keras").replace(".src.", ".").split(".")
        is_builtin = package == "keras" and (not submodules or submodules[0] in _SAFE_KERAS_MODULES)
        is_function = class_name == "__lambda__" or (class_name == "function" and not submodules)
        if not is_builtin or is_function or class_name.endswith(_UNSAFE_LAYERS):
            name = str(settings.get("name", class_name) if isinstance(settings, dict) else settings)
            yield f"{class_name}, which could run code or open files", name
            return
    if isinstance(config, dict):
        config = [value for key, value in config.items() if key != "compile_config"]
    for child in config if isinstance(config, list) else ():
        yield from _find_unsafe_objects(child)


def _has_pixel_rescaling(config: dict[str, Any]) -> bool:
    """Return whether the first layer is a Rescaling by about 1/255 to 1/128, so that inputs are in [0, 255]."""
    first_layer = next((layer for layer in config["config"]["layers"] if layer["class_name"] != "InputLayer"), config)
    scale = first_layer["config"].get("scale")
    return first_layer["class_name"] == "Rescaling" and isinstance(scale, float) and 1 / 257 < scale < 1 / 127


def _sanitize_meta_graph(model_name: str, graph: Any) -> None:
    """Turn `graph`'s save ops into NoOp and reject unsafe ops and restores, because loading executes them."""
    functions = graph.graph_def.library.function
    nodes = [*graph.graph_def.node, *(node for function in functions for node in function.node_def)]
    for node in nodes:
        if node.op in ("SaveV2", "MergeV2Checkpoints"):
            node.op = "NoOp"
            node.ClearField("input")
            node.ClearField("attr")
    unsafe_restores = [node for node in nodes if node.op == "RestoreV2"]
    for function in functions:
        path_argument = [argument.name for argument in function.signature.input_arg[:1]]
        if _is_restore_function(graph, function.signature.name, nodes):
            safe_nodes = [node for node in function.node_def if node.input[:1] == path_argument]
            unsafe_restores = [node for node in unsafe_restores if not any(node is safe for safe in safe_nodes)]
    unsafe_ops = [node for node in nodes if node.op not in _SAFE_OPS and node.op != "RestoreV2"]
    reject_unsupported(model_name, ((node.op, node.name) for node in [*unsafe_restores, *unsafe_ops]))


def _is_restore_function(graph: Any, function_name: str, nodes: list[Any]) -> bool:
    """Return whether only the loader can call `function_name`, and only with the model's own variables path."""
    callers = [node for node in nodes if any(value.func.name == function_name for value in node.attr.values())]
    path_tensor = graph.saver_def.filename_tensor_name.partition(":")[0]
    return (
        [(node.name, node.input[:1]) for node in callers] == [(graph.saver_def.restore_op_name, [path_tensor])]
        and [node.op for node in graph.graph_def.node if node.name == path_tensor] == ["Placeholder"]
        and any(node is callers[0] for node in graph.graph_def.node)
        and function_name not in graph.object_graph_def.concrete_functions
    )
