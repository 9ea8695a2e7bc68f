"""Tests whether the images of a class face one way, as arrows and letters do, from their pixels alone.

A pretrained network was trained to ignore flips, so its predictions barely show that. Each image's oriented gradients
are compared with its mirror image's instead. If a class is invariant to flips, the difference has a random sign.
"""

import math

import numpy as np

from mobilefit.data.preprocess import Pixels
from mobilefit.networks.graph import Array

IMAGE_SIZE = 64
_GRID_SIZE = 4
_ORIENTATION_HARMONICS = (1, 2, 4)
_MIN_Z_SCORE = 3.0
# A few images cannot reach that z-score. An omitted flip costs less than a wrong label, so they need a lower one.
_MIN_FRACTION_OF_MAX_Z_SCORE = 0.6


def compute_flip_differences(pixels: Pixels) -> Array:
    """For each image in `pixels`, of `IMAGE_SIZE`, its gradient descriptor minus that of its mirror image."""
    gray = pixels.mean(3, dtype=np.float32)
    differences: Array = _describe_gradients(gray) - _describe_gradients(gray[:, :, ::-1])
    return differences


def find_directional_classes(differences: Array, classes: Array) -> set[int]:
    """The `classes` whose rows of `differences` point in a common direction, by a sign-flip test of their cosines."""
    scaled = differences / (np.sqrt(np.square(differences).mean(0)) + 1e-3)
    directions = scaled / (np.linalg.norm(scaled, axis=1, keepdims=True) + 1e-2)
    directional = set()
    for index in np.unique(classes).tolist():
        members = directions[classes == index]
        cosines = (members @ members.T)[np.triu_indices(len(members), 1)]
        z_score = cosines.sum() / (np.linalg.norm(cosines) + 1e-3)
        if z_score >= min(_MIN_Z_SCORE, _MIN_FRACTION_OF_MAX_Z_SCORE * math.sqrt(len(cosines))):
            directional.add(index)
    return directional


def _describe_gradients(gray: Array) -> Array:
    """Per grid cell, Fourier coefficients of the histogram of gradient orientations, normalized for contrast."""
    dy, dx = np.gradient(gray, axis=(1, 2))
    magnitudes, angles = np.hypot(dx, dy), np.arctan2(dy, dx)
    magnitudes /= magnitudes.mean((1, 2), keepdims=True) + 1e-6
    harmonics = (magnitudes * wave(order * angles) for order in _ORIENTATION_HARMONICS for wave in (np.cos, np.sin))
    cell_size = IMAGE_SIZE // _GRID_SIZE
    cells = np.stack([magnitudes, *harmonics], 1).reshape(len(gray), -1, _GRID_SIZE, cell_size, _GRID_SIZE, cell_size)
    descriptors: Array = cells.mean((3, 5)).reshape(len(gray), -1)
    return descriptors
