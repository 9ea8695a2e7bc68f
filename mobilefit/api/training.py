"""The `train` function."""

import math
import time
from typing import TYPE_CHECKING

from mobilefit.api.arguments import DEFAULT_MODEL, ModelLike, PathLike, load_auxiliary_model, load_model, to_path
from mobilefit.api.validation import validate_arguments
from mobilefit.errors import MobilefitError, TrainingDiverged, append_hint, format_option
from mobilefit.execution.deadline import Deadline
from mobilefit.search.options import check_schedule

if TYPE_CHECKING:
    from mobilefit.deploy.train import TrainResult


@validate_arguments
def train(
    model: ModelLike = DEFAULT_MODEL,
    *,
    data: PathLike,
    out: PathLike,
    teacher: ModelLike | None = None,
    epochs: float | None = None,
    learning_rate: float | None = None,
    mirror: bool | None = None,
    time_limit: float | None = None,
    force: bool = False,
    seed: int = 0,
) -> "TrainResult | None":  # noqa: UP037
    """Train `model` for `epochs` on `data`'s labels, `teacher`'s predictions or both, and write the checkpoint `out`.

    `learning_rate` is AdamW's peak, `mirror` sets random horizontal flips, and `time_limit` is in minutes. See
    `mobilefit.api` for `force` and `seed`. Under torchrun, every rank but 0 returns None.
    """
    deadline = Deadline.from_time_limit(time.monotonic(), time_limit)
    check_schedule(epochs, time_limit, seed)
    if epochs == 0 or not (learning_rate is None or 0 < learning_rate < math.inf):
        raise MobilefitError(f"{format_option('epochs')} and {format_option('learning_rate')} must be above 0.")
    network, teacher_network = load_model(model), None if teacher is None else load_auxiliary_model(teacher, "teacher")
    from mobilefit.deploy.train import TrainingOverrides, train_network

    overrides = TrainingOverrides(epochs and float(epochs), learning_rate, mirror, seed)
    with append_hint(TrainingDiverged, f"Or pass a lower {format_option('learning_rate')}."):
        return train_network(network, teacher_network, to_path(data), to_path(out), overrides, deadline, force)
