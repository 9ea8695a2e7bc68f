"""Turns a graph into a model file: lowering, the TFLite and ONNX writers, host runtimes and the output bundle."""
