"""Multimodal fusion architecture search (MFAS), for `fuse`."""
