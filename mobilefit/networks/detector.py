"""A detector's task specification: its anchors and its post-processing thresholds."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mobilefit.encoding import stored_as
from mobilefit.networks.graph import Array, Graph
from mobilefit.networks.ops import Shape
from mobilefit.networks.task_spec import TaskSpec
from mobilefit.networks.validation import RESOLUTION_RANGE, is_positive_int, require

BOX_SCALES = (10.0, 10.0, 5.0, 5.0)
_MAX_ANCHORS_PER_CELL, _MAX_DETECTIONS = 64, 10_000


@stored_as("Level", "side shapes")
@dataclass(frozen=True)
class AnchorLevel:
    side: int
    """The side length of the square feature map, in cells."""
    shapes: tuple[tuple[float, float], ...]
    """The height and width of each anchor, which is centered on a cell."""


@stored_as("Detector", "levels iou_threshold score_threshold max_detections")
@dataclass(frozen=True)
class DetectionSpec(TaskSpec):
    section_key = "detection"
    checkpoint_version, manifest_version = 2, 1
    json_prefix = '{"levels"'
    class_output_index = 1

    levels: tuple[AnchorLevel, ...]
    iou_threshold: float = 0.5
    score_threshold: float = 0.01
    max_detections: int = 100

    @cached_property
    def anchors(self) -> Array:
        """Rows of (y, x, height, width), in the order of the outputs."""
        rows = [
            ((y + 0.5) / level.side, (x + 0.5) / level.side, *shape)
            for level in self.levels
            for y, x in np.ndindex(level.side, level.side)
            for shape in level.shapes
        ]
        return np.array(rows, np.float32)

    def validate(self) -> None:
        for level in self.levels:
            require(
                is_positive_int(level.side) and level.side <= RESOLUTION_RANGE[1] // 4, "a level's side is not valid"
            )
            is_finite = all(0 < side < math.inf for shape in level.shapes for side in shape)
            require(is_finite and 0 < len(level.shapes) <= _MAX_ANCHORS_PER_CELL, "a level's anchors are not valid")
        require(0 < len(self.levels) <= 16, "the number of levels is not valid")
        require(0 < self.iou_threshold <= 1 and 0 <= self.score_threshold <= 1, "a threshold is not from 0 to 1")
        count = self.max_detections
        require(is_positive_int(count) and count <= _MAX_DETECTIONS, f"max_detections is not 1 to {_MAX_DETECTIONS}")

    def get_output_shapes(self, label_count: int) -> list[Shape]:
        return [(4, len(self.anchors)), (label_count, len(self.anchors))]

    def adapt_to_graph(self, graph: Graph) -> DetectionSpec:
        sides = (graph.shapes[name][1] for name in graph[graph.outputs[0]].inputs)
        levels = (AnchorLevel(side, level.shapes) for side, level in zip(sides, self.levels, strict=True))
        return replace(self, levels=tuple(levels))

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"anchor_count": len(self.anchors), "box_scales": BOX_SCALES, "scores": "sigmoid"}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> DetectionSpec:
        levels = (AnchorLevel(level["side"], tuple((h, w) for h, w in level["shapes"])) for level in fields["levels"])
        return cls(tuple(levels), fields["iou_threshold"], fields["score_threshold"], fields["max_detections"])
