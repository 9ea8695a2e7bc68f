"""Reads any .tflite or .onnx file without importing it, so also one whose ops the importers do not support."""
