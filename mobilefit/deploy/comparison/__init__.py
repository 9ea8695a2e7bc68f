"""Comparison rows for stored runs, zoo models and model files."""
