import numpy as np
import pytest

from mobilefit.execution.serialization import load_value, serialize_value


def test_step_with_a_zeroed_block_is_rejected(tmp_path):
    content, path = serialize_value({"weights": np.ones(100)}), tmp_path / "step.safetensors"
    path.write_bytes(content)
    assert load_value(path)["weights"].sum() == 100
    path.write_bytes(content[:-400] + bytes(64) + content[-336:])
    with pytest.raises(ValueError, match="checksum"):
        load_value(path)
