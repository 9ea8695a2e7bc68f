import numpy as np
import pytest

from mobilefit.tasks import DEFAULT_TASK
from mobilefit.training.linear_head import fit_linear_head, get_classifier_node
from tests.samples import TINY


@pytest.mark.parametrize(("classes", "per_class"), [(2, 40), (5, 40), (3, 1)])
def test_linear_head_separates_classes(classes, per_class):
    rng = np.random.default_rng(0)
    centers, ground_truth = rng.normal(5, 1, (classes, 96)), np.arange(classes * per_class) % classes
    features = centers[ground_truth] + rng.normal(0, 0.5, (len(ground_truth), 96))
    graph = fit_linear_head(DEFAULT_TASK.reset_head(TINY.build(32, 1000), classes), features, ground_truth)
    weights = get_classifier_node(graph).weights
    assert graph.shapes[graph.outputs[0]] == (classes,)
    assert (centers @ weights["weight"][:, :, 0, 0].T + weights["bias"]).argmax(1).tolist() == list(range(classes))
