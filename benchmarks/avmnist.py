"""Build AV-MNIST: blurred MNIST digits, each paired with the same digit spoken under environmental noise.

    python benchmarks/avmnist.py --sources AVMNIST --output-directory DIRECTORY

AVMNIST holds mnist/ (the idx files), fsdd_recordings.tar.xz and noise/ (ESC-10 clips). Images are reconstructed from
the leading principal components that explain 25% of the variance, as in the MFAS paper. The paper gives no noise level;
here the SNR is uniform from -10 to 10 dB. The train, val and test splits share no image, recording or noise source.
"""

import csv
import gzip
import io
import tarfile
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image
from scipy.signal import resample_poly
from scoring import create_argument_parser

SAMPLE_RATE = 8000
ROW_COUNTS = {"train": 15_000, "val": 3_000, "test": 10_000}
CONFIG = """\
data: pairs.csv
modalities:
  image: {kind: image}
  audio: {kind: audio}
"""


def read_idx(path: Path) -> np.ndarray:
    content = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(content, ">u4", content[3], 4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)


def load_digits(directory: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return each split's blurred images and labels. The PCA is fitted on the training images only."""
    (images, labels), test = (
        (read_idx(directory / f"{name}-images-idx3-ubyte.gz"), read_idx(directory / f"{name}-labels-idx1-ubyte.gz"))
        for name in ("train", "t10k")
    )
    order = np.random.default_rng(0).permutation(len(images))
    train, val = order[: ROW_COUNTS["train"]], order[-ROW_COUNTS["val"] :]
    rows = images[train].reshape(len(train), -1).astype(np.float32)
    variances, components = np.linalg.eigh(np.cov(rows.T))
    leading_components = components[:, -1 - np.searchsorted(np.cumsum(variances[::-1]) / variances.sum(), 0.25) :]
    mean = rows.mean(0)

    def reconstruct_images(batch: np.ndarray) -> np.ndarray:
        reconstructed = (batch.reshape(len(batch), -1) - mean) @ leading_components @ leading_components.T + mean
        return reconstructed.clip(0, 255).astype(np.uint8).reshape(batch.shape)

    splits = {"train": (images[train], labels[train]), "val": (images[val], labels[val]), "test": test}
    return {split: (reconstruct_images(batch), split_labels) for split, (batch, split_labels) in splits.items()}


def load_recordings(archive: Path) -> dict[tuple[str, int], list[np.ndarray]]:
    """Return waveforms by (split, digit). Recordings 0 to 4 are the dataset's test set, and 5 to 9 are val here."""
    waves_by_key = {}
    with tarfile.open(archive) as files:
        waves = {
            Path(member.name).stem: files.extractfile(member).read() for member in files if member.name.endswith(".wav")
        }
    for name, content in sorted(waves.items()):
        digit, _, recording_index = name.split("_")
        split = "test" if int(recording_index) < 5 else "val" if int(recording_index) < 10 else "train"
        waves_by_key.setdefault((split, int(digit)), []).append(soundfile.read(io.BytesIO(content))[0][:SAMPLE_RATE])
    return waves_by_key


def load_noise_clips(directory: Path) -> dict[str, list[np.ndarray]]:
    """Return noise waveforms by split. Clips from one source recording stay in one split."""
    paths = sorted(directory.glob("*.ogg"))
    sources = sorted({path.stem.rpartition("-")[0] for path in paths})
    waves_by_key = {split: [] for split in ROW_COUNTS}
    for path in paths:
        wave, sample_rate = soundfile.read(path, always_2d=True)
        split = ("train", "test", "train", "val", "train")[sources.index(path.stem.rpartition("-")[0]) % 5]
        waves_by_key[split].append(resample_poly(wave.mean(1), SAMPLE_RATE, sample_rate))
    return waves_by_key


def add_noise(speech: np.ndarray, noise: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Mix `speech` into one second of `noise`. The gain uses the whole clip's power, so the local SNR varies."""
    start, offset = rng.integers(len(noise) - SAMPLE_RATE), rng.integers(SAMPLE_RATE - len(speech) + 1)
    wave = noise[start : start + SAMPLE_RATE] * speech.std() / noise.std() * 10 ** (rng.uniform(-10, 10) / 20)
    wave[offset : offset + len(speech)] += speech
    return 0.9 * wave / np.abs(wave).max()


def build_dataset(sources: Path, output_directory: Path) -> Path:
    """Write the dataset to `output_directory`, unless it is already complete. Return the path of fusion.yaml."""
    if (config := output_directory / "fusion.yaml").exists():
        return config
    speech_clips, noise_clips = load_recordings(sources / "fsdd_recordings.tar.xz"), load_noise_clips(sources / "noise")
    rng, rows = np.random.default_rng(0), [("image", "audio", "label", "split")]
    for split, (images, labels) in load_digits(sources / "mnist").items():
        (output_directory / split).mkdir(parents=True, exist_ok=True)
        for index, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
            speech, noise = (pool[rng.integers(len(pool))] for pool in (speech_clips[split, label], noise_clips[split]))
            rows.append((f"{split}/{index}.png", f"{split}/{index}.wav", label, split))
            Image.fromarray(image).save(output_directory / rows[-1][0])
            soundfile.write(output_directory / rows[-1][1], add_noise(speech, noise, rng), SAMPLE_RATE)
    with (output_directory / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    config.write_text(CONFIG)
    return config


if __name__ == "__main__":
    parser = create_argument_parser(__doc__)
    parser.add_argument("--sources", type=Path, required=True)
    parser.add_argument("--output-directory", type=Path, required=True)
    options = parser.parse_args()
    print(build_dataset(options.sources, options.output_directory))
