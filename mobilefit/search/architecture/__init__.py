"""Selects a parent, resolution, blocks, kernels, gates, activations and widths for a latency budget."""
