"""Running a graph in torch, and fitting its weights."""
