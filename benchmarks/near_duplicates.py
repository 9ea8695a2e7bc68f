"""Measure the recall of near-duplicate grouping on copies, and what it merges in the original images.

    python benchmarks/near_duplicates.py IMAGE_DIRECTORY ... [--mnist MNIST_DIRECTORY] [--pairs SHEET.png]

Each IMAGE_DIRECTORY has one directory for each class. The sheet shows the merged originals, to tell copies that the
dataset already had from false merges. Scaling is measured on random signatures that all have the same hash.
"""

import argparse
import gzip
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from mobilefit.data.images import load_image, load_pixels
from mobilefit.data.near_duplicates import SIGNATURE_DTYPE, SIGNATURE_PREPROCESS, compute_signature, group_signatures

COPY_COUNT = 200
TILE_SIZE = 96


def create_shift(fraction: float) -> Callable[[Image.Image], Image.Image]:
    return lambda image: image.crop((round(fraction * image.width), round(fraction * image.height), *image.size))


TRANSFORMS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "re-encoded": lambda image: image,
    "half size": lambda image: image.resize((image.width // 2, image.height // 2)),
    "2% cropped": create_shift(0.02),
    "4% cropped": create_shift(0.04),
    "8% cropped": create_shift(0.08),
    "10% brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.1),
}


def hash_image_file(path: Path) -> bytes:
    return compute_signature(load_pixels(path, SIGNATURE_PREPROCESS))


def hash_copy(image: Image.Image) -> bytes:
    with tempfile.TemporaryDirectory() as directory:
        image.save(path := Path(directory, "copy.jpg"), quality=40)
        return hash_image_file(path)


def find_groups(signatures: Sequence[bytes], labels: Sequence[str]) -> np.ndarray:
    return group_signatures(np.frombuffer(b"".join(signatures), SIGNATURE_DTYPE), labels).groups


def print_row(name: str, signatures: list[bytes], labels: list[str], originals: list[Image.Image]) -> np.ndarray:
    """Print the row of one dataset, whose first images are `originals`, and return its groups."""
    groups, recalls = find_groups(signatures, labels), []
    for transform in TRANSFORMS.values():
        copies = [hash_copy(transform(image)) for image in originals]
        merged = find_groups(signatures + copies, labels + labels[: len(copies)])
        recalls.append(f"{np.mean(merged[: len(copies)] == merged[len(signatures) :]):.1%}")
    cells = name, len(groups), len(groups) - len(set(groups)), np.bincount(groups).max(), *recalls
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return groups


def measure_directory(directory: Path) -> list[tuple[Path, Path]]:
    """Print the row of `directory`, and return the pairs of its images that were merged."""
    paths = sorted(directory.rglob("*.jpg"))
    random.Random(0).shuffle(paths)
    signatures, labels = list(map(hash_image_file, paths)), [path.parent.name for path in paths]
    groups = print_row(directory.name, signatures, labels, list(map(load_image, paths[:COPY_COUNT])))
    return [(paths[index], paths[group]) for index, group in enumerate(groups) if group != index]


def measure_mnist(directory: Path) -> None:
    pixels = np.frombuffer(gzip.decompress((directory / "t10k-images-idx3-ubyte.gz").read_bytes())[16:], np.uint8)
    labels = list(map(str, gzip.decompress((directory / "t10k-labels-idx1-ubyte.gz").read_bytes())[8:]))
    images = [Image.fromarray(digit).convert("RGB") for digit in pixels.reshape(-1, 28, 28)]
    signatures = [compute_signature(np.array(image.resize((SIGNATURE_PREPROCESS.size,) * 2))) for image in images]
    print_row("MNIST test", signatures, labels, images[:COPY_COUNT])


def measure_scaling(count: int) -> None:
    signatures, rng = np.zeros(count, SIGNATURE_DTYPE), np.random.default_rng(0)
    sketches = rng.normal(0, 50, signatures["sketch"][::2].shape)
    signatures["sketch"] = np.concatenate([sketches, sketches + rng.normal(0, 1, sketches.shape)])
    signatures["radius"], start = 25, time.process_time()
    groups = group_signatures(signatures, [None] * count).groups
    recall = np.mean(groups[: count // 2] == groups[count // 2 :])
    print(f"\n{count:,} images in one bucket: {time.process_time() - start:.1f} CPU s, recall {recall:.1%}")


def write_sheet(pairs: Sequence[tuple[Path, Path]], path: Path) -> None:
    sheet = Image.new("RGB", (TILE_SIZE * max(len(pairs), 1), 2 * TILE_SIZE))
    for column, pair in enumerate(pairs):
        for row, image_path in enumerate(pair):
            sheet.paste(load_image(image_path).resize((TILE_SIZE, TILE_SIZE)), (TILE_SIZE * column, TILE_SIZE * row))
    sheet.save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", nargs="*", type=Path)
    parser.add_argument("--mnist", type=Path)
    parser.add_argument("--pairs", type=Path)
    options = parser.parse_args()
    columns = "Dataset", "Images", "Merged", "Largest group", *TRANSFORMS
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    pairs = [pair for directory in options.directories for pair in measure_directory(directory)]
    if options.mnist:
        measure_mnist(options.mnist)
    if options.pairs:
        options.pairs.parent.mkdir(parents=True, exist_ok=True)
        write_sheet(pairs, options.pairs)
    for count in (10_000, 100_000):
        measure_scaling(count)


if __name__ == "__main__":
    main()
