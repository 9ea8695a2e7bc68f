"""Audio decoding and log-mel spectrograms."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mobilefit.encoding import stored_as
from mobilefit.errors import UnusableFile

POWER_FLOOR = 1e-6


@stored_as("Spectrogram", "sample_rate length window hop bands mean std")
@dataclass(frozen=True)
class Spectrogram:
    """A log-mel spectrogram of the center `length` samples, normalized as `(value - mean) / std`."""

    sample_rate: int
    length: int
    window: int
    hop: int
    bands: int
    mean: float = 0.0
    std: float = 1.0

    @property
    def shape(self) -> tuple[int, int, int]:
        return 1, self.bands, 1 + (self.length - self.window) // self.hop

    @property
    def record_dtype(self) -> np.dtype[Any]:
        """The dtype of one decoded clip."""
        return np.dtype((np.float32, self.shape))

    def normalize(self, decoded: NDArray[np.float32]) -> NDArray[np.float32]:
        return (decoded - np.float32(self.mean)) / np.float32(self.std)

    def compute_log_mel(self, waveform: NDArray[np.float32]) -> NDArray[np.float32]:
        """Compute the unnormalized spectrogram of a mono `waveform` in [-1, 1], zero-padding both ends if needed."""
        padding = max(self.length - len(waveform), 0)
        waveform = np.pad(waveform, (padding // 2, padding - padding // 2))
        waveform = waveform[(len(waveform) - self.length) // 2 :][: self.length]
        frames = np.lib.stride_tricks.sliding_window_view(waveform, self.window)[:: self.hop]
        hann, filters = _create_filters(self.sample_rate, self.window, self.bands)
        power = np.abs(np.fft.rfft(frames * hann)) ** 2
        decoded: NDArray[np.float32] = np.log(filters @ power.T + np.float32(POWER_FLOOR))[None]
        return decoded


@cache
def _create_filters(sample_rate: int, window: int, bands: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return a periodic Hann window, and unit-height triangular filters on the HTK mel scale up to Nyquist."""
    mels = np.log1p(np.arange(window // 2 + 1) * sample_rate / window / 700)
    band_positions = mels / np.log1p(sample_rate / 2 / 700) * (bands + 1)
    filters = np.maximum(1 - np.abs(band_positions - np.arange(1, bands + 1)[:, None]), 0)
    return np.hanning(window + 1)[:-1].astype(np.float32), filters.astype(np.float32)


def load_spectrogram(path: Path, spectrogram: Spectrogram) -> NDArray[np.float32]:
    """Compute `spectrogram` of the file `path`. Raises `UnusableFile` if it is damaged or has another sample rate."""
    with _open_audio(path) as audio:
        if (actual := audio.samplerate) != spectrogram.sample_rate:
            raise UnusableFile(path, f"its sample rate is {actual} Hz, not {spectrogram.sample_rate}; resample it")
        audio.seek(max(audio.frames - spectrogram.length, 0) // 2)
        waveform = audio.read(spectrogram.length, "float32", always_2d=True).mean(1)
    if not len(waveform) or not np.isfinite(decoded := spectrogram.compute_log_mel(waveform)).all():
        raise UnusableFile(path, "it has no samples, or some are not finite; replace or remove it")
    return decoded


def read_rate_and_length(path: Path) -> tuple[int, int]:
    with _open_audio(path) as audio:
        return audio.samplerate, audio.frames


@contextmanager
def _open_audio(path: Path) -> Iterator[Any]:
    import soundfile

    try:
        # libsndfile cannot use a descriptor on Windows. Without a file name, it detects the format from content.
        with (
            path.open("rb") as file,
            io.FileIO(file.fileno(), closefd=False) as unnamed_file,
            soundfile.SoundFile(unnamed_file) as audio,
        ):
            yield audio
    except OSError as error:
        raise UnusableFile(path, f"{error.strerror}; check the path and its permissions") from error
    except soundfile.SoundFileError as error:
        raise UnusableFile(path, "damaged, or not audio in a known format; save it as WAV") from error
