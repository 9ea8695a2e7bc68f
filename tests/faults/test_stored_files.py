"""Stored files that are truncated or from a later release, where their reader's own tests do not cover that."""

import json
from pathlib import Path

import numpy as np
import pytest

from mobilefit import api
from mobilefit.quantization import synthesis
from mobilefit.storage import get_home_directory


def test_synthesis_regenerates_only_a_truncated_batch(tiny_network):
    config = synthesis.SynthesisConfig(image_count=16)
    expected = synthesis.synthesize_images(tiny_network, config)
    intact, truncated = sorted(get_home_directory().glob("calibration/*/*.safetensors"))
    content, intact_inode = truncated.read_bytes(), intact.stat().st_ino
    truncated.write_bytes(content[:-1])
    assert np.array_equal(synthesis.synthesize_images(tiny_network, config), expected)
    assert truncated.read_bytes() == content
    assert intact.stat().st_ino == intact_inode


def test_bundle_from_later_release_is_neither_read_nor_written(tiny_checkpoint):
    options, path = {"target": "pixel1", "precision": "float32"}, Path("out/pixel1/model.json")
    file = api.export(tiny_checkpoint, **options).file
    path.write_text(content := json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    for command in (
        lambda: api.export(tiny_checkpoint, **options),
        lambda: api.export(file, out="elsewhere", **options),
        lambda: api.report(["out"]),
    ):
        with pytest.raises(api.MobilefitError, match="Upgrade mobilefit"):
            command()
    assert path.read_text() == content
