"""The aarch64 builds of LiteRT and ONNX Runtime under QEMU, with a count of the instructions that they execute."""
