"""Latency measurement and prediction: targets, devices, latency tables and cost models."""
