"""The files for app developers beside a model, and their manifest fields."""

from dataclasses import dataclass
from typing import Any

from mobilefit.export.app_integration.sample import serialize_tensors
from mobilefit.export.app_integration.snippets import render_snippets
from mobilefit.export.runtimes import describe_runtime, detect_format, encode_samples, open_runtime
from mobilefit.networks.network import Network
from mobilefit.tasks import get_task
from mobilefit.tasks.fusion.task import SAMPLE_FILE_NAMES
from mobilefit.tasks.synthetic_inputs import SAMPLE_IMAGE_NAME

MEDIAPIPE_FILE = "mediapipe.tflite"
_TOP_PREDICTION_COUNT = 5


def _get_file_names(format: str) -> dict[str, str]:
    return {
        "input": f"sample_{format}_input.bin",
        "output": f"sample_{format}_output.bin",
        "python": f"run_{format}.py",
        "kotlin": f"{format.title()}Model.kt",
    }


APP_FILES = (
    SAMPLE_IMAGE_NAME,
    MEDIAPIPE_FILE,
    *_get_file_names("tflite").values(),
    *_get_file_names("onnx").values(),
    *SAMPLE_FILE_NAMES,
)


@dataclass(frozen=True)
class AppFiles:
    files: dict[str, bytes]
    manifest_fields: dict[str, Any]
    """Additional fields for the model's entry in the manifest."""


def build_app_files(content: bytes, network: Network) -> AppFiles:
    """The sample tensors, snippets and MediaPipe file for `content`, a model file of `network`."""
    format, runtime, task = detect_format(content), open_runtime(content), get_task(network)
    names, interface, score_kind = _get_file_names(format), runtime.get_interface(), task.get_score_kind(network.graph)
    sample = task.create_sample_input(network)
    inputs = next(encode_samples(runtime, sample.records, network.input_transform))
    outputs = runtime.invoke(*inputs)
    files = sample.files | {names["input"]: serialize_tensors(*inputs), names["output"]: serialize_tensors(*outputs)}
    files |= render_snippets(content, network, interface, names, sample.manifest_fields)
    top = task.list_top_predictions(network, outputs, _TOP_PREDICTION_COUNT)
    top = top and [
        {"index": entry["index"], "label": network.labels[entry["index"]] if network.labels else None} | entry
        for entry in top
    ]
    sample_fields = sample.manifest_fields | {"input": names["input"], "output": names["output"], "top": top}
    fields = {
        "scores": score_kind,
        **task.build_metadata(outputs),
        "sample": sample_fields | {"runtime": describe_runtime(runtime)},
        "snippets": {language: names[language] for language in ("python", "kotlin")},
        "mediapipe": None,
    }
    del runtime  # Free its copy of the weights before the MediaPipe file allocates another.
    if format == "tflite" and score_kind and network.knows_preprocess:
        from mobilefit.export.app_integration.mediapipe import adapt_for_mediapipe, find_incompatibility

        files[MEDIAPIPE_FILE] = adapt_for_mediapipe(content, network, interface)
        reason = find_incompatibility(network, interface)
        fields["mediapipe"] = {"file": MEDIAPIPE_FILE, "takes_the_model_itself": not reason, "why_not": reason}
    return AppFiles(files, fields)
