"""Network representation: the op graph, blocks, the model zoo and checkpoints."""
