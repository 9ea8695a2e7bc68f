"""A graph with its preprocessing, labels and task specification."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mobilefit.data.modalities import InputTransform, Modalities
from mobilefit.data.preprocess import Preprocess
from mobilefit.data.provenance import EMPTY_PROVENANCE, Provenance
from mobilefit.encoding import compute_hash, stored_as
from mobilefit.errors import MobilefitError, format_option
from mobilefit.networks.detector import DetectionSpec
from mobilefit.networks.graph import Array, Graph, Node, QuantizationParams, replace_weights
from mobilefit.networks.ops import Depthwise, Input, Softmax
from mobilefit.networks.output_spec import OutputSpec
from mobilefit.networks.task_spec import ClassificationSpec, FusionSpec, TaskSpec
from mobilefit.networks.validation import check_graph, check_labels, check_preprocess, has_compatible_shapes, require

SPEC_TYPES: dict[str, type[TaskSpec]] = {
    spec_type.section_key: spec_type for spec_type in (FusionSpec, DetectionSpec, OutputSpec)
}
"""The specifications that stored files can hold, by section key. `mobilefit.tasks.register_task` adds to them."""


def read_task_spec(fields: Mapping[str, Any]) -> TaskSpec | None:
    """The validated specification among a stored file's `fields`, or None if they have no task section."""
    for key, spec_type in SPEC_TYPES.items():
        if fields.get(key) is not None:
            (task_spec := spec_type.from_json(fields[key])).validate()
            return task_spec
    return None


@stored_as("ChannelGrids", "scale zero_point channels")
@dataclass(frozen=True)
class PerChannelParams(QuantizationParams):
    """Per-tensor parameters that cover an import's per-channel ones, which NNCF puts before a depthwise layer."""

    channels: tuple[QuantizationParams, ...]

    @classmethod
    def from_channels(cls, channels: Sequence[QuantizationParams]) -> PerChannelParams:
        widest = max(channels, key=lambda params: params.scale)
        if any(params.zero_point != widest.zero_point for params in channels):
            widest = QuantizationParams.from_range(
                min(params.min_value for params in channels), max(params.max_value for params in channels)
            )
        return cls(widest.scale, widest.zero_point, tuple(channels))


@stored_as("Scales", "grids weights")
@dataclass(frozen=True, eq=False)
class ImportedScales:
    """The scales of a quantized import. They are valid only for the unmodified graph."""

    activation_params: Mapping[str, tuple[QuantizationParams, ...]]
    """All parameters that the source file has for a tensor, including tensors that were optimized away."""
    weight_scales: Mapping[str, Array]
    """Per convolution, one scale per filter."""


def _migrate_network(fields: dict[str, Any]) -> dict[str, Any]:
    """Before `task_spec` there were `detector`, and `modalities` with a placeholder for `preprocess`."""
    detector, modalities = fields.pop("detector", None), fields.pop("modalities", None)
    if modalities:
        return fields | {"preprocess": None, "task_spec": FusionSpec(modalities)}
    return fields | {"task_spec": detector} if detector else fields


