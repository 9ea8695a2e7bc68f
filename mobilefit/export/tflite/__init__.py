"""Writes graphs as TFLite flatbuffers, and extends written ones."""
