"""Embeds a network's preprocessing and labels in its model file, so that the file is self-contained."""

import json
from dataclasses import asdict
from typing import Any

from mobilefit.export.runtimes import detect_format
from mobilefit.importers.foreign_metadata import PIXEL_FORMAT_KEY
from mobilefit.networks.network import Network
from mobilefit.tasks import get_task
from mobilefit.tasks.base import ScoreKind


def add_metadata(content: bytes, network: Network) -> bytes:
    """Embed the metadata of `network` in `content`, its model file as written by mobilefit."""
    return embed_metadata(content, network, get_score_kind(network))


def embed_metadata(content: bytes, network: Network, score_kind: ScoreKind | None) -> bytes:
    fields = describe_network(network)
    if detect_format(content) == "onnx":
        from onnx import ModelProto, helper

        properties = ModelProto()
        pixel_format = {PIXEL_FORMAT_KEY: "Rgb8"} if network.image_preprocess else {}
        helper.set_model_props(properties, {key: json.dumps(value) for key, value in fields.items()} | pixel_format)
        return content + bytes(properties.SerializeToString())  # Protobuf merges concatenated messages.
    from mobilefit.export.app_integration.tflite_metadata import add_metadata_entries, build_classifier_metadata

    # TFLite's standard metadata has no field for the crop or interpolation, and no labels with line breaks.
    entries = {"mobilefit": json.dumps(fields).encode()}
    if score_kind and network.image_preprocess:
        preprocess = network.preprocess if network.knows_preprocess else None
        standard = build_classifier_metadata(network.name, preprocess, score_kind, bool(network.labels))
        entries["TFLITE_METADATA"] = standard
    return add_metadata_entries(content, entries, encode_labels_file(get_task(network).get_output_labels(network)))


def describe_network(network: Network) -> dict[str, Any]:
    """The fields of `network` in model.json, with None for unknown values."""
    return {
        "preprocess": asdict(network.preprocess) if network.knows_preprocess else None,
        "channel_order": "rgb",  # A BGR source is converted on import.
        "labels": network.labels or None,
    } | network.task_spec.sections


def get_score_kind(network: Network) -> ScoreKind | None:
    return get_task(network).get_score_kind(network.graph)


def encode_labels_file(labels: tuple[str, ...]) -> bytes:
    return "".join(f"{' '.join(label.splitlines())}\n" for label in labels).encode(errors="replace")
