"""Anchor-based object detection."""
