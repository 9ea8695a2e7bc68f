"""Appends a task's TFLite post-processing op, as TensorFlow's Object Detection API does for a detector."""

from mobilefit.export.app_integration.metadata import add_metadata
from mobilefit.export.runtimes import open_runtime
from mobilefit.export.tflite.model_extender import ModelExtender
from mobilefit.networks.network import Network
from mobilefit.tasks import get_task


def add_postprocess_op(content: bytes, network: Network) -> bytes:
    """Extend `content`, the TFLite file of `network`. The op takes probabilities, as float or uint8 but not int8."""
    op, model = get_task(network).get_postprocess_op(network), ModelExtender(content)
    output_specs = open_runtime(content).get_interface()["outputs"]
    model.add_base_operators()
    box_offsets, logits = (
        model.dequantize_output(index, spec, f"{spec['name']}.real") for index, spec in enumerate(output_specs)
    )
    scores = model.add_tensor("scores.probabilities", output_specs[1]["shape"], "float32")
    model.add_operator("LOGISTIC", 1, [logits], scores)
    outputs = [model.add_tensor(name, shape, "float32") for name, shape in op.output_shapes.items()]
    constants = [model.add_constant(name, values) for name, values in op.constants.items()]
    model.add_custom_operator(op.name, [box_offsets, scores, *constants], outputs, op.options)
    return add_metadata(model.serialize([model.base_input], outputs), network)
