"""Post-training int8 quantization. `quantizer` runs the passes."""
