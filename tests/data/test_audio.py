from pathlib import Path

import numpy as np
import pytest
import soundfile

from mobilefit.data.audio import read_rate_and_length
from mobilefit.errors import UnusableFile


def test_audio_format_is_detected_from_content():
    soundfile.write("clip.raw", np.zeros(100), 8000, format="WAV")
    assert read_rate_and_length(Path("clip.raw")) == (8000, 100)
    Path("clip.raw").write_bytes(bytes(200))
    with pytest.raises(UnusableFile, match="not audio in a known format"):
        read_rate_and_length(Path("clip.raw"))
