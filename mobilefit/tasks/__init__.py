"""Everything that depends on what a network predicts. Other packages call `get_task` and never test for a task."""

from mobilefit.networks.network import SPEC_TYPES, Network
from mobilefit.networks.task_spec import ClassificationSpec, TaskSpec
from mobilefit.tasks.base import Task
from mobilefit.tasks.classification.task import ClassificationTask
from mobilefit.tasks.detection.task import DetectionTask
from mobilefit.tasks.fusion.task import FusionTask
from mobilefit.tasks.regression.task import EmbeddingTask, RegressionTask
from mobilefit.tasks.regression.unknown import UnknownOutputTask
from mobilefit.tasks.thresholded.task import BinaryTask, MultiLabelTask

__all__ = ["DEFAULT_TASK", "Task", "get_task", "register_task"]

_TASK_TYPES: dict[type[TaskSpec], type[Task]] = {}


def register_task(task_type: type[Task]) -> None:
    """Make `get_task` resolve `task_type.spec_type`, and the file readers parse its section."""
    _TASK_TYPES[task_type.spec_type] = task_type
    if section_key := task_type.spec_type.section_key:
        SPEC_TYPES.setdefault(section_key, task_type.spec_type)


def get_task(source: Network | TaskSpec | None) -> Task:
    """The task of a network or a specification. None, for a file with no task section, means classification."""
    spec = source.task_spec if isinstance(source, Network) else source or ClassificationSpec()
    return _TASK_TYPES[type(spec)](spec)


register_task(ClassificationTask)
register_task(DetectionTask)
register_task(FusionTask)
register_task(BinaryTask)
register_task(MultiLabelTask)
register_task(RegressionTask)
register_task(EmbeddingTask)
register_task(UnknownOutputTask)

DEFAULT_TASK = get_task(None)
