"""Invalid input gives an error of one or two lines and a non-zero exit status, and changes no file."""

import errno
import json
import socket
from dataclasses import replace
from pathlib import Path

import pytest

from mobilefit.networks.checkpoint import serialize_checkpoint
from mobilefit.networks.graph import replace_weights

FILE = Path("out/host/model.tflite")
MANIFEST = Path("out/host/model.json")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("export MobileNetV2 --target host", "Did you mean mobilenet_v2?"),
        ("export absent.safetensors --target host", "neither a zoo model nor a file"),
        (f"inspect {'x' * 5000}", "xxx"),
        ("export --target pixel99", "pixel99"),
        ("export --target host --width 0.6", "--weights none"),
        ("export --target host --weights absent.safetensors", "no file or tag 'absent.safetensors'"),
        ("export --target host --width nan", "--width must be"),
        ("export --target host --resolution 100000", "--resolution must be"),
        ("export --target host --max-drop -1", "--max-drop"),
        ("export --target host --mean 0,5", "one number or three"),
        ("export --target host --mean 123.7,116.3,103.5", "divide by 255"),
        ("export --target host --std 58.4,57.1,57.4", "divide by 255"),
        ("export --target host --std 0", "std is positive"),
        ("export --target host --out model.tflite", "--out is a directory"),
        ("export --target host --devices absent.yaml", "absent.yaml"),
        ("inspect --labels absent.txt", "Cannot read absent.txt"),
        ("profile --target host --width 0.5", "--model"),
        ("profile --target host --model mobilenet_v2 --merge table.json", "one at a time"),
        ("profile --target host --merge absent.json", "absent.json"),
        ("eval absent.tflite --data .", "absent.tflite"),
    ],
    ids=lambda value: value[:50],
)
def test_invalid_argument_is_rejected(mobilefit, arguments, message):
    assert message in mobilefit.run_failing(*arguments.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("export mobilenet_v2", "--target"), ("export --target host --precision int4", "float16"), ("exprot", "exprot")],
)
def test_usage_error_exits_with_status_2(mobilefit, arguments, message):
    status, stdout, stderr = mobilefit.run(*arguments.split())
    assert (status, stdout) == (2, "")
    assert message in stderr.splitlines()[-1]


@pytest.mark.parametrize("offline", ["0", "1"])
def test_weight_download_failure_is_reported(fresh_process, tmp_path, offline):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed_socket.getsockname()[1]}", "NO_PROXY": "127.0.0.1"}
        caches = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
        timeouts = {"HF_HUB_OFFLINE": offline, "HF_HUB_ETAG_TIMEOUT": str(10**9)}
        process = fresh_process("export", "--target", "host", **hub, **caches, **timeouts)
    cause, hint = process.stderr.splitlines()
    assert "Cannot download timm/mobilenetv3_large_100" in cause
    assert "Overflow" not in cause
    assert "--weights PATH" in hint
    assert (process.returncode, process.stdout, list(Path().iterdir())) == (1, "", [])


def test_missing_empty_or_unreadable_data_is_rejected(mobilefit, float_export, image_directory):
    mobilefit.run_text(*float_export)
    Path("empty").mkdir()
    Path("broken/sky").mkdir(parents=True)
    Path("broken/sky/a.png").write_bytes((image_directory / "val/sky/000.png").read_bytes()[:200])
    for directory in "absent", "empty", "broken", "broken/sky/a.png":
        assert directory in mobilefit.run_failing(*float_export, "--data", directory)
        assert directory in mobilefit.run_failing("eval", FILE, "--data", directory)
    for image in "absent.jpg", "empty", "broken/sky/a.png":
        assert image in mobilefit.run_failing("predict", FILE, image_directory / "val/sky/000.png", image)
    Path("broken/sky/a.png").write_bytes((image_directory / "val/sky/000.png").read_bytes())
    assert "one distinct image" in mobilefit.run_failing(*float_export, "--data", "broken")
    Path("broken/sky").rename("broken/cats")
    assert "names a class of this model" in mobilefit.run_failing("eval", FILE, "--data", "broken")


def test_unwritable_output_is_rejected_before_reading_data(mobilefit, float_export, monkeypatch):
    Path("notes").write_text("mine")
    for directory in "notes", "notes/deeper":
        assert "notes is a file" in mobilefit.run_failing(
            *float_export, "--out", directory, "--data", "absent", "--force"
        )

    def raise_permission_error(path):  # File modes would not stop a test that runs as root.
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(Path, "touch", raise_permission_error)
    assert "Permission denied" in mobilefit.run_failing(*float_export, "--data", "absent")


def test_options_incompatible_with_model_or_target_are_rejected(mobilefit, float_export):
    assert "a checkpoint has its own" in mobilefit.run_failing(*float_export, "--width", 0.5)
    mobilefit.run_text(*float_export)
    assert "--top" in mobilefit.run_failing("predict", FILE, "a.png", "--top", 0)
    Path("devices.yaml").write_text("host:\n  integer_only: true\n")
    assert "integer_only" in mobilefit.run_failing(*float_export)
    Path("devices.yaml").write_text("host:\n  tflite_version: '1.14'\n")
    assert "HARD_SWISH" in mobilefit.run_failing(*float_export)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ["tflite", "onnx"])
def test_float16_overflow_is_rejected(mobilefit, tiny_network, format):
    node = tiny_network.graph["head.classifier"]
    graph = tiny_network.graph.replace_nodes([replace_weights(node, weight=node.weights["weight"] * 1e7)])
    Path("large.safetensors").write_bytes(serialize_checkpoint(replace(tiny_network, graph=graph)))
    options = ("--target", "host", "--format", format, "--precision", "float16")
    assert "--precision float32" in mobilefit.run_failing("export", "large.safetensors", *options)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest: manifest.update(format_version=99), "Upgrade mobilefit"),
        (lambda manifest: manifest.update(files={}), "not a file that the model.json beside it lists"),
        (lambda manifest: manifest.update(preprocess=7), "damaged"),
        (lambda manifest: manifest["preprocess"].update(interpolation="area"), "damaged"),
        (lambda manifest: manifest["preprocess"].update(size=64), "do not fit"),
        (lambda manifest: manifest["labels"].pop(), "do not fit"),
    ],
)
def test_inconsistent_manifest_is_rejected(mobilefit, float_export, image_directory, edit, message):
    mobilefit.run_text(*float_export)
    manifest = json.loads(MANIFEST.read_text())
    edit(manifest)
    MANIFEST.write_text(json.dumps(manifest))
    assert message in mobilefit.run_failing("predict", FILE, image_directory / "val/sky/000.png")


def test_truncated_file_is_rejected_with_or_without_manifest(mobilefit, float_export, image_directory):
    mobilefit.run_text(*float_export)
    FILE.write_bytes(FILE.read_bytes()[:1000])
    assert "model.tflite is not a file that" in mobilefit.run_failing("eval", FILE, "--data", image_directory)
    MANIFEST.unlink()
    assert "model.tflite is damaged" in mobilefit.run_failing("eval", FILE, "--data", image_directory)
