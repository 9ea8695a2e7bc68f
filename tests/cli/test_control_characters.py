"""Control characters in names are escaped, because a terminal would interpret them."""

from dataclasses import replace
from pathlib import Path

from mobilefit.networks.checkpoint import serialize_checkpoint


def test_control_characters_are_escaped_in_terminal_and_reports(mobilefit, tiny_network, image_directory):
    name = "a\x1b[2J\x9b\x07"
    network = replace(tiny_network, name=name, labels=(name, *tiny_network.labels[1:]))
    Path("named.safetensors").write_bytes(serialize_checkpoint(network))
    export = "export", "named.safetensors", "--target=pixel1", "--precision=float32"
    mobilefit.run_text(*export)
    outputs = [
        mobilefit.run_text("predict", "out/pixel1/model.tflite", image_directory / "val/sky/000.png"),
        mobilefit.run_failing(*export, "--resolution=40"),
        mobilefit.run_text("report", "out"),
        *(Path(f"comparison.{suffix}").read_text("utf-8") for suffix in ("csv", "md", "html")),
    ]
    for text in outputs:
        assert "x1b" in text and not set("\x1b\x9b\x07") & set(text)
    (prediction,) = mobilefit.run_json("predict", "out/pixel1/model.tflite", image_directory / "val/berry/000.png")
    assert prediction["guesses"][0]["label"] == name
