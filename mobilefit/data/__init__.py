"""Datasets of images, boxes, audio and vectors: discovery, decoding and splitting."""
