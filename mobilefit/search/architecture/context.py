"""State that all targets of a run share: the parents adapted to the data, and their sensitivity scores."""

from dataclasses import dataclass
from itertools import takewhile

from mobilefit.encoding import stored_as
from mobilefit.networks.graph import Array
from mobilefit.networks.network import Network
from mobilefit.pruning import candidates, schedules
from mobilefit.pruning.evaluator import CandidateEvaluator
from mobilefit.pruning.sensitivity import SensitivityScores
from mobilefit.tasks.metrics import SelectionMetrics

_SCORING_RESOLUTION_RATIO = 0.7
# A lower resolution may cost the teacher this fraction of its loss advantage over the student.
_TEACHER_LOSS_TOLERANCE = 0.2


@stored_as("Stock", "network scores by_resolution teaches")
@dataclass(frozen=True)
class ScoredParent:
    network: Network
    sensitivity: SensitivityScores
    metrics_by_resolution: dict[int, SelectionMetrics]
    """The unedited parent's metrics at each searched resolution, in descending order."""
    is_teacher: bool


@dataclass(frozen=True)
class SearchContext:
    evaluator: CandidateEvaluator
    parents: tuple[ScoredParent, ...]
    reference: Network
    """The original that is reported and compared with. Unlike the evaluator's, a new head has seen every image."""
    val_predictions: Array
    """The reference's predictions or detections on the validation set. Used only for reporting."""
    val_ground_truth: Array | None

    def select_teacher_resolution(self, student: Network, metrics: SelectionMetrics) -> int:
        """Return the lowest resolution at which the teacher keeps its advantage over `student`, which has `metrics`.

        At native resolution, the teacher's forward pass takes longer than a small student's training step.
        """
        teacher = next(parent for parent in self.parents if parent.is_teacher)
        losses = {size: teacher_metrics.loss for size, teacher_metrics in teacher.metrics_by_resolution.items()}
        native = max(losses)
        max_loss = losses[native] + _TEACHER_LOSS_TOLERANCE * (metrics.loss - losses[native])
        acceptable = takewhile(lambda size: size > student.preprocess.size and losses[size] <= max_loss, losses)
        return min(acceptable, default=native)


def score_parent(evaluator: CandidateEvaluator, parent: Network, resolutions: list[int]) -> ScoredParent:
    """Evaluate `parent` at all `resolutions`, and score its edits at one: their ranking barely depends on it."""
    scoring_resolution = schedules.find_nearest_resolution(resolutions, _SCORING_RESOLUTION_RATIO * resolutions[0])
    metrics = {size: evaluator.evaluate_network(parent.set_resolution(size)) for size in resolutions}
    scores = candidates.score_sensitivity(evaluator, parent.set_resolution(scoring_resolution))
    return ScoredParent(parent, scores, metrics, is_teacher=parent.fingerprint == evaluator.teacher.fingerprint)
