"""Regression, embeddings and outputs of an unknown kind: each output is compared with its float value."""
