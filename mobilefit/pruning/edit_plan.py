"""Structural edits and channel widths to apply to a parent, and the rules for those widths."""

import math
from dataclasses import dataclass, field

from mobilefit.encoding import stored_as
from mobilefit.networks.channels import ChannelGroup
from mobilefit.networks.edits import Edit
from mobilefit.pruning.reconstruction import Widths

WIDTH_STEP = 8
"""Kernels process tiles of channels, so any other width costs at least as much as the next multiple."""


@stored_as("Design", "edits widths divergence ms")
@dataclass(frozen=True)
class EditPlan:
    edits: tuple[Edit, ...] = ()
    widths: Widths = field(default_factory=dict)
    divergence: float = 0.0
    """Predicted: the sum of the sensitivity scores of `edits` and `widths`."""
    ms: float = 0.0

    def __add__(self, other: EditPlan) -> EditPlan:
        edits, widths = self.edits + other.edits, self.widths | other.widths
        return EditPlan(edits, widths, self.divergence + other.divergence, self.ms + other.ms)


def get_width_step(group: ChannelGroup) -> int:
    return math.lcm(WIDTH_STEP, group.granularity)


def get_min_width(group: ChannelGroup) -> int:
    """A grouped convolution keeps two groups: with one it is a full convolution, which changes the channel groups."""
    return max(get_width_step(group), 2 * group.granularity)
