"""Checkpoints: one safetensors file per network, with the graph and metadata as JSON in its header."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from mobilefit.checksums import compute_checksum
from mobilefit.data.preprocess import Preprocess
from mobilefit.data.provenance import Provenance
from mobilefit.encoding import SCHEMAS_BY_TYPE
from mobilefit.errors import MobilefitError, format_option
from mobilefit.networks.graph import Graph, Node
from mobilefit.networks.network import Network, read_task_spec
from mobilefit.networks.ops import OPS, Op
from mobilefit.networks.output_spec import OutputTraits
from mobilefit.networks.safetensors_io import read_tensors
from mobilefit.networks.task_spec import TaskSpec
from mobilefit.storage import MALFORMED_DATA_ERRORS, check_format_version, format_data_error

FORMAT_VERSION = TaskSpec.checkpoint_version
"""The newest version. Each task writes the oldest one that is read correctly, which is 1 for classifiers."""


def serialize_checkpoint(network: Network) -> bytes:
    nodes = network.graph.nodes
    header = {
        "format_version": network.task_spec.checkpoint_version,
        "name": network.name,
        "trained": network.trained,
        "preprocess": network.image_preprocess and asdict(network.image_preprocess),
        **network.task_spec.sections,
        "labels": network.labels,
        "outputs": network.graph.outputs,
        "nodes": [
            {
                "name": node.name,
                "op": SCHEMAS_BY_TYPE[type(node.op)].tag,
                "attributes": _encode_attributes(node.op),
                "inputs": node.inputs,
                "weights": list(node.weights),
                "stage": node.stage,
                "block": node.block,
            }
            for node in nodes
        ],
    }
    tensors = {
        f"{node.name}:{role}": np.ascontiguousarray(array) for node in nodes for role, array in node.weights.items()
    }
    tensors |= network.provenance.to_tensors()
    # Earlier releases ignore the checksum and the extra tensors, so neither needs a new format version.
    header["checksum"] = compute_checksum(tensors, json.dumps(header))
    return save(tensors, {"mobilefit": json.dumps(header, allow_nan=False)})


def load_checkpoint(path: Path) -> Network:
    """Raises MobilefitError if `path` is unreadable, invalid or from a newer release."""
    tensors = read_tensors(path)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
    if "mobilefit" not in metadata:
        raise MobilefitError(
            f"{path} is not a mobilefit checkpoint. "
            f"For timm's weights, name the model and pass {format_option('weights', path)}."
        )
    try:
        header = json.loads(metadata["mobilefit"])
        check_format_version(path, header["format_version"], FORMAT_VERSION)
        nodes = tuple(
            Node(
                entry["name"],
                OPS[entry["op"]](**_convert_lists_to_tuples(entry["attributes"])),
                tuple(entry["inputs"]),
                {role: tensors[f"{entry['name']}:{role}"] for role in entry["weights"]},
                entry["stage"],
                entry["block"],
            )
            for entry in header["nodes"]
        )
        network = _create_network(header, Graph(nodes, tuple(header["outputs"])))
        network.validate()
        if "checksum" in header and header.pop("checksum") != compute_checksum(tensors, json.dumps(header)):
            raise ValueError("its content does not match its checksum")
        network = replace(network, provenance=Provenance.from_tensors(tensors))
    except MALFORMED_DATA_ERRORS as error:
        raise MobilefitError(f"{path} is damaged: {format_data_error(error)}. Restore it, or recreate it.") from error
    return network


def _create_network(header: dict[str, Any], graph: Graph) -> Network:
    preprocess = Preprocess.from_json(header["preprocess"]) if header["preprocess"] else None
    labels = tuple(header["labels"])
    task_spec = read_task_spec(header) or OutputTraits.from_graph(graph, len(labels)).infer_spec()
    return Network(header["name"], graph, preprocess, labels, header["trained"], bool(preprocess), task_spec=task_spec)


def _encode_attributes(op: Op) -> dict[str, Any]:
    # Only lowering sets `clamp`, and JSON cannot represent its default of infinities.
    return {key: value for key, value in asdict(op).items() if key != "clamp"}


def _convert_lists_to_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}
