"""Generates Python and Kotlin snippets that run one model file.

They contain only numbers and modality names, which are identifiers. Labels and tensor names are read at run time,
so user text never becomes code.
"""

import inspect
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mobilefit.data.audio import POWER_FLOOR
from mobilefit.data.modalities import Modality
from mobilefit.data.preprocess import Preprocess, Stretch
from mobilefit.export.app_integration.metadata import get_score_kind
from mobilefit.export.lowering import Format
from mobilefit.export.runtimes import detect_format
from mobilefit.networks.network import Network
from mobilefit.tasks import get_task


def render_snippets(
    content: bytes,
    network: Network,
    interface: Mapping[str, Any],
    file_names: Mapping[str, str],
    sample: Mapping[str, Any],
) -> dict[str, bytes]:
    """The snippets for `content`, a file of `network` whose tensors `interface` describes, keyed by file name.

    `file_names` maps each file's role to its name, and `sample` is the manifest's entry for the sample input.
    """
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    task, format = get_task(network), detect_format(content)
    environment = Environment(
        loader=FileSystemLoader([Path(__file__).with_name("templates"), Path(inspect.getfile(type(task))).parent]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    # The shortest text that round-trips a float32, and a term with its sign as the operator: "+ 3" or "- 3".
    environment.filters["float32"] = lambda value: str(np.float32(value))
    environment.filters["signed"] = lambda value: f"{'-' if value < 0 else '+'} {abs(value)}"
    image_modalities = [Modality("", (), network.preprocess)] if network.knows_preprocess else []
    variables = {"modalities": image_modalities} | task.get_snippet_variables(network)
    inputs = zip(variables["modalities"], interface["inputs"], strict=False)
    context = variables | {
        "format": format,
        "model_crc32": f"0x{zlib.crc32(content):08X}",
        "file_names": file_names,
        "inputs": [_describe_input(format, modality, spec) for modality, spec in inputs],
        "input_specs": interface["inputs"],
        "sample": sample,
        "outputs": interface["outputs"],
        "score_kind": get_score_kind(network),
        "has_labels": bool(task.get_output_labels(network)),
        "class_count": network.class_count,
        "power_floor": POWER_FLOOR,
    }
    return {
        file_names[language]: environment.select_template([f"{language}_snippet.jinja", f"{language}.jinja"])
        .render(context)
        .encode()
        for language in ("python", "kotlin")
    }


def _describe_input(format: Format, modality: Modality, spec: Mapping[str, Any]) -> dict[str, Any]:
    preprocess, name = modality.recipe, modality.name.lower()
    return {
        "kind": modality.kind,
        "name": name,
        "suffix": name and f"_{name}",
        "preprocess": preprocess,
        "spec": spec,
        "channels_first": format == "onnx" and spec["type"] != "uint8",
        "short_side": int(preprocess.size / preprocess.crop_pct) if isinstance(preprocess, Preprocess) else None,
        "stretched": isinstance(preprocess, Stretch),
    }
