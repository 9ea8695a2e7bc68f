import itertools

import numpy as np
import pytest

from mobilefit.export.lowering import Lowering, lower_graph
from mobilefit.export.model_writer import write_model
from mobilefit.networks import ops
from mobilefit.networks.graph import Graph, Node
from tests.export.references import count_delegated_ops, create_random_inputs, quantize_min_max, run_file
from tests.samples import randomize_all_weights


@pytest.mark.parametrize(("kernel", "width"), list(itertools.product([2, 3, 4, 5, 7], [8, 10, 11])))
def test_paired_stem_gives_identical_outputs(kernel, width):
    for padding in ("same", *range(kernel // 2 + 1)):
        stem = Node("stem", ops.Conv(8, kernel=kernel, stride=2, padding=padding), ("x",), {"bias": np.zeros(8)})
        graph = randomize_all_weights(Graph((Node("x", ops.Input((3, 9, width))), stem), ("stem",)))
        paired, unpaired = (Lowering("tflite", "int8", paired_stem=enabled) for enabled in (True, False))
        inputs = create_random_inputs(graph)
        graph = quantize_min_max(lower_graph(graph, paired), inputs, paired)
        assert np.array_equal(run_file(graph, paired, inputs), run_file(graph, unpaired, inputs))
        assert ("RESHAPE" in count_delegated_ops(write_model(graph, paired))) == (width % 2 == 0)
        assert "RESHAPE" not in count_delegated_ops(write_model(graph, unpaired))
