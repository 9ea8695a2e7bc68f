"""Distinct scenes, and the copies of them that real datasets have."""

import numpy as np
from PIL import Image


def generate_scene(seed, size=96):
    pixels = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(pixels).resize((size, size), Image.Resampling.BICUBIC)


def write_scene(directory, seed, variants=("original", "recompressed", "resized")):
    """Write `variants` of scene `seed`, named SEED_VARIANT.jpg."""
    directory.mkdir(parents=True, exist_ok=True)
    image = generate_scene(seed)
    images = {"resized": image.resize((60, 60)), "shifted": image.crop((2, 1, 96, 95))}
    for variant in variants:
        quality = 30 if variant == "recompressed" else 90
        images.get(variant, image).save(directory / f"{seed}_{variant}.jpg", quality=quality)


def write_scene_classes(root, count, variants=("original", "recompressed", "resized"), classes=("a", "b")):
    for seed in range(count):
        write_scene(root / classes[seed % len(classes)], seed, variants)
    return root


def list_scenes(samples):
    return {int(sample.path.stem.partition("_")[0]) for sample in samples}
