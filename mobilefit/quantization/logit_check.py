"""Detects a broken int8 model by the correlation of its logits with the float model's."""

import numpy as np

from mobilefit.networks.graph import Array
from mobilefit.tasks import DEFAULT_TASK, Task

# Unrelated logits give 0, and a correct int8 model gives over 0.9.
_MIN_CORRELATION = 0.5


def find_correlation_error(int8_logits: Array, float_logits: Array, task: Task = DEFAULT_TASK) -> str | None:
    """An error message unless `task`'s `int8_logits` correlate with `float_logits`, floored at the int8 minimum."""
    pair = int8_logits, np.maximum(float_logits, int8_logits.min())
    correlation = np.corrcoef([task.normalize_outputs(outputs, float_logits).ravel() for outputs in pair])[0, 1]
    if correlation >= _MIN_CORRELATION:
        return None
    return f"The int8 file's logit correlation with the float model is {correlation:.2f}, below {_MIN_CORRELATION}."
