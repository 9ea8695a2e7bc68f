"""Evaluates candidate networks on the selection split, against the original network and the teacher."""

from dataclasses import dataclass, replace

import numpy as np

from mobilefit.networks.graph import Array
from mobilefit.networks.network import Network
from mobilefit.pruning.training_split import TrainingSplit
from mobilefit.tasks.base import SelectionScorer
from mobilefit.tasks.metrics import SelectionMetrics
from mobilefit.training.objectives import ImageObjective


@dataclass(frozen=True)
class CandidateEvaluator:
    training_split: TrainingSplit
    original: Network
    teacher: Network
    """The parent with the lowest label loss, or the original if there are no labels."""
    head_regression_targets: Array
    scorer: SelectionScorer

    @classmethod
    def from_networks(cls, split: TrainingSplit, original: Network, *other_parents: Network) -> CandidateEvaluator:
        teacher, outputs = original, {original: split.compute_outputs(original, split.selection_indices)}
        ground_truth = None if split.ground_truth is None else split.ground_truth[split.selection_indices]
        task = split.task.calibrate_outputs(lambda: split.compute_outputs(original, split.reconstruction_indices))
        split, scorer = replace(split, task=task), task.create_scorer(original, outputs[original], ground_truth)
        if ground_truth is not None and other_parents:
            outputs |= {parent: split.compute_outputs(parent, split.selection_indices) for parent in other_parents}
            teacher = min(outputs, key=lambda parent: scorer.compute_label_loss(outputs[parent], parent))
        head_indices = split.head_regression_indices
        head_targets = split.compute_outputs(teacher, head_indices) if head_indices else np.empty(0)
        return cls(split, original, teacher, head_targets, replace(scorer, teacher_outputs=outputs[teacher]))

    @property
    def objective(self) -> ImageObjective:
        return self.training_split.create_objective(self.teacher)

    def evaluate_network(self, network: Network) -> SelectionMetrics:
        outputs = self.training_split.compute_outputs(network, self.training_split.selection_indices)
        return self.scorer.score_outputs(outputs, network)
