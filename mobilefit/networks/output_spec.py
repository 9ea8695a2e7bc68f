"""What the output vector of a single-image network holds, and how that is inferred for an imported model."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Literal

from mobilefit.encoding import stored_as
from mobilefit.errors import MobilefitError, format_option
from mobilefit.networks import ops
from mobilefit.networks.graph import Graph, Node
from mobilefit.networks.model import Model
from mobilefit.networks.task_spec import OUTPUT_SECTION_KEY, ClassificationSpec, TaskSpec
from mobilefit.networks.validation import require

type FinalActivation = Literal["softmax", "sigmoid"] | None

_SIGMOID_OPS = (ops.Activation("sigmoid"), ops.Activation("hard_sigmoid"))
# ImageNet-1k without and with a background class, and the two releases of ImageNet-21k.
_IMAGENET_CLASS_COUNTS = (1000, 1001, 21_841, 21_843)


@dataclass(frozen=True)
class OutputSpec(TaskSpec):
    """An output vector that is not a score for each of several exclusive classes."""

    section_key = OUTPUT_SECTION_KEY
    json_prefix = '{"kind"'
    kind: ClassVar[str]

    @classmethod
    def from_json(cls, section: Mapping[str, Any]) -> Any:
        fields = dict(section)
        kind = fields.pop("kind")
        require(kind in _SPEC_TYPES_BY_KIND, f"the output kind {kind!r} is not one of {', '.join(_SPEC_TYPES_BY_KIND)}")
        return _SPEC_TYPES_BY_KIND[kind](**fields)

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind} | asdict(self)


@dataclass(frozen=True)
class ThresholdSpec(OutputSpec):
    """Each output is positive if its probability exceeds `threshold`. Logits need a sigmoid first."""

    scores: Literal["logits", "probabilities"]
    threshold: float = 0.5

    def validate(self) -> None:
        require(self.scores in ("logits", "probabilities"), f"scores is {self.scores!r}, not logits or probabilities")
        require(0 < self.threshold < 1, f"the threshold {self.threshold} is not between 0 and 1")


@stored_as("BinarySpec", "scores threshold")
@dataclass(frozen=True)
class BinarySpec(ThresholdSpec):
    """One output. The labels are the positive class, or the negative and then the positive class."""

    kind = "binary"

    def get_output_shapes(self, label_count: int) -> list[ops.Shape]:
        return [(1,)]


@stored_as("MultiLabelSpec", "scores threshold")
@dataclass(frozen=True)
class MultiLabelSpec(ThresholdSpec):
    kind = "multi-label"


@stored_as("RegressionSpec")
@dataclass(frozen=True)
class RegressionSpec(OutputSpec):
    kind = "regression"


@stored_as("EmbeddingSpec")
@dataclass(frozen=True)
class EmbeddingSpec(OutputSpec):
    kind = "embedding"


@stored_as("UnknownSpec")
@dataclass(frozen=True)
class UnknownSpec(OutputSpec):
    kind = "unknown"

    @property
    def fingerprint_parts(self) -> tuple[object, ...]:
        return ()  # It is the same network if its outputs prove to be class scores.


VECTOR_SPEC_TYPES = ClassificationSpec, OutputSpec
"""The tasks with one image input and one output vector, whose models any tool may have written."""
_SPEC_TYPES_BY_KIND: dict[str, type[TaskSpec]] = {"classes": ClassificationSpec} | {
    spec_type.kind: spec_type for spec_type in (BinarySpec, MultiLabelSpec, RegressionSpec, EmbeddingSpec, UnknownSpec)
}


def is_valid_label_count(label_count: int, output_count: int) -> bool:
    return label_count == output_count or (label_count, output_count) == (2, 1)


def find_final_sigmoid(graph: Graph) -> Node | None:
    node = graph[graph.outputs[0]]
    while isinstance(node.op, ops.Flatten | ops.Dropout):
        node = graph[node.inputs[0]]
    return node if node.op in _SIGMOID_OPS else None


def remove_final_sigmoid(graph: Graph) -> Graph:
    if not (sigmoid := find_final_sigmoid(graph)):
        return graph
    consumers = (replace(node, inputs=sigmoid.inputs) for node in graph.consumers[sigmoid.name])
    nodes = graph.replace_nodes(consumers).nodes
    return Graph(tuple(node for node in nodes if node.name != sigmoid.name), graph.outputs)


@dataclass(frozen=True)
class OutputTraits:
    """What a model shows about its output vector without being run."""

    output_count: int
    final_activation: FinalActivation
    label_count: int

    @classmethod
    def from_graph(cls, graph: Graph, label_count: int, had_softmax: bool = False) -> OutputTraits:
        activation: FinalActivation = "softmax" if had_softmax else "sigmoid" if find_final_sigmoid(graph) else None
        return cls(graph.shapes[graph.outputs[0]][0], activation, label_count)

    def infer_spec(self) -> TaskSpec:
        has_sigmoid = self.final_activation == "sigmoid"
        if self.output_count == 1:
            return self._create_spec("binary") if has_sigmoid or self.label_count == 2 else UnknownSpec()
        if has_sigmoid:  # Without labels, these are as likely to be normalized coordinates.
            return self._create_spec("multi-label") if self.label_count else UnknownSpec()
        has_classes = self.final_activation or self.label_count or self.output_count in _IMAGENET_CLASS_COUNTS
        return ClassificationSpec() if has_classes else UnknownSpec()

    def resolve_spec(self, stored: TaskSpec | None, options: Model, name: str) -> TaskSpec:
        """The kind in `options`, or else the `stored` one, or else the inferred one, for the model `name`.

        Raises MobilefitError if `options` contradict these traits.
        """
        spec = self.infer_spec() if stored in (None, UnknownSpec()) else stored
        assert spec
        if options.output_kind and type(spec) is not _SPEC_TYPES_BY_KIND.get(options.output_kind):
            self._check_kind(options.output_kind, spec, name)
            spec = self._create_spec(options.output_kind)
        if (self.label_count, self.output_count) == (2, 1) and not isinstance(spec, BinarySpec | UnknownSpec):
            raise MobilefitError(f"{name} has one output, so {format_option('labels')} must have one name.")
        if options.threshold is None:
            return spec
        if not isinstance(spec, ThresholdSpec):
            raise MobilefitError(
                f"{format_option('threshold')} applies to binary and multi-label outputs. "
                f"Omit it, or pass {format_option('output_kind')} if {name} has those."
            )
        if not 0 < options.threshold < 1:
            raise MobilefitError(f"{format_option('threshold')} is a probability, so it must be between 0 and 1.")
        return replace(spec, threshold=float(options.threshold))

    def _check_kind(self, kind: str, spec: TaskSpec, name: str) -> None:
        option, kinds = format_option("output_kind", kind), [*_SPEC_TYPES_BY_KIND][:-1]
        if kind not in kinds:
            raise MobilefitError(f"{format_option('output_kind')} is '{kind}', which is not one of {', '.join(kinds)}.")
        if not isinstance(spec, VECTOR_SPEC_TYPES):
            raise MobilefitError(f"{name} stores what its outputs are. Omit {option}.")
        if self.final_activation == "softmax" and kind != "classes":
            raise MobilefitError(f"{name} ends in a softmax, so its outputs are class scores. Omit {option}.")
        if kind == "binary" and self.output_count > 1:
            raise MobilefitError(
                f"{option} needs one output, but {name} has {self.output_count}. "
                "Pass classes if one of them applies to each image, or multi-label if any number can."
            )

    def _create_spec(self, kind: str) -> TaskSpec:
        spec_type = _SPEC_TYPES_BY_KIND[kind]
        if issubclass(spec_type, ThresholdSpec):
            return spec_type("probabilities" if self.final_activation == "sigmoid" else "logits")
        # One output is no class score, but training can replace that head with a classifier's.
        return UnknownSpec() if kind == "classes" and self.output_count == 1 else spec_type()
