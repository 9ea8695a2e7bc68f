"""The reference model: a small fixed network that verifies a device's outputs and tracks its speed."""

from mobilefit.export.lowering import Lowering, lower_graph
from mobilefit.export.model_writer import write_model
from mobilefit.networks.builder import Builder, randomize_weights
from mobilefit.networks.ops import Flatten, GlobalPool, Input
from mobilefit.profilers.targets import Format


def build_reference_model(format: Format) -> bytes:
    """A `format` file in float32, which every delegate supports. Its 6 million MACs take a few ms on a slow phone."""
    builder = Builder(same_padding=True)
    x = builder.add_node("image", Input((3, 64, 64)))
    x = builder.add_activation(builder.add_conv("stem", x, 32, kernel=3, stride=2), "relu6")
    for index, stride in enumerate([1, 2, 1]):
        x = builder.add_activation(builder.add_depthwise(f"depthwise{index}", x, 3, stride), "relu6")
        x = builder.add_activation(builder.add_conv(f"pointwise{index}", x, 64), "relu6")
    x = builder.add_node("features", Flatten(), builder.add_node("pool", GlobalPool(), x))
    lowering = Lowering(format, "float32")
    return write_model(lower_graph(randomize_weights(builder.to_graph(x)), lowering), lowering)