@stored_as(
    "Network",
    "name graph preprocess labels trained knows_preprocess had_softmax scales task_spec has_backbone _ _",
    migrate=_migrate_network,
)
@dataclass(frozen=True, eq=False)
class Network:
    name: str
    graph: Graph
    image_preprocess: Preprocess | None
    """None where `task_spec` describes the inputs."""
    labels: tuple[str, ...]
    """In output order. Empty for an import without labels."""
    trained: bool = True
    knows_preprocess: bool = True
    """False for an import whose input normalization is unknown. Then only `preprocess.size` is valid."""
    had_softmax: bool = False
    """Whether the import ended in a softmax. `graph` never does, since training and comparisons need logits."""
    scales: ImportedScales | None = None
    task_spec: TaskSpec = field(default_factory=ClassificationSpec)
    has_backbone: bool = False
    """Whether an untrained network has a pretrained backbone, as the zoo's detectors do."""
    provenance: Provenance = EMPTY_PROVENANCE
    """Not part of the fingerprint, and not kept by the step cache: a pipeline sets it when it writes the network."""
    assumes_rgb: bool = False
    """Whether it is another tool's model, whose channel order neither its metadata nor an option gives."""

    @classmethod
    def from_modalities(cls, name: str, graph: Graph, modalities: Modalities, labels: tuple[str, ...]) -> Network:
        return cls(name, graph, None, labels, knows_preprocess=False, task_spec=FusionSpec(modalities))

    @property
    def fingerprint(self) -> str:
        parts = self.graph.fingerprint, self.input_transform, self.labels, *self.task_spec.fingerprint_parts
        return compute_hash(parts, escape_unicode=False)

    @property
    def input_transform(self) -> InputTransform:
        return self.task_spec.get_input_transform(self.image_preprocess)

    @property
    def preprocess(self) -> Preprocess:
        """Raises MobilefitError unless the network takes one image."""
        if self.image_preprocess is None:
            raise MobilefitError(
                f"{self.name} fuses several inputs, but this operation needs a network with one image input.\n"
                "Change its configuration, and run `mobilefit fuse` again."
            )
        return self.image_preprocess

    @property
    def resolution(self) -> int | None:
        return self.image_preprocess.size if self.image_preprocess else None

    @property
    def class_count(self) -> int:
        """The number of class scores, which is known even without labels."""
        return self.graph.shapes[self.graph.outputs[self.task_spec.class_output_index]][0]

    def validate(self) -> None:
        """Raise ValueError if a network that was read from a file is inconsistent."""
        task_spec, preprocess = self.task_spec, self.image_preprocess
        if preprocess:
            check_preprocess(preprocess)
        check_labels(self.labels)
        require(isinstance(self.name, str) and isinstance(self.trained, bool), "its name or trained flag is invalid")
        label_count = len(self.labels) or self.class_count  # An import may have no labels.
        check_graph(self.graph, task_spec.get_input_shapes(preprocess), task_spec.get_output_shapes(label_count))
        require(task_spec.adapt_to_graph(self.graph) == task_spec, "its task section does not match its graph")

    def require_preprocess(self) -> None:
        """Raise MobilefitError unless the network takes one image, with a known normalization."""
        if self.preprocess and not self.knows_preprocess:
            raise MobilefitError(
                f"{self.name} does not say how its input is normalized, and a guess would give wrong predictions.\n"
                f"Pass {format_option('mean')} and {format_option('std')}, for pixels from 0 to 1, "
                f"and {format_option('crop_pct')} and {format_option('interpolation')} if you know them."
            )

    def set_resolution(self, size: int) -> Network:
        """A copy for inputs of `size` pixels. Raises MobilefitError if a layer's shapes become incompatible."""
        preprocess = replace(self.preprocess, size=size)
        source = self.graph[self.graph.inputs[0]]
        assert isinstance(source.op, Input)
        graph = self.graph.replace_nodes([replace(source, op=replace(source.op, shape=(3, size, size)))])
        # After a layer whose kernel covers the whole feature map, such as a dense layer, maps must stay 1x1.
        pooled = {name for name, shape in self.graph.shapes.items() if shape[1:] in ((), (1, 1))}
        enlarged = (
            node for node in graph.nodes if node.name in pooled and graph.shapes[node.name][1:] not in ((), (1, 1))
        )
        invalid = next((node for node in graph.nodes if not has_compatible_shapes(graph, node)), None)
        if not invalid and any(graph.shapes[name] != self.graph.shapes[name] for name in pooled & {*graph.outputs}):
            invalid = next(enlarged)
        if invalid:
            inputs = " and ".join("x".join(map(str, graph.shapes[name])) for name in invalid.inputs)
            raise MobilefitError(
                f"{self.name} cannot take {size}-pixel images: its layer {invalid.name} is incompatible "
                f"with an input of {inputs}. Keep {format_option('resolution')} at {self.preprocess.size}."
            )
        return replace(self, graph=graph, image_preprocess=preprocess, task_spec=self.task_spec.adapt_to_graph(graph))

    def restore_softmax(self) -> Network:
        """The network with the final softmax of its source file, if that had one."""
        if not self.had_softmax:
            return self
        *body, flatten = self.graph.nodes
        softmax = replace(flatten, name=f"{flatten.block}.softmax", op=Softmax())
        flatten = replace(flatten, name=f"{flatten.block}.probabilities", inputs=(softmax.name,))
        return replace(self, graph=Graph((*body, softmax, flatten), (flatten.name,)), had_softmax=False)

    def embed_normalization(self) -> Network:
        """The network with the input normalization as its first layer, so that its file takes uint8 pixels."""
        self.require_preprocess()
        source = self.graph[self.graph.inputs[0]]
        assert isinstance(source.op, Input)
        mean, std = (255 * np.array(values) for values in (self.preprocess.mean, self.preprocess.std))
        normalize = replace_weights(
            Node(f"{source.name}.normalized", Depthwise(), (source.name,), stage="stem", block="stem"),
            weight=1 / std.reshape(-1, 1, 1, 1),
            bias=-mean / std,
        )
        other_nodes = (
            replace(node, inputs=tuple(normalize.name if name == source.name else name for name in node.inputs))
            for node in self.graph.nodes
            if node is not source
        )
        graph = Graph(
            (replace(source, op=replace(source.op, pixels=True)), normalize, *other_nodes), self.graph.outputs
        )
        preprocess = replace(self.preprocess, mean=(0, 0, 0), std=(1 / 255,) * 3)
        return replace(self, graph=graph, image_preprocess=preprocess)
