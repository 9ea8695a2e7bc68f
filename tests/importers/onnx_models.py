"""Builds small ONNX files, and compares their imports with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from mobilefit.export.lowering import Lowering, lower_graph
from mobilefit.export.model_writer import write_model
from mobilefit.export.runtimes import open_runtime
from mobilefit.importers.model_import import import_file


class OnnxBuilder:
    """`builder.Conv(x, weights, pads=...)` adds a node and returns its output name. Arrays become initializers."""

    def __init__(self, shape=(1, 3, 8, 8), opset=17):
        self.shape, self.opset, self.nodes, self.constants = shape, opset, [], []
        self.rng = np.random.default_rng(0)

    def __getattr__(self, op_type):
        def add_node(*inputs, outputs=1, **attributes):
            name = f"{op_type.lower()}{len(self.nodes)}"
            output_names = [f"{name}.{index}" for index in range(outputs)]
            self.nodes.append(
                helper.make_node(op_type, list(map(self._to_tensor_name, inputs)), output_names, name, **attributes)
            )
            return output_names[0] if outputs == 1 else output_names

        return add_node

    def _to_tensor_name(self, value):
        if isinstance(value, str):
            return value
        value = np.asarray(value)
        value = value.astype(np.float32) if value.dtype == np.float64 else value
        self.constants.append(numpy_helper.from_array(value, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def make_weights(self, *shape):
        return self.rng.normal(0, 1.5 / np.sqrt(np.prod(shape[1:])), shape)

    def add_stem(self, x="x", channels=8):
        return self.Conv(x, self.make_weights(channels, 3, 3, 3), self.make_weights(channels), pads=[1] * 4)

    def add_classifier(self, x, features, classes=5):
        """Add a dense layer over the flattened feature map, so that every position and channel affects the logits."""
        return self.Gemm(self.Flatten(x), self.make_weights(classes, features), self.make_weights(classes), transB=1)

    def build_model(self, output):
        input_info = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, self.shape)
        output_info = helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "test", [input_info], [output_info], self.constants)
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", self.opset)])

    def save(self, output, path):
        onnx.save(self.build_model(output), path)
        return path


def make_image(size=8):
    return np.random.default_rng(1).normal(0, 2, (1, 3, size, size)).astype(np.float32)


def run_onnx(content, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(content, options).run(None, {"x": x})[0]


def assert_exports_match(network, x, expected):
    for lowering in (Lowering("tflite", "float32"), Lowering("onnx", "float32")):
        (actual,) = open_runtime(write_model(lower_graph(network.restore_softmax().graph, lowering), lowering)).run(x)
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.ptp(expected))


def import_and_verify(builder, output, directory):
    """Import the model, check its TFLite and ONNX exports against ONNX Runtime, and return the network."""
    path = builder.save(output, directory / "model.onnx")
    network, x = import_file(path), make_image(builder.shape[2])
    assert_exports_match(
        network, x, run_onnx(path.read_bytes(), x if builder.shape[1] == 3 else x.transpose(0, 2, 3, 1))
    )
    return network


def get_op_kinds(network):
    return [getattr(node.op, "kind", type(node.op).__name__) for node in network.graph.nodes[1:-1]]
